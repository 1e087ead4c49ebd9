"""Whole default trainings, and scoring, in bare float32 products over the same rows.

Errors are those of Tiny ImageNet's 200 one-vs-all classifiers. For each seed the search runs on
rows of 4 bits, and its settings then train at each of the `--bits`.
"""

import argparse
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from threadpoolctl import threadpool_limits

from benchmarks.svm_stores import (
    CLASSES,
    EXACT,
    bare_product,
    one_vs_all,
    thousand_classes,
    tiny_imagenet,
    train,
)
from dkt.classify.scoring import block_scores, gather
from dkt.classify.svm.columns import Linear, Training
from dkt.classify.svm.search import PACKED_START, choose_settings
from dkt.classify.svm.train import train_columns
from dkt.core.metrics import flat_errors
from dkt.store.features import FeatureStore
from dkt.store.format import write_store
from dkt.store.models import FORMAT, StoredWeights


def timed(job: Callable[[Path], Any]) -> tuple[Any, float]:
    """Return what a job gives in a new folder, and its processor seconds."""
    with tempfile.TemporaryDirectory() as folder, threadpool_limits(1):
        start = time.process_time()
        return job(Path(folder)), time.process_time() - start


def search(store: FeatureStore, seed: int, folder: Path) -> Training:
    """Choose the settings on a fifth of the rows."""
    used, given = np.ones(len(store.classes), bool), Training(seed=seed)
    held_out = np.random.default_rng(seed).random(store.shape[0]) < 0.2
    return choose_settings(store, used, held_out=held_out, settings=given, folder=folder)


def errors_of(model: Linear, store: FeatureStore, rows: np.ndarray) -> list[float]:
    """Return the top-1 and top-5 errors in percent."""
    scores = np.vstack([model.scores(store.read_rows(some)) for some in np.array_split(rows, 20)])
    guesses = np.argsort(-scores, axis=1)
    return [100 * flat_errors(guesses[:, :top], store.labels[rows]).mean() for top in (1, 5)]


def compare_errors(options: argparse.Namespace) -> None:
    results, product = defaultdict(list), bare_product(tiny_imagenet(), 200)
    for seed in range(options.seeds):
        chosen, seconds = timed(partial(search, tiny_imagenet(), seed))
        print(f"seed {seed}: the search takes {seconds / product():.2f} products for {chosen}")
        trainings = {f"{bits} bits": (bits, chosen) for bits in options.bits}
        if options.exact:
            trainings["20 exact epochs"] = 16, replace(EXACT, epochs=20, seed=seed)
        for name, (bits, settings) in trainings.items():
            store = tiny_imagenet(bits=bits)
            held_out = (np.arange(store.shape[0]) % 5 == 1) & options.held_out
            test = store if options.held_out else tiny_imagenet("test", bits)
            given = {"held_out": held_out, "settings": settings}
            model, seconds = timed(
                lambda folder, store=store, given=given: train_columns(
                    store, one_vs_all(200), **given, folder=folder
                )
            )
            rows = np.flatnonzero(held_out if options.held_out else test.good)
            results[name].append([seconds / product(), *errors_of(model, test, rows)])
            print(f"  {name}: {np.round(results[name][-1], 2)}", flush=True)
    for name, figures in results.items():
        line = "{:.2f} products, top-1 error {:.2f}, top-5 {:.2f}"
        print(f"{name}, mean:", line.format(*np.mean(figures, axis=0)))


def time_a_thousand(folder: Path) -> None:
    store = thousand_classes(folder / "rows", 19_968)
    product = bare_product(store, CLASSES)
    _, searching = timed(partial(search, store, 0))
    model, training = timed(partial(train, store, PACKED_START, None))
    root = xr.Dataset({"weights": (("column", "feature"), model.weights)}, {}, {"fingerprint": ""})
    write_store(folder / "model", FORMAT, {"": root})
    stored, rows = StoredWeights(folder / "model", "", model.bias), np.arange(store.shape[0])
    _, scoring = timed(lambda _: gather(block_scores(store, rows, stored)))
    seconds = product()
    print(f"{CLASSES:,} classifiers on {len(rows):,} rows; a bare product takes {seconds:.1f} s")
    print(f"  the search {searching / seconds:.2f}, the training {training / seconds:.2f} products")
    print(f"  scoring is {seconds / scoring:.2f} times as fast as a product")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bits", type=int, nargs="*", default=[16, 4, 2, 1])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--exact", action="store_true", help="also run 20 exact epochs")
    parser.add_argument("--held-out", action="store_true", help="test on training rows left out")
    options = parser.parse_args()
    train(tiny_imagenet(), replace(PACKED_START, epochs=1), one_vs_all(200)[:, :1])  # compiles
    with tempfile.TemporaryDirectory() as folder:
        time_a_thousand(Path(folder))
    compare_errors(options)


if __name__ == "__main__":
    main()
