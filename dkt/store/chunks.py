"""The chunks of a feature store: bare rows and their CRC-32C, on a disk or in a bucket.

Zarr reads them too, but copies the rows twice, which takes three times as long.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import google_crc32c
import numpy as np

from dkt.io.late import patiently
from dkt.store.bits import Packing
from dkt.store.format import damaged
from dkt.store.places import Address, Place, write_file

T = TypeVar("T")

_GAP_BYTES = 2**20  # a bucket delivers so many in the time that another request would take


@dataclass(frozen=True)
class Layout:
    """What a chunk holds: so many `rows` with these `blocks`, in so many `bits` a feature."""

    rows: int
    blocks: Mapping[str, slice]
    bits: int = 16

    @cached_property
    def packing(self) -> Packing | None:
        """How rows are packed; None if they are float16."""
        return None if self.bits == 16 else Packing(self.bits, self.blocks)

    @property
    def width(self) -> int:
        """The features of a row."""
        return max(block.stop for block in self.blocks.values())

    @property
    def row_bytes(self) -> int:
        """The size of a stored row."""
        return self.packing.row_bytes if self.packing else 2 * self.width

    def stored(self, features: np.ndarray) -> np.ndarray:
        """Return the `stored_rows` of some features."""
        return stored_rows(features, self.packing)

    def features(self, stored: np.ndarray) -> np.ndarray:
        """Return the float16 features of `stored` rows."""
        return self.packing.unpack(stored) if self.packing else stored.view("<f2")

    def write(self, file: Place, stored: np.ndarray) -> int:
        """Write a chunk atomically, and return its checksum. Doing so twice does no harm."""
        filler = self.stored(np.full((1, self.width), np.nan)).repeat(self.rows - len(stored), 0)
        content = np.concatenate([stored, filler]).ravel()
        checksum = google_crc32c.value(content).to_bytes(4, "little")
        write_file(file, content.data, checksum)
        return int.from_bytes(checksum)


def stored_rows(features: np.ndarray, packing: Packing | None) -> np.ndarray:
    """uint8 (rows, row_bytes). They pass through float16, as if a store were packed later."""
    halves = np.ascontiguousarray(features, "<f2")
    return packing.pack(halves) if packing else halves.view(np.uint8)


def chunk_file(path: Place, index: int) -> Place:
    """The file that holds a chunk of features."""
    return path / f"features/c/{index}/0"


def read_checked(file: Place) -> np.ndarray:
    """Read the bytes of a chunk, with the filler that follows the last row, and check them."""
    if isinstance(file, Address):
        content = np.frombuffer(bytearray(file.read_bytes()), np.uint8)
    else:
        with file.open("rb") as stream:
            content = np.fromfile(stream, np.uint8)
    values, checksum = content[:-4], int.from_bytes(content[-4:], "little")
    if not len(values) or google_crc32c.value(values) != checksum:
        raise ValueError("the checksum differs")
    return values


def stated_checksum(file: Place) -> int:
    """The last four bytes of a chunk, as a big-endian number."""
    if isinstance(file, Address):
        return int.from_bytes(file.read_bytes(-4)[-4:])
    with file.open("rb") as stream:
        stream.seek(-4, os.SEEK_END)
        return int.from_bytes(stream.read())


def is_sound(file: Place, checksum: int, *, verify: bool = False) -> bool:
    """Whether a chunk is the one that has this stated checksum. To `verify` that, it is read."""
    with suppress(OSError, ValueError):
        if verify:
            read_checked(file)
        return stated_checksum(file) == checksum
    return False


def read_into(file: Place, pieces: Sequence[tuple[int, np.ndarray]]) -> None:
    """Fill each uint8 array with the bytes at its offset. The offsets ascend."""
    if isinstance(file, Path):
        with file.open("rb", buffering=0) as stream:
            for offset, piece in pieces:
                stream.seek(offset)
                rest = piece.data.cast("B")
                while rest:
                    if not (count := stream.readinto(rest)):
                        raise ValueError("it is cut short")
                    rest = rest[count:]
        return
    starts = np.array([offset for offset, _ in pieces])
    ends = np.maximum.accumulate(starts + [piece.size for _, piece in pieces])
    cuts = np.flatnonzero(starts[1:] - ends[:-1] > _GAP_BYTES) + 1
    for near in np.split(np.arange(len(pieces)), cuts):
        start = int(starts[near[0]])
        content = np.frombuffer(file.read_bytes(start, int(ends[near[-1]])), np.uint8)
        for offset, piece in (pieces[n] for n in near):
            piece[:] = content[offset - start :][: piece.size].reshape(piece.shape)


def read_late(path: Place, file: Place, read: Callable[[], T]) -> T:
    """Return ``read()``, or call the store at `path` damaged if `file` fails it for good.

    Another host may have written the file a moment ago. A bucket shows that at once.
    """
    with _reading_file(path, file):
        try:
            return read()
        except (OSError, ValueError, RuntimeError):
            if isinstance(file, Address):
                raise
            return patiently(file, read)


@contextmanager
def _reading_file(path: Place, file: Place) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, RuntimeError) as error:
        cause = "is missing" if isinstance(error, FileNotFoundError) else "is damaged"
        raise damaged(path, f"{str(file).removeprefix(str(path))[1:]} {cause}") from error
