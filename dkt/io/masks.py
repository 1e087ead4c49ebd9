"""Folders as a stored model names them. Models are shared, so only the cache has the path."""

import os
import re
from contextlib import suppress
from pathlib import Path

from dkt.core.keys import fingerprint
from dkt.io.output import atomic_write, cache_folder

_MASK = re.compile(r"([^/]*)#([0-9a-f]{16})")


def masked(name: str) -> str:
    """Return an absolute path as ``LAST_PART#DIGEST``, and any other name as it is."""
    if not (path := Path(name)).is_absolute():
        return name
    digest = fingerprint(name)[:16]
    with suppress(OSError), atomic_write(cache_folder() / "folders" / digest) as draft:
        draft.write_bytes(os.fsencode(name))
    return f"{path.name}#{digest}"


def unmasked(name: str) -> str:
    """Undo `masked`, if this user's cache can."""
    with suppress(OSError):
        if mask := _MASK.fullmatch(name):
            return os.fsdecode((cache_folder() / "folders" / mask[2]).read_bytes())
    return name


def hidden_folder(name: str) -> str | None:
    """Return the last part of the path, if `name` is a mask."""
    return mask[1] if (mask := _MASK.fullmatch(name)) else None
