"""Paths and fsspec URLs, asked about in one way."""

import os

import fsspec
from fsspec.implementations.local import LocalFileSystem

from dkt.errors import InputError
from dkt.io.images import is_clutter, is_url

Location = str | os.PathLike[str]
"""A path or an fsspec URL."""


def absolute(location: Location) -> str:
    """Return a URL as it is, and a path from the root, without following links."""
    text = os.fspath(location)
    return text.rstrip("/") if is_url(text) else os.path.abspath(text)  # noqa: PTH100


def is_file(location: str) -> bool:
    """Whether a path or URL leads to a file."""
    filesystem, inner = _locate(location)
    return filesystem.isfile(inner)


def is_folder(location: str) -> bool:
    """Whether a path or URL leads to a folder."""
    filesystem, inner = _locate(location)
    return filesystem.isdir(inner)


def list_folder(location: str) -> list[str]:
    """Return the files and folders directly in a folder, if it can be listed."""
    filesystem, inner = _locate(location or "/")
    try:
        names = [path.rstrip("/").rpartition("/")[2] for path in filesystem.ls(inner, detail=False)]
    except OSError:
        return []
    return [f"{location}/{name}" for name in sorted(names) if not is_clutter(name)]


def version_of(location: str) -> str:
    """Return a text that changes when a file does."""
    if not is_file(location):
        raise InputError(f"{location} does not exist. Check the path.")
    filesystem, inner = _locate(location)
    return filesystem.ukey(inner)


def _locate(location: str) -> tuple[fsspec.AbstractFileSystem, str]:
    try:
        return fsspec.url_to_fs(location) if is_url(location) else (LocalFileSystem(), location)
    except (ImportError, ValueError) as error:
        raise InputError(f"{location} cannot be opened: {error}") from None
