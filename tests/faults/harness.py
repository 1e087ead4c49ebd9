"""Runs a real command, holds its workers in the middle of a stage, and records what it commits."""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

import psutil

REPOSITORY = Path(__file__).parents[2]
DKT = (sys.executable, "-c", "import dkt.cli; dkt.cli.main()")
PATIENCE_SECONDS = 600


def wait_until(condition, what):
    """Return the first true value of `condition`."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return value


def kill(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Run:
    """A command that runs in the folder `root`.

    Once `after` parts whose paths match `stage` are committed, workers are held at the next file
    that they open under `root` or `inputs`, until `release`. A worker that opens `poison` dies.

    With a `site`, it runs on the login host there, and each process sees late what others write
    under `root`. Workers cannot import torch unless they are given it.
    """

    def __init__(
        self,
        command,
        root,
        *,
        inputs=None,
        stage=None,
        after=1,
        poison=None,
        site=None,
        torch=False,
    ):
        self.root = root
        self.control = Path(tempfile.mkdtemp(prefix="control-", dir=root.parent))
        for kind in ("commits", "held", "strays", "started", "staged"):
            (self.control / kind).mkdir()
        data = [f"{folder}/" for folder in (root, inputs) if folder]
        watch = {"root": str(root), "data": data, "stage": stage, "poison": poison}
        hosts = r"127\.0\.0\.1|::1|localhost" + (r"|10\.77\.0\.\d+" if site else "")
        watch |= {"hosts": hosts, "late": bool(site), "torch": torch, "after": after}
        cache = site.scratch / self.control.name if site else self.control / "cache"
        # An earlier test's Dask cluster leaves its malloc settings in this process's environment.
        clean = {name: text for name, text in os.environ.items() if not name.startswith("MALLOC_")}
        self.environment = clean | {
            "PYTHONPATH": os.pathsep.join([str(Path(__file__).parent / "hooks"), str(REPOSITORY)]),
            "FAULTS_CONTROL": str(self.control),
            "DKT_CACHE": str(cache),  # so that no run borrows from another
            "FAULTS_WATCH": json.dumps(watch),
        }
        self.process = psutil.Popen(
            [str(word) for word in (site.on_login(*command) if site else command)],
            cwd=root,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            process_group=0,
        )
        self._lines = {"stdout": [], "stderr": []}
        self._readers = [
            threading.Thread(target=lines.extend, args=[getattr(self.process, name)], daemon=True)
            for name, lines in self._lines.items()
        ]
        for reader in self._readers:
            reader.start()

    def __enter__(self):
        return self

    def __exit__(self, *failure):
        self.release()
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, 9)
        self.process.wait()

    @property
    def stdout(self):
        return "".join(self._lines["stdout"])

    @property
    def stderr(self):
        return "".join(self._lines["stderr"])

    @property
    def commits(self):
        """The parts committed so far, in order, relative to the root."""
        return [text for _, text in self._notes("commits")]

    @property
    def processes(self):
        """The living Python processes of the command, on every host."""
        found = []
        for pid, _ in self._notes("started"):
            with suppress(psutil.NoSuchProcess):
                found.append(psutil.Process(pid))
        return list(filter(is_alive, found))

    def until(self, condition, what):
        """Wait for something that has to happen while the command runs."""

        def check():
            assert self.process.poll() is None, f"ended before {what}:\n{self.stderr}"
            return condition()

        return wait_until(check, what)

    def held(self, count=1):
        """Return the workers that are held in the middle of a task, once there are `count`."""

        def pids():
            return {pid for pid, _ in self._notes("held")}

        self.until(lambda: len(pids()) >= count, "a worker was held")
        return [psutil.Process(pid) for pid in sorted(pids()) if psutil.pid_exists(pid)]

    def release(self):
        (self.control / "released").touch()

    def finish(self, status=0):
        """Wait for the command to end tidily, with `status`."""
        actual = self.process.wait(PATIENCE_SECONDS)
        for reader in self._readers:
            reader.join(PATIENCE_SECONDS)
        assert actual == status, f"status {actual}\n{self.stderr}"
        assert status < 0 or "Traceback" not in self.stderr, self.stderr
        assert not self._notes("strays")
        return self

    def _notes(self, kind):
        names = sorted(path.name.split(" ") for path in (self.control / kind).iterdir())
        return [(int(pid), unquote(text)) for _, pid, text in names]


def complete(command, root, status=0, **options):
    with Run(command, root, **options) as run:
        return run.finish(status)
