"""Objects at s3:// and gs:// addresses, listed and read with few requests."""

import errno
import io
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

from dkt.core.errors import AccessRefused, InputError, ObjectStoreError
from dkt.io.remote import failure_name, locate, reaching

_FIRST_BLOCK, _LARGEST_BLOCK = 2**17, 2**23  # bytes
_WORTH_A_LISTING = 64  # objects of one folder. A request lists 1,000.
_REQUESTS_AT_ONCE = 8  # s3fs has 10 connections, and a wait for one counts as a timeout

Details = dict[str, Any]


def details(address: str) -> Details:
    """Return fsspec's ``type``, ``size`` and so on, or nothing where there is no such object."""
    filesystem, inner = locate(address)
    try:
        with reaching(address):
            return filesystem.info(inner)
    except FileNotFoundError:
        return {}
    except AccessRefused:
        if not listing(address):  # Leave to read "photos/*" does not cover "photos" itself.
            raise
        return {"type": "directory"}


def listing(folder: str, *, deep: bool = False) -> dict[str, Details]:
    """Return what is directly in a folder, or the objects at any depth, by their paths in it."""
    filesystem, inner = locate(folder)
    try:
        with reaching(folder):
            listed = (filesystem.find if deep else filesystem.ls)(inner, detail=True)
    except FileNotFoundError:
        return {}
    # Consoles make a folder as an empty object whose name ends in a slash.
    return {
        name.rstrip("/"): entry
        for entry in (listed.values() if deep else listed)
        if (name := entry["name"][len(inner) + 1 :]) and not (deep and name.endswith("/"))
    }


def object_stamps(addresses: Iterable[str]) -> dict[str, tuple[object, ...]]:
    """Return each object's size and checksum. Missing ones are left out."""
    folders: dict[str, set[str]] = defaultdict(set)
    for address in addresses:
        folder, _, name = address.rpartition("/")
        folders[folder].add(name)
    stamps: dict[str, Any] = {}
    others = []
    for folder, names in folders.items():
        if len(names) >= _WORTH_A_LISTING:
            with suppress(AccessRefused):  # A public bucket may be read, but not listed.
                listed = listing(folder)
                stamps |= {f"{folder}/{n}": _stamp(listed[n]) for n in names & listed.keys()}
                continue
        others += [f"{folder}/{name}" for name in names]
    first = list(map(_asked_stamp, others[:1]))  # which sets up the connection that all share
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as threads:
        asked = zip(others, [*first, *threads.map(_asked_stamp, others[1:])], strict=True)
    return stamps | {address: stamp for address, stamp in asked if stamp}


def _asked_stamp(address: str) -> tuple[object, ...]:
    try:
        return _stamp(details(address))
    except InputError:  # It is reported when it is read.
        return ()


def _stamp(entry: Details) -> tuple[object, ...]:
    """The time is of no use: a listing and a single request state it with unlike precision."""
    if entry.get("type") != "file":
        return ()
    versions = (entry.get(key) for key in ("ETag", "md5Hash", "crc32c", "etag"))
    return int(entry["size"]), str(next(filter(None, versions), "")).strip('"')


def read_range(address: str, start: int = 0, end: int | None = None) -> bytes:
    """Return some or all of an object's bytes, with one request."""
    filesystem, inner = locate(address)
    with reaching(address):
        try:
            return filesystem.cat_file(inner, start=start, end=end)
        except FileNotFoundError as error:
            error.errno = errno.ENOENT  # by which readers tell it from faulty content
            raise
        except Exception as error:  # A range that starts at the end is refused, even 0 of 0 bytes.
            if failure_name(error) not in ("InvalidRange", "416"):
                raise
            return b""


@contextmanager
def open_object(address: str) -> Iterator[BinaryIO]:
    """Open an object. If a request fails, that is raised, whatever a decoder has made of it."""
    raw = _Ranges(address)
    try:
        with io.BufferedReader(raw) as file:
            yield file
    finally:
        if raw.failure:
            raise raw.failure from None


class _Ranges(io.RawIOBase):
    """Fetches little for a header or after a seek, and ever more while reading goes forward.

    s3fs's own files fetch 50 MB at a time, and let the libraries' errors through.
    """

    def __init__(self, address: str) -> None:
        self.name, self._block = address, _FIRST_BLOCK
        self.failure: Exception | None = None
        self._size: int | None = None
        self._place = self._start = 0
        self._fetch()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_END and self._size is None:
            with self._watched():
                filesystem, inner = locate(self.name)
                with reaching(self.name):
                    self._size = filesystem.size(inner)
        place = offset + (0, self._place, self._size or 0)[whence]
        if place < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._place = place
        return place

    def readinto(self, buffer: Any) -> int:
        if self.failure or (self._size is not None and self._place >= self._size):
            return 0
        ahead = self._place - self._start - len(self._held)
        if ahead >= 0 or self._place < self._start:
            goes_on = 0 <= ahead < self._block
            self._block = min(2 * self._block, _LARGEST_BLOCK) if goes_on else _FIRST_BLOCK
            self._fetch()
        piece = memoryview(self._held)[self._place - self._start :][: len(buffer)]
        buffer[: len(piece)] = piece
        self._place += len(piece)
        return len(piece)

    def _fetch(self) -> None:
        with self._watched():
            self._held = read_range(self.name, self._place, self._place + self._block)
        self._start = self._place
        if 0 < len(self._held) < self._block:
            self._size = self._start + len(self._held)

    @contextmanager
    def _watched(self) -> Iterator[None]:
        try:
            yield
        except (ObjectStoreError, FileNotFoundError) as error:
            self.failure = error
            raise
