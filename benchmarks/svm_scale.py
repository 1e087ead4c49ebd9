"""Training at scale, on two workers of 3 GB.

``wide`` trains 1,000 classifiers on 20,000 and on 200,000 rows of 53,768 features, and needs
22 GB of temporary disk. ``long`` trains them on 1,260,000 rows of 64 features.
"""

import argparse
import resource
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from dask.utils import format_bytes
from distributed import Client

from benchmarks.svm_stores import CLASSES, EXACT, FAST, one_vs_all, thousand_classes, train
from dkt.classify.svm.plan import plan_training
from dkt.classify.svm.settings import Training
from dkt.classify.svm.train import train_columns
from dkt.cluster.local import local_cluster
from dkt.cluster.plans import WORKER_BYTES
from dkt.store.features import FeatureStore, write_features

MEMORY = 3 * 10**9


def peak_memory() -> int:
    """Return the most bytes that this process has held."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def clocks(client: Client) -> np.ndarray:
    """Return the seconds of the clock, the workers, the driver, and the scheduler inside it."""
    workers = sum(client.run(time.process_time).values())
    scheduler = client.run_on_scheduler(time.thread_time)
    return np.array([time.perf_counter(), workers, time.process_time(), scheduler])


def narrow_store(path: Path, rows: int = 1_260_000, features: int = 64) -> FeatureStore:
    """Write made-up rows: a centre a class, and more noise than that."""
    random = np.random.default_rng(0)
    labels = random.integers(CLASSES, size=rows)
    x = (random.normal(size=(CLASSES, features)) / np.sqrt(3 * features)).astype("f2")[labels]
    for part in np.array_split(x, 100):
        part += random.normal(scale=np.sqrt(2 / 3 / features), size=part.shape)
    return write_features(path, x, labels, [f"{i:04}" for i in range(CLASSES)], chunk_rows=4096)


def wide(folder: Path, settings: Training) -> None:
    for rows in (20_000, 200_000):
        store = thousand_classes(folder / f"{rows} rows", rows)
        with local_cluster(2, memory=MEMORY) as client:
            train(thousand_classes(folder / f"{rows} warm", 512), EXACT, one_vs_all(CLASSES)[:, :6])
            (plan,) = plan_training(
                rows, store.blocks, classes=CLASSES, columns=CLASSES, settings=settings
            )
            start = clocks(client)
            train(store, settings, folder=folder / f"{rows} work")
            clock, workers, driver, _ = (clocks(client) - start) / store.shape[0] * 1e6
            peak = max(client.run(peak_memory).values())
            spilled = client.run(lambda dask_worker: len(getattr(dask_worker.data, "disk", ())))
            planned = plan.estimate() / rows * 1e6
        print(
            f"{rows:,} rows: {workers + driver:,.0f} us of processor a row (planned {planned:,.0f})"
            f" and {clock:,.0f} of the clock; a worker's peak {format_bytes(peak)} (planned "
            f"{format_bytes(WORKER_BYTES + plan.memory)}); {sum(spilled.values())} results spilled"
        )


def long(folder: Path, settings: Training) -> None:
    store = narrow_store(folder / "rows")
    held_out = np.arange(store.shape[0]) % 25 == 0
    targets, settings = one_vs_all(CLASSES), replace(settings, epochs=2)
    with local_cluster(2, memory=MEMORY) as client:
        start = clocks(client)
        model = train_columns(
            store, targets, held_out=held_out, settings=settings, folder=folder / "work"
        )
        clock, workers, driver, scheduler = clocks(client) - start
    print(
        f"{settings.epochs} epochs in {clock:.0f} s, held-out error {model.errors[-1, 0]:.1f}%. "
        f"Processor: workers {workers:.0f} s, driver {driver:.0f} s, and the scheduler in it "
        f"{100 * scheduler / (workers + driver):.1f}% of both. "
        f"The driver's peak: {format_bytes(peak_memory())}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["wide", "long"])
    parser.add_argument("--exact", action="store_true", help="meet every negative")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        {"wide": wide, "long": long}[options.job](Path(folder), EXACT if options.exact else FAST)


if __name__ == "__main__":
    main()
