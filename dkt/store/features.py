"""The feature store: rows of 16 bits or fewer in checksummed chunks, with their names and classes.

A store is written in three steps: `begin_store` freezes the list of rows, `write_chunk` fills it
in any order from any process, and `finish_store` says which rows are good. Only then does it open.
One that is to replace a finished store is written as a draft, and then moved in by `publish_store`.
"""

import hashlib
import json
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, lru_cache, partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import xarray as xr
import zarr
from zarr.codecs import BytesCodec, Crc32cCodec, ZstdCodec

from dkt.core.errors import InputError
from dkt.io.labels import RowList
from dkt.io.late import is_shared, patiently, refresh
from dkt.io.output import check_output, format_name, link_file, store_attrs, work_folder
from dkt.io.remote import is_remote
from dkt.store import buckets
from dkt.store.bits import Packing, PackingCodec
from dkt.store.chunks import (
    Layout,
    chunk_file,
    read_checked,
    read_into,
    read_late,
    stated_checksum,
    stored_rows,
)
from dkt.store.format import Format, damaged, read_group, reading, replacing_store, write_group
from dkt.store.places import Address, Place, for_zarr, place_of, remove_objects, side_by_side

if TYPE_CHECKING:
    import dask.array as da

T = TypeVar("T")
P = TypeVar("P", bound=Place)

FORMAT = Format("dkt-features", 2)
_UNPACKED = replace(FORMAT, version=1)  # all that a store of 16 bits needs
BITS = (16, 4, 2, 1)
CHUNK_ROWS = 256

_OPTIONAL = {"group": "groups", "event": "events", "camera": "cameras", "time": "times"}
"""The arrays that a store has only if its set does, each with its name in a `RowList`."""
_DESCRIPTION = ("class", "label", "name", *_OPTIONAL)
_STATUS = ("good", "digest")
_LIKENESS = ("signature", "sketch")
_MEMBERS = ("features", "encoder", *_DESCRIPTION, *_STATUS, *_LIKENESS)


@dataclass(frozen=True)
class FeatureStore:
    """A finished store of features. It is cheap to open and to send to workers.

    Attributes
    ----------
    path
        A `Path`, or an address in an object store, which `str` spells.
    shape
        (rows, features).
    blocks
        The columns of each kind of feature, such as ``{"fisher": slice(0, 32768), ...}``.
    fingerprint
        Changes whenever the rows, their labels or their values do.
    encoder_fingerprint
        Equal for two stores if and only if their features are comparable.
    settings
        What made the store.
    bits
        In how many a feature is stored. Rows are read as float16 whatever it is.
    excluded
        Rows that count as not `good` here, whatever the store says.
    stored_fingerprint
        That of its files, with no row excluded.
    """

    path: Place
    shape: tuple[int, int]
    chunk_rows: int
    blocks: dict[str, slice] = field(hash=False)
    fingerprint: str = field(repr=False)
    encoder_fingerprint: str = field(repr=False)
    settings: dict[str, Any] = field(repr=False, hash=False)
    bits: int = 16
    excluded: tuple[int, ...] = field(default=(), repr=False)
    stored_fingerprint: str = field(default="", repr=False)

    @classmethod
    def open(cls, path: "str | Place") -> "FeatureStore":
        """Open the store at `path`, or refuse it if it is unfinished, partial or something else."""
        path = _anew(place_of(path))
        check = partial(_finished_attrs, path)
        attrs = patiently(path, check) if isinstance(path, Path) and path.exists() else check()
        with reading(path):
            array, own = _open_array(path, "features"), attrs["fingerprint"]
            made = own, attrs["encoder_fingerprint"], attrs["settings"], attrs.get("bits", 16)
            rows, width = array.shape
            store = cls(path, (rows, width), array.chunks[0], _blocks(attrs), *made, (), own)
        for name in (*_DESCRIPTION, *_STATUS, *_LIKENESS):
            if name not in (*_OPTIONAL, *_LIKENESS) or (path / name).exists():
                _list_files(path, _open_array(path, name), name)
        if content_fingerprint(path, store.good) != own:
            raise damaged(path, "some of its files are missing, cut short or from another store")
        return store

    @property
    def source(self) -> str:
        """What messages call it."""
        return str(self.path)

    @cached_property
    def rows(self) -> RowList:
        """All that the set said of its rows."""
        present = (name for name in _OPTIONAL if self.has(name))
        optional = {_OPTIONAL[name]: self._read(name) for name in present}
        return RowList(self.classes, self.labels, self.names, **optional)

    @cached_property
    def classes(self) -> tuple[str, ...]:
        """The names of the classes."""
        return tuple(self._read("class").tolist())

    @cached_property
    def labels(self) -> np.ndarray:
        """int32 (rows,): an index into `classes`, or -1 for a row with no label."""
        return self._read("label")

    @cached_property
    def good(self) -> np.ndarray:
        """bool (rows,): False where the input could not be read. Such rows are all zero."""
        good = self._read("good")
        good[list(self.excluded)] = False
        return good

    @cached_property
    def names(self) -> np.ndarray:
        """(rows,) strings: an image's relative path, or a row's number in the user's array."""
        return self._read("name")

    @property
    def groups(self) -> np.ndarray | None:
        """(rows,) strings that name what must stay together in any split, or None."""
        return self.rows.groups

    @cached_property
    def digests(self) -> np.ndarray:
        """uint64 (rows,): equal for rows that were made from the same pixels or values."""
        return self._read("digest")

    @property
    def signatures(self) -> np.ndarray | None:
        """uint8 (rows, bytes), by which relatives are found; None if the store has none."""
        return self._read("signature") if self.has("signature") else None

    @property
    def sketches(self) -> np.ndarray | None:
        """uint8 (rows, bytes), likewise, of rows as they were before they were packed."""
        return self._read("sketch") if self.has("sketch") else None

    @cached_property
    def layout(self) -> Layout:
        """What a chunk holds."""
        return Layout(self.chunk_rows, self.blocks, self.bits)

    @property
    def packing(self) -> Packing | None:
        """How the rows are stored; None at 16 bits."""
        return self.layout.packing

    def has(self, name: str) -> bool:
        """Whether it has one of the arrays that a store may lack."""
        return self._own((self.path / name).exists)

    def without(self, rows: np.ndarray) -> "FeatureStore":
        """Return the store with some `rows` marked as not `good`. Its files stay as they are."""
        if not len(rows):
            return self
        digest = hashlib.sha256(self.fingerprint.encode() + rows.tobytes()).hexdigest()[:32]
        return replace(self, fingerprint=digest, excluded=(*self.excluded, *rows.tolist()))

    @property
    def n_chunks(self) -> int:
        """The number of chunks. All but the last have `chunk_rows` rows."""
        return -(-self.shape[0] // self.chunk_rows)

    def read_chunk(self, index: int) -> np.ndarray:
        """Read float16 (rows, features), or refuse a chunk that is missing or damaged."""
        return self.layout.features(self.read_stored(index))

    def read_stored(self, index: int) -> np.ndarray:
        """Read and check a chunk as it is stored: uint8 (rows, row_bytes)."""
        content = self._own(partial(self._from_chunk, index, read_checked))
        return content.reshape(self.chunk_rows, -1)[: self.shape[0] - index * self.chunk_rows]

    def read_rows(self, rows: np.ndarray) -> np.ndarray:
        """Read float16 (len(rows), features). At 16 bits, whole chunks are read, each once."""
        if self.packing:
            return self.packing.unpack(self.read_packed(rows))
        features = np.empty((len(rows), self.shape[1]), np.float16)
        chunks, places = np.divmod(rows, self.chunk_rows)
        for chunk in np.unique(chunks):
            features[chunks == chunk] = self.read_chunk(int(chunk))[places[chunks == chunk]]
        return features

    def read_packed(self, rows: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """Read and check uint8 (len(rows), row_bytes), into the first rows of `out` if it is given.

        From a disk no other byte is read. Rows that follow each other here and in a chunk take one
        call.
        """
        packing = self.packing
        assert packing
        size, (chunks, places) = packing.row_bytes, np.divmod(rows, self.chunk_rows)
        found = np.empty((len(rows), size), np.uint8) if out is None else out[: len(rows)]
        starts = np.flatnonzero((np.diff(rows, prepend=-2) != 1) | (places == 0))
        runs = np.c_[chunks[starts], places[starts], starts, np.append(starts, len(rows))[1:]]
        pieces = {
            chunk: [(place * size, found[a:b]) for _, place, a, b in own]
            for chunk, own in groupby(sorted(runs.tolist()), itemgetter(0))
        }

        def read(chunk: int) -> None:
            self._from_chunk(chunk, partial(read_into, pieces=pieces[chunk]))

        def read_again(file: Place, chunk: int) -> None:
            read_into(file, pieces[chunk])
            if not packing.sound(found[chunks == chunk]).all():
                raise ValueError("the checksum differs")

        self._own(partial(side_by_side, self.path, read, pieces))
        for chunk in set(chunks[~packing.sound(found)].tolist()):
            self._from_chunk(chunk, partial(read_again, chunk=chunk))
        return found

    def to_dask(self) -> "da.Array":
        """All rows as a lazy float16 array, a chunk of the store a block."""
        import dask.array as da  # a stored model predicts without Dask

        name = f"read-features-{self.fingerprint}"
        graph = {(name, i, 0): (self.read_chunk, i) for i in range(self.n_chunks)}
        chunks = da.core.normalize_chunks((self.chunk_rows, -1), self.shape)
        return da.Array(graph, name, chunks, meta=np.empty((0, 0), np.float16))

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave out the cached lists, which grow with the rows."""
        return type(self), tuple(getattr(self, each.name) for each in fields(self))

    def _read(self, name: str) -> np.ndarray:
        return self._own(partial(read_list, self.path, name))

    def _from_chunk(self, index: int, read: Callable[[Place], T]) -> T:
        _meet(file := chunk_file(self.path, index), self.stored_fingerprint)
        return read_late(self.path, file, partial(read, file))

    def _own(self, read: Callable[[], T]) -> T:
        """Return ``read()``, but never from a store that was at this path before or since."""

        def check() -> None:
            if store_attrs(self.path).get("fingerprint") != self.stored_fingerprint:
                raise InputError(
                    f"{self.path} was changed or deleted while in use. Run the command again."
                )

        if isinstance(self.path, Address):  # which is marked as unfinished before it changes
            try:
                return read()
            finally:
                check()
        try:
            check()
        except InputError:
            patiently(self.path, check)
        return read()


def digest_of(values: np.ndarray) -> int:
    """64 bits that stand for an image's pixels or a row's values."""
    return int.from_bytes(hashlib.sha256(np.ascontiguousarray(values).data).digest()[:8])


def packing_of(bits: int, blocks: Mapping[str, slice]) -> Packing | None:
    """How rows of so many `bits` are stored; None if as float16."""
    return Layout(1, blocks, bits).packing


def row_bytes(bits: int, blocks: Mapping[str, slice]) -> int:
    """The size of a stored row."""
    return Layout(1, blocks, bits).row_bytes


def bits_of(path: Place) -> int:
    """The bits of a store's features, or of those on which a model was trained."""
    return (store_attrs(path / "encoder") | store_attrs(path)).get("bits", 16)


def is_store(location: "str | Place") -> bool:
    """Whether dkt wrote a store there, even if a copy has lost the file that says so."""
    if "://" in str(location) and not is_remote(str(location)):
        return False
    path, members = _anew(place_of(location)), ("features", "encoder")
    return bool(format_name(path)) or all((path / m / "zarr.json").exists() for m in members)


def check_place(path: Place, *, overwrite: bool, inputs: Sequence[object]) -> None:
    """Refuse to write a feature store where that would cost the user something."""
    if isinstance(path, Address):
        buckets.check_vacant(path, FORMAT.name, inputs)
    else:
        check_output(_anew(path), store=FORMAT.name, overwrite=overwrite, inputs=inputs)


def progress_folder(path: Place) -> Path:
    """Where a store keeps records of progress: in the array's folder, which no reader lists."""
    if isinstance(path, Address):
        return buckets.local_folder(path)
    return path / "features" / "progress"


def draft_folder(path: Place) -> Place:
    """Where to write the store that is to be at `path`: there, unless a finished one is there."""
    if "fingerprint" not in store_attrs(path) and format_name(path) in (None, FORMAT.name):
        return path
    return buckets.draft_of(path) if isinstance(path, Address) else work_folder(path) / "draft"


def claim_store(path: Place) -> None:
    """Mark a vacant path as an unfinished feature store, or finish moving a draft to it."""
    if not format_name(path):
        zarr.create_group(for_zarr(path), attributes=_UNPACKED.attrs)
    elif isinstance(path, Address) and buckets.is_half_published(path):
        buckets.publish(path, _MEMBERS)


def begin_store(
    path: Place,
    rows: RowList,
    blocks: Mapping[str, slice],
    chunk_rows: int,
    encoder: xr.Dataset,
    bits: int = 16,
) -> None:
    """Write all but the features and their status. Chunks that are already there are kept."""
    packing = packing_of(bits, blocks)
    attrs = (FORMAT.attrs | {"bits": bits} if packing else _UNPACKED.attrs) | {
        "blocks": [[name, block.start, block.stop] for name, block in blocks.items()],
        "encoder_fingerprint": encoder.attrs.get("fingerprint", ""),
    }
    claim_store(path)
    root = zarr.open_group(for_zarr(path), mode="r+", zarr_format=3, use_consolidated=False)
    root.attrs.put(attrs)
    for name in (*_STATUS, *_OPTIONAL, *_LIKENESS):
        if name in root:
            del root[name]
    _write_list(root, "class", "class", np.array(rows.classes, object))
    _write_list(root, "label", "row", rows.labels.astype(np.int32))
    _write_list(root, "name", "row", rows.names)
    for name, attribute in _OPTIONAL.items():
        if (values := getattr(rows, attribute)) is not None:
            _write_list(root, name, "row", values)
    write_group(path, "encoder", encoder)

    width = max(block.stop for block in blocks.values())
    _clear_features(path, -(-len(rows) // chunk_rows))
    root.create_array(
        "features",
        shape=(len(rows), width),
        chunks=(chunk_rows, width),
        dtype=np.float16,
        fill_value=np.nan,
        serializer=PackingCodec.of(packing) if packing else BytesCodec(),
        compressors=Crc32cCodec(),
        dimension_names=("row", "feature"),
    )


def write_chunk(path: Place, index: int, features: np.ndarray) -> None:
    """Write a whole chunk of a store that has been begun."""
    attrs, array = store_attrs(path), _open_array(path, "features")
    layout = Layout(array.chunks[0], _blocks(attrs), attrs.get("bits", 16))
    layout.write(chunk_file(path, index), stored_rows(features, layout.packing))


def await_chunks(path: Place, checksums: Mapping[int, int]) -> None:
    """Wait until this host sees the chunks that workers wrote with these checksums, by index."""

    def check(file: Place, checksum: int) -> None:
        if stated_checksum(file) != checksum:
            raise ValueError("it is an earlier one")

    def wait(index: int) -> None:
        file = chunk_file(path, index)
        read_late(path, file, partial(check, file, checksums[index]))

    side_by_side(path, wait, checksums)


def finish_store(
    path: Place,
    good: np.ndarray,
    digests: np.ndarray,
    settings: Mapping[str, Any],
    signatures: np.ndarray | None = None,
    sketches: np.ndarray | None = None,
) -> FeatureStore:
    """Record which rows are good, and make the store readable."""
    root = zarr.open_group(for_zarr(path), mode="r+", zarr_format=3, use_consolidated=False)
    _write_list(root, "digest", "row", digests)
    _write_list(root, "good", "row", good)
    for name, values in zip(_LIKENESS, (signatures, sketches), strict=True):
        if values is not None:
            _write_list(root, name, "row", values)
    members = [name for name in _MEMBERS if name in root]
    members += sorted(f"encoder/{name}" for name in read_group(path, "encoder").variables)
    fingerprint = content_fingerprint(path, good)
    root.attrs.update({"settings": dict(settings), "members": members, "fingerprint": fingerprint})
    return FeatureStore.open(path)


def content_fingerprint(path: Place, good: np.ndarray) -> str:
    """A digest of a store's rows, from the checksums of its chunks."""
    digest = hashlib.sha256(json.dumps(store_attrs(path)["blocks"]).encode())
    files: list[Place] = []
    for name in _DESCRIPTION:
        if (path / name).exists():
            files += sorted(_list_files(path, _open_array(path, name), name), key=str)
    files += [chunk_file(path, i) for i in range(_open_array(path, "features").nchunks)]
    for checksum in side_by_side(
        path, lambda file: read_late(path, file, partial(stated_checksum, file)), files
    ):
        digest.update(checksum.to_bytes(4))
    digest.update(good.tobytes())
    return digest.hexdigest()[:32]


def publish_store(draft: Place, path: Place, *, keep_earlier: bool = False) -> FeatureStore:
    """Put a finished `draft` at `path`. On a disk, both stay whole until that is done.

    With `keep_earlier`, the store that was there moves to the work folder of `path`.
    """
    if isinstance(path, Address) and draft != path:
        buckets.publish(path, _MEMBERS, keep_earlier=keep_earlier)
    elif isinstance(path, Path) and isinstance(draft, Path) and draft != path:
        aside = work_folder(path) if keep_earlier else None
        with replacing_store(path, FORMAT, overwrite=True, aside=aside) as place:
            shutil.copytree(draft, place, copy_function=link_file)
        shutil.rmtree(draft)
        with suppress(OSError):
            draft.parent.rmdir()
    return FeatureStore.open(path)


def copy_rows(store: FeatureStore, rows: np.ndarray, path: Path) -> FeatureStore:
    """Store some `rows` of a store at `path`, in place of any store that is there."""
    draft, size, encoder = draft_folder(path), store.chunk_rows, read_group(store.path, "encoder")
    begin_store(draft, store.rows.take(rows), store.blocks, size, encoder, store.bits)
    for index, start in enumerate(range(0, len(rows), size)):
        some = rows[start : start + size]
        stored = store.read_packed(some) if store.packing else store.read_rows(some).view(np.uint8)
        store.layout.write(chunk_file(draft, index), stored)
    likeness = (None if each is None else each[rows] for each in (store.signatures, store.sketches))
    finish_store(draft, store.good[rows], store.digests[rows], store.settings, *likeness)
    return publish_store(draft, path)


def read_list(path: Place, name: str) -> np.ndarray:
    """Read one of the arrays that describe the rows or the classes."""
    array = _open_array(path, name)
    parts = [np.empty((0, *array.shape[1:]), array.dtype)]
    for index, file in enumerate(_list_files(path, array, name)):
        parts.append(np.asarray(read_late(path, file, partial(array.get_block_selection, index))))
    values = np.concatenate(parts)
    return values.astype(object) if values.dtype.kind in "UT" else values


def _write_list(root: zarr.Group, name: str, dimension: str, values: np.ndarray) -> None:
    is_text = values.dtype.kind in "OUT"
    array = root.create_array(
        name,
        shape=values.shape,
        chunks=(max(1, min(len(values), 2**18 if values.ndim == 1 else 2**14)), *values.shape[1:]),
        dtype=str if is_text else values.dtype,
        compressors=[ZstdCodec(level=1), Crc32cCodec()],
        dimension_names=(dimension, "byte")[: values.ndim],
        config={"write_empty_chunks": True},
        overwrite=True,
    )
    array[:] = values


def _finished_attrs(path: Place) -> dict[str, Any]:
    if "fingerprint" not in (attrs := FORMAT.check(path)):
        raise InputError(f"{path} is unfinished. Run the command that began it again.")
    return attrs


def _blocks(attrs: Mapping[str, Any]) -> dict[str, slice]:
    return {name: slice(start, stop) for name, start, stop in attrs["blocks"]}


def _clear_features(path: Place, chunks: int) -> None:
    """Remove the array's description, and the chunks that follow so many."""
    if isinstance(path, Address):
        names = buckets.own_files(path, ["features"])
        wanted = {f"features/c/{index}/0" for index in range(chunks)}
        remove_objects(path, set(names) - wanted)
        return
    for folder in path.glob("features/c/*"):
        if folder.name.isdigit() and int(folder.name) >= chunks:
            shutil.rmtree(folder)
    (path / "features" / "zarr.json").unlink(missing_ok=True)


def _anew(path: P) -> P:
    """Return a place, of which this host has forgotten what it knew."""
    if isinstance(path, Path) and is_shared(path):
        refresh(path)
    return path


@lru_cache(2**14)
def _meet(file: Place, fingerprint: str) -> None:
    """Forget, once for each store, a chunk that this host saw before the store was finished."""
    _anew(file)


def _open_array(path: Place, name: str) -> zarr.Array:
    store = for_zarr(path / name)
    return read_late(path, path / name, partial(zarr.open_array, store, mode="r", zarr_format=3))


def _list_files(path: Place, array: zarr.Array, name: str) -> list[Place]:
    """Zarr would take a missing chunk for the fill value, so look for each one's file."""
    files = [path / name / f"c/{n}{'/0' * (array.ndim - 1)}" for n in range(array.nchunks)]
    side_by_side(path, lambda file: read_late(path, file, file.stat), files)
    return files
