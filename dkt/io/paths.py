"""Paths, fsspec URLs and members of tar files: listed, stamped and read in one way."""

import io
import mimetypes
import os
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

import fsspec
from fsspec.implementations.local import LocalFileSystem

from dkt.core.errors import AccessRefused, InputError, ReadError
from dkt.core.text import hide_secrets
from dkt.io import objects
from dkt.io.remote import is_remote, safe_address

_PAUSES_SECONDS = (0.2, 1.0)

Location = str | os.PathLike[str]
"""A path or an fsspec URL."""


def absolute(location: Location) -> str:
    """Return a URL as it is, and a path from the root, without following links."""
    text = os.fspath(location)
    if is_url(text):
        return refuse_secrets(text).rstrip("/")
    return os.path.abspath(text)  # noqa: PTH100


def refuse_secrets(location: str) -> str:
    """Return a location that may be stored and shown, or refuse a URL with a password or token."""
    if is_remote(location):
        return safe_address(location)
    if hide_secrets(location) != location:
        raise InputError(
            f"{location} holds a password or token, which would be stored with the results. Take "
            "it out, and give it to fsspec in a variable such as FSSPEC_FTP_PASSWORD, or download "
            "the files first."
        )
    return location


def is_file(location: str) -> bool:
    """Whether a path or URL leads to a file."""
    if is_remote(location):
        return objects.details(location).get("type") == "file"
    filesystem, inner = _locate(location)
    return filesystem.isfile(inner)


def is_at_hand(location: str) -> bool:
    """Whether a file is on a disk or in an object store. No other URL is asked for."""
    return is_file(location) if is_remote(location) else Path(location).is_file()


def is_folder(location: str) -> bool:
    """Whether a path or URL leads to a folder."""
    if is_remote(location):
        return objects.details(location).get("type") == "directory"
    filesystem, inner = _locate(location)
    return filesystem.isdir(inner)


def list_folder(location: str) -> list[str]:
    """Return the files and folders directly in a folder, if it can be listed."""
    try:
        if is_remote(location):
            paths = list(objects.listing(location))
        else:
            filesystem, inner = _locate(location or "/")
            paths = filesystem.ls(inner, detail=False)
    except (OSError, AccessRefused):
        return []
    names = sorted(path.rstrip("/").rpartition("/")[2] for path in paths)
    return [f"{location}/{name}" for name in names if not is_clutter(name)]


def folders_among(location: str, entries: Iterable[str]) -> list[str]:
    """Return those of a folder's `entries` that are folders."""
    if not (entries := list(entries)) or not is_remote(location):
        return list(filter(is_folder, entries))
    listed = objects.listing(location).items()
    folders = {f"{location}/{name}" for name, entry in listed if entry["type"] == "directory"}
    return [entry for entry in entries if entry in folders]


def _locate(location: str) -> tuple[fsspec.AbstractFileSystem, str]:
    refuse_secrets(location)
    try:
        return fsspec.url_to_fs(location) if is_url(location) else (LocalFileSystem(), location)
    except (ImportError, ValueError) as error:
        raise InputError(f"{location} cannot be opened: {error}") from None


class TarMember(NamedTuple):
    """A file inside an uncompressed tar archive, at `offset` and of `size` bytes."""

    archive: str
    name: str
    offset: int
    size: int

    def __str__(self) -> str:
        return f"{self.archive}/{self.name}"


FileRef = str | Path | TarMember
"""Where a file is: a path, an fsspec URL or a member of a tar archive."""


def stamp(ref: FileRef) -> tuple[object, ...]:
    """Return what changes when a file does: its size and time of change; nothing if it is missing.

    A photo on the web has none either, since asking for a million would take as long as the job.
    """
    if isinstance(ref, TarMember):
        return ref.offset, ref.size, *stamp(ref.archive)
    if is_remote(ref):
        return objects.object_stamps([str(ref)]).get(str(ref), ())
    try:
        if not is_url(ref):
            status = os.stat(ref)  # noqa: PTH116 (Path is 3 times slower)
            return status.st_size, status.st_mtime_ns
        if str(ref).startswith("http") and str(mimetypes.guess_type(ref)[0]).startswith("image"):
            return ()
        filesystem, inner = _locate(str(ref))
        details = filesystem.info(inner)
    except (OSError, ValueError):
        return ()
    return tuple(str(details.get(key)) for key in ("size", "mtime", "created", "ETag", "etag"))


def stamps(refs: Iterable[FileRef]) -> list[tuple[object, ...]]:
    """Return the `stamp` of each file. An object store is asked about many at once."""
    listed = list(refs)
    files = [ref.archive if isinstance(ref, TarMember) else ref for ref in listed]
    remote = objects.object_stamps(str(file) for file in files if is_remote(file))
    found = (remote.get(str(file), ()) if is_remote(file) else stamp(file) for file in files)
    pairs = zip(listed, found, strict=True)
    return [
        (ref.offset, ref.size, *own) if isinstance(ref, TarMember) else own for ref, own in pairs
    ]


def checksum(path: Path) -> int:
    """Return the CRC-32 of a file."""
    crc = 0
    with path.open("rb") as file:
        while piece := file.read(2**22):
            crc = zlib.crc32(piece, crc)
    return crc


def list_files(folder: str | Path) -> Iterator[str]:
    """Every path under a folder or URL, but for what operating systems leave there.

    Each path is `folder`, a slash and the rest. Links to folders are followed.
    """
    root = str(folder).rstrip("/") or "/"
    if is_remote(root):
        return (f"{root}/{n}" for n in objects.listing(root, deep=True) if not is_clutter(n))
    if is_url(root):
        filesystem, inner = _locate(root)
        names = (path.removeprefix(inner).lstrip("/") for path in filesystem.find(inner))
        return (f"{root}/{name}" for name in names if not is_clutter(name))
    try:
        return iter(_walk(root, ()))
    except OSError as error:
        raise InputError(f"{error.filename}: cannot be listed ({error.strerror}).") from None


def is_url(path: str | Path) -> bool:
    """Whether a path is for fsspec to open."""
    return "://" in str(path)


def is_clutter(name: str) -> bool:
    """Whether a relative path is hidden, like .DS_Store, or in a folder of thumbnails or forks."""
    return any(
        part not in (".", "..") and part.startswith((".", "__MACOSX", "@eaDir"))
        for part in name.split("/")
    )


@contextmanager
def open_binary(ref: FileRef) -> Iterator[BinaryIO]:
    """Open a path, URL or archive member for reading."""
    if isinstance(ref, TarMember) and is_remote(ref.archive):
        end = ref.offset + ref.size
        yield io.BytesIO(objects.read_range(ref.archive, ref.offset, end) if ref.size else b"")
    elif isinstance(ref, TarMember):
        with open_binary(ref.archive) as archive:
            archive.seek(ref.offset)
            yield io.BytesIO(archive.read(ref.size))
    elif is_remote(ref):
        with objects.open_object(str(ref)) as file:
            yield file
    elif is_url(ref):
        filesystem, inner = _locate(str(ref))
        with filesystem.open(inner, "rb") as file:
            yield file
    else:
        with Path(ref).open("rb") as file:
            yield file


def _walk(folder: str, above: tuple[str, ...]) -> list[str]:
    real = os.path.realpath(folder)
    if real in above:  # a link back to a parent
        return []
    paths = []
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name[0] in "._@" and is_clutter(entry.name):
                continue
            if entry.is_dir():
                paths += _walk(entry.path, (*above, real))
            elif entry.is_file() or entry.is_symlink():
                paths.append(entry.path)
    return paths


def read_bytes(ref: FileRef | os.PathLike[str]) -> bytes:
    """Return the contents of a user's file. A passing fault, as a network's, is waited out."""
    ref = ref if isinstance(ref, TarMember) else os.fspath(ref)
    pauses = iter(_PAUSES_SECONDS)
    while True:
        try:
            if is_remote(ref):
                return objects.read_range(str(ref))
            with open_binary(ref) as file:
                return file.read()
        except InputError:
            raise
        except IsADirectoryError:
            raise InputError(f"{ref} is a folder. Name a file.") from None
        except (ImportError, ValueError) as error:
            raise InputError(f"{ref} cannot be read: {error}") from None
        except OSError as error:
            lasting = isinstance(error, FileNotFoundError | PermissionError | NotADirectoryError)
            if lasting or (pause := next(pauses, None)) is None:
                raise read_error(ref, error) from None
            time.sleep(pause)


def read_error(ref: FileRef, error: OSError) -> ReadError:
    """Return what to raise when the system does not deliver a file."""
    source = ref.archive if isinstance(ref, TarMember) else str(ref)
    if isinstance(error, FileNotFoundError):
        return ReadError(f"{ref} does not exist. Check the path.", source)
    return ReadError(f"{ref} cannot be read ({error.strerror or error}).", source)


def can_read(source: str) -> bool:
    """Whether the system now delivers the start of a file."""
    try:
        with open_binary(source) as file:
            file.read(2**24)
    except OSError:
        return False
    return True
