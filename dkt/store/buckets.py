"""Feature stores in a bucket, which has neither locks nor a way to rename a folder.

A run's lock and records of progress are therefore kept in the user's cache while it runs.
"""

import json
import logging
import re
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dkt.core.errors import InputError, ObjectStoreError
from dkt.core.keys import fingerprint
from dkt.io.output import cache_folder, format_name, store_attrs
from dkt.store.format import ZARRS_FILE
from dkt.store.places import Address, copy_file, remove_objects, side_by_side, write_file

logger = logging.getLogger(__name__)

_DRAFT, _PROGRESS = ".work/draft", "features/progress"
_RECORD = re.compile(r"(\w+/)?\w+\.(part|rows|sample)")


def draft_of(store: Address) -> Address:
    """Where the successor of a finished store is built."""
    return Address(store.url + _DRAFT)


def local_folder(store: Address) -> Path:
    """Where a store and its draft keep their progress during a run."""
    return cache_folder() / "buckets" / fingerprint(store.url.removesuffix(_DRAFT))


def check_vacant(store: Address, name: str, inputs: Iterable[object]) -> None:
    """Refuse to write a store of the format `name` over anything else."""
    if "/" not in store.url.partition("://")[2]:
        raise InputError(f"{store} is a whole bucket. Name a folder in it, such as {store}/a.zarr.")
    for given in inputs:
        if f"{given}/".startswith(f"{store}/"):
            raise InputError(f"The output {store} is or holds the input {given}. Choose another.")
    is_taken = format_name(store) != name and store.exists()
    if is_taken and (store.files() or store.stat()["size"]):  # a folder may be an empty object
        raise InputError(f"{store} exists, and is not a {name} store. Choose another --out.")


def fetch_progress(store: Address) -> None:
    """Bring the records of earlier runs, on whatever machine, to the `local_folder`."""
    theirs, ours = store / _PROGRESS, local_folder(store)
    names = filter(_RECORD.fullmatch, theirs.files())
    side_by_side(store, lambda name: write_file(ours / name, (theirs / name).read_bytes()), names)


@contextmanager
def keeping_progress(store: Address) -> Iterator[None]:
    """Move the records to the bucket when the body ends. If it cannot be reached, they stay."""
    try:
        yield
    except BaseException:
        with suppress(ObjectStoreError, OSError):
            if format_name(store):
                _send_progress(store)
        raise
    _send_progress(store)


def _send_progress(store: Address) -> None:
    theirs, ours = store / _PROGRESS, local_folder(store)
    found = (file.relative_to(ours).as_posix() for file in ours.rglob("*"))
    names = set(filter(_RECORD.fullmatch, found))
    side_by_side(store, lambda name: write_file(theirs / name, (ours / name).read_bytes()), names)
    remove_objects(theirs, set(filter(_RECORD.fullmatch, theirs.files())) - names)
    shutil.rmtree(ours, ignore_errors=True)


def is_half_published(store: Address) -> bool:
    """Whether `publish` was interrupted."""
    return "publishing" in store_attrs(store) and "fingerprint" in store_attrs(draft_of(store))


def own_files(store: Address, members: Collection[str]) -> list[str]:
    """Return the objects of a store's `members`. Any others in its folder are the user's."""
    return [n for n in store.files() if ZARRS_FILE.fullmatch(n) and n.partition("/")[0] in members]


def publish(store: Address, members: Collection[str], *, keep_earlier: bool = False) -> None:
    """Copy a finished draft over its store, which is marked as unfinished meanwhile.

    The draft goes last, so that calling this again completes it after an interruption.
    """

    def copy(source: Address, target: Address, names: Iterable[str]) -> None:
        side_by_side(store, lambda name: copy_file(source / name, target / name), names)

    draft = draft_of(store)
    old, new = own_files(store, members), own_files(draft, members)
    if keep_earlier:
        replaced = Address(f"{store}.work/replaced")
        numbers = [int(n) for name in replaced.files() if (n := name.split("/")[0]).isdecimal()]
        aside = replaced / str(max(numbers, default=0) + 1) / store.name
        copy(store, aside, [*old, "zarr.json"])
        logger.info("What was at %s is now at %s.", store, aside)
    attrs = {key: value for key, value in store_attrs(draft).items() if key != "fingerprint"}
    root = {"zarr_format": 3, "node_type": "group", "attributes": attrs | {"publishing": True}}
    write_file(store / "zarr.json", json.dumps(root).encode())
    remove_objects(store, set(old) - set(new))
    copy(draft, store, new)
    copy(draft, store, ["zarr.json"])
    remove_objects(draft, ["zarr.json"])
    remove_objects(draft, new)
