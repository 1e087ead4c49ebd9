"""Keeping up jobs, against a make-believe PBS. Real Slurm is in tests/faults."""

import os
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from dkt.core.errors import InputError
from dkt.runtime import jobs
from dkt.runtime.cluster_file import read_cluster_file
from dkt.runtime.jobs import Fleet
from dkt.runtime.workers import wanting

COMMANDS = {
    "qsub": 'echo >>ids; id=$(wc -l <ids); touch "queue/$id"; echo "$id.server"',
    "qstat": 'test ! -e down && echo "Job ID  Name" && ls queue | sed "s/$/.server dkt/"',
    "qdel": 'cd queue; rm -f "$@"',
}


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A fleet of 1 to 3 jobs of two cores, with a clock and a workload that the test sets."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    Path("queue").mkdir()
    for name, script in COMMANDS.items():
        Path(name).write_text(f"#!/bin/sh\n{script}\n")
        Path(name).chmod(0o755)
    Path("pbs.yaml").write_text("pbs: {cores: 2, memory: 4GB, jobs: {maximum: 3}}")
    file = read_cluster_file(Path("pbs.yaml"))
    site = SimpleNamespace(now=0, busy={}, tasks=0)
    monkeypatch.setattr(jobs, "time", SimpleNamespace(monotonic=lambda: site.now))
    cluster = SimpleNamespace(scheduler=None, sync=lambda *survey: (site.busy, site.tasks))
    fleet = Fleet(
        file, cluster, lambda name: file.job(name, "tls://127.0.0.1:1", Path("dask.yaml"))
    )

    def after(seconds):
        site.now += seconds
        fleet.tend()
        return sorted(path.name for path in Path("queue").iterdir())

    site.after, site.fleet = after, fleet
    return site


def test_jobs_follow_the_work_and_busy_ones_stay(site):
    assert site.after(1) == ["1"]
    site.tasks = 100
    assert site.after(1) == ["1", "2", "3"]
    site.tasks, site.busy = 1, {"job0": False, "job1": True}
    assert site.after(30) == ["1", "2", "3"]
    assert site.after(31) == ["2"]


def test_a_job_that_leaves_the_queue_is_replaced_but_not_one_that_waits(site):
    assert site.after(1) == site.after(3600) == ["1"]
    Path("down").touch()
    assert site.after(3600) == ["1"]
    Path("down").unlink()
    Path("queue/1").unlink()
    site.after(3600)
    assert site.after(1) == ["2"]


def test_a_job_whose_workers_left_is_given_up_in_the_end(site):
    site.after(1)
    site.busy = {"job0": True}
    site.after(1)
    site.busy = {}
    assert site.after(60) == ["1"]
    assert site.after(61) == ["2"]


def test_a_queue_that_cannot_cancel_is_named(site, caplog, monkeypatch):
    site.after(1)
    monkeypatch.setattr(jobs, "COMMAND_SECONDS", 0.1)
    Path("qdel").write_text("#!/bin/sh\nexec sleep 60\n")
    site.fleet.cancel(["job0"])
    assert "Run: qdel 1" in caplog.text


@pytest.mark.parametrize("started", [False, True])
def test_a_lasting_fault_in_tending_jobs_ends_the_command(site, monkeypatch, started):
    monkeypatch.setattr(jobs, "TICK_SECONDS", 0.001)
    site.after(1)
    site.busy = {"job0": True} if started else None
    abandoned = threading.Event()
    with (
        pytest.raises(InputError, match="jobs cannot be kept up"),
        jobs._tended(site.fleet, abandoned.set),
    ):
        site.busy = None
        abandoned.wait()
        raise OSError("the client is closed")
    assert abandoned.is_set() == started
    assert not list(Path("queue").iterdir())


def test_work_can_want_more_workers_than_it_has_tasks(client, two_workers):
    with wanting(900):
        assert two_workers.sync(jobs._survey, two_workers.scheduler)[1] == 900
    assert (
        two_workers.sync(jobs._survey, two_workers.scheduler)[1] < 900
    )  # other tests may leave tasks
