"""Training 1,000 classifiers on two workers against one, by the clock. Needs an idle machine."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.svm_stores import CLASSES, EXACT, one_vs_all, thousand_classes, train
from dkt.classify.svm.search import PACKED_START
from dkt.runtime.workers import local_cluster

ROWS = 19_968


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--exact", action="store_true", help="one exact epoch, in the wavefront")
    settings, bits = (EXACT, 16) if parser.parse_args().exact else (PACKED_START, 4)
    targets, seconds, models = one_vs_all(CLASSES), {}, {}
    with tempfile.TemporaryDirectory() as folder:
        store = thousand_classes(Path(folder, "rows"), ROWS, bits)
        warm_up = thousand_classes(Path(folder, "few"), 512, bits)
        for workers in (1, 2):
            with local_cluster(workers, memory=4 * 10**9):
                train(warm_up, settings, targets[:, :30], Path(folder, f"warm {workers}"))
                start = time.perf_counter()
                models[workers] = train(store, settings, targets, Path(folder, f"work {workers}"))
                seconds[workers] = time.perf_counter() - start
            print(f"{workers} worker(s): {seconds[workers]:.1f} s, with the checkpoints")
    print(f"Two are {seconds[1] / seconds[2]:.2f} times as fast as one.")
    print(f"Same weights: {np.array_equal(models[1].weights, models[2].weights)}")


if __name__ == "__main__":
    main()
