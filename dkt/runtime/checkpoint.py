"""Parts: the arrays that one unit of work commits, whole or not at all.

A part is an uncompressed ``.npz`` archive followed by its CRC-32. It also holds the checksums of
the files that the unit wrote itself, and the items that had to be left out.
"""

import errno
import io
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, overload

import numpy as np

from dkt.core.errors import InputError, LeftOut
from dkt.io.late import patiently
from dkt.io.locks import check_locks
from dkt.io.output import atomic_write
from dkt.io.paths import can_read, checksum

Arrays = dict[str, np.ndarray]

_CHECKSUMS, _LEFT_OUT = ".checksums", ".left-out"
_TRAILER_BYTES = 4


@dataclass(frozen=True)
class Part:
    """What a unit returned, and the items that it left out."""

    arrays: Arrays
    left_out: list[LeftOut]

    @property
    def readable(self) -> list[str]:
        """The files that could not be read then, or there, and can be now."""
        return sorted(filter(can_read, {entry.retry for entry in self.left_out} - {""}))


def write_part(
    path: Path,
    arrays: Mapping[str, Any],
    files: Sequence[Path] = (),
    left_out: Iterable[LeftOut] = (),
) -> None:
    """Commit `arrays` to `path`, vouching for `files` as they are now."""
    extras = {_CHECKSUMS: list(map(checksum, files)), _LEFT_OUT: list(left_out)}
    members = {**arrays, **{name: values for name, values in extras.items() if values}}
    archive = io.BytesIO()
    np.savez(archive, allow_pickle=False, **members)
    archive.write(_trailer(archive.getvalue()))
    with atomic_write(path) as draft:
        draft.write_bytes(archive.getvalue())


def read_part(path: Path, files: Sequence[Path] = ()) -> Part | None:
    """Return the part at `path`, or None if it or one of its `files` is missing or damaged."""
    try:
        content = path.read_bytes()
        checksums = list(map(checksum, files))
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ESTALE):  # the latter if another host replaced it
            return None
        raise
    body = memoryview(content)[:-_TRAILER_BYTES]
    if not body or _trailer(body) != content[-_TRAILER_BYTES:]:
        return None
    with np.load(io.BytesIO(content)) as archive:
        arrays = dict(archive)
    vouched = list(arrays.pop(_CHECKSUMS, ()))
    if files and vouched != checksums:
        return None
    left_out = [LeftOut(*map(str, entry)) for entry in arrays.pop(_LEFT_OUT, ())]
    return Part(arrays, left_out)


def require_part(path: Path) -> Part:
    """Return a part that this run has found or made, on this host or another."""

    def read() -> Part:
        if (part := read_part(path)) is None:
            raise lost(path)
        return part

    check_locks()
    return patiently(path, read)


def lost(path: Path) -> InputError:
    """Return what to raise for a file that this run has made, and cannot read."""
    return InputError(
        f"{path} was deleted or damaged during the run. "
        "Run the command again, and it will be made anew."
    )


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
        return require_part(self._paths[index]).arrays


def _trailer(content: bytes | memoryview) -> bytes:
    return zlib.crc32(content).to_bytes(_TRAILER_BYTES)
