"""What every layout of rows and weights shares: stretches of an epoch, weights, and memory."""

import math
import weakref
from collections import deque
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from dkt.classify.svm.kernels import BATCH

CACHE_LINE = 64


class Weights(NamedTuple):
    """Sums of steps `v` (panels, columns, width), and float64 `bias` (columns, parts).

    Where `v` holds integers, `unit` (columns, blocks) says what they count. Otherwise it is empty.
    """

    v: np.ndarray
    bias: np.ndarray
    unit: np.ndarray

    def take(self, columns: np.ndarray) -> "Weights":
        """Return a copy of some columns that a kernel may change."""
        v = aligned((len(self.v), len(columns), self.v.shape[2]), self.v.dtype)
        np.take(self.v, columns, axis=1, out=v, mode="clip")
        return Weights(v, self.bias[columns], self.unit[columns])

    def put(self, columns: np.ndarray, part: Any) -> None:
        """Write back what `take` gave."""
        self.v[:, columns], self.bias[columns], self.unit[columns] = part


@dataclass(frozen=True, eq=False)
class Stretch:
    """Consecutive steps of an epoch.

    Attributes
    ----------
    rows, labels, draws
        (steps,): the index of each row, its class, and its draw as a negative.
    busy
        (steps,): False for a row that the layout may spare some work; see its `busy_classes`.
    seen
        How many steps came before.
    """

    rows: np.ndarray
    labels: np.ndarray
    draws: np.ndarray
    busy: np.ndarray
    seen: int

    @property
    def batches(self) -> int:
        """The number of batches, of which the last may be short."""
        return math.ceil(len(self.rows) / BATCH)

    def cut(self, start: int, stop: int) -> Self:
        """Return the steps from `start` up to `stop`."""
        arrays = self.rows, self.labels, self.draws, self.busy
        rows, labels, draws, busy = (array[start:stop] for array in arrays)
        return type(self)(rows, labels, draws, busy, self.seen + start)

    def divide(self, count: int) -> list[Self]:
        """Return `count` stretches of whole batches, as equal as may be."""
        edges = [0, *(BATCH * (self.batches * i // count) for i in range(1, count + 1))]
        return [self.cut(edges[i], edges[i + 1]) for i in range(count)]


class Recycler:
    """Hands out arrays of up to `size` bytes, in the memory of one that is no longer in use.

    New memory for each block would cost more in page faults than reading the rows does.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._spare: deque[np.ndarray] = deque(maxlen=1)

    def empty(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        """Return an aligned array, whose memory comes back here once it is dropped."""
        try:
            memory = self._spare.pop()
        except IndexError:
            memory = aligned((self._size,), np.uint8)
        array = memory.view(dtype)[: math.prod(shape)].reshape(shape)
        weakref.finalize(array, self._spare.append, memory)
        return array


def aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Return zeros that start on a cache line, so that no vector straddles two."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE
    return memory[start : start + size].view(dtype).reshape(shape)
