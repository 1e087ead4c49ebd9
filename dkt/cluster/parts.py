"""Parts: the arrays that one unit of work commits, whole or not at all.

A part is an uncompressed ``.npz`` archive followed by its CRC-32. It also holds the checksums of
the files that the unit wrote itself, and the names of the items that had to be left out.
"""

import io
import uuid
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, overload

import numpy as np

from dkt.errors import InputError

Arrays = dict[str, np.ndarray]

_CHECKSUMS, _CRASHED = ".checksums", ".crashed"
_TRAILER_BYTES = 4


@dataclass(frozen=True)
class Part:
    """What a unit returned, and the names of its items that crashed a worker."""

    arrays: Arrays
    crashed: list[str]


def write_part(
    path: Path, arrays: Mapping[str, Any], files: Sequence[Path] = (), crashed: Sequence[str] = ()
) -> None:
    """Commit `arrays` to `path`, vouching for `files` as they are now."""
    extras = {_CHECKSUMS: list(map(_checksum, files)), _CRASHED: list(crashed)}
    members = {**arrays, **{name: values for name, values in extras.items() if values}}
    archive = io.BytesIO()
    np.savez(archive, allow_pickle=False, **members)
    archive.write(_trailer(archive.getvalue()))
    partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(archive.getvalue())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read_part(path: Path, files: Sequence[Path] = ()) -> Part | None:
    """Return the part at `path`, or None if it or one of its `files` is missing or damaged."""
    try:
        content = path.read_bytes()
        checksums = list(map(_checksum, files))
    except FileNotFoundError:
        return None
    body = memoryview(content)[:-_TRAILER_BYTES]
    if not body or _trailer(body) != content[-_TRAILER_BYTES:]:
        return None
    with np.load(io.BytesIO(content)) as archive:
        arrays = dict(archive)
    vouched = list(arrays.pop(_CHECKSUMS, ()))
    if files and vouched != checksums:
        return None
    crashed = [str(name) for name in arrays.pop(_CRASHED, ())]
    return Part(arrays, crashed)


class Parts(Sequence[Arrays]):
    """The arrays of a stage's units, in unit order, each read from disk when it is asked for."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = paths

    def __len__(self) -> int:
        return len(self._paths)

    @overload
    def __getitem__(self, index: int) -> Arrays: ...
    @overload
    def __getitem__(self, index: slice) -> "Parts": ...
    def __getitem__(self, index: int | slice) -> "Arrays | Parts":
        if isinstance(index, slice):
            return Parts(self._paths[index])
        part = read_part(self._paths[index])
        if part is None:
            raise InputError(
                f"{self._paths[index]} was deleted or damaged during the run. "
                "Run the command again, and it will be made anew."
            )
        return part.arrays


def _trailer(content: bytes | memoryview) -> bytes:
    return zlib.crc32(content).to_bytes(_TRAILER_BYTES)


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while piece := file.read(2**22):
            checksum = zlib.crc32(piece, checksum)
    return checksum
