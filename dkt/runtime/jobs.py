"""Keeping the right number of batch jobs alive, and cancelling them all at the end.

dask-jobqueue writes, submits and cancels each job. Its own clusters are not used, because they
notice neither a refused submission nor a job that ends before its workers connect.
"""

import asyncio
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
import psutil
import yaml
from distributed import Client, LocalCluster, Scheduler, Security

from dkt.core.errors import InputError
from dkt.runtime.cluster_file import PRELOAD, ClusterFile
from dkt.runtime.queues import COMMAND_SECONDS, QUEUES, NoAnswer
from dkt.runtime.workers import PLANNED_WORKERS, WANTED_CORES, WORKER_CONFIG, start_cluster

if TYPE_CHECKING:
    from dask_jobqueue.core import Job

logger = logging.getLogger(__name__)

TICK_SECONDS = 0.5
ABSENT_SECONDS = 120  # a job whose workers have left is given up, whatever the queue says
IDLE_SECONDS = 60  # an adaptive cluster keeps jobs this long after it last needed them
FALSE_STARTS = 3
MOST_MISHAPS = 20  # ticks in a row that end in an unexpected error
FAILING_SECONDS = 900  # of nothing but false starts, after which a command that has begun stops
GRACE_SECONDS = 30  # a queue may be slow to list a new job, or hold it while it is vetted
REPORT_SECONDS = 60, 900  # from one report of waiting jobs to the next, at first and at most

# A nanny listens on the network that leads to the scheduler, but its worker would on all of them.
_NANNY_PRELOAD = """
def dask_setup(nanny):
    if not nanny.worker_kwargs.get("interface"):
        nanny.worker_kwargs["host"] = nanny.worker_kwargs.get("host") or nanny.ip
"""


@dataclass
class _Tracked:
    job: "Job"
    heard: float  # when submitted, or last connected
    connected: bool = False
    state: str = "not listed"
    held: float = math.inf  # since when


class _Hopeless(InputError):
    """No job has a worker, and none can be expected to get one."""


@dataclass
class Fleet:
    """The jobs of one command."""

    file: ClusterFile
    cluster: LocalCluster
    make_job: Callable[[str], "Job"]
    jobs: dict[str, _Tracked] = field(default_factory=dict)
    started: bool = False
    _false_starts: list[tuple[float, str]] = field(default_factory=list)  # since the last true one
    _numbers: Iterator[int] = field(default_factory=itertools.count)
    _needed: float = 0.0
    _queue_read: float = 0.0
    _queue_trusted: bool = False
    _submit_after: float = 0.0
    _reported: float = -math.inf

    def tend(self) -> None:
        """Forget jobs that have ended, then submit or cancel to match the work in hand."""
        busy, tasks = self.cluster.sync(_survey, self.cluster.scheduler)
        now = time.monotonic()
        for name in self.jobs.keys() & busy.keys():
            if not self.jobs[name].connected:
                self._false_starts.clear()
            self.jobs[name] = _Tracked(self.jobs[name].job, now, connected=True)
            self.started = True
        absent = [name for name in self.jobs if name not in busy]
        silence = min((now - self.jobs[name].heard for name in absent), default=None)
        if silence is not None and now - self._queue_read >= min(60, max(2, silence / 4)):
            self._read_queue(absent, now)
            self._report_waiting(now)
            if not busy:
                self._check_hope(now)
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

    def _read_queue(self, absent: list[str], now: float) -> None:
        """Note the states of the jobs without workers, and forget those that will get none."""
        queue, self._queue_read = QUEUES[self.file.kind], now
        try:
            states, unknown = queue.states(), None
        except NoAnswer as error:
            states, unknown = {}, f"in an unknown state, because {error}"
        self._queue_trusted |= self.file.kind == "slurm" or any(
            tracked.job.job_id in states for tracked in self.jobs.values()
        )
        ended = []
        for name in absent:
            tracked, job = self.jobs[name], self.jobs[name].job.job_id
            state, silence = states.get(job, ""), now - tracked.heard
            tracked.state = state or unknown or "not listed"
            tracked.held = min(tracked.held, now) if re.fullmatch(queue.held, state) else math.inf
            failed = re.fullmatch(queue.failed, state)
            gone = not (state or unknown) and (self._queue_trusted or silence > GRACE_SECONDS)
            if failed or gone or (tracked.connected and silence > ABSENT_SECONDS):
                fate = self._explain(tracked) if failed else f"job {job} has ended"
                if not tracked.connected:
                    fate += _last_words(Path(self.file.options["log_directory"]), job)
                    self._false_starts.append((now, fate))
                    pause = 2 ** (len(self._false_starts) - FALSE_STARTS)
                    self._submit_after = now + min(300, pause)
                logger.info("The %s %s. Another takes its place.", self.file.kind, fate)
                ended.append(name)
        self.cancel(ended)

    def _report_waiting(self, now: float) -> None:
        """Give the queue's reason for a long wait; less often, the longer it lasts."""
        waiting = [tracked for tracked in self.jobs.values() if not tracked.connected]
        seconds = now - waiting[0].heard if waiting else 0
        first, most = REPORT_SECONDS
        if seconds >= first and now - self._reported >= min(most, max(first, seconds / 2)):
            self._reported = now
            count = f"{len(waiting)} of {len(self.jobs)} {self.file.kind} jobs"
            reason = self._explain(waiting[0])
            logger.warning("Still waiting for %s after %d min: %s.", count, seconds // 60, reason)

    def _check_hope(self, now: float) -> None:
        """Stop if jobs keep failing or all are held. To replace those would undo someone's hold."""
        jobs, starts = list(self.jobs.values()), self._false_starts
        if jobs and all(now - tracked.held >= GRACE_SECONDS for tracked in jobs):
            raise _Hopeless(
                f"{self.file.path}: the queue holds every job: {self._explain(jobs[0])}. Remove "
                "the cause, and run the command again; finished work is kept."
            )
        patience = FAILING_SECONDS if self.started else 0
        if len(starts) >= FALSE_STARTS and starts[0][0] + patience <= starts[-1][0] == now:
            raise _Hopeless(
                f"{self.file.path}: {len(starts)} jobs failed before a worker connected: "
                f"{starts[-1][1]}. Any logs are in {self.file.options['log_directory']}. Check the "
                "queue's limits, that compute nodes see this Python and the output's folder, and "
                "that they can reach this machine (option 'interface')."
            )

    def _explain(self, tracked: _Tracked) -> str:
        job = tracked.job.job_id
        return f"job {job} is {QUEUES[self.file.kind].explain(job, tracked.state)}"


@contextmanager
def job_cluster(file: ClusterFile, shared: Path) -> Iterator[Client]:
    """Start a scheduler here and workers in jobs, over TLS. Yield when the first has connected.

    The keys live in a private folder under `shared`, which the jobs must see.
    """
    options = dict(file.scheduler_options)
    if not {"host", "interface"} & options.keys():
        # Left to itself, Dask listens everywhere and finds its address by routing to a public one.
        interface = file.options.get("interface")
        options |= {"interface": interface} if interface else {"host": _own_address(file)}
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
        client.set_metadata(PLANNED_WORKERS, file.resources.workers)
        address = cluster.scheduler.contact_address or cluster.scheduler_address
        fleet = Fleet(file, cluster, lambda name: file.job(name, address, config))
        stack.enter_context(_tended(fleet, client.close))
        yield client


def _own_address(file: ClusterFile) -> str:
    """Return the address of this machine's name, or its only other one if that is loopback.

    Debian and Ubuntu give a machine's name the address 127.0.1.1, which no other can reach.
    """
    with suppress(OSError):
        if not (address := socket.gethostbyname(socket.gethostname())).startswith("127."):
            return address
    is_up = {name: stats.isup for name, stats in psutil.net_if_stats().items()}
    others = {
        name: each.address
        for name, addresses in psutil.net_if_addrs().items()
        for each in addresses
        if is_up.get(name) and each.family == socket.AF_INET and not each.address.startswith("127.")
    }
    if len(others) == 1:
        return others.popitem()[1]
    if others:
        logger.warning(
            "This machine's name has no address that others can reach. Unless the jobs run here, "
            "set 'interface' in %s to one of %s.",
            file.path,
            ", ".join(others),
        )
    return "127.0.0.1"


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
            if isinstance(error, _Hopeless) or not (fleet.jobs or fleet.started):
                raise
            logger.warning("%s Trying again in a minute.", error)
        except Exception:
            if (mishaps := mishaps + 1) >= MOST_MISHAPS:
                raise
        if fleet.started:
            ready.set()
        stop.wait(TICK_SECONDS)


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


def _last_words(folder: Path, job: str) -> str:
    """Return a clause that quotes the first error in a job's log, or else its last line."""
    with suppress(OSError):
        for log in sorted(folder.glob(f"*[!0-9]{job}")) + sorted(folder.glob(f"*-{job}.*")):
            if lines := log.read_text(errors="replace").strip().splitlines():
                errors = [line for line in lines if re.match(r"[\w.]*Error: ", line)]
                return f", and its log says: {[*errors, lines[-1]][0][:300].strip(' .')}"
    return ""


def _write_config(folder: Path, security: Security) -> Path:
    tls = security.get_tls_config_for_role("worker")
    keys = {"ca-file": tls["ca_file"], "worker.cert": tls["cert"], "worker.key": tls["key"]}
    settings = WORKER_CONFIG | {"distributed.comm.require-encryption": True}
    (folder / PRELOAD).write_text(_NANNY_PRELOAD)
    for name, text in keys.items():
        (folder / name).write_text(text)
        settings[f"distributed.comm.tls.{name}"] = str(folder / name)
    config: dict[str, object] = {}
    dask.config.set(settings, config=config)
    (folder / "dask.yaml").write_text(yaml.safe_dump(config))
    return folder / "dask.yaml"
