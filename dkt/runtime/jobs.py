"""Keeping the right number of batch jobs alive, and cancelling them all at the end.

dask-jobqueue writes, submits and cancels each job. Its own clusters are not used, because they
notice neither a refused submission nor a job that ends before its workers connect.
"""

import asyncio
import getpass
import itertools
import logging
import math
import re
import shlex
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import dask.config
import yaml
from distributed import Client, LocalCluster, Scheduler, Security

from dkt.core.errors import InputError
from dkt.runtime.cluster_file import ClusterFile
from dkt.runtime.workers import WANTED_CORES, WORKER_CONFIG, start_cluster

if TYPE_CHECKING:
    from dask_jobqueue.core import Job

logger = logging.getLogger(__name__)

QUEUE_COMMANDS = {
    "slurm": "squeue --all --noheader --format=%i --user={user}",
    "pbs": "qstat -u {user}",
    "sge": "qstat -u {user}",
    "lsf": "bjobs -u {user}",
    "htcondor": "condor_q -nobatch {user}",
    "moab": "showq -u {user}",
    "oar": "oarstat -u {user}",
}

TICK_SECONDS = 0.5
ABSENT_SECONDS = 120  # a job whose workers have left is given up, whatever the queue says
IDLE_SECONDS = 60  # an adaptive cluster keeps jobs this long after it last needed them
FALSE_STARTS = 3
MOST_MISHAPS = 20  # ticks in a row that end in an unexpected error
COMMAND_SECONDS = 60  # for the queue to answer


@dataclass
class _Tracked:
    job: "Job"
    heard: float  # when submitted, or last connected
    connected: bool = False


@dataclass
class Fleet:
    """The jobs of one command."""

    file: ClusterFile
    cluster: LocalCluster
    make_job: Callable[[str], "Job"]
    jobs: dict[str, _Tracked] = field(default_factory=dict)
    false_starts: int = 0
    _numbers: Iterator[int] = field(default_factory=itertools.count)
    _needed: float = 0.0
    _queue_read: float = 0.0
    _queue_trusted: bool = False
    _submit_after: float = 0.0

    def tend(self) -> None:
        """Forget jobs that have ended, then submit or cancel to match the work in hand."""
        busy, tasks = self.cluster.sync(_survey, self.cluster.scheduler)
        now = time.monotonic()
        for name in self.jobs.keys() & busy.keys():
            self.jobs[name].heard, self.jobs[name].connected = now, True
            self.false_starts = 0
        self._forget_ended([name for name in self.jobs if name not in busy])
        fewest, most = self.file.jobs
        wanted = min(most, max(fewest, math.ceil(tasks / self.file.options["cores"])))
        if wanted >= len(self.jobs):
            self._needed = now
        elif now - self._needed > IDLE_SECONDS:
            idle = sorted((name for name in self.jobs if not busy.get(name)), key=busy.__contains__)
            self.cancel(idle[: len(self.jobs) - wanted])
        if now >= self._submit_after:
            for _ in range(min(wanted - len(self.jobs), 10)):
                self._submit()

    def cancel(self, names: list[str]) -> None:
        """Cancel jobs with one command, which a second Ctrl-C does not reach."""
        if jobs := [self.jobs.pop(name).job for name in names]:
            command = [*shlex.split(jobs[0].cancel_command), *(job.job_id for job in jobs)]
            try:
                subprocess.run(
                    command, capture_output=True, start_new_session=True, timeout=COMMAND_SECONDS
                )
            except (OSError, subprocess.TimeoutExpired):
                logger.warning("Jobs could not be cancelled. Run: %s", shlex.join(command))

    def _submit(self) -> None:
        name = f"job{next(self._numbers)}"
        job = self.make_job(name)
        try:
            asyncio.run(asyncio.wait_for(job.start(), COMMAND_SECONDS))
        except (RuntimeError, ValueError, OSError) as error:
            self._submit_after = time.monotonic() + 60
            reason = " ".join(str(error).split("stderr:")[-1].split()) or "no answer"
            raise InputError(
                f"{self.file.path}: the queue did not take a job: {reason}. "
                "Check the file against your cluster's queues and limits."
            ) from error
        self.jobs[name] = _Tracked(job, time.monotonic())

    def _forget_ended(self, absent: list[str]) -> None:
        """Look for the jobs without workers in the queue; less often, the longer they wait."""
        now = time.monotonic()
        silence = min((now - self.jobs[name].heard for name in absent), default=None)
        if silence is None or now - self._queue_read < min(60, max(2, silence / 4)):
            return
        self._queue_read = now
        listed = _queued_ids(self.file.kind)
        # Sites alter what their queues print. Absence only counts once a job has been seen there.
        self._queue_trusted |= self.file.kind == "slurm" or any(
            tracked.job.job_id in (listed or ()) for tracked in self.jobs.values()
        )
        for name in absent:
            tracked = self.jobs[name]
            ended = self._queue_trusted and listed is not None and tracked.job.job_id not in listed
            if ended or (tracked.connected and now - tracked.heard > ABSENT_SECONDS):
                logger.info("Job %s has ended; another takes its place.", tracked.job.job_id)
                self.cancel([name])
                if not tracked.connected:
                    self.false_starts += 1
                    self._submit_after = now + min(300, 2 ** (self.false_starts - FALSE_STARTS))


@contextmanager
def job_cluster(file: ClusterFile, shared: Path) -> Iterator[Client]:
    """Start a scheduler here and workers in jobs, over TLS. Yield when the first has connected.

    The keys live in a private folder under `shared`, which the jobs must see.
    """
    options = dict(file.scheduler_options)
    if not {"host", "interface"} & options.keys():
        # Left to itself, Dask listens everywhere and finds its address by routing to a public one.
        interface = file.options.get("interface")
        options |= {"interface": interface} if interface else {"host": socket.gethostname()}
    with dask.config.set(WORKER_CONFIG), ExitStack() as stack:
        try:
            folder = stack.enter_context(
                tempfile.TemporaryDirectory(prefix=".dkt-keys-", dir=file.shared or shared)
            )
            cluster = stack.enter_context(start_cluster(options, n_workers=0))
        except (RuntimeError, ValueError, TypeError, OSError) as error:
            raise InputError(
                f"{file.path}: the scheduler cannot start: {error}. "
                "Check interface, scheduler-options and shared-temp-directory."
            ) from error
        config = _write_config(Path(folder).absolute(), cluster.security)
        client = stack.enter_context(Client(cluster))
        address = cluster.scheduler.contact_address or cluster.scheduler_address
        fleet = Fleet(file, cluster, lambda name: file.job(name, address, config))
        stack.enter_context(_tended(fleet, client.close))
        yield client


@contextmanager
def _tended(fleet: Fleet, abandon: Callable[[], object]) -> Iterator[None]:
    """Tend `fleet` from a thread, where no signal can come between a job and its record.

    If that fails for good, `abandon` stops the body from waiting for workers that will never come.
    """
    ready, stop = threading.Event(), threading.Event()
    failures: list[Exception] = []

    def tend() -> None:
        try:
            _keep_up(fleet, ready, stop)
        except Exception as error:
            failures.append(error)
            if ready.is_set():
                abandon()
        finally:
            ready.set()
            fleet.cancel(list(fleet.jobs))

    thread = threading.Thread(target=tend, name="dkt-jobs")
    logger.info("Waiting for the first %s job to start.", fleet.file.kind)
    thread.start()
    try:
        ready.wait()
        if not failures:
            yield
    except Exception:
        if not failures:
            raise
    finally:
        stop.set()
        thread.join()
    for error in failures:
        if isinstance(error, InputError):
            raise error
        raise InputError(
            f"{fleet.file.path}: the jobs cannot be kept up ({error!r}). "
            "Run the command again; finished work is kept."
        ) from error


def _keep_up(fleet: Fleet, ready: threading.Event, stop: threading.Event) -> None:
    """Tend `fleet` until told to `stop`, and say when the first worker is `ready`."""
    mishaps = 0
    while not stop.is_set():
        try:
            fleet.tend()
            mishaps = 0
        except InputError as error:
            if not (fleet.jobs or ready.is_set()):
                raise
            logger.warning("%s Trying again in a minute.", error)
        except Exception:
            if (mishaps := mishaps + 1) >= MOST_MISHAPS:
                raise
        if any(tracked.connected for tracked in fleet.jobs.values()):
            ready.set()
        elif fleet.false_starts >= FALSE_STARTS and not ready.is_set():
            raise _never_connected(fleet.file)
        stop.wait(TICK_SECONDS)


def _never_connected(file: ClusterFile) -> InputError:
    return InputError(
        f"{file.path}: {FALSE_STARTS} jobs ended before a worker connected. Their logs are in "
        f"{file.options['log_directory']}. Check that compute nodes see this Python and the "
        "output's folder, and that they can reach this machine (option 'interface')."
    )


async def _survey(scheduler: Scheduler) -> tuple[dict[str, bool], int]:
    """Return whether each connected job is busy, and the unfinished tasks or cores wanted."""
    busy: dict[str, bool] = {}
    for worker in scheduler.workers.values():
        job = str(worker.name).partition("-")[0]
        busy[job] = busy.get(job, False) or bool(worker.processing or worker.has_what)
    unfinished = ("waiting", "queued", "no-worker", "processing")
    counts = (item for group in scheduler.task_groups.values() for item in group.states.items())
    tasks = sum(count for state, count in counts if state in unfinished)
    return busy, max(tasks, scheduler.get_metadata([WANTED_CORES], 0))


def _queued_ids(kind: str) -> set[str] | None:
    """Return the ids of the user's jobs in the queue, or None if the queue does not answer."""
    command = [word.format(user=getpass.getuser()) for word in QUEUE_COMMANDS[kind].split()]
    with suppress(OSError, subprocess.SubprocessError):
        listing = subprocess.run(
            command, capture_output=True, text=True, check=True, timeout=COMMAND_SECONDS
        )
        return set(re.findall(r"^\s*(\d+(?:\.\d+\b(?!\.))?)", listing.stdout, re.MULTILINE))
    return None


def _write_config(folder: Path, security: Security) -> Path:
    tls = security.get_tls_config_for_role("worker")
    keys = {"ca-file": tls["ca_file"], "worker.cert": tls["cert"], "worker.key": tls["key"]}
    settings = WORKER_CONFIG | {"distributed.comm.require-encryption": True}
    for name, text in keys.items():
        (folder / name).write_text(text)
        settings[f"distributed.comm.tls.{name}"] = str(folder / name)
    config: dict[str, object] = {}
    dask.config.set(settings, config=config)
    (folder / "dask.yaml").write_text(yaml.safe_dump(config))
    return folder / "dask.yaml"
