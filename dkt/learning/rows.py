"""Rows of features, in an array or a store, that are read a piece at a time, here or on workers."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from dkt.store.features import CHUNK_ROWS, FeatureStore

HELD_VALUES = 2**25  # of a sample that is studied in memory
_PIECE_VALUES = 2**22
_SKETCH = 2048


class Rows:
    """The rows `index` of `data`. A *place* counts within `index`.

    With `spread`, a store with more rows than one process holds is read on all cores or workers.
    """

    def __init__(
        self,
        data: np.ndarray | FeatureStore,
        index: np.ndarray | None = None,
        spread: bool = False,
    ) -> None:
        self.data, self.spread, self.width = data, spread, data.shape[1]
        self.index = np.arange(data.shape[0]) if index is None else np.asarray(index)

    @classmethod
    def of(cls, rows: "Rows | np.ndarray") -> "Rows":
        """Accept an array in place of `Rows`."""
        return rows if isinstance(rows, Rows) else cls(np.asarray(rows))

    def __len__(self) -> int:
        return len(self.index)

    @property
    def held(self) -> int:
        """How many such rows a sample may have."""
        return max(1024, HELD_VALUES // self.width)

    def take(self, places: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Read float32 (places, features)."""
        return _read(self.data, self.index[places])

    def sketch(self, places: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Read the `sketch` of these places, however wide the rows are."""
        some = Rows(self.data, self.index[places], self.spread)
        return np.vstack([sketch(np.empty((0, self.width), "f4")), *some.map("sketch", sketch)])

    def map(self, name: str, function: Callable[..., Any], *columns: np.ndarray) -> Iterator[Any]:
        """Yield ``function(features, *columns)`` for each piece of the rows, in their order."""
        step = CHUNK_ROWS * max(1, _PIECE_VALUES // max(self.width, 512) // CHUNK_ROWS)
        pieces = [
            [column[start : start + step] for column in (self.index, *columns)]
            for start in range(0, len(self), step)
        ]
        work = partial(_apply, self.data, function)
        if not self.spread or len(self) <= self.held or isinstance(self.data, np.ndarray):
            yield from map(work, pieces)
            return
        from dkt.runtime.dispatch import in_order  # a stored model predicts without Dask

        yield from in_order(name, work, pieces)


def memory_needed(rows: int, width: int, classes: int) -> int:
    """Return the bytes that learning from so many rows takes in the calling process."""
    held = min(rows, max(1024, HELD_VALUES // width))
    return 24 * held * (width + classes) + 100 * classes * width + 64 * rows + 2**27


def sketch(rows: np.ndarray) -> np.ndarray:
    """Fold wide rows into 2,048 columns with random signs, which about keeps their distances."""
    if (width := rows.shape[1]) <= _SKETCH:
        return rows
    signs = np.random.default_rng(0).choice(np.array([-1, 1], "f4"), width)
    folded = np.zeros((len(rows), _SKETCH), "f4")
    for start in range(0, width, _SKETCH):
        part = slice(start, start + _SKETCH)
        folded[:, : len(signs[part])] += rows[:, part] * signs[part]
    return folded


def unit(vectors: np.ndarray) -> np.ndarray:
    """Return the rows at unit length. Those of length 0 stay so."""
    return vectors / np.sqrt(squares(vectors)).clip(1e-30)[:, None]


def squares(vectors: np.ndarray) -> np.ndarray:
    """Return each row's squared length."""
    return np.einsum("ij,ij->i", vectors, vectors)


def _read(data: np.ndarray | FeatureStore, index: np.ndarray) -> np.ndarray:
    rows = data.read_rows(index) if isinstance(data, FeatureStore) else data[index]
    return rows.astype(np.float32, copy=False)


def _apply(data: np.ndarray | FeatureStore, function: Callable[..., Any], piece: list) -> Any:
    return function(_read(data, piece[0]), *piece[1:])
