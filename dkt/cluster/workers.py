"""The workers that are there now: finding them, waiting for them and noticing their loss."""

import logging
import time
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

from dask.utils import format_bytes, parse_bytes
from distributed import Client, Future
from distributed.system import MEMORY_LIMIT
from distributed.worker import thread_state

from dkt.errors import InputError

logger = logging.getLogger(__name__)

POLL_SECONDS = 1.0
WORKER_BYTES = 300 * 2**20  # a worker with dkt's libraries loaded, before any data


class WorkerLost(Exception):
    """A worker left while tasks were pinned to it. `Stage.step` then starts the step again."""


@dataclass(frozen=True)
class Resources:
    """A number of workers, with the threads and the bytes of memory that each one has."""

    workers: int
    threads: int
    memory: int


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
    if hasattr(thread_state, "execution_state"):
        return None
    try:
        return Client.current()
    except ValueError:
        return None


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
    client = current_client()
    if client is None:
        return Resources(1, 1, MEMORY_LIMIT)
    workers = live_workers(client).values()
    return Resources(
        len(workers),
        min(worker["nthreads"] for worker in workers),
        min(worker["memory_limit"] or MEMORY_LIMIT for worker in workers),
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
