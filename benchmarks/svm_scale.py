"""Train 1,000 classifiers on 20,000 and on 200,000 rows of 53,768 features, on two workers of 3 GB.

It needs 6 GB of temporary disk, or 24 GB with --bits 16.
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
from dask.utils import format_bytes
from distributed import Client

from benchmarks.svm_stores import CLASSES, one_vs_all, thousand_classes, train
from dkt.classify.svm.columns import Training
from dkt.classify.svm.plan import plan_training
from dkt.classify.svm.search import starting_point
from dkt.runtime.plan import WORKER_BYTES
from dkt.runtime.workers import cluster_resources, local_cluster

MEMORY = 3 * 10**9


def peak_memory() -> int:
    """Return the most bytes that this process has held."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def clocks(client: Client) -> np.ndarray:
    """Return the seconds of the clock, and the processor's of the workers and the driver."""
    workers = sum(client.run(time.process_time).values())
    return np.array([time.perf_counter(), workers + time.process_time()])


def compare(folder: Path, bits: int) -> None:
    settings = starting_point(Training(epochs=1), packed=bits < 16)
    for rows in (20_000, 200_000):
        store = thousand_classes(folder / f"{rows} rows", rows, bits)
        with local_cluster(2, memory=MEMORY) as client:
            few = thousand_classes(folder / f"{rows} warm", 512, bits)
            train(few, settings, one_vs_all(CLASSES)[:, :30])
            (plan,) = plan_training(
                rows,
                store.blocks,
                bits=bits,
                classes=CLASSES,
                columns=CLASSES,
                settings=settings,
                available=cluster_resources(),
            )
            start = clocks(client)
            train(store, settings, folder=folder / f"{rows} work")
            clock, processor = (clocks(client) - start) / store.shape[0] * 1e6
            peak = max(client.run(peak_memory).values())
            spilled = client.run(lambda dask_worker: len(getattr(dask_worker.data, "disk", ())))
            planned = plan.estimate() / rows * 1e6
        print(
            f"{rows:,} rows: {processor:,.0f} us of processor a row (planned {planned:,.0f})"
            f" and {clock:,.0f} of the clock; a worker's peak {format_bytes(peak)} (planned "
            f"{format_bytes(WORKER_BYTES + plan.memory)}); {sum(spilled.values())} results spilled"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bits", type=int, default=4)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        compare(Path(folder), options.bits)


if __name__ == "__main__":
    main()
