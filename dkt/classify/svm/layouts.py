"""Rows and weights laid out for the two kernels: in float32 `Panels`, or as `Integers`.

Both have the same members. Each *part* of a layout is trained as a classifier of its own.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from dkt.classify.svm import integer, kernels
from dkt.classify.svm.blocks import Recycler, Stretch, Weights, aligned
from dkt.classify.svm.columns import Columns, Training, eight_bits
from dkt.classify.svm.kernels import BATCH, SLACK, STRIDE, TILE
from dkt.classify.svm.rows import Chunked, FileCache, Piece
from dkt.store.bits import Packing
from dkt.store.features import CHUNK_ROWS

WIDEST_PANEL = 768  # one panel of a batch then fits a second-level cache of 512 KiB


@dataclass(frozen=True, eq=False)
class Panels:
    """Float16 rows and float32 weights, with the features cut into panels.

    Attributes
    ----------
    width
        The features in a panel. The last panel of a part is filled with zeros.
    spans
        (panels, 2): where each panel starts and stops among the features.
    part_of
        (panels,): the part that each panel belongs to.
    """

    width: int
    spans: np.ndarray
    part_of: np.ndarray

    tile: ClassVar = TILE
    largest_group: ClassVar = 256  # columns: the scores of more would crowd rows out of the cache
    loading: ClassVar = BATCH // 2  # a row costs as much to load as to meet so many columns
    speed: ClassVar = 15e9  # about the features a second that a core takes through a column
    fewest_apart: ClassVar = 384  # columns that repay a loading of all rows for them alone

    @classmethod
    def of(cls, blocks: Mapping[str, slice], *, joined: bool) -> Self:
        """Lay out the `blocks` of features as one part, or as a part each."""
        parts = [(block.start, block.stop) for block in blocks.values()]
        if joined:
            parts = [(0, max(stop for _, stop in parts))]
        longest = max(stop - start for start, stop in parts)
        width = STRIDE * math.ceil(longest / math.ceil(longest / WIDEST_PANEL) / STRIDE)
        panels = np.array(
            [
                (first, min(first + width, stop), part)
                for part, (start, stop) in enumerate(parts)
                for first in range(start, stop, width)
            ]
        )
        return cls(width, panels[:, :2].copy(), panels[:, 2].copy())

    @property
    def parts(self) -> int:
        """The number of parts."""
        return int(self.part_of[-1]) + 1

    @property
    def size(self) -> int:
        """The features of a row, padding included."""
        return len(self.spans) * self.width

    @property
    def column_bytes(self) -> int:
        """The memory of a column's weights."""
        return 4 * self.size

    @property
    def batch_bytes(self) -> int:
        """The memory that a batch takes in a block."""
        return BATCH * (2 * self.size + 4 * BATCH * self.parts)

    def reading_bytes(self, rows: int) -> int:
        """Return the memory that reading takes besides: a chunk's file, and its rows."""
        return 2 * 2 * min(rows, CHUNK_ROWS) * self.size

    def zeros(self, columns: int) -> Weights:
        """Return the weights from which training starts."""
        v = aligned((len(self.spans), columns, self.width), np.float32)
        return Weights(v, np.zeros((columns, self.parts)), np.empty((columns, 0)))

    def busy_classes(self, positive: np.ndarray) -> np.ndarray:
        """Say which classes share a column, whose rows then need products with each other's."""
        return positive[positive.sum(axis=1) > 1].any(axis=0)

    def read(self, rows: Chunked, index: np.ndarray, recycler: Recycler | None = None) -> tuple:
        """Read the rows at `index` as (batches, panels, BATCH, width), each chunk once."""
        shape = math.ceil(len(index) / BATCH), len(self.spans), BATCH, self.width
        x = (recycler.empty if recycler else aligned)(shape, np.uint16)
        x[-1] = 0
        x[:, np.diff(self.spans)[:, 0] < self.width] = 0
        chunks, places = np.divmod(index, rows.chunk_rows)
        by_row = np.argsort(index)
        for slots in np.split(by_row, np.flatnonzero(np.diff(chunks[by_row])) + 1):
            if rows.packing:
                halves = rows.packing.unpack(rows.read_packed(index[slots]))
                kernels.pack(halves.view(np.uint16), np.arange(len(slots)), slots, self.spans, x)
            else:
                halves = rows.read_chunk(int(chunks[slots[0]]))
                kernels.pack(halves.view(np.uint16), places[slots], slots, self.spans, x)
        return (x,)

    def load(self, rows: Chunked, stretch: Stretch, recycler: Recycler, _: object = None) -> tuple:
        """Read a stretch's rows, and take the products of the pairs that may meet one column."""

        def batched(values: np.ndarray, filler: int) -> np.ndarray:
            padded = np.pad(values, (0, -len(values) % BATCH), constant_values=filler)
            return padded.reshape(-1, BATCH)

        (x,) = self.read(rows, stretch.rows, recycler)
        labels = batched(stretch.labels.astype(np.int32), -1)
        grams = np.zeros((len(x), self.parts, BATCH, BATCH), np.float32)
        for batch, key in enumerate(np.where(batched(stretch.busy, 0), -2, labels)):
            # Busy rows come first and pair with all. The rest pair within their class.
            order = np.argsort(key).astype(np.int32)
            key = key[order]
            reach = np.where(key == -2, BATCH, np.searchsorted(key, key, side="right"))
            reach, order = reach.reshape(-1, TILE).max(axis=1), np.resize(order, BATCH + SLACK)
            kernels.gram(x[batch], self.part_of, order, reach, grams[batch])
        return x, grams, labels, batched(stretch.draws, 1), self.part_of, stretch.seen

    def descend(self, columns: Columns, weights: Weights, block: tuple) -> None:
        """Take `weights` through a `block` that `load` gave, in place."""
        kernels.descend(weights.v, weights.bias, columns.targets, columns.rules, *block)

    def multiply(self, weights: Weights, count: int, rows: tuple) -> np.ndarray:
        """Return the products of `rows` that `read` gave and the first `count` sums of steps."""
        v = weights.take(np.arange(TILE * math.ceil(count / TILE))).v
        return kernels.multiply(v, *rows).swapaxes(1, 2).reshape(-1, v.shape[1])[:, :count]

    def add(self, total: np.ndarray, weights: Weights, factors: np.ndarray) -> None:
        """Add the sums of steps, times each column's factor, to a float32 `total`."""
        for sums, panel in zip(total, weights.v, strict=True):
            sums += panel * factors[:, None]

    def unpack(self, total: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a `total` as (columns, features), and the steps that it counts: all 1."""
        panels = zip(total, np.diff(self.spans)[:, 0], strict=True)
        return np.hstack([panel[:, :size] for panel, size in panels]), np.ones((total.shape[1], 1))


@dataclass(frozen=True, eq=False)
class Integers:
    """Rows of 4 bits and int16 weights, in one panel. Rows of fewer bits are widened when read."""

    packing: Packing
    parts: int

    tile: ClassVar = 1
    largest_group: ClassVar = 2**20
    loading: ClassVar = 4
    speed: ClassVar = 25e9
    fewest_apart: ClassVar = 1

    @cached_property
    def edges(self) -> np.ndarray:
        """The bytes at which each block's codes start and stop."""
        return self.packing.edges * (4 // self.packing.bits)

    @property
    def size(self) -> int:
        """The features of a row, padding included."""
        return 2 * int(self.edges[-1])

    @property
    def column_bytes(self) -> int:
        """The memory of a column's weights."""
        return 2 * self.size

    @property
    def batch_bytes(self) -> int:
        """The memory that a batch takes in a block."""
        return BATCH * self.packing.row_bytes * (4 // self.packing.bits)

    def reading_bytes(self, rows: int) -> int:
        """Return the memory that reading takes besides: a chunk, and its rows widened."""
        return min(rows, CHUNK_ROWS) * 5 * self.packing.row_bytes

    def zeros(self, columns: int) -> Weights:
        """Return the weights from which training starts."""
        v, blocks = aligned((1, columns, self.size), np.int16), len(self.packing.blocks)
        return Weights(v, np.zeros((columns, self.parts)), np.zeros((columns, blocks)))

    def busy_classes(self, positive: np.ndarray) -> np.ndarray:
        """Say which classes are positive anywhere. Other rows are read only if they are drawn."""
        return positive.sum(axis=0) > 0

    def read(
        self,
        rows: Chunked,
        index: np.ndarray,
        recycler: Recycler | None = None,
        cache: FileCache | None = None,
    ) -> tuple:
        """Return the pieces that hold the codes of the rows at `index`, and the rows' scales."""
        assert rows.packing
        empty, blocks = recycler.empty if recycler else aligned, len(self.packing.blocks)
        pieces = cache.find(index) if cache and self.packing.bits == 4 else []
        scales, unread = np.empty((len(index), blocks, 2), np.float32), np.ones(len(index), bool)
        for packed, places, slots in pieces:
            scales[slots], unread[slots] = self.packing.scales(packed)[places], False
        if not unread.any():
            return pieces, scales
        slots = np.flatnonzero(unread)[np.argsort(index[unread])]  # as they lie in the files
        if self.packing.bits == 4:
            x = empty((len(slots), self.packing.row_bytes), np.uint8)
            scales[slots] = self.packing.scales(rows.read_packed(index[slots], x))
        else:
            x = empty((len(slots), self.edges[-1]), np.uint8)
            for start in range(0, len(slots), CHUNK_ROWS):
                some = slice(start, start + CHUNK_ROWS)
                scales[slots[some]] = self._widen(rows.read_packed(index[slots[some]]), x[some])
        return [*pieces, Piece(x, np.arange(len(x)), slots)], scales

    def load(
        self, rows: Chunked, stretch: Stretch, recycler: Recycler, cache: FileCache | None = None
    ) -> tuple:
        """Read those rows of a stretch that meet a column."""
        steps = np.flatnonzero(stretch.busy)
        labels, seen = stretch.labels[steps].astype(np.int32), stretch.seen + steps
        found = self.read(rows, stretch.rows[steps], recycler, cache)
        return *found, labels, stretch.draws[steps], seen

    def descend(self, columns: Columns, weights: Weights, block: tuple) -> None:
        """Take `weights` through a `block` that `load` gave, in place."""
        rows = self._for_kernel(*block[:2]) + block[2:]
        integer.descend(weights.v[0], *weights[1:], columns.targets, columns.rules, *rows)

    def multiply(self, weights: Weights, count: int, rows: tuple) -> np.ndarray:
        """Return the products of `rows` that `read` gave and the first `count` sums of steps."""
        return integer.multiply(weights.v[0, :count], weights.unit, *self._for_kernel(*rows))

    def add(self, total: np.ndarray, weights: Weights, factors: np.ndarray) -> None:
        """Add the sums of steps, times each column's factor, to a float32 `total`."""
        units = (weights.unit * factors[:, None]).astype(np.float32)
        for (column, block), unit in np.ndenumerate(units):
            span = slice(*2 * self.edges[block : block + 2])
            total[0, column, span] += weights.v[0, column, span] * unit

    def unpack(self, total: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a `total` as int8 (columns, features), and their steps (columns, blocks)."""
        levels = np.empty((total.shape[1], self.packing.width), np.int8)
        steps = np.empty((len(levels), len(self.packing.blocks), 1), np.float32)
        for column, weights in enumerate(map(integer.in_order, total[0])):
            for n, block in enumerate(self.packing.blocks.values()):
                own = weights[2 * self.edges[n] :][: block.stop - block.start]
                levels[column, block], steps[column, n] = eight_bits(own)
        return levels, steps[..., 0]

    def _for_kernel(self, pieces: list[Piece], scales: np.ndarray) -> tuple:
        addresses = np.empty(len(scales), np.int64)
        for packed, places, slots in pieces:
            addresses[slots] = packed.ctypes.data + places * packed.strides[0]
        return addresses, scales, self.edges

    def _widen(self, packed: np.ndarray, x: np.ndarray) -> np.ndarray:
        """Double the codes, so that a zero between two of them becomes whole. Return the scales."""
        bits = self.packing.bits
        codes = (np.arange(256)[:, None] >> np.arange(0, 8, bits)) % 2**bits
        table = (2 * codes[:, ::2] + 32 * codes[:, 1::2]).astype(np.uint8)
        x[:] = table.take(packed[:, : self.packing.edges[-1]], axis=0).reshape(x.shape)
        scales = self.packing.scales(packed) * [0.5, 2]
        for n, block in enumerate(self.packing.blocks.values()):
            whole, odd = divmod(block.stop - block.start, 2)
            padding = x[:, self.edges[n] + whole : self.edges[n + 1]]
            zeros = scales[:, n, 1:].astype(np.uint8)
            padding[:, :odd], padding[:, odd:] = padding[:, :odd] % 16 + 16 * zeros, 17 * zeros
        return scales


Layout = Panels | Integers


def layout_of(blocks: Mapping[str, slice], packing: Packing | None, settings: Training) -> Layout:
    """Return the layout for rows of some `blocks`: integers, where rows and settings allow."""
    if packing and settings.fast and settings.replicas == 1:
        return Integers(packing, 1 if settings.joined else len(blocks))
    return Panels.of(blocks, joined=bool(settings.joined))
