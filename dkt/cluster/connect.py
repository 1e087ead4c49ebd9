"""Running a command where the user asked: here, in batch jobs, or on a running cluster."""

import getpass
import logging
import signal
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from distributed import Client, KilledWorker
from distributed.utils import silence_logging_cmgr

from dkt.cluster.cluster_file import read_cluster_file
from dkt.cluster.dashboard import PAGE, add_page
from dkt.cluster.jobs import job_cluster
from dkt.cluster.local import local_cluster, local_resources
from dkt.cluster.outputs import claim
from dkt.cluster.plans import dry_run
from dkt.cluster.preflight import check_newcomers, check_workers, single_threaded
from dkt.cluster.workers import Resources, cluster_resources, memory_bytes
from dkt.errors import InputError

logger = logging.getLogger(__name__)

CONNECT_SECONDS = 15


@dataclass(frozen=True)
class Placement:
    """Where work runs. The fields are the command-line options of the same names."""

    workers: int | None = None
    worker_memory: str | None = None
    cluster: Path | None = None
    scheduler: str | None = None
    dry_run: bool = False

    def __post_init__(self) -> None:
        local = "--workers" if self.workers else "--worker-memory" if self.worker_memory else None
        given = [local, self.cluster and "--cluster", self.scheduler and "--scheduler"]
        if len(names := [name for name in given if name]) > 1:
            raise InputError(f"{' and '.join(names)} each say where the work runs. Give only one.")

    @property
    def local(self) -> Resources:
        """The workers of a cluster on this machine."""
        memory = memory_bytes("--worker-memory", self.worker_memory) if self.worker_memory else None
        return local_resources(self.workers, memory)


@contextmanager
def connect(placement: Placement, inputs: Sequence[Path], output: Path | None) -> Iterator[None]:
    """Lock `output`, and make a client current whose workers see it and the `inputs`."""
    with ExitStack() as stack:
        stack.enter_context(silence_logging_cmgr(logging.CRITICAL))
        if placement.dry_run:
            stack.enter_context(dry_run(_planned(placement)))
            yield
            return
        stack.enter_context(_exit_on_signals())
        file = read_cluster_file(placement.cluster) if placement.cluster else None
        lock = stack.enter_context(claim(output)) if output else None
        if file:
            client = stack.enter_context(job_cluster(file, lock.parent if lock else Path.cwd()))
            check_workers(client, inputs, lock)
            check_newcomers(client, inputs, lock)
        elif placement.scheduler:
            client = stack.enter_context(_join(placement.scheduler))
            stack.enter_context(_losses_explained(client))
            check_workers(client, inputs, lock)
            stack.enter_context(single_threaded(client))
        else:
            size = placement.local
            client = stack.enter_context(local_cluster(size.workers, memory=size.memory))
        _announce_dashboard(client, ours=not placement.scheduler)
        with _losses_explained(client):
            yield


def _planned(placement: Placement) -> Resources:
    if placement.cluster:
        return read_cluster_file(placement.cluster).resources
    if placement.scheduler:
        with _join(placement.scheduler):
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
    try:
        add_page(client)
    except ImportError as error:
        logger.warning("The dashboard has no dkt page, because on the scheduler: %s", error)
        return
    link = urlsplit(client.dashboard_link)
    if not ours:
        logger.info("Dashboard: %s://%s/%s", link.scheme, link.netloc, PAGE)
        return
    server = client.cluster.scheduler.http_server
    address = f"{server.address}:{server.port}"
    logger.info("Dashboard: http://%s/%s", address, PAGE)
    login = f"{getpass.getuser()}@{socket.gethostname()}"
    logger.info("From another machine, first run: ssh -N -L %s:%s %s", server.port, address, login)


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


def _answers(client: Client) -> bool:
    with suppress(OSError):
        client.nthreads()
        return True
    return False


@contextmanager
def _exit_on_signals() -> Iterator[None]:
    """Unwind on SIGTERM and SIGHUP as on Ctrl-C, so that jobs are cancelled and locks released."""

    def leave(number: int, frame: object) -> None:
        raise SystemExit(128 + number)

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) == signal.SIG_DFL:  # nohup ignores SIGHUP
                    stack.callback(signal.signal, number, signal.signal(number, leave))
        yield
