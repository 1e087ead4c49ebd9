"""Writing the rows of a feature store, of which those that have been made before are copied.

Each row has a key that stands for its input: an image's name and stamp, or the digest of imported
values. A finished store keeps a record of its keys, which holds for one version of the code.
The user's cache has a link to each record, through which stores lend rows to each other.
"""

import io
import os
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import groupby
from pathlib import Path
from typing import IO, Any, ClassVar

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from dkt.classify.encoders.base import Encoder, ImageEncoder, Item, load_encoder, nothing_readable
from dkt.classify.encoders.scaling import check_mostly_finite
from dkt.classify.encoders.sets import text_keys
from dkt.core.errors import (
    InputError,
    LeftOut,
    collecting_left_out,
    leave_out,
    leave_out_unreadable,
    record_left_out,
)
from dkt.core.keys import code_version, fingerprint
from dkt.io.feature_files import FeatureSet
from dkt.io.image_sets import ImageSet
from dkt.io.images import read_image
from dkt.io.output import atomic_write, cache_folder, store_attrs
from dkt.io.paths import can_read, is_url, stamps
from dkt.learning.signatures import SIGNATURE, SKETCH, sign, sketch
from dkt.runtime.checkpoint import Arrays, read_part, write_part
from dkt.runtime.plan import Plan, seconds_of
from dkt.runtime.stage import Stage, Unit
from dkt.store import features as stores
from dkt.store.chunks import Layout, chunk_file, is_sound, read_into, stated_checksum
from dkt.store.features import CHUNK_ROWS, FeatureStore, digest_of
from dkt.store.places import Address, Place, copy_file, side_by_side

_BATCH_IMAGES, _BATCH_PIXELS = 32, 2**20
_Chunk = tuple[Place, int, int]
_Made = tuple[Arrays, dict[int, int]]


@dataclass(frozen=True)
class _Reuse:
    """What a finished store, and others that lend to it, can give to its successor.

    Attributes
    ----------
    chunks
        The file, checksum and bits of each of their chunks, one store after another.
    places
        (rows,): where each row is in those chunks, or -1 if it has to be made.
    whole
        bool (chunks,): those that are the same in the store and its successor.
    arrays, left_out
        The stores' records of each row, and why those of `places` that are not good are not.
    """

    chunks: list[_Chunk]
    places: np.ndarray
    whole: np.ndarray
    arrays: Arrays
    left_out: list[LeftOut]


class Writer(ABC):
    """Brings the store at `out` up to date with a set whose rows are mixed, in so many `bits`."""

    name: ClassVar[str]
    noun: ClassVar[str]
    chunk_rows = CHUNK_ROWS
    signs = False

    def __init__(self, found: Any, out: Place, bits: int, *, borrows: bool = False) -> None:
        self.found, self.out, self.bits, self._borrows = found, out, bits, borrows

    def plan(self, encoder: Encoder, *, is_fitted: bool) -> Plan:
        """Return what is left to do."""
        count, tasks = len(self.found.rows), len(self._chunks)
        if is_fitted and (store_attrs(self.out) or self._lenders(encoder)):
            draft, reuse = stores.draft_folder(self.out), self._reuse(encoder, verify=False)
            stage, count, tasks = self._stage(encoder, draft), 0, 0
            for index, rows in self._unfinished(reuse):
                saved = stage.saved(self._identity(rows, reuse))
                if not (saved and is_sound(chunk_file(draft, index), int(saved["checksum"]))):
                    count, tasks = count + int((reuse.places[rows] < 0).sum()), tasks + 1
        each = partial(self.seconds_a_row, encoder, is_fitted)
        size = self.chunk_rows * self._layout(encoder).row_bytes
        needs = self._needs(encoder, tasks, size)
        return Plan(self.name, count, self.noun, estimate=lambda: count and count * each(), **needs)

    def write(self, encoder: Encoder, settings: dict[str, Any], *, overwrite: bool) -> FeatureStore:
        """Return the store. One that is there stays whole until its successor is finished."""
        out, draft = self.out, stores.draft_folder(self.out)
        reuse = self._reuse(encoder, verify=True)
        record_left_out(reuse.left_out)
        if reuse.whole.all() and (store := self._unchanged(encoder, settings)):
            return self._offer(store, encoder)

        rows, size = self.found.rows, self.chunk_rows
        stores.begin_store(draft, rows, encoder.blocks, size, encoder.to_dataset(), self.bits)
        with self._stage(encoder, draft) as stage, collecting_left_out() as left_out:
            kept = np.flatnonzero(reuse.whole).tolist()
            side_by_side(out, lambda i: copy_file(chunk_file(out, i), chunk_file(draft, i)), kept)
            stage.skip(sum(len(self.keys[self._chunks[index]]) for index in kept))
            made, checksums = self._make(stage, encoder, draft, reuse)
        record_left_out(left_out)

        stores.await_chunks(draft, checksums)
        checksums |= {index: reuse.chunks[index][1] for index in kept}
        likeness = made.pop("signatures", None), made.pop("sketches", None)  # not for the record
        record = self._record(stores.content_fingerprint(draft, made["good"]), encoder)
        listed = [checksums[index] for index in range(len(self._chunks))]
        arrays = {**made, "keys": self.keys, "checksums": listed, "bits": self.bits}
        arrays |= self._more_keys
        write_part(record, arrays, left_out=[*reuse.left_out, *left_out])
        store = stores.finish_store(draft, made["good"], made["digests"], settings, *likeness)
        if draft != out:
            keep = not overwrite and self._replaces_another(encoder)
            store = stores.publish_store(draft, out, keep_earlier=keep)
        shutil.rmtree(stores.progress_folder(out) / "chunks", ignore_errors=True)
        for stale in set(record.parent.glob("*.rows")) - {record}:
            stale.unlink()
        return self._offer(store, encoder)

    @property
    @abstractmethod
    def keys(self) -> np.ndarray:
        """uint64 (rows,): equal for inputs that give the same features."""

    @abstractmethod
    def seconds_a_row(self, encoder: Any, is_fitted: bool) -> float:
        """Time a few rows; with a makeshift fit, if the encoder has none yet."""

    @abstractmethod
    def _needs(self, encoder: Encoder, chunks: int, chunk_bytes: int) -> dict[str, Any]:
        """The tasks, memory and disk that it takes to write so many `chunks`."""

    @abstractmethod
    def _make(self, stage: Stage, encoder: Any, draft: Place, reuse: _Reuse) -> _Made:
        """Write the chunks that cannot be kept whole.

        Return `good` and `digests` for all rows, and those chunks' checksums.
        """

    def _left_out(self, places: np.ndarray, good: np.ndarray, why: list[LeftOut]) -> list[LeftOut]:
        """Return why the rows that failed before would again, and unplace those that might not."""
        return []

    @property
    def _more_keys(self) -> Arrays:
        """What the record holds for other stores' sake."""
        return {}

    def _offer(self, store: FeatureStore, encoder: Encoder) -> FeatureStore:
        """Let other stores find this one, and return it."""
        return store

    def _lenders(self, encoder: Encoder) -> list[Path]:
        """Return the records of the stores that may have some of the rows."""
        links = cache_folder().glob(f"stores/{_family(encoder)}-*") if self._borrows else ()
        return sorted(link.resolve() for link in links)

    @cached_property
    def _chunks(self) -> list[slice]:
        starts = range(0, len(self.found.rows), self.chunk_rows)
        return [slice(start, start + self.chunk_rows) for start in starts]

    def _layout(self, encoder: Encoder) -> Layout:
        return Layout(self.chunk_rows, encoder.blocks, self.bits)

    def _unfinished(self, reuse: _Reuse) -> list[tuple[int, slice]]:
        return [(i, rows) for i, rows in enumerate(self._chunks) if not reuse.whole[i]]

    def _identity(self, rows: slice, reuse: _Reuse) -> object:
        return rows, self.keys[rows], reuse.places[rows] < 0

    def _stage(self, encoder: Encoder, draft: Place) -> Stage:
        folder, total = stores.progress_folder(draft) / "chunks", len(self.found.rows)
        return Stage(self.name, folder, (encoder.cache_key, self.bits), noun=self.noun, total=total)

    def _record(self, content: str | None, encoder: Encoder) -> Path:
        key = fingerprint(code_version(), content, encoder.cache_key)
        return stores.progress_folder(self.out) / f"{key}.rows"

    def _reuse(self, encoder: Encoder, *, verify: bool) -> _Reuse:
        """Find the rows that the store has. To `verify` them, all its chunks are read."""
        size, places = self.chunk_rows, np.full(len(self.keys), -1)
        record = read_part(self._record(store_attrs(self.out).get("fingerprint"), encoder))
        nothing = _Reuse([], places, np.zeros(len(self._chunks), bool), {}, [])
        if record is None or not self._can_copy(record.arrays):
            return nothing
        try:
            arrays = self._facts(self.out, record.arrays, verify)
        except InputError:
            return nothing
        keys, chunks = record.arrays["keys"], _chunks_of(self.out, record.arrays)
        sound = _are_sound(self.out, chunks, verify)
        places = find_keys(self.keys, keys, np.repeat(sound, size)[: len(keys)])
        left_out = self._left_out(places, record.arrays["good"], record.left_out)
        whole = [
            np.array_equal(keys[rows], self.keys[rows]) and sound[i] and places[rows].min() >= 0
            for i, rows in enumerate(self._chunks)
        ]
        is_alike = record.arrays["bits"] == self.bits
        return _Reuse(chunks, places, np.array(whole) & is_alike, arrays, left_out)

    def _can_copy(self, record: Arrays) -> bool:
        """Whether a store's rows are what this one needs, or can be packed to that."""
        return record["bits"] in (16, self.bits)

    def _facts(self, store: Place, record: Arrays, verify: bool) -> Arrays:
        """Return what goes with each row of a store. A plan needs no signatures."""
        more = {"signatures": stores.read_list(store, "signature")} if verify and self.signs else {}
        return {"good": record["good"], "digests": record["digests"]} | more

    def _unchanged(self, encoder: Encoder, settings: dict[str, Any]) -> FeatureStore | None:
        """Return the store if all but its features is sound, and as it would be written."""
        with suppress(InputError):
            store, theirs = FeatureStore.open(self.out), load_encoder(self.out)
            stored = store.rows, len(store.digests), store.settings, theirs and theirs.classes
            wanted = self.found.rows, len(self.keys), settings, encoder.classes
            if fingerprint(stored) == fingerprint(wanted):
                return store
        return None

    def _replaces_another(self, encoder: Encoder) -> bool:
        """Whether the store is of another encoder, or mostly of rows that the set lacks."""
        if store_attrs(self.out).get("encoder_fingerprint") != encoder.fingerprint:
            return True
        with suppress(InputError):
            names = stores.read_list(self.out, "name").tolist()
            return 2 * len(set(names).intersection(self.found.rows.names)) < len(names)
        return False


def find_keys(wanted: np.ndarray, keys: np.ndarray, usable: np.ndarray) -> np.ndarray:
    """Return where each of `wanted` is among the `usable` `keys`, or -1."""
    distinct, first = np.unique(keys[usable], return_index=True)
    places = np.append(np.flatnonzero(usable)[first], -1)
    return places[pd.Index(distinct).get_indexer(pd.Index(wanted))]


def _family(encoder: Encoder) -> str:
    return fingerprint(code_version(), encoder.cache_key)


def _chunks_of(store: Place, record: Arrays) -> list[_Chunk]:
    checksums, bits = record["checksums"].tolist(), int(record["bits"])
    return [(chunk_file(store, i), checksum, bits) for i, checksum in enumerate(checksums)]


def _are_sound(store: Place, chunks: list[_Chunk], verify: bool) -> list[bool]:
    return side_by_side(store, lambda chunk: is_sound(*chunk[:2], verify=verify), chunks)


def watched(stage: Stage, identity: object, file: Place) -> list[Path]:
    """Return the `files` of the unit that writes a chunk.

    A stage watches only files on disks, so here it is made to redo a chunk that a bucket lacks.
    """
    if isinstance(file, Path):
        return [file]
    with collecting_left_out():
        saved = stage.saved(identity)
    if saved and not is_sound(file, int(saved["checksum"]), verify=True):
        stage.drop(identity)
    return []


class ImageWriter(Writer):
    """Encodes images on the workers, a chunk a task."""

    name, noun = "features", "images"
    signs = True
    found: ImageSet

    @property
    def keys(self) -> np.ndarray:
        return self.both_keys["keys"]

    @cached_property
    def both_keys(self) -> Arrays:
        """``keys`` stay when the set is moved; ``files`` are the same in any set with the file."""
        refs, real = self.found.refs, cache(os.path.realpath)
        marks = [str(stamp or ref) for ref, stamp in zip(refs, stamps(refs), strict=True)]
        parts = (str(ref).rpartition("/") for ref in refs)
        files = (f"{home if is_url(home) else real(home)}/{name}" for home, _, name in parts)
        return {
            "keys": text_keys(map("{}/{}".format, self.found.rows.names, marks)),
            "files": text_keys(map("{}/{}".format, files, marks)),
        }

    @property
    def _more_keys(self) -> Arrays:
        return self.both_keys

    def _offer(self, store: FeatureStore, encoder: Encoder) -> FeatureStore:
        if isinstance(self.out, Address):
            return store
        folder = cache_folder() / "stores"
        with suppress(OSError):  # then others make the rows again
            folder.mkdir(0o700, parents=True, exist_ok=True)
            with atomic_write(folder / f"{_family(encoder)}-{fingerprint(self.out)}") as draft:
                draft.symlink_to(self._record(store.fingerprint, encoder))
            for link in folder.glob("*-*"):
                if not link.exists():
                    link.unlink()
        return store

    def _reuse(self, encoder: Encoder, *, verify: bool) -> _Reuse:
        reuse = super()._reuse(encoder, verify=verify)
        for path in self._lenders(encoder):
            with suppress(OSError, InputError):
                record = read_part(path) if (reuse.places < 0).any() else None
                if record and self._can_copy(record.arrays):
                    self._borrow(reuse, path.parents[2], record.arrays, verify)
        return reuse

    def _borrow(self, reuse: _Reuse, lender: Path, record: Arrays, verify: bool) -> None:
        """Add to `reuse` the rows that it lacks, and that the store `lender` has."""
        rows, chunks = np.flatnonzero(reuse.places < 0), _chunks_of(lender, record)
        places = find_keys(self.both_keys["files"][rows], record["files"], record["good"])
        needed = np.unique(places[places >= 0] // self.chunk_rows).tolist()
        if sound := [i for i in needed if is_sound(*chunks[i][:2], verify=verify)]:
            start = len(reuse.chunks) * self.chunk_rows
            for name, values in self._facts(lender, record, verify).items():
                earlier = np.resize(reuse.arrays.get(name, values), (start, *values.shape[1:]))
                reuse.arrays[name] = np.concatenate([earlier, values])
            lent = np.isin(places // self.chunk_rows, sound)
            reuse.places[rows[lent]] = start + places[lent]
            reuse.chunks.extend(chunks)

    def seconds_a_row(self, encoder: ImageEncoder, is_fitted: bool) -> float:
        count = len(self.found.rows)
        few = self.found.take(np.arange(0, count, max(1, count // 8))[:8])
        items = [Item(row, ref) for row, ref in enumerate(few.refs)]
        with threadpool_limits(1), collecting_left_out():
            encoder = encoder if is_fitted else encoder.fit(few)
            return seconds_of(lambda: list(_encode(encoder, items))) / len(items)

    def _needs(self, encoder: Encoder, chunks: int, chunk_bytes: int) -> dict[str, Any]:
        memory = 3 * chunk_bytes + encoder.memory
        return {"tasks": chunks, "memory": memory, "disk": chunks * chunk_bytes}

    def _left_out(self, places: np.ndarray, good: np.ndarray, why: list[LeftOut]) -> list[LeftOut]:
        entries, lasting = {entry.name: entry for entry in why}, []
        for row in np.flatnonzero((places >= 0) & ~good[places]):
            entry = entries.get(str(self.found.refs[row]))
            if entry and not (entry.retry and can_read(entry.retry)):
                lasting.append(entry)
            else:
                places[row] = -1
        return lasting

    def _make(self, stage: Stage, encoder: ImageEncoder, draft: Place, reuse: _Reuse) -> _Made:
        count, units, checksums = len(self.keys), [], {}
        for index, rows in self._unfinished(reuse):
            copies = [
                None if place < 0 else (*reuse.chunks[place // CHUNK_ROWS], place % CHUNK_ROWS)
                for place in reuse.places[rows].tolist()
            ]
            items = list(map(Item, range(count)[rows], self.found.refs[rows], copies))
            identity = self._identity(rows, reuse)
            files = watched(stage, identity, chunk_file(draft, index))
            units.append(Unit(f"chunk {index}", items, identity, files))
        made = {"good": np.zeros(count, bool), "digests": np.zeros(count, np.uint64)}
        made["signatures"] = np.zeros((count, SIGNATURE.itemsize), np.uint8)
        for name, values in reuse.arrays.items():
            made[name][reuse.places >= 0] = values[reuse.places[reuse.places >= 0]]
        with encoder.placed(stage.folder) as placed:
            work = partial(_write_images, placed, draft, count, self._layout(encoder))
            for (index, _), part in zip(
                self._unfinished(reuse), stage.map(work, units), strict=True
            ):
                checksums[index] = int(part["checksum"])
                made["good"][part["rows"]], made["digests"][part["rows"]] = True, part["digests"]
                made["signatures"][part["rows"]] = part["signatures"]
        if not made["good"].any():
            raise nothing_readable(self.found)
        return made, checksums


def _write_images(
    encoder: ImageEncoder, draft: Place, count: int, layout: Layout, items: Sequence[Item]
) -> Arrays:
    index = items[0].row // layout.rows
    start, blank = index * layout.rows, layout.stored(np.zeros((1, layout.width)))
    chunk = blank.repeat(min(layout.rows, count - start), axis=0)
    copies = dict(_copies(items, layout))
    for row, copy in copies.items():
        chunk[row - start] = copy
    new = [item for item in items if item.row not in copies]
    rows, digests, signatures = [], [], []
    files = {item.row: item.ref for item in items}
    with threadpool_limits(1, user_api="blas"):  # so that no bit depends on the threads
        for row, image, features in _encode(encoder, new):
            chunk[row - start] = layout.stored(features[None])
            rows.append(row)
            digests.append(digest_of(image))
            signatures.append(sign(image, files[row]))
    return {
        "checksum": np.array(layout.write(chunk_file(draft, index), chunk)),
        "rows": np.array(rows, int),
        "digests": np.array(digests, np.uint64),
        "signatures": np.array(signatures, SIGNATURE)[:, None].view(np.uint8),
    }


def _copies(items: Sequence[Item], layout: Layout) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the earlier rows that are in reach, as they are to be stored. None is packed twice."""
    earlier = [(item.earlier, item.row) for item in items if item.earlier]
    earlier.sort(key=lambda each: (str(each[0][0]), each[0][3]))
    for (file, checksum, bits), own in groupby(earlier, lambda each: each[0][:3]):
        places = {row: place for (*_, place), row in own}
        size = replace(layout, bits=bits).row_bytes
        stored = np.empty((len(places), size), np.uint8)
        with suppress(OSError, ValueError):
            if stated_checksum(file) == checksum:
                read_into(
                    file, [(size * n, r) for n, r in zip(places.values(), stored, strict=True)]
                )
                if stated_checksum(file) == checksum:
                    rows = stored if bits == layout.bits else layout.stored(stored.view("<f2"))
                    yield from zip(places, rows, strict=True)


def _encode(
    encoder: ImageEncoder, items: Sequence[Item]
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Yield the row, pixels and features of each image that can be read."""
    batch: dict[int, np.ndarray] = {}
    for item in items:
        try:
            batch[item.row] = read_image(item.ref, at_least=encoder.side)
        except InputError as error:
            leave_out_unreadable(item, error)
        pixels = sum(image.size // 3 for image in batch.values())
        if item is items[-1] or len(batch) == _BATCH_IMAGES or pixels > _BATCH_PIXELS:
            features = encoder.encode([*batch.values()])
            yield from zip(batch, batch.values(), features, strict=True)
            batch = {}


class ArrayWriter(Writer):
    """Imports users' own features in this process, in bounded memory.

    Each chunk needs rows from all over the source, so the source is read front to back into a
    scratch file, from which single rows are cheap to fetch.
    """

    name, noun = "import", "rows"
    found: FeatureSet

    def __init__(self, found: FeatureSet, out: Place, bits: int) -> None:
        super().__init__(found, out, bits)
        # Narrow rows go in longer chunks, which keeps the number of files and tasks down.
        self.chunk_rows = CHUNK_ROWS * int(np.clip(2**14 // found.width, 1, 16))

    @property
    def keys(self) -> np.ndarray:
        return self._checked["digests"]

    def write(self, encoder: Encoder, settings: dict[str, Any], *, overwrite: bool) -> FeatureStore:
        bad = self.found.take(np.flatnonzero(~self._checked["good"]))
        names = bad.rows.names[np.argsort(bad.positions)]
        leave_out((f"{bad.source}/{name}" for name in names), "NaN or infinite features")
        return super().write(encoder, settings, overwrite=overwrite)

    def seconds_a_row(self, encoder: Encoder, is_fitted: bool) -> float:
        few = self.found.take(np.argsort(self.found.positions)[:CHUNK_ROWS])
        writer = partial(ArrayWriter, few, self.out, self.bits)
        return seconds_of(lambda: writer()._spill(encoder, io.BytesIO())) / len(few.rows)

    def _needs(self, encoder: Encoder, chunks: int, chunk_bytes: int) -> dict[str, Any]:
        count = len(self.found.rows) if chunks else 0
        disk = chunks * chunk_bytes + count * SKETCH.itemsize * (self.bits < 16)
        return {"tasks": 1, "disk": disk, "scratch": count * chunk_bytes // self.chunk_rows}

    def _make(self, stage: Stage, encoder: Encoder, draft: Place, reuse: _Reuse) -> _Made:
        layout, checksums = self._layout(encoder), {}
        with tempfile.TemporaryFile(dir=stage.folder) as scratch:
            spilt = cache(partial(self._spill, encoder, scratch))
            for index, rows in self._unfinished(reuse):
                file, identity = chunk_file(draft, index), self._identity(rows, reuse)
                copy = partial(self._copy, scratch, spilt, layout, rows, file)
                count, files = len(self.keys[rows]), watched(stage, identity, file)
                part = stage.step(identity, copy, count=count, files=files)
                checksums[index] = int(part["checksum"])
            return self._checked | ({"sketches": spilt()[1]} if self.bits < 16 else {}), checksums

    @cached_property
    def _checked(self) -> Arrays:
        """Which rows are finite, and the digest of each."""
        count = len(self.found.rows)
        good, digests = np.empty(count, bool), np.empty(count, np.uint64)
        for rows, slab in self.found.slabs():
            good[rows] = np.isfinite(slab).all(axis=1)
            digests[rows] = np.fromiter(map(digest_of, slab), np.uint64, len(rows))
        check_mostly_finite(self.found, good)
        return {"good": good, "digests": digests}

    def _spill(self, encoder: Encoder, file: IO[bytes]) -> tuple[np.ndarray, np.ndarray]:
        """Write the scaled rows in the source's order, and return each one's place in the file.

        Packing would hide that two rows are near, so their sketches from before are returned too.
        """
        good, layout = self._checked["good"], self._layout(encoder)
        sketches = np.zeros((len(good) if layout.packing else 0, 1), SKETCH)
        places, written = np.empty(len(good), int), 0
        for rows, slab in self.found.slabs():
            slab[~good[rows]] = 0
            scaled = encoder.encode(slab).astype(np.float16)
            scaled[~good[rows]] = 0
            file.write(layout.stored(scaled).tobytes())
            if layout.packing:
                sketches[rows, 0] = sketch(scaled)
            places[rows] = np.arange(written, written := written + len(rows))
        return places, sketches.view(np.uint8)

    def _copy(
        self, scratch: IO[bytes], spilt: Callable[[], Any], layout: Layout, rows: slice, file: Place
    ) -> dict[str, int]:
        data, size = bytearray(), layout.row_bytes
        for place in spilt()[0][rows].tolist():
            scratch.seek(size * place)
            data += scratch.read(size)
        return {"checksum": layout.write(file, np.frombuffer(data, np.uint8).reshape(-1, size))}
