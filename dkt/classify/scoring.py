"""Scoring a feature store as chunked dask.array products.

A task reads its own rows and streams the stored weights past them. So no features or weights pass
through the scheduler, and the whole score matrix is never held. Only weights of 8 bits stay in a
worker from task to task.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial

import dask
import dask.array as da
import numpy as np

from dkt.classify.answers import ANSWER, Predictor
from dkt.classify.methods.method_set import MethodSet
from dkt.classify.methods.scores import Scores, tie_break_keys
from dkt.classify.products import LARGEST, Levels, forget
from dkt.classify.svm.columns import Linear
from dkt.runtime.dispatch import LARGE_GRAPHS
from dkt.runtime.plan import Plan, seconds_of
from dkt.runtime.progress import Progress
from dkt.runtime.workers import cluster_resources, current_client
from dkt.store.features import FeatureStore
from dkt.store.models import StoredWeights

TASK_ROWS = 768  # enough that reading the weights costs little beside the product
_TASKS_A_CORE = 8  # between reports of progress


def block_scores(store: FeatureStore, rows: np.ndarray, weights: StoredWeights) -> da.Array:
    """Return the lazy float32 (rows, columns, blocks) scores of the store's `rows`, ascending."""
    index = da.from_array(rows, chunks=TASK_ROWS)
    return index.map_blocks(
        partial(_score_rows, store, weights),
        chunks=(index.chunks[0], *weights.bias.shape),
        new_axis=[1, 2],
        meta=np.empty((0, 0, 0), np.float32),
        token="score",
    )


def rank(
    store: FeatureStore,
    rows: np.ndarray,
    weights: StoredWeights,
    method_set: MethodSet,
    predictors: Sequence[Predictor],
) -> da.Array:
    """Return the lazy (rows, predictors, width) answers of `predictors` of one width."""
    wrap = partial(Scores, statistics=method_set.statistics, leaves=method_set.table.leaves)
    ranker = dask.delayed(partial(_rank_rows, store, weights, wrap, predictors), traverse=False)
    keys = tie_break_keys(store.names[rows])
    index, row_keys = (da.from_array(values, chunks=TASK_ROWS) for values in (rows, keys))
    return da.blockwise(
        _apply,
        "imt",
        *(ranker, None, index, "i", row_keys, "i"),
        new_axes={"m": len(predictors), "t": predictors[0].width},
        meta=np.empty((0, 0, 0), ANSWER),
        token="rank",
    )


def plan_scoring(rows: int, columns: int, width: int, *, packed: bool) -> Plan:
    """Return what scoring `rows` against `columns` classifiers will need."""

    def seconds() -> float:
        sample = np.ones((256, width), np.float32)
        return seconds_of(lambda: sample[:128] @ sample.T) * rows * columns / (128 * 256)

    memory = min(rows, TASK_ROWS) * (6 * width + 32 * columns) + min(2**27, 8 * columns * width)
    memory += columns * width * (packed and columns * width <= LARGEST)
    return Plan("score", rows, "rows", -(-rows // TASK_ROWS), memory, 0, seconds)


def stream(array: da.Array) -> Iterator[tuple[slice, np.ndarray]]:
    """Compute an array that is chunked by rows, yielding some rows and their values at a time."""
    available = cluster_resources()
    step = _TASKS_A_CORE * available.workers * available.threads
    progress, done = Progress("score", "rows", len(array)), 0
    for start in range(0, array.numblocks[0], step):
        with dask.config.set(LARGE_GRAPHS):
            part = array.blocks[start : start + step].compute()
        yield slice(done, done := done + len(part)), part
        progress.advance(len(part))
    progress.close(finished=True)
    forget()
    if client := current_client():
        client.run(forget, on_error="ignore")


def gather(array: da.Array) -> np.ndarray:
    """Compute the whole of an array that is chunked by rows."""
    result = np.empty(array.shape, array.dtype)
    for rows, part in stream(array):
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


def _apply(function: Callable[..., np.ndarray], *arguments: object) -> np.ndarray:
    return function(*arguments)
