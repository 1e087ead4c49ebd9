"""The relatives among the rows of any set, and those that one store holds of another."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from dkt.classify.encoders.base import Item
from dkt.classify.encoders.sets import AnySet
from dkt.core.errors import InputError, leave_out_unreadable
from dkt.core.keys import fingerprint
from dkt.core.text import some
from dkt.io.feature_files import FeatureSet
from dkt.io.image_sets import ImageSet
from dkt.io.labels import RowList
from dkt.io.paths import stamps
from dkt.learning.links import Tie
from dkt.learning.relatives import Relatives, SplitRecord, find_copies, find_relatives
from dkt.learning.signatures import SIGNATURE, SKETCH, sign_file, sketch
from dkt.runtime.checkpoint import Arrays
from dkt.runtime.plan import Plan, seconds_of
from dkt.runtime.stage import Stage, Unit
from dkt.store.features import CHUNK_ROWS, FeatureStore

_STAGE = "relatives"
_MOST_ALIKE = 30  # pictures; a larger group that only looks tie together is a camera's background
_TASK_VALUES = 2**21  # of narrow rows; fewer would not repay a task
_ROLES = {"train": "training", "val": "validation", "test": "test", "pool": "pool"}


def relatives_of(found: AnySet, folder: Path) -> Relatives:
    """Return what must stay together, by look and by all that the set says of its rows."""
    return _search(_signatures(found, folder), found.rows, folder / "links")


def without_copies(
    store: FeatureStore,
    originals: FeatureStore,
    folder: Path,
    record: SplitRecord,
    roles: tuple[str, str] = ("train", "test"),
) -> FeatureStore:
    """Leave out the rows of `store` that are copies of `originals`, unless a class has no other.

    A pool also loses the rest of their bursts.
    """
    among = store.good & ((store.labels >= 0) | (roles[0] == "pool"))
    rows, source = (
        _copies(store, among, originals, folder),
        store.settings.get("source", store.path),
    )
    rest, (ours, theirs) = store.without(rows), (_ROLES[role] for role in roles)
    if ours != "pool" and len(lost := np.setdiff1d(store.labels[rows], rest.labels[rest.good])):
        raise InputError(
            f"{source}: every {ours} image of {some(store.classes[label] for label in lost)} is a "
            f"copy of a {theirs} image. Give sets that do not overlap, or omit --{roles[1]}."
        )
    names = [f"{source}/{name}" for name in store.names[rows]]
    record.leave_out(names, f"{ours} images", f"a copy of a {theirs} picture")
    if ours == "pool":
        rows = np.setdiff1d(_burst_mates(store, originals, folder), rows)
        names = [f"{source}/{name}" for name in store.names[rows]]
        record.leave_out(names, "pool images", f"in a burst or group with a {theirs} picture")
        return rest.without(rows)
    return rest


def _burst_mates(pool: FeatureStore, originals: FeatureStore, folder: Path) -> np.ndarray:
    """Return the rows of a `pool` that are relatives of labelled rows of `originals`.

    Without labels, rows of features that are near or in order may merely be of one class. So looks
    and order count for pictures alone.
    """
    usable, wanted = np.flatnonzero(pool.good), originals.good & (originals.labels >= 0)
    ours, theirs = pool.rows.take(usable), originals.rows.take(np.flatnonzero(wanted))
    first, second = _comparable(pool, originals, folder)
    signatures = np.concatenate([first[usable], second[wanted]])
    names = np.append("pool/" + ours.names, "originals/" + theirs.names)
    told = {
        name: np.append(getattr(ours, name), getattr(theirs, name))
        for name in ("groups", "events", "cameras", "times")
        if getattr(ours, name) is not None and getattr(theirs, name) is not None
    }
    both = RowList((), np.full(len(names), -1, np.int32), names, **told)
    relatives = _search(signatures, both, folder / "bursts")
    firm = relatives.links[np.isin(relatives.links["tie"], (Tie.SAME, Tie.BURST))]
    bursts, kin = Relatives(len(names), firm).groups, relatives.groups
    near = np.isin(bursts, bursts[len(usable) :])
    if signatures.dtype == SIGNATURE:
        near |= relatives.bordering(near)
        near |= np.isin(kin, kin[len(usable) :]) & (np.bincount(kin)[kin] <= _MOST_ALIKE)
    return usable[near[: len(usable)]]


def _search(signatures: np.ndarray, rows: RowList, folder: Path) -> Relatives:
    given = {"seconds": rows.times, "cameras": rows.cameras}
    with Stage(_STAGE, folder, None, noun="searches", total=1) as stage:
        links = stage.step(
            (signatures, rows),
            lambda: {"links": find_relatives(signatures, rows.names, rows.labels, **given).links},
        )["links"]
    return Relatives(len(rows), links).joined(rows.groups, rows.events)


def _comparable(first: FeatureStore, second: FeatureStore, folder: Path) -> list[np.ndarray]:
    """Return two stores' signatures, or their sketches unless both have signatures."""
    by_look = first.signatures is not None and second.signatures is not None
    return [(_signatures if by_look else _sketches)(store, folder) for store in (first, second)]


def _copies(
    store: FeatureStore, among: np.ndarray, originals: FeatureStore, folder: Path
) -> np.ndarray:
    """Return which of the rows `among` (bool) are copies of labelled rows of `originals`."""
    ours, theirs = _comparable(store, originals, folder)
    usable, wanted = np.flatnonzero(among), np.flatnonzero(originals.good & (originals.labels >= 0))
    ours, theirs = ours[usable], theirs[wanted]
    labels = (
        np.concatenate([store.labels[usable], len(store.classes) + originals.labels[wanted]]) + 1
    )
    with Stage("copies", folder / "copies", None, noun="searches", total=1) as stage:
        found = stage.step(
            (ours, theirs, labels), lambda: {"of": find_copies(ours, theirs, labels)}
        )
    same_pixels = np.isin(store.digests[usable], originals.digests[wanted])
    return usable[(found["of"] >= 0) | same_pixels]


def plan_relatives(found: AnySet) -> list[Plan]:
    """Return what `relatives_of` needs to read a set's images."""
    if not isinstance(found, ImageSet):
        return []
    count = len(found.rows)
    few = [Item(0, ref) for ref in found.refs[:: max(1, count // 8)][:8]]

    def seconds() -> float:
        return seconds_of(partial(_sign, few)) * count / len(few)

    tasks, disk = -(-count // CHUNK_ROWS), count * SIGNATURE.itemsize
    return [Plan(_STAGE, count, "images", tasks, disk=disk, estimate=seconds)]


def _signatures(found: AnySet, folder: Path) -> np.ndarray:
    if isinstance(found, FeatureStore):
        stored = found.signatures
        signatures = _sketches(found, folder) if stored is None else stored.view(SIGNATURE)[:, 0]
        signatures["digest"][~found.good] = 0
    elif isinstance(found, FeatureSet):
        signatures = np.zeros(len(found.rows), SKETCH)
        for rows, slab in found.slabs():
            signatures[rows] = sketch(slab)
    else:
        signatures, units = np.zeros(len(found.rows), SIGNATURE), []
        marks = stamps(found.refs)
        for start in range(0, len(signatures), CHUNK_ROWS):
            items = [Item(*item) for item in enumerate(found.refs[start:][:CHUNK_ROWS], start)]
            identity = fingerprint(start, [(str(item), marks[item.row]) for item in items])
            units.append(Unit(str(items[0]), items, identity))
        with Stage(_STAGE, folder / "signatures", None) as stage:
            for part in stage.map(_sign, units):
                signatures[part["rows"]] = part["signatures"]
    return signatures


def _sign(items: Sequence[Item]) -> Arrays:
    signatures = np.zeros(len(items), SIGNATURE)
    for place, item in enumerate(items):
        try:
            signatures[place] = sign_file(item.ref)
        except InputError as error:
            leave_out_unreadable(item, error)
    return {"rows": np.array([item.row for item in items], int), "signatures": signatures}


def _sketches(store: FeatureStore, folder: Path) -> np.ndarray:
    if (stored := store.sketches) is not None:
        return stored.view(SKETCH)[:, 0]
    store = FeatureStore.open(store.path)  # with no row left out, so that its parts serve again
    step = max(1, _TASK_VALUES * store.n_chunks // (store.shape[0] * store.shape[1]))
    runs = (range(store.n_chunks)[start:][:step] for start in range(0, store.n_chunks, step))
    units = [Unit(f"chunk {run[0]}", run, run) for run in runs]
    with Stage(_STAGE, folder / "sketches", store.fingerprint, noun="chunks") as stage:
        return np.concatenate([p["sketches"] for p in stage.map(partial(_sketch, store), units)])


def _sketch(store: FeatureStore, chunks: Sequence[int]) -> Arrays:
    return {"sketches": np.concatenate([sketch(store.read_chunk(index)) for index in chunks])}
