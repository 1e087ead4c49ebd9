"""A cluster on this machine, and the settings that dkt's workers need anywhere."""

import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import dask
from dask.system import CPU_COUNT
from dask.utils import format_bytes
from distributed import Client, LocalCluster
from distributed.system import MEMORY_LIMIT

from dkt.cluster.workers import WORKER_BYTES, Resources
from dkt.errors import InputError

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
    # At Dask's own intervals, an idle cluster of two workers takes 8% of a core.
    "distributed.admin.tick.interval": "500ms",
    "distributed.admin.system-monitor.interval": "2s",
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
    with (
        dask.config.set(WORKER_CONFIG),
        start_cluster({"host": "127.0.0.1"}, **options) as cluster,
        Client(cluster) as client,
    ):
        yield client


def start_cluster(scheduler: Mapping[str, Any], **options: Any) -> LocalCluster:
    """Start a quiet cluster whose dashboards are on loopback. `scheduler` says where it listens."""
    scheduler = {"dashboard_address": DASHBOARD_ADDRESS, **scheduler}
    for name in {"host", "interface", "dashboard_address"} & scheduler.keys():
        options[name] = scheduler.pop(name)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Port .* is already in use")
        return LocalCluster(
            scheduler_port=scheduler.pop("port", 0),
            scheduler_kwargs=scheduler,
            silence_logs=logging.CRITICAL,
            **options,
        )
