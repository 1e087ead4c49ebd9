import errno
import fcntl
import os
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest

from dkt.core.errors import InputError
from dkt.io import late, locks
from dkt.io.output import atomic_write, claim
from tests.faults.hooks.late_files import Host


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    """Each thread is a host, named as the thread is, and the file system is theirs."""
    monkeypatch.setattr(locks, "BEAT_SECONDS", 0.02)
    monkeypatch.setattr(locks, "_dead", set())
    monkeypatch.setattr(late, "is_shared", lambda path: True)
    monkeypatch.setattr(socket, "gethostname", lambda: threading.current_thread().name)


@pytest.fixture(params=["ENOSYS", "ENOLCK", "EOPNOTSUPP", "within one host"])
def no_flock(request, monkeypatch):
    def flock(descriptor, operation):
        if number := getattr(errno, request.param, None):
            raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", flock)


@contextmanager
def running_elsewhere(out):
    with ThreadPoolExecutor(1, "node") as host:
        host.submit((held := claim(out)).__enter__).result()
        try:
            yield host
        finally:
            host.submit(held.__exit__, None, None, None).result()


def killed_run(host, *outputs):
    code = (
        "import os, socket, sys; from pathlib import Path; from dkt.io.output import claim\n"
        "socket.gethostname = lambda: sys.argv[1]\n"
        "held = [claim(Path(out)) for out in sys.argv[2:]]\n"
        "[each.__enter__() for each in held]; os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", code, host, *outputs], check=True)


def write(path):
    with atomic_write(path) as draft:
        draft.write_text("new")


@pytest.mark.parametrize("spelling", ["out", "OUT"])
def test_a_second_run_is_refused_without_flock(tmp_path, no_flock, spelling):
    with running_elsewhere(tmp_path / "out"):
        refusal = rf"Another run \(process {os.getpid()} on node_0\)"
        with pytest.raises(InputError, match=refusal), claim(tmp_path / spelling):
            pass
        assert (tmp_path / ".out.lock").exists()
        with claim(tmp_path / "another"):
            pass
    with claim(tmp_path / spelling) as lock:
        assert lock.exists()
    assert not list(tmp_path.iterdir())


def test_a_live_run_is_seen_through_cached_attributes(tmp_path, no_flock):
    out, refused = tmp_path / "out", pytest.raises(InputError, match="Another run")
    with running_elsewhere(out), Host(tmp_path, seconds=600), refused, claim(out):
        pass


def test_a_process_is_refused_its_own_lock(tmp_path, no_flock):
    with claim(tmp_path / "out"):
        with pytest.raises(InputError, match="Another run"), claim(tmp_path / "out"):
            pass
        write(tmp_path / "out")


def test_runs_that_start_together_never_overlap(tmp_path, no_flock):
    inside, seen = [], []

    def run(_):
        while len(seen) < 8:
            with suppress(InputError), claim(tmp_path / "out"):
                inside.append(None)
                time.sleep(0.002)
                seen.append(len(inside))
                inside.pop()

    with ThreadPoolExecutor(3) as hosts:
        list(hosts.map(run, range(3)))
    assert set(seen) == {1}


def test_a_run_killed_on_this_host_is_not_waited_for(tmp_path, monkeypatch):
    killed_run(socket.gethostname(), tmp_path / "out")
    monkeypatch.setattr(time, "sleep", pytest.fail)
    with claim(tmp_path / "out"):
        pass
    assert not list(tmp_path.iterdir())


def test_a_run_killed_on_another_host_is_waited_for_once(tmp_path, monkeypatch):
    killed_run("node", tmp_path / "out", tmp_path / "stage")
    for file in tmp_path.iterdir():  # its clock was a day ahead
        os.utime(file, (time.time() + 86400,) * 2)
    monkeypatch.setattr(late, "LATE_SECONDS", 0.1)
    with claim(tmp_path / "out"):
        monkeypatch.setattr(time, "sleep", pytest.fail)
        with claim(tmp_path / "stage"):
            pass
    assert not list(tmp_path.iterdir())


def test_a_run_that_was_taken_for_dead_writes_no_more(tmp_path, no_flock, monkeypatch):
    monkeypatch.setattr(locks._Holder, "beat", lambda self, stop: None)  # as if suspended
    monkeypatch.setattr(late, "LATE_SECONDS", 0.1)
    with running_elsewhere(out := tmp_path / "out") as first, claim(out):
        with pytest.raises(InputError, match="taken by another run"):
            first.submit(write, out).result()
        assert not out.exists()
        write(out)
