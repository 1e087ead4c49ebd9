"""Scoring a feature store, some rows a task.

A task reads its own rows and streams the stored weights past them. So no features or weights pass
through the scheduler, and the whole score matrix is never held. Only weights of 8 bits stay in a
worker from task to task.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from dkt.classify.answers import ANSWER, Predictor
from dkt.classify.methods.method_set import MethodSet
from dkt.classify.methods.scores import Scores, tie_break_keys
from dkt.classify.products import LARGEST, Levels, forget
from dkt.classify.svm.columns import Linear
from dkt.runtime.dispatch import in_order
from dkt.runtime.plan import Plan, seconds_of
from dkt.runtime.progress import Progress
from dkt.runtime.workers import current_client
from dkt.store.features import FeatureStore
from dkt.store.models import StoredWeights

TASK_ROWS = 768  # enough that reading the weights costs little beside the product


class Scoring(NamedTuple):
    """Values that are yet to be computed: `work` gives them for any stretch of the `inputs`."""

    work: Callable[..., np.ndarray]
    inputs: Sequence[np.ndarray]
    shape: tuple[int, ...]
    dtype: np.dtype


def block_scores(store: FeatureStore, rows: np.ndarray, weights: StoredWeights) -> Scoring:
    """Return the lazy float32 (rows, columns, blocks) scores of the store's `rows`, ascending."""
    shape = len(rows), *weights.bias.shape
    return Scoring(partial(_score_rows, store, weights), [rows], shape, np.dtype(np.float32))


def rank(
    store: FeatureStore,
    rows: np.ndarray,
    weights: StoredWeights,
    method_set: MethodSet,
    predictors: Sequence[Predictor],
) -> Scoring:
    """Return the lazy (rows, predictors, width) answers of `predictors` of one width."""
    wrap = partial(Scores, statistics=method_set.statistics, leaves=method_set.table.leaves)
    work = partial(_rank_rows, store, weights, wrap, predictors)
    shape = len(rows), len(predictors), predictors[0].width
    return Scoring(work, [rows, tie_break_keys(store.names[rows])], shape, ANSWER)


def plan_scoring(rows: int, columns: int, width: int, *, packed: bool) -> Plan:
    """Return what scoring `rows` against `columns` classifiers will need."""

    def seconds() -> float:
        sample = np.ones((256, width), np.float32)
        return seconds_of(lambda: sample[:128] @ sample.T) * rows * columns / (128 * 256)

    memory = min(rows, TASK_ROWS) * (6 * width + 32 * columns) + min(2**27, 8 * columns * width)
    memory += columns * width * (packed and columns * width <= LARGEST)
    return Plan("score", rows, "rows", -(-rows // TASK_ROWS), memory, 0, seconds)


def stream(scoring: Scoring) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield some rows and their values at a time, in order."""
    places = [slice(start, start + TASK_ROWS) for start in range(0, scoring.shape[0], TASK_ROWS)]
    pieces = [[values[own] for values in scoring.inputs] for own in places]
    progress = Progress("score", "rows", scoring.shape[0])
    with closing(in_order("score", partial(_apply, scoring.work), pieces)) as parts:
        for own, part in zip(places, parts, strict=True):
            yield own, part
            progress.advance(len(part))
    progress.close(finished=True)
    forget()
    if client := current_client():
        client.run(forget, on_error="ignore")


def gather(scoring: Scoring) -> np.ndarray:
    """Return all the values."""
    result = np.empty(scoring.shape, scoring.dtype)
    for rows, part in stream(scoring):
        result[rows] = part
    return result


def _score_rows(store: FeatureStore, weights: StoredWeights, rows: np.ndarray) -> np.ndarray:
    return _score(store, weights, rows, partial(_features, store, rows))


def _features(store: FeatureStore, rows: np.ndarray) -> np.ndarray:
    if store.packing:
        return store.packing.unpack(store.read_packed(rows), np.float32)
    return store.read_rows(rows).astype(np.float32)


def _score(
    store: FeatureStore, weights: StoredWeights, rows: np.ndarray, read: Callable[[], np.ndarray]
) -> np.ndarray:
    if store.packing and (levels := Levels.of(weights, store.packing)):
        scores = levels.products(store.read_packed(rows)) + weights.bias
    else:
        features, done = read(), 0
        scores = np.empty((len(rows), *weights.bias.shape), np.float32)
        for chunk, bias in weights.chunks():
            columns = slice(done, done := done + len(chunk))
            scores[:, columns] = Linear(chunk, bias, store.blocks).block_scores(features)
    return scores if weights.mix is None else weights.mix.T @ scores


def _rank_rows(
    store: FeatureStore,
    weights: StoredWeights,
    wrap: Callable[..., Scores],
    predictors: Sequence[Predictor],
    rows: np.ndarray,
    row_keys: np.ndarray,
) -> np.ndarray:
    read = cache(partial(_features, store, rows))
    scores = wrap(_score(store, weights, rows, read), read=read)
    return np.stack([predictor(scores, row_keys) for predictor in predictors], axis=1)


def _apply(function: Callable[..., np.ndarray], arguments: Sequence[np.ndarray]) -> np.ndarray:
    return function(*arguments)
