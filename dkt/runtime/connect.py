"""Running a command where the user asked: here, in batch jobs, or on a running cluster."""

import getpass
import logging
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from urllib.parse import urlsplit

from distributed import Client, KilledWorker, Worker, WorkerPlugin
from distributed.comm import CommClosedError
from distributed.utils import silence_logging_cmgr

from dkt.core.errors import InputError, counting_left_out
from dkt.io.output import claim
from dkt.runtime.cluster_file import read_cluster_file
from dkt.runtime.guard import ENDING_SIGNALS, leave
from dkt.runtime.jobs import job_cluster
from dkt.runtime.plan import Result, Step, check_resources, plan_table
from dkt.runtime.threads import limited_libraries
from dkt.runtime.workers import (
    Resources,
    Standby,
    cluster_resources,
    live_workers,
    local_cluster,
    local_resources,
    memory_bytes,
    standby,
)

logger = logging.getLogger(__name__)

CONNECT_SECONDS = 15


@dataclass(frozen=True)
class Placement:
    """Where work runs, by the command-line options, and the `inputs` that workers must see.

    `tally` holds any count of left-out pictures that began before the step was made.
    """

    workers: int | None = None
    worker_memory: str | None = None
    cluster: Path | None = None
    scheduler: str | None = None
    dry_run: bool = False
    inputs: Sequence[Path] = ()
    tally: ExitStack = field(default_factory=ExitStack)

    def __post_init__(self) -> None:
        local = "--workers" if self.workers else "--worker-memory" if self.worker_memory else None
        given = [local, self.cluster and "--cluster", self.scheduler and "--scheduler"]
        if len(names := [name for name in given if name]) > 1:
            raise InputError(f"{' and '.join(names)} each say where the work runs. Give only one.")

    def run(self, step: Step[Result], show: Callable[[Result], object]) -> None:
        """Print a step's plan, or else run it and `show` its result."""
        logging.getLogger("asyncio").addFilter(_is_news)
        with self.tally, counting_left_out(), silence_logging_cmgr(logging.CRITICAL):
            available = _planned(self)
            plans = step.plan(available)
            if self.dry_run:
                print(plan_table(step.out, plans, available))
            check_resources(step.out, plans, available)
            if self.dry_run:
                return
            del plans  # their estimates may hold every path of a set
            with _connect(self, step.out):
                result = step.run()
        show(result)

    @property
    def has_spare_cores(self) -> bool:
        """Whether the work is left to this process, on a machine that could run another."""
        named = self.workers or self.worker_memory or self.cluster or self.scheduler
        return not (named or self.dry_run) and self.local.workers > 1

    @property
    def local(self) -> Resources:
        """The workers of a cluster on this machine."""
        memory = memory_bytes("--worker-memory", self.worker_memory) if self.worker_memory else None
        return local_resources(self.workers, memory)


@contextmanager
def _connect(placement: Placement, output: Path) -> Iterator[None]:
    """Lock `output`, and make a client current whose workers see it and the inputs.

    Where the user named no place, a local cluster is only put on standby.
    """
    inputs = placement.inputs
    with ExitStack() as stack:
        stack.enter_context(_exit_on_signals())
        file = read_cluster_file(placement.cluster) if placement.cluster else None
        lock = stack.enter_context(claim(output))

        def use(client: Client) -> None:
            _announce_dashboard(client, ours=not placement.scheduler)
            stack.enter_context(_losses_explained(client))

        def start_here() -> None:
            size = placement.local
            use(stack.enter_context(local_cluster(size.workers, memory=size.memory)))

        if file:
            client = stack.enter_context(job_cluster(file, lock.parent))
            check_workers(client, inputs, lock)
            check_newcomers(client, inputs, lock)
            use(client)
        elif placement.scheduler:
            client = stack.enter_context(_join(placement.scheduler))
            stack.enter_context(_losses_explained(client))
            check_workers(client, inputs, lock)
            stack.enter_context(single_threaded(client))
            use(client)
        elif placement.workers or placement.worker_memory:
            start_here()
        else:
            stack.callback(standby.reset, standby.set(Standby(placement.local, start_here)))
        yield


def _planned(placement: Placement) -> Resources:
    if placement.cluster:
        return read_cluster_file(placement.cluster).resources
    if placement.scheduler:
        with _join(placement.scheduler) as client, _losses_explained(client):
            return cluster_resources()
    return placement.local


def _join(scheduler: str) -> Client:
    where = "scheduler_file" if Path(scheduler).is_file() else "address"
    try:
        return Client(**{where: scheduler}, timeout=CONNECT_SECONDS)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise InputError(
            f"--scheduler {scheduler}: cannot connect ({error}). Give the address that "
            "'dask scheduler' printed, such as tcp://node1:8786, or its scheduler file."
        ) from error


def _announce_dashboard(client: Client, *, ours: bool) -> None:
    from dkt.runtime.dashboard import PAGE, Gate, add_page  # Bokeh takes half a second to import

    try:
        add_page(client)
    except ImportError as error:
        logger.warning("The dashboard has no dkt page, because on the scheduler: %s", error)
        return
    if not ours:
        link = urlsplit(client.dashboard_link)
        logger.info("Dashboard: %s://%s/%s", link.scheme, link.netloc, PAGE)
        return
    gate = client.cluster.scheduler.plugins[Gate.name]
    logger.info("Dashboard: %s", gate.link)
    tunnel = f"{gate.server.port}:{gate.address} {getpass.getuser()}@{socket.gethostname()}"
    logger.info("From another machine, first run: ssh -N -L %s", tunnel)


@contextmanager
def _losses_explained(client: Client) -> Iterator[None]:
    remedy = "Run the command again; finished work is kept."
    try:
        yield
    except KilledWorker as error:
        raise InputError(f"Workers keep dying, perhaps for lack of memory. {remedy}") from error
    except Exception as error:
        if client.status == "running" and _answers(client):
            raise
        raise InputError(f"The connection to the scheduler was lost. {remedy}") from error


def _is_news(record: logging.LogRecord) -> bool:
    """When workers end together, Dask leaves their broken connections for asyncio to report."""
    return not (record.exc_info and isinstance(record.exc_info[1], CommClosedError))


def _answers(client: Client) -> bool:
    with suppress(OSError):
        client.nthreads()
        return True
    return False


@contextmanager
def _exit_on_signals() -> Iterator[None]:
    """Unwind on SIGTERM and SIGHUP as on Ctrl-C."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in ENDING_SIGNALS:
                if signal.getsignal(number) == signal.SIG_DFL:  # nohup ignores SIGHUP
                    stack.callback(signal.signal, number, signal.signal(number, leave))
        yield


def check_workers(client: Client, inputs: Sequence[Path], lock: Path | None) -> None:
    """Refuse workers that have another dkt, or do not see the `inputs` or the output's `lock`."""
    live_workers(client)
    for address, fault in client.run(_inspector(inputs, lock), on_error="ignore").items():
        if fault:
            raise InputError(f"The worker at {address} {fault}")


def check_newcomers(client: Client, inputs: Sequence[Path], lock: Path | None) -> None:
    """Make later workers with such a fault stop, and say why in their log, before taking tasks."""
    client.register_plugin(_Check(_inspector(inputs, lock)), name="dkt-check")


@contextmanager
def single_threaded(client: Client) -> Iterator[None]:
    """Keep the numerical libraries of present and later workers to one thread a task."""
    name = f"dkt-threads-{client.id}"
    client.register_plugin(_SingleThreaded(), name=name)
    try:
        yield
    finally:
        if client.status == "running":
            with suppress(OSError, KeyError):
                client.unregister_worker_plugin(name)


def _inspector(inputs: Sequence[Path], lock: Path | None) -> Callable[[], str | None]:
    """Return a function that names a worker's fault. As a closure, it runs there without dkt."""
    version = metadata.version("dkt")
    paths = [path.absolute() for path in inputs if path.exists()]

    def inspect() -> str | None:
        try:
            theirs = f"dkt {metadata.version('dkt')}"
        except metadata.PackageNotFoundError:
            theirs = "no dkt"
        if theirs != f"dkt {version}":
            return f"has {theirs}, but this is dkt {version}. Install the same version on both."
        from dkt.io.late import arrives

        remedy = "Put it on a file system that all machines share, under the same path."
        for path in paths:
            if not (arrives(path) and os.access(path, os.R_OK)):
                return f"cannot read {path}. {remedy}"
        if lock and not (arrives(lock) and os.access(lock.parent, os.W_OK)):
            return f"cannot write to the output's folder, {lock.parent}. {remedy}"
        return None

    return inspect


class _Check(WorkerPlugin):
    def __init__(self, inspect: Callable[[], str | None]) -> None:
        self.inspect = inspect

    def setup(self, worker: Worker) -> None:
        if fault := self.inspect():
            raise InputError(f"The worker at {worker.address} {fault}")


class _SingleThreaded(WorkerPlugin):
    def setup(self, worker: Worker) -> None:
        self.limits = ExitStack()
        self.limits.enter_context(limited_libraries())

    def teardown(self, worker: Worker) -> None:
        self.limits.close()
