"""The rows that a training reads, and the order in which it takes them."""

import mmap
import os
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dkt.classify.svm.kernels import BATCH
from dkt.core.keys import fingerprint
from dkt.io.late import patiently
from dkt.store.bits import Packing
from dkt.store.chunks import chunk_file
from dkt.store.features import CHUNK_ROWS, FeatureStore

RUN = 8 * BATCH  # neighbouring rows that an epoch takes together, so that chunks are read once
MOST_MAPPED = 16  # chunks at once: each holds a file open, and counts as a worker's memory
GOLDEN = (5**0.5 - 1) / 2


@dataclass(frozen=True, eq=False)
class ArrayRows:
    """Rows in memory, of any scale and in any order. They train in the calling process.

    Attributes
    ----------
    features
        (rows, features), all finite.
    labels
        (rows,): the index of each row's class, or -1 for none.
    blocks
        The features of each block. By default they are all one block.
    """

    features: np.ndarray
    labels: np.ndarray
    blocks: dict[str, slice] = field(default_factory=dict)
    chunk_rows = CHUNK_ROWS
    packing = None

    def __post_init__(self) -> None:
        if not self.blocks:
            object.__setattr__(self, "blocks", {"features": slice(0, self.features.shape[1])})

    @cached_property
    def fingerprint(self) -> str:
        """Changes whenever the rows or their labels do."""
        return fingerprint(self.features, self.labels)

    def read_chunk(self, index: int) -> np.ndarray:
        """Return the rows of one chunk, as a store would."""
        return self.features[index * self.chunk_rows : (index + 1) * self.chunk_rows]


@dataclass(frozen=True)
class CopiedRows:
    """Some rows of a store, gathered for a while in a `folder` as chunks of their bare bytes."""

    folder: Path
    fingerprint: str
    blocks: dict[str, slice]
    chunk_rows: int
    packing: Packing | None

    def file(self, index: int) -> Path:
        """Return the file of one chunk."""
        return self.folder / f"{self.fingerprint}-{index}.rows"

    def read_chunk(self, index: int) -> np.ndarray:
        """Return the float16 rows of one chunk, as a store would."""
        width = max(block.stop for block in self.blocks.values())
        return self._map(index).view(np.float16).reshape(-1, width)

    def read_packed(self, rows: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """Return some packed rows, in ascending order, as a store would."""
        assert self.packing
        out = np.empty((len(rows), self.packing.row_bytes), np.uint8) if out is None else out
        chunks, places = np.divmod(rows, self.chunk_rows)
        for chunk, start, count in zip(*np.unique(chunks, True, False, True), strict=True):
            some, stored = slice(start, start + count), self._map(chunk).reshape(-1, out.shape[1])
            stored.take(places[some], axis=0, out=out[some], mode="clip")
        return out

    def _map(self, index: int) -> np.ndarray:
        file = self.file(index)
        return np.asarray(patiently(file, lambda: np.memmap(file, mode="c")))


class Piece(NamedTuple):
    """Some rows of a block: an array of `packed` rows, their `places` in it, and their `slots`."""

    packed: np.ndarray
    places: np.ndarray
    slots: np.ndarray


class FileCache:
    """Finds the packed `rows` that a task has read before, where they lie in the host's memory.

    They are then neither copied nor checked again, unless their file has changed.
    """

    def __init__(self, rows: FeatureStore | CopiedRows) -> None:
        self._rows = rows
        self._known: dict[int, tuple[tuple[int, ...], np.ndarray]] = {}

    def find(self, index: np.ndarray) -> list[Piece]:
        """Return what it has of the rows at `index`. The caller must read and check the others."""
        chunks, places = np.divmod(index, self._rows.chunk_rows)
        pieces: list[Piece] = []
        if len(distinct := np.unique(chunks).tolist()) <= MOST_MAPPED:
            for chunk in distinct:
                slots = np.flatnonzero(chunks == chunk)
                with suppress(OSError):  # reading the rows will wait for the file, or name it
                    pieces += self._find_in(chunk, places[slots], slots)
        return pieces

    def _find_in(self, chunk: int, places: np.ndarray, slots: np.ndarray) -> list[Piece]:
        rows = self._rows
        assert rows.packing
        file = rows.file(chunk) if isinstance(rows, CopiedRows) else chunk_file(rows.path, chunk)
        assert isinstance(file, Path), "a bucket has no file cache"
        with file.open("rb", buffering=0) as stream:
            status = os.fstat(stream.fileno())
            version = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
            if chunk not in self._known or self._known[chunk][0] != version:
                self._known[chunk] = version, np.zeros(rows.chunk_rows, bool)
            known = self._known[chunk][1]
            found, known[places] = known[places], True
            if not found.any():
                return []
            memory = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        shape = len(memory) // rows.packing.row_bytes, rows.packing.row_bytes
        return [Piece(np.ndarray(shape, np.uint8, memory), places[found], slots[found])]


Rows = FeatureStore | ArrayRows
Chunked = Rows | CopiedRows


Labelled = tuple[FeatureStore, np.ndarray]  # a store, and its rows' classes in another's numbering


@dataclass(frozen=True, eq=False)
class Selection:
    """Some of the `rows`, with their classes mixed: the `index` and `labels` of each."""

    rows: Chunked
    index: np.ndarray
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.index)

    def take(self, which: np.ndarray) -> "Selection":
        """Return a part of this selection."""
        return Selection(self.rows, self.index[which], self.labels[which])

    @cached_property
    def fingerprint(self) -> str:
        """Changes whenever the selected rows do."""
        return fingerprint(self.rows.fingerprint, self.index, self.labels)


@dataclass(frozen=True, eq=False)
class Split:
    """The rows of the classes in use, which `scale` has brought to about unit length a block."""

    training: Selection
    held_out: Selection
    scale: float = 1.0


def split_rows(
    rows: Rows, used: np.ndarray, held_out: np.ndarray, validation: Labelled | None, seed: int
) -> Split:
    """Split the rows of the `used` classes. No other row has any effect on the result."""
    used = np.append(used, False)
    if isinstance(rows, ArrayRows):
        return _mix_and_scale(rows, used[rows.labels], held_out, seed)

    def select(store: FeatureStore, labels: np.ndarray, among: np.ndarray | bool) -> Selection:
        index = np.flatnonzero(used[labels] & store.good & among)
        return Selection(store, index, labels[index])

    judged = select(*validation, True) if validation else select(rows, rows.labels, held_out)
    return Split(select(rows, rows.labels, ~held_out), judged)


def _mix_and_scale(rows: ArrayRows, wanted: np.ndarray, held_out: np.ndarray, seed: int) -> Split:
    """Do for rows in memory what was done for a store's when it was written."""
    random = np.random.default_rng(seed)
    training = random.permutation(np.flatnonzero(wanted & ~held_out))
    order = np.append(training, random.permutation(np.flatnonzero(wanted & held_out)))
    pieces = np.array_split(training, len(training) // CHUNK_ROWS + 1)
    energy = sum(np.square(rows.features[piece], dtype=float).sum() for piece in pieces)
    scale = float(np.sqrt(len(training) * len(rows.blocks) / energy)) if energy else 1.0
    halves, most = np.empty((len(order), rows.features.shape[1]), np.float16), 65504
    for start in range(0, len(order), CHUNK_ROWS):
        piece = rows.features[order[start : start + CHUNK_ROWS]]
        halves[start : start + CHUNK_ROWS] = np.clip(piece * np.float64(scale), -most, most)
    mixed, places = ArrayRows(halves, rows.labels[order], rows.blocks), np.arange(len(order))
    every, trains = Selection(mixed, places, mixed.labels), places < len(training)
    return Split(every.take(trains), every.take(~trains), scale)


def epoch_order(count: int, seed: int, epoch: int) -> np.ndarray:
    """Return the order in which an epoch takes `count` mixed rows.

    Runs of neighbours, cut at new places, come in a new order, and each batch is shuffled.
    """
    random = np.random.default_rng([seed, 1, epoch])
    places = np.arange(count)
    run = (places + random.integers(RUN)) // RUN
    order = np.argsort(random.permutation(run[-1] + 1)[run], kind="stable")
    return order[np.argsort(places // BATCH + random.random(count) / 2, kind="stable")]


def epoch_draws(count: int, seed: int, epoch: int) -> np.ndarray:
    """Return a number in [0, 1) for each row. It is met as a negative if that is below the rate.

    Each epoch adds the golden ratio, so at any rate the rows take their turns almost evenly.
    """
    return (np.random.default_rng([seed, 2]).random(count) + epoch * GOLDEN) % 1
