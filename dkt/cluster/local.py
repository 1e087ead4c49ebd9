"""A cluster on this machine, and the settings that dkt's workers need anywhere."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import dask
from dask.system import CPU_COUNT
from distributed import Client, LocalCluster
from distributed.system import MEMORY_LIMIT

from dkt.cluster.workers import Resources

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
    # Stages size their blocks to fit, so spilling could only slow them down.
    "distributed.worker.memory.target": False,
    "distributed.worker.memory.spill": False,
    "distributed.worker.profile.enabled": False,
}


def local_resources(workers: int | None = None, memory: int | None = None) -> Resources:
    """Share this machine, or this batch job's part of it, among single-threaded workers."""
    workers = workers or max(1, min(CPU_COUNT, MEMORY_LIMIT // (memory or SMALLEST_WORKER_BYTES)))
    return Resources(workers, 1, memory or MEMORY_LIMIT // workers)


@contextmanager
def local_cluster(
    workers: int | None = None, *, memory: int | None = None, dashboard: bool = True
) -> Iterator[Client]:
    """Start workers with `memory` bytes each, on loopback, and make their client current."""
    size = local_resources(workers, memory)
    with dask.config.set(WORKER_CONFIG):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Port .* is already in use")
            cluster = LocalCluster(
                n_workers=size.workers,
                threads_per_worker=size.threads,
                memory_limit=size.memory,
                host="127.0.0.1",
                dashboard_address=DASHBOARD_ADDRESS if dashboard else "127.0.0.1:0",
                worker_dashboard_address="127.0.0.1:0",
                scheduler_kwargs={"dashboard": dashboard},
                silence_logs="ERROR",
            )
        with cluster, Client(cluster) as client:
            yield client
