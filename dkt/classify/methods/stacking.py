"""SVM stacking: one-vs-all classifiers whose features are the first level's scores (section 4)."""

import numpy as np
import pandas as pd
from scipy import sparse

from dkt.classify.methods.base import Method
from dkt.classify.methods.method_set import MethodSet
from dkt.classify.methods.scores import Scores, Statistics, mean_log_rank
from dkt.classify.svm.columns import Training
from dkt.classify.svm.rows import ArrayRows
from dkt.classify.svm.search import choose_settings
from dkt.classify.svm.train import train_columns

FOLDS = 3
SHARES = (0, 0.05, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 1)


def stack_all(
    model: MethodSet, scores: Scores, labels: np.ndarray, kin: np.ndarray, seed: int
) -> dict[str, Method]:
    """Train the stacking methods on the `scores` of rows that the first level did not see.

    Rows with one number in `kin` are relatives.
    """
    folds = assign_folds(labels, kin)
    if np.bincount(np.unique([labels, folds], axis=1)[0]).max() < FOLDS:
        return {}
    methods, table = model.sharing(), model.table
    stacked = {}
    if table.has_nodes:
        base = methods["one-vs-all", "default"]
        stacked["stacking-nodes"] = stack(scores, labels, folds, table.in_hierarchy, base, seed)
    if base_of_attributes := methods.get(("attributes:all", "default")):
        stacked["stacking-attributes"] = stack(
            scores, labels, folds, ~table.in_hierarchy, base_of_attributes, seed
        )
    return stacked


def assign_folds(labels: np.ndarray, kin: np.ndarray) -> np.ndarray:
    """Deal the rows to the folds, class by class, and relatives together."""
    order, folds = np.argsort(labels, kind="stable"), np.empty(len(labels), int)
    folds[order] = pd.factorize(kin[order])[0] % FOLDS
    return folds


def stack(
    scores: Scores,
    labels: np.ndarray,
    folds: np.ndarray,
    columns: np.ndarray,
    base: Method,
    seed: int,
) -> Method:
    """Learn each class's weights for every block of the `columns` (bool).

    Held-out rows are few, so the SVMs are mixed with the `base` method that they are to improve,
    in the share that cross-validation favours. The SVMs of the folds are averaged.
    """
    blocks, classes = scores.blocks.shape[2], len(base.offset)
    inputs = np.repeat(columns, blocks)
    rows = ArrayRows(scores.by_block[:, inputs], labels)
    used, targets = np.ones(classes, bool), 2 * np.eye(classes, dtype=np.int8) - 1
    settings = choose_settings(rows, used, held_out=folds == 0, settings=Training(seed=seed))

    weights, offset = np.zeros((classes, len(inputs)), np.float32), np.zeros(classes, np.float32)
    unseen = np.empty((len(labels), classes), np.float32)
    for fold in range(FOLDS):
        linear = train_columns(rows, targets, held_out=folds == fold, settings=settings)
        unseen[folds == fold] = linear.scores(rows.features[folds == fold])
        weights[:, inputs] += linear.weights / FOLDS
        offset += linear.bias[:, 0] / FOLDS

    del rows
    base = _by_block(base, scores.statistics, blocks)
    first = base(scores)
    unit = np.float32(first.std() / max(unseen.std(), 1e-6))
    unseen *= unit
    unseen -= first  # in place: these are the driver's largest arrays
    errors = [mean_log_rank(first + s * unseen, labels) for s in SHARES]
    share = SHARES[np.argmin(errors)]
    return Method(
        "by_block",
        (1 - share) * base.weights + share * unit * weights,
        (1 - share) * base.offset + share * unit * offset,
    )


def _by_block(method: Method, statistics: Statistics, blocks: int) -> Method:
    """Restate a method of raw or standardised scores; the SVMs alone score what it cannot reach."""
    weights = sparse.csr_array(method.weights).toarray()
    offset = np.where(method.reached, method.offset, 0)
    if method.form == "raw":
        weights, offset = weights * statistics.deviation, offset + weights @ statistics.mean
    return Method("by_block", np.repeat(weights, blocks, axis=1), offset)
