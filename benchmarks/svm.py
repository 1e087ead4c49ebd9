"""An exact MeanSGD epoch from the store, beside the bare score product and its peers.

Needs dask-ml. The first epoch is timed, in which the most margins are violated. The peers get
float32 rows that are already in memory, and so few that their times have to be scaled up.
"""

import tempfile
from pathlib import Path

import dask.array as da
import numpy as np
from dask_ml.wrappers import Incremental
from sklearn.linear_model import SGDClassifier

from benchmarks.svm_stores import (
    CLASSES,
    EXACT,
    attributes,
    one_vs_all,
    thousand_classes,
    tiny_imagenet,
    train,
)
from benchmarks.timing import print_ratios, race
from dkt.classify.knowledge.hierarchy import Hierarchy
from dkt.classify.knowledge.senses import choose_senses

ROWS = 19_968
PEER_ROWS, PEER_CLASSES = 2048, 16
MINIBATCH = 256


def minibatch_hinge(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """One epoch of the usual NumPy recipe: two dense products a batch, and no exact order."""
    weights = np.zeros((y.shape[1], x.shape[1]), np.float32)
    for start in range(0, len(x), MINIBATCH):
        rows, signs = x[start : start + MINIBATCH], y[start : start + MINIBATCH]
        pulls = signs * (signs * (rows @ weights.T) < 1)
        weights *= np.float32(1 - 1e-5)
        weights += (pulls / MINIBATCH).T @ rows
    return weights


def nodes_and_attributes() -> np.ndarray:
    """WordNet's inner nodes, and attributes."""
    names = list(tiny_imagenet().classes)
    hierarchy = Hierarchy().with_classes(names, choose_senses(names, {}))
    nodes = 2 * hierarchy.membership(names, hierarchy.inner_nodes(names)).astype(np.int8) - 1
    table = np.hstack([nodes, attributes(len(names), CLASSES - nodes.shape[1])])
    return np.repeat(table, CLASSES // len(names), axis=0)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        store, packed = (thousand_classes(Path(folder, str(n)), ROWS, n) for n in (16, 4))
        x = store.to_dask()[:PEER_ROWS].compute().astype(np.float32)
        labels, dense = store.labels[:PEER_ROWS], nodes_and_attributes()
        signs = one_vs_all(CLASSES)[labels].astype(np.float32)
        weights = np.ones((CLASSES, x.shape[1]), np.float32)
        rare = np.minimum(labels, PEER_CLASSES - 1)  # positives as rare as among all the classes
        sgd = {"alpha": 1e-5, "learning_rate": "constant", "eta0": 1.0, "max_iter": 1, "tol": None}
        classes = np.arange(PEER_CLASSES)
        seconds = race(
            {
                "bare product": lambda: x @ weights.T,
                "dkt": lambda: train(store, EXACT),
                "dkt, from 4 bits": lambda: train(packed, EXACT),
                "dkt, nodes and attributes": lambda: train(store, EXACT, dense),
                "NumPy minibatch hinge": lambda: minibatch_hinge(x, signs),
                "SGDClassifier": lambda: SGDClassifier(**sgd).partial_fit(x, rare, classes),
                "dask-ml Incremental": lambda: Incremental(SGDClassifier(**sgd)).fit(
                    da.from_array(x, (1024, -1), name=False),
                    da.from_array(rare, 1024),
                    classes=classes,
                ),
            },
            repeats=1,
        )
    for name, times in seconds.items():
        rows = ROWS if name.startswith("dkt") else PEER_ROWS
        columns = PEER_CLASSES if name.startswith(("SGD", "dask")) else CLASSES
        seconds[name] = [time * ROWS * CLASSES / rows / columns for time in times]
    title = f"An epoch of {ROWS:,} rows x {x.shape[1]:,} features x {CLASSES:,} classifiers"
    print_ratios(title, seconds)
    print_ratios(title, dict(list(seconds.items())[:4]), base="bare product")


if __name__ == "__main__":
    main()
