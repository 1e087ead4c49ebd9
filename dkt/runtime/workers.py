"""Workers: the settings that they need, starting them here, and noticing their loss."""

import logging
import math
import signal
import time
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from multiprocessing import resource_tracker
from typing import Any

import dask
from dask.system import CPU_COUNT
from dask.utils import format_bytes, parse_bytes
from distributed import Client, Future, LocalCluster, Scheduler, SchedulerPlugin, get_worker
from distributed.system import MEMORY_LIMIT

from dkt.core.errors import InputError

logger = logging.getLogger(__name__)

POLL_SECONDS = 1.0
HEARTBEAT_SECONDS = 3.0
PLANNED_WORKERS = "dkt-planned-workers"  # a key of the scheduler's metadata
WANTED_CORES = "dkt-wanted-cores"  # a key of the scheduler's metadata
WORKER_BYTES = 300 * 2**20  # a worker with dkt's libraries loaded, before any data
START_SECONDS = 10.0  # the most that it costs to start a local cluster and warm its workers
LONG_SECONDS = 60.0  # longer work always gets workers, and with them a dashboard


class WorkerLost(Exception):
    """A worker left while tasks were pinned to it. `Stage.step` then starts the step again."""


@dataclass(frozen=True)
class Resources:
    """A number of workers, with the threads and the bytes of memory that each one has."""

    workers: int
    threads: int
    memory: int


@dataclass(frozen=True)
class Standby:
    """A local cluster of the given `size`, which `start` makes current once work repays that."""

    size: Resources
    start: Callable[[], object]

    def repays(self, here: float, processor: float) -> bool:
        """Whether work of so many seconds `here`, and of `processor` time, should have workers."""
        return here > min(LONG_SECONDS, START_SECONDS + processor / self.size.workers)


standby: ContextVar[Standby | None] = ContextVar("standby", default=None)


def memory_bytes(option: str, size: object) -> int:
    """Return the bytes in a user's memory `size`, which must be enough for a worker."""
    try:
        if (count := parse_bytes(str(size))) >= WORKER_BYTES:
            return count
    except (ValueError, OverflowError):
        pass
    raise InputError(
        f"{option} is {size}, but must be a size with a unit, such as 4GB, and at least "
        f"{format_bytes(WORKER_BYTES)}"
    )


def current_client() -> Client | None:
    """Return the current Dask client; None if there is none, or inside a task."""
    with suppress(ValueError):
        get_worker()
        return None
    try:
        return Client.current()
    except ValueError:
        return None


def client_for(seconds: float = math.inf) -> Client | None:
    """Return the current client, for work that takes `seconds` on the one core it has without.

    A cluster on standby is started if it would save more than it costs, and by default.
    """
    if (ready := standby.get()) and ready.repays(seconds, seconds):
        standby.set(None)
        ready.start()
    return current_client()


def live_workers(client: Client) -> dict[str, dict[str, Any]]:
    """Return Dask's description of each worker by address, waiting until there is one."""
    announced = False
    while not (workers := _running(client)):
        if not announced:
            logger.warning("Waiting for a worker.")
            announced = True
        time.sleep(POLL_SECONDS / 5)
    return workers


def cluster_resources() -> Resources:
    """Return what the current cluster offers, going by its smallest worker, or this process."""
    if ready := standby.get():
        return ready.size
    if (client := current_client()) is None:
        return Resources(1, 1, MEMORY_LIMIT)
    workers = live_workers(client).values()
    return Resources(
        len(workers),
        min(worker["nthreads"] for worker in workers),
        min(worker["memory_limit"] or MEMORY_LIMIT for worker in workers),
    )


@contextmanager
def wanting(workers: int) -> Iterator[None]:
    """Ask an elastic cluster for `workers`, where work makes only a task for each that it has."""
    if (client := client_for()) is None:
        yield
        return
    client.set_metadata(WANTED_CORES, workers * cluster_resources().threads)
    try:
        yield
    finally:
        if client.status == "running":
            client.set_metadata(WANTED_CORES, 0)


def planned_workers() -> int:
    """Return how many workers there are once all the batch jobs that were asked for run."""
    client = current_client()
    return max(
        cluster_resources().workers, client.get_metadata(PLANNED_WORKERS, 0) if client else 0
    )


def gather_pinned(client: Client, futures: Sequence[Future], workers: Collection[str]) -> list[Any]:
    """Return the results of `futures`, whose tasks are pinned to the addresses in `workers`.

    Dask would wait for ever on a worker that has gone. This cancels the tasks and raises
    `WorkerLost` instead.
    """
    with ThreadPoolExecutor(1) as pool:
        results = pool.submit(client.gather, futures)
        try:
            while not wait([results], timeout=POLL_SECONDS).done:
                if lost := set(workers) - set(_running(client)):
                    raise WorkerLost(", ".join(sorted(lost)))
            return results.result()
        except BaseException:
            client.cancel(futures)
            raise


def _running(client: Client) -> dict[str, dict[str, Any]]:
    workers = client.scheduler_info(n_workers=-1)["workers"]
    return {
        address: worker
        for address, worker in sorted(workers.items())
        if worker["status"] in ("running", "paused")
    }


DASHBOARD_ADDRESS = "127.0.0.1:8787"
SMALLEST_WORKER_BYTES = 2 * 2**30  # the default cluster has fewer workers rather than smaller ones

WORKER_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "NUMBA_NUM_THREADS": "1",
    "OPENCV_FOR_THREADS_NUM": "1",
    # Dask's own threshold, 64 KiB, hands each large array back to the system, and the page faults
    # of getting it again make reads three times slower.
    "MALLOC_TRIM_THRESHOLD_": str(256 * 2**20),
    "MALLOC_MMAP_THRESHOLD_": str(256 * 2**20),
}

WORKER_CONFIG: dict[str, Any] = {
    "distributed.nanny.pre-spawn-environ": WORKER_ENVIRONMENT | {"PYTHONHASHSEED": "6640"},
    # Stages size their blocks to fit, and their memory is not Dask's to spill. A worker that
    # paused for it would never go on.
    "distributed.worker.memory.target": False,
    "distributed.worker.memory.spill": False,
    "distributed.worker.memory.pause": False,
    "distributed.worker.profile.enabled": False,
    "distributed.worker.http.routes": [],  # they have no login
    # At Dask's own intervals, an idle cluster of two workers takes 8% of a core.
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "5s",
    "distributed.worker.memory.monitor-interval": "250ms",
}


def local_resources(workers: int | None = None, memory: int | None = None) -> Resources:
    """Share this machine, or this batch job's part of it, among single-threaded workers."""
    workers = workers or max(1, min(CPU_COUNT, MEMORY_LIMIT // (memory or SMALLEST_WORKER_BYTES)))
    if workers * WORKER_BYTES > MEMORY_LIMIT:
        raise InputError(
            f"--workers {workers}: this machine's {format_bytes(MEMORY_LIMIT)} of memory holds "
            f"{MEMORY_LIMIT // WORKER_BYTES} workers at most. It has {CPU_COUNT} cores."
        )
    return Resources(workers, 1, min(memory, MEMORY_LIMIT) if memory else MEMORY_LIMIT // workers)


@contextmanager
def local_cluster(workers: int | None = None, *, memory: int | None = None) -> Iterator[Client]:
    """Start workers with `memory` bytes each, on loopback, and make their client current."""
    size = local_resources(workers, memory)
    options = {"n_workers": size.workers, "threads_per_worker": 1, "memory_limit": size.memory}
    with dask.config.set(WORKER_CONFIG), ExitStack() as stack:
        with _deaf_to_ctrl_c():
            cluster = stack.enter_context(start_cluster({"host": "127.0.0.1"}, **options))
        yield stack.enter_context(Client(cluster, direct_to_workers=True))


@contextmanager
def _deaf_to_ctrl_c() -> Iterator[None]:
    """Keep Ctrl-C from the threads and workers that the body starts. The driver ends them."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    resource_tracker.ensure_running()  # its start would lift the block
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def start_cluster(scheduler: Mapping[str, Any], **options: Any) -> LocalCluster:
    """Start a quiet cluster that serves its owner alone. `scheduler` says where it listens.

    Connections need a TLS key that is made here, and the dashboard needs a token.
    """
    from dkt.runtime.dashboard import Gate  # late, to spare each worker the import of Bokeh
    from dkt.runtime.tls import temporary_security

    scheduler = {
        "dashboard_address": DASHBOARD_ADDRESS,
        "plugins": [Gate(), _SlowHeartbeats()],
        **scheduler,
    }
    for name in {"host", "interface", "dashboard_address"} & scheduler.keys():
        options[name] = scheduler.pop(name)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Port .* is already in use")
        return LocalCluster(
            scheduler_port=scheduler.pop("port", 0),
            scheduler_kwargs=scheduler,
            protocol="tls://",
            security=temporary_security(),
            silence_logs=logging.CRITICAL,
            scheduler_sync_interval=60,
            **options,
        )


class _SlowHeartbeats(SchedulerPlugin):
    """Dask has no setting for this. Its two a second are half of what an idle scheduler does."""

    async def start(self, scheduler: Scheduler) -> None:
        def heartbeat(**report: Any) -> dict[str, Any]:
            reply = scheduler.heartbeat_worker(**report)
            if "heartbeat-interval" in reply:
                reply["heartbeat-interval"] = max(reply["heartbeat-interval"], HEARTBEAT_SECONDS)
            return reply

        scheduler.handlers["heartbeat_worker"] = heartbeat
