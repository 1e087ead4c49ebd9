"""Which image a path in a table means, when files have been moved, converted or named alike."""

import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from dkt.core.text import fold, tidy
from dkt.io.images import SUFFIXES
from dkt.io.paths import is_url

Listings = dict[str, dict[str, list[str]]]
"""For each folder that has been listed, its entries by their tidied names."""


def match_paths(paths: Iterable[str], names: Iterable[str], root: str) -> list[str | None]:
    """Return which of the `names`, paths within `root`, each of a table's `paths` means, if any.

    A path may be the end of a name, have more folders in front, and differ in case or lack its
    extension. It may have other folders only if the whole table has, and nothing is in doubt.
    """
    listed = list(names)
    given = [path.replace("\\", "/").removeprefix(f"{root}/") for path in paths]
    exact = set(listed)
    found = [path if path in exact else None for path in given]
    spellings: list[Callable[[str], str]] = [path_key, lambda path: image_stem(path_key(path))]
    for spell in spellings:
        # a.png is not a.jpg, unless all the images have been converted.
        converted = spell is path_key or not any(found)
        rows = [
            row
            for row, path in enumerate(given)
            if path and not found[row] and (converted or not path.lower().endswith(SUFFIXES))
        ]
        if rows:
            top = path_key(posixpath.basename(root))
            ends = _Ends({name: f"{top}/{spell(name)}" for name in listed})
            anchored = any(name and "/" in path for path, name in zip(given, found, strict=True))
            keys = {row: spell(given[row]) for row in rows}
            meant = ends.match(set(keys.values()), anchored)
            for row, key in keys.items():
                found[row] = meant.get(key)
    return found


class _Ends:
    """Names by every end of their keys, which are paths that start with the root's own name."""

    def __init__(self, keys: Mapping[str, str]) -> None:
        self.keys = keys
        self.names: dict[str, list[str]] = defaultdict(list)
        self.folders = {part for key in keys.values() for part in key.split("/")[1:-1]}
        for name, key in keys.items():
            for end in _ends(key):
                self.names[end].append(name)

    def match(self, paths: Iterable[str], anchored: bool) -> dict[str, str]:
        """Return the name that each path means. `anchored`: other paths fit, folders and all."""
        sure, moved = {}, {}
        for path in paths:
            end = next((end for end in _ends(path) if end in self.names), None)
            if end is None:
                continue
            names = self.names[end]
            whole = [n for n in names if end in (self.keys[n], self.keys[n].partition("/")[2])]
            if len(whole or names) > 1:
                continue
            before = path.removesuffix(end).rstrip("/").rpartition("/")[2]
            if not before or (whole and "/" in end and before not in self.folders):
                sure[path] = (whole or names)[0]
            elif before not in self.folders:
                moved[path] = (whole or names)[0]
        if anchored or any("/" in path for path in sure):
            return sure
        claims = Counter([*moved.values(), *sure.values()])
        return sure | {path: name for path, name in moved.items() if claims[name] == 1}


def _ends(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(max(0, len(parts) - 32), len(parts))]


def as_on_disk(path: str, listings: Listings) -> str:
    """Return the one local file whose path a table's cell, being tidied, spells as `path`."""
    if not path.startswith("/") or os.path.lexists(path):
        return path
    folder, name = posixpath.split(path)
    folder = as_on_disk(folder, listings)
    if folder not in listings:
        listings[folder] = defaultdict(list)
        with suppress(OSError, ValueError):
            for entry in Path(folder).iterdir():
                listings[folder][tidy(entry.name)].append(entry.name)
    names = listings[folder].get(tidy(name), [])
    return posixpath.join(folder, names[0] if len(names) == 1 else name)


def path_key(path: str) -> str:
    """Return a path as it is compared. A name that is not UTF-8 is taken for Latin-1."""
    path = path.partition("?")[0] if is_url(path) else path
    if not path.isascii():
        path = re.sub("[\udc80-\udcff]", lambda byte: chr(ord(byte[0]) - 0xDC00), path)
    return "/".join(part for part in fold(path).split("/") if part not in ("", ".", ".."))


def image_stem(path: str) -> str:
    """Return a path without its extension, if that is an image's."""
    return path.rpartition(".")[0] if path.lower().endswith(SUFFIXES) else path
