"""The stored form of a classifier, and the reading of its weights a chunk at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import zarr

from dkt.core.errors import InputError
from dkt.io.late import patiently
from dkt.store.format import Format, reading

FORMAT = Format("dkt-classifier", 2)


@dataclass(frozen=True, eq=False)
class StoredWeights:
    """Where a task finds a table of classifiers: the weights are in the store at `path`.

    `mix` is (stored columns, columns), if the table is made of sums of the stored classifiers.
    """

    path: Path
    fingerprint: str
    bias: np.ndarray
    mix: np.ndarray | None = None

    def chunks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the float32 (columns, features) weights of each run of columns, and its bias."""
        weights = patiently(self.path, self._open)
        for index, start in enumerate(range(0, weights.shape[0], weights.chunks[0])):
            chunk = patiently(self._file(index), partial(self._read, weights, index))
            yield chunk, self.bias[start : start + len(chunk)]

    def _open(self) -> zarr.Array:
        if FORMAT.check(self.path)["fingerprint"] != self.fingerprint:
            raise InputError(f"{self.path} has been replaced since it was loaded. Load it again.")
        with reading(self.path):
            return zarr.open_array(self.path / "weights", mode="r")

    def _read(self, weights: zarr.Array, index: int) -> np.ndarray:
        with reading(self.path):
            self._file(index).stat()  # Zarr would fill in a missing chunk
            return np.asarray(weights.blocks[index])

    def _file(self, index: int) -> Path:
        return self.path / f"weights/c/{index}/0"
