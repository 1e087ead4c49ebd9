"""Rows of features in 4, 2 or 1 bits, and the Zarr codec that reads them as numbers.

A feature is ``step * (code - zero)``, with a step and a zero for each block of each row. A packed
row holds each block's codes, lowest bits first; then the blocks' float32 steps and zeros; and last
the CRC-32C of all that, rotated. Each of those three starts or ends on a cache line, so that
kernels take rows as they are stored, and any row can be read and checked alone.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import google_crc32c
import numpy as np
from zarr.abc.codec import ArrayBytesCodec
from zarr.core.array_spec import ArraySpec
from zarr.core.buffer import Buffer, NDBuffer
from zarr.registry import register_codec

LINE = 64  # bytes
CODEC = "dkt.packing"
_SAMPLE = 2048  # about so many of a block's values choose its step
_STEPS = 2 ** (-np.arange(16, dtype=np.float32) / 4)  # as shares of one that would clip no value


@dataclass(frozen=True)
class Packing:
    """How rows with some `blocks` of features are held in so many `bits` a feature."""

    bits: int
    blocks: Mapping[str, slice]

    @cached_property
    def edges(self) -> np.ndarray:
        """(blocks + 1,): the bytes at which each block's codes start, and then the scales."""
        sizes = [(block.stop - block.start) * self.bits / 8 for block in self.blocks.values()]
        return LINE * np.cumsum([0, *(math.ceil(size / LINE) for size in sizes)])

    @property
    def row_bytes(self) -> int:
        """The size of a packed row."""
        return int(self.edges[-1]) + LINE * math.ceil((8 * len(self.blocks) + 4) / LINE)

    @property
    def width(self) -> int:
        """The features of a row."""
        return max(block.stop for block in self.blocks.values())

    def scales(self, packed: np.ndarray) -> np.ndarray:
        """Return a float32 view (rows, blocks, 2) of the steps and the zeros."""
        start, count = self.edges[-1], len(self.blocks)
        return packed[:, start : start + 8 * count].view("<f4").reshape(-1, count, 2)

    def pack(self, rows: np.ndarray) -> np.ndarray:
        """Return uint8 (rows, row_bytes). Each block keeps its length."""
        packed = np.zeros((len(rows), self.row_bytes), np.uint8)
        for values, out, scales in zip(rows, packed, self.scales(packed), strict=True):
            for n, block in enumerate(self.blocks.values()):
                codes, scales[n] = _quantise(values[block].astype(np.float32), self.bits)
                place = out[self.edges[n] : self.edges[n + 1]]
                padded = np.full(len(place) * 8 // self.bits, int(scales[n, 1]), np.uint8)
                padded[: len(codes)] = codes
                for k, shift in enumerate(range(0, 8, self.bits)):
                    place += padded[k :: 8 // self.bits] * np.uint8(1 << shift)
        packed[:, -4:].view("<u4")[:, 0] = _checksums(packed)
        return packed

    def unpack(self, packed: np.ndarray, dtype: type = np.float16) -> np.ndarray:
        """Return the features (rows, width) of `packed` rows."""
        rows: np.ndarray = np.empty((len(packed), self.width), dtype)
        codes = (np.arange(256)[:, None] >> np.arange(0, 8, self.bits)) % 2**self.bits
        for values, row, scales in zip(rows, packed, self.scales(packed), strict=True):
            for n, block in enumerate(self.blocks.values()):
                step, zero = scales[n]
                table = (step * (np.arange(2**self.bits) - zero)).astype(dtype)[codes]
                found = table.take(row[self.edges[n] : self.edges[n + 1]], axis=0)
                values[block] = found.ravel()[: block.stop - block.start]
        return rows

    def sound(self, packed: np.ndarray) -> np.ndarray:
        """Return bool (rows,): whether each row agrees with its checksum."""
        return _checksums(packed) == packed[:, -4:].view("<u4")[:, 0]


def _checksums(packed: np.ndarray) -> np.ndarray:
    """Rows that ended in their plain CRC-32C would give every chunk the same CRC-32C."""
    plain = np.fromiter(map(google_crc32c.value, packed[:, :-4]), np.uint32, len(packed))
    return plain >> 15 | plain << 17


def _quantise(values: np.ndarray, bits: int) -> tuple[np.ndarray, tuple[float, float]]:
    """Return codes, their step and their zero, for the even levels nearest in angle to `values`.

    Zeros stay zeros, except among signed values in 2 bits or 1, which cannot spare them a level.
    """
    peak, top = np.abs(values).max(), 2**bits - 1
    if not 0 < peak < np.inf:
        return np.zeros(len(values), np.uint8), (0, 0)
    zero = 0 if values.min() >= 0 else 8 if bits == 4 else top / 2
    values = values * ((top - zero) / peak)

    def levels(scaled: np.ndarray) -> np.ndarray:
        return np.rint(scaled + zero).clip(0, top) - zero

    sample = values[:: len(values) // _SAMPLE | 1]
    tried = levels(sample / _STEPS[:, None])
    cosines = (tried * sample).sum(axis=1) / np.sqrt(np.square(tried).sum(axis=1) + 1e-9)
    best = levels(values / _STEPS[cosines.argmax()])
    step = peak / (top - zero) * np.sqrt(np.square(values).sum() / np.square(best).sum())
    return (best + zero).astype(np.uint8), (step, zero)


@dataclass(frozen=True)
class PackingCodec(ArrayBytesCodec):
    """Zarr's way to and from a chunk of packed rows. `blocks` are (name, start, stop)."""

    bits: int
    blocks: tuple[tuple[str, int, int], ...]
    is_fixed_size = True

    @classmethod
    def of(cls, packing: Packing) -> Self:
        """Return the codec of a `packing`."""
        return cls(packing.bits, tuple((k, b.start, b.stop) for k, b in packing.blocks.items()))

    @cached_property
    def packing(self) -> Packing:
        """How its rows are packed."""
        return Packing(self.bits, {name: slice(start, stop) for name, start, stop in self.blocks})

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        """Read it from an array's metadata."""
        settings = data["configuration"]
        return cls(settings["bits"], tuple(map(tuple, settings["blocks"])))

    def to_dict(self) -> dict[str, Any]:
        """Describe it for an array's metadata."""
        return {"name": CODEC, "configuration": {"bits": self.bits, "blocks": self.blocks}}

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: ArraySpec) -> int:
        """Return the bytes of a chunk."""
        return chunk_spec.shape[0] * self.packing.row_bytes

    async def _decode_single(self, chunk_data: Buffer, chunk_spec: ArraySpec) -> NDBuffer:
        packed = chunk_data.as_numpy_array().view(np.uint8).reshape(-1, self.packing.row_bytes)
        return chunk_spec.prototype.nd_buffer.from_numpy_array(self.packing.unpack(packed))

    async def _encode_single(self, chunk_data: NDBuffer, chunk_spec: ArraySpec) -> Buffer:
        packed = self.packing.pack(chunk_data.as_numpy_array())
        return chunk_spec.prototype.buffer.from_bytes(packed.tobytes())


register_codec(CODEC, PackingCodec)
