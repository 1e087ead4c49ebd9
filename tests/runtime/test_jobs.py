"""Keeping up jobs, against a make-believe PBS. Real Slurm is in tests/faults."""

import os
import re
import socket
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import psutil
import pytest

from dkt.core.errors import InputError
from dkt.runtime import jobs, queues
from dkt.runtime.cluster_file import read_cluster_file
from dkt.runtime.jobs import Fleet
from dkt.runtime.workers import wanting

COMMANDS = {
    "qsub": "echo >>ids; id=$(wc -l <ids); test -e fatal || touch queue/$id; echo $id.server",
    "qstat": """test -e down && echo no server >&2 && exit 1
        test $1 = -f && printf "    comment = Not Running: Insuffic\\n\\tient mem\\n" && exit
        echo "Job ID  Name"
        ls queue | sed "s/$/.server me workq dkt -- 1 2 4gb 01:00 $(cat state) --/" """,
    "qdel": 'cd queue; rm -f "$@"',
}


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A fleet of 1 to 3 jobs of two cores, with a clock and a workload that the test sets."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    Path("queue").mkdir()
    Path("state").write_text("Q")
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


def test_a_long_wait_is_reported_with_the_reason_and_ever_less_often(site, caplog):
    for _ in range(361):
        site.after(10)
    assert 5 <= len(caplog.messages) <= 10
    assert caplog.messages[0] == (
        "Still waiting for 1 of 1 pbs jobs after 1 min: job 1 is Q (Not Running: Insufficient mem)."
    )
    Path("down").touch()
    site.after(3600)
    assert "unknown state, because 'qstat' fails: no server" in caplog.messages[-1]


def test_a_held_job_is_never_replaced_and_ends_the_command_once_no_other_runs(site):
    site.tasks, site.busy = 4, {"job0": True}
    Path("state").write_text("H")
    assert site.after(1) == site.after(60) == site.after(3600) == ["1", "2"]
    site.busy = {}
    assert site.after(60) == ["1", "2"]
    with pytest.raises(InputError, match=r"holds every job: job 1 is H \(Not Running"):
        site.after(60)


def test_a_short_hold_is_waited_for(site):
    for state in "HHQHHQ":
        Path("state").write_text(state)
        assert site.after(20) == ["1"]


def test_jobs_that_die_before_they_are_listed_end_the_command_with_their_last_words(site):
    Path("fatal").touch()
    site.after(1)
    Path("dkt-logs/dkt.e3").write_text("Traceback\nImportError: no dask\nEnd of job\n")
    Path("dkt-logs/dkt.e13").write_text("another job's")
    with pytest.raises(InputError, match=r"3 jobs failed.*log says: ImportError: no dask\. "):
        for _ in range(20):
            site.after(10)


def test_a_command_that_has_begun_outlasts_a_bad_spell_but_not_for_ever(site):
    site.after(1)
    site.busy = {"job0": True}
    site.after(1)
    site.busy = {}
    Path("state").write_text("C")
    with pytest.raises(InputError, match=r"failed before a worker connected: job .* is C"):
        for _ in range(200):
            site.after(10)
    assert jobs.FAILING_SECONDS < site.now < 1500


@pytest.mark.parametrize(
    ("kind", "line", "job", "state", "verdict"),
    [
        ("slurm", "7 RUNNING (None)", "7", "RUNNING", None),
        ("slurm", "7 PENDING (ReqNodeNotAvail, held1)", "7", None, None),
        ("slurm", "7 PENDING (launch failed requeued held)", "7", None, "held"),
        ("slurm", "7 PENDING (QOSMaxWallDurationPerJobLimit)", "7", None, "failed"),
        ("slurm", "7 PENDING (QOSMaxJobsPerUserLimit)", "7", None, None),
        ("pbs", "7.10.0.0.1  me  workq  dkt  99  1  8  30gb 04:00 E 00:01", "7", "E", None),
        ("pbs", "| me | 7.server | waiting |", "7", "listed", None),
        ("sge", "  7 0.5 dkt  Eve  qw  12/31/2026 12:56:59  1", "7", "qw", None),
        ("sge", "  7 0.0 dkt  me  hqw  2026-12-31 12:56:58  1", "7", "hqw", "held"),
        ("sge", "  7 0.7 dkt  me  Eqw  12/31/2026 12:56:58  1", "7", "Eqw", "failed"),
        ("lsf", "7  me  PSUSP normal  login  dkt  Dec 31 12:00", "7", "PSUSP", "held"),
        ("htcondor", "  7.0  me  12/31 12:00  0+00:00:00 H  0  0.0 sh -c", "7.0", "H", "held"),
        ("moab", "7  me  BatchHold  8  4:00:00  Thu Dec 31", "7", "BatchHold", "held"),
        ("oar", "7  W me  0:00:00 R=8", "7", "7 W me 0:00:00 R=8", None),
    ],
)
def test_the_states_of_each_queue(monkeypatch, kind, line, job, state, verdict):
    monkeypatch.setattr(queues, "_ask", lambda command, user: f"JOB STATE\n---\n{line}\n")
    queue, state = queues.QUEUES[kind], state or line[2:]
    assert queue.states() == {job: state}
    for name in "held", "failed":
        assert bool(re.fullmatch(getattr(queue, name), state)) == (name == verdict)


@pytest.mark.parametrize(
    ("named", "interfaces", "chosen"),
    [("10.0.0.9", 2, "10.0.0.9"), ("127.0.1.1", 1, "10.0.0.0"), ("127.0.1.1", 2, "127.0.0.1")],
)
def test_the_scheduler_has_an_address_that_nodes_reach(
    site, monkeypatch, caplog, named, interfaces, chosen
):
    own = {"lo": "127.0.0.1"} | {f"eth{n}": f"10.0.0.{n}" for n in range(interfaces)}
    addresses = {n: [SimpleNamespace(family=socket.AF_INET, address=a)] for n, a in own.items()}
    monkeypatch.setattr(socket, "gethostbyname", lambda name: named)
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: addresses)
    monkeypatch.setattr(psutil, "net_if_stats", lambda: dict.fromkeys(own, Mock(isup=True)))
    assert jobs._own_address(site.fleet.file) == chosen
    assert ("one of eth0, eth1" in caplog.text) == (chosen == "127.0.0.1")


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
