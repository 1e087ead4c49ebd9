"""The feature store: rows of 16 bits or fewer in checksummed chunks, with their names and classes.

A store is written in three steps: `begin_store` freezes the list of rows, `write_chunk` fills it
in any order from any process, and `finish_store` says which rows are good. Only then does it open.
One that is to replace a finished store is written as a draft, and then moved in by `publish_store`.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import google_crc32c
import numpy as np
import xarray as xr
import zarr
from zarr.codecs import BytesCodec, Crc32cCodec, ZstdCodec

from dkt.core.errors import InputError
from dkt.io.labels import RowList
from dkt.io.output import atomic_write, format_name, link_file, store_attrs, work_folder
from dkt.store.bits import Packing, PackingCodec
from dkt.store.format import Format, damaged, read_group, reading, replacing_store, write_group

if TYPE_CHECKING:
    import dask.array as da

FORMAT = Format("dkt-features", 2)
_UNPACKED = replace(FORMAT, version=1)  # all that a store of 16 bits needs
BITS = (16, 4, 2, 1)
CHUNK_ROWS = 256

_OPTIONAL = {"group": "groups", "event": "events", "camera": "cameras", "time": "times"}
"""The arrays that a store has only if its set does, each with its name in a `RowList`."""
_DESCRIPTION = ("class", "label", "name", *_OPTIONAL)
_STATUS = ("good", "digest")
_LIKENESS = ("signature", "sketch")


@dataclass(frozen=True)
class FeatureStore:
    """A finished store of features. It is cheap to open and to send to workers.

    Attributes
    ----------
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
    """

    path: Path
    shape: tuple[int, int]
    chunk_rows: int
    blocks: dict[str, slice] = field(hash=False)
    fingerprint: str = field(repr=False)
    encoder_fingerprint: str = field(repr=False)
    settings: dict[str, Any] = field(repr=False, hash=False)
    bits: int = 16
    excluded: tuple[int, ...] = field(default=(), repr=False)

    @classmethod
    def open(cls, path: str | Path) -> "FeatureStore":
        """Open the store at `path`, or refuse it if it is unfinished, partial or something else."""
        path = Path(path).absolute()
        attrs = FORMAT.check(path)
        if "fingerprint" not in attrs:
            raise InputError(f"{path} is unfinished. Run the command that began it again.")
        with reading(path):
            array = _open_array(path, "features")
            blocks = {name: slice(start, stop) for name, start, stop in attrs["blocks"]}
            prints = attrs["fingerprint"], attrs["encoder_fingerprint"]
            (rows, width), made = array.shape, (attrs["settings"], attrs.get("bits", 16))
            store = cls(path, (rows, width), array.chunks[0], blocks, *prints, *made)
        for name in (*_DESCRIPTION, *_STATUS, *_LIKENESS):
            if name not in (*_OPTIONAL, *_LIKENESS) or (path / name).exists():
                _list_files(path, name)
        if content_fingerprint(path, store.good) != store.fingerprint:
            raise damaged(path, "some of its files are missing, cut short or from another store")
        return store

    @property
    def source(self) -> str:
        """What messages call it."""
        return str(self.path)

    @cached_property
    def rows(self) -> RowList:
        """All that the set said of its rows."""
        present = (name for name in _OPTIONAL if (self.path / name).exists())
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
        return self._read("signature") if (self.path / "signature").exists() else None

    @property
    def sketches(self) -> np.ndarray | None:
        """uint8 (rows, bytes), likewise, of rows as they were before they were packed."""
        return self._read("sketch") if (self.path / "sketch").exists() else None

    @cached_property
    def packing(self) -> Packing | None:
        """How the rows are stored; None at 16 bits."""
        return packing_of(self.bits, self.blocks)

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
        stored = read_stored(self.path, index).reshape(self.chunk_rows, -1)
        stored = stored[: self.shape[0] - index * self.chunk_rows]
        return self.packing.unpack(stored) if self.packing else stored.view("<f2")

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

        No other byte is read. Rows that follow each other here and in a chunk take one call.
        """
        assert self.packing
        size, (chunks, places) = self.packing.row_bytes, np.divmod(rows, self.chunk_rows)
        out = np.empty((len(rows), size), np.uint8) if out is None else out[: len(rows)]
        starts = np.flatnonzero((np.diff(rows, prepend=-2) != 1) | (places == 0))
        runs = np.c_[chunks[starts], places[starts], starts, np.append(starts, len(rows))[1:]]
        for chunk, own in groupby(sorted(runs.tolist()), itemgetter(0)):
            file = chunk_file(self.path, chunk)
            with _reading_file(self.path, file):
                _read_into(file, [(place * size, out[a:b]) for _, place, a, b in own])
        if not (sound := self.packing.sound(out)).all():
            with _reading_file(self.path, chunk_file(self.path, chunks[sound.argmin()])):
                raise ValueError("the checksum differs")
        return out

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
        return read_list(self.path, name)


def digest_of(values: np.ndarray) -> int:
    """64 bits that stand for an image's pixels or a row's values."""
    return int.from_bytes(hashlib.sha256(np.ascontiguousarray(values).data).digest()[:8])


def packing_of(bits: int, blocks: Mapping[str, slice]) -> Packing | None:
    """How rows of so many `bits` are stored; None if as float16."""
    return None if bits == 16 else Packing(bits, blocks)


def row_bytes(bits: int, blocks: Mapping[str, slice]) -> int:
    """The size of a stored row."""
    packing = packing_of(bits, blocks)
    return packing.row_bytes if packing else 2 * max(block.stop for block in blocks.values())


def stored_rows(features: np.ndarray, packing: Packing | None) -> np.ndarray:
    """uint8 (rows, row_bytes). They pass through float16, as if a store were packed later."""
    halves = np.ascontiguousarray(features, "<f2")
    return packing.pack(halves) if packing else halves.view(np.uint8)


def bits_of(path: Path) -> int:
    """The bits of a store's features, or of those on which a model was trained."""
    return (store_attrs(path / "encoder") | store_attrs(path)).get("bits", 16)


def is_store(path: Path) -> bool:
    """Whether dkt wrote the store at `path`, even if a copy has lost the file that says so."""
    members = ("features", "encoder")
    return bool(format_name(path)) or all((path / m / "zarr.json").is_file() for m in members)


def progress_folder(path: Path) -> Path:
    """Where a store keeps records of progress: in the array's folder, which no reader lists."""
    return path / "features" / "progress"


def draft_folder(path: Path) -> Path:
    """Where to write the store that is to be at `path`: there, unless a finished one is there."""
    is_finished = "fingerprint" in store_attrs(path) or format_name(path) not in (None, FORMAT.name)
    return work_folder(path) / "draft" if is_finished else path


def claim_store(path: Path) -> None:
    """Mark a vacant path as an unfinished feature store."""
    if not format_name(path):
        zarr.create_group(path, attributes=_UNPACKED.attrs)


def begin_store(
    path: Path,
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
    root = zarr.open_group(path, mode="r+")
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
    for folder in path.glob("features/c/*"):
        if folder.name.isdigit() and int(folder.name) * chunk_rows >= len(rows):
            shutil.rmtree(folder)
    (path / "features" / "zarr.json").unlink(missing_ok=True)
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


def chunk_file(path: Path, index: int) -> Path:
    """The file that holds a chunk of features."""
    return path / "features" / "c" / str(index) / "0"


def read_stored(path: Path, index: int) -> np.ndarray:
    """Read the bytes of a chunk, with the filler that follows the last row, and check them.

    The file is bare rows and their CRC-32C. Zarr's reader copies them twice, which would take
    three times as long.
    """
    with _reading_file(path, file := chunk_file(path, index)):
        content = np.fromfile(file, np.uint8)
        values, checksum = content[:-4], int.from_bytes(content[-4:], "little")
        if not len(values) or google_crc32c.value(values) != checksum:
            raise ValueError("the checksum differs")
        return values


def read_row(file: Path, checksum: int, place: int, size: int) -> np.ndarray | None:
    """Read a row's bytes from a checked chunk; None if it is out of reach or replaced."""
    with suppress(OSError), file.open("rb") as stream:
        stream.seek(-4, os.SEEK_END)
        if int.from_bytes(stream.read()) == checksum:
            stream.seek(size * place)
            return np.frombuffer(stream.read(size), np.uint8)
    return None


def stated_checksum(file: Path) -> bytes:
    """The checksum with which a chunk ends."""
    with file.open("rb") as stream:
        stream.seek(-4, os.SEEK_END)
        return stream.read()


def write_chunk(path: Path, index: int, rows: np.ndarray) -> None:
    """Write a whole chunk of features, or of `stored_rows`, atomically. Twice does no harm."""
    array = _open_array(path, "features")
    packing = getattr(array.serializer, "packing", None)
    stored = rows if rows.dtype == np.uint8 else stored_rows(rows, packing)
    filler = stored_rows(np.full((1, array.shape[1]), np.nan), packing)
    content = np.concatenate([stored, filler.repeat(array.chunks[0] - len(rows), axis=0)]).ravel()
    with atomic_write(chunk_file(path, index)) as draft, draft.open("wb") as file:
        file.writelines([content.data, google_crc32c.value(content).to_bytes(4, "little")])


def finish_store(
    path: Path,
    good: np.ndarray,
    digests: np.ndarray,
    settings: Mapping[str, Any],
    signatures: np.ndarray | None = None,
    sketches: np.ndarray | None = None,
) -> FeatureStore:
    """Record which rows are good, and make the store readable."""
    root = zarr.open_group(path, mode="r+")
    _write_list(root, "digest", "row", digests)
    _write_list(root, "good", "row", good)
    for name, values in zip(_LIKENESS, (signatures, sketches), strict=True):
        if values is not None:
            _write_list(root, name, "row", values)
    possible = "features", "encoder", *_DESCRIPTION, *_STATUS, *_LIKENESS
    members = [name for name in possible if name in root]
    members += sorted(f"encoder/{file.parent.name}" for file in path.glob("encoder/*/zarr.json"))
    fingerprint = content_fingerprint(path, good)
    root.attrs.update({"settings": dict(settings), "members": members, "fingerprint": fingerprint})
    return FeatureStore.open(path)


def content_fingerprint(path: Path, good: np.ndarray) -> str:
    """A digest of a store's rows, from the checksums of its chunks."""
    digest = hashlib.sha256(json.dumps(store_attrs(path)["blocks"]).encode())
    files = [file for name in _DESCRIPTION for file in sorted(path.glob(f"{name}/c/[0-9]*"))]
    files += [chunk_file(path, i) for i in range(_open_array(path, "features").nchunks)]
    for file in files:
        with _reading_file(path, file):
            digest.update(stated_checksum(file))
    digest.update(good.tobytes())
    return digest.hexdigest()[:32]


def publish_store(draft: Path, path: Path, *, keep_earlier: bool = False) -> FeatureStore:
    """Put a finished `draft` at `path`. Both stay whole until that is done.

    With `keep_earlier`, the store that was there moves to the work folder of `path`.
    """
    if draft != path:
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
    read = store.read_packed if store.packing else store.read_rows
    for index, start in enumerate(range(0, len(rows), size)):
        write_chunk(draft, index, read(rows[start : start + size]))
    likeness = (None if each is None else each[rows] for each in (store.signatures, store.sketches))
    finish_store(draft, store.good[rows], store.digests[rows], store.settings, *likeness)
    return publish_store(draft, path)


def read_list(path: Path, name: str) -> np.ndarray:
    """Read one of the arrays that describe the rows or the classes."""
    array = _open_array(path, name)
    parts = [np.empty((0, *array.shape[1:]), array.dtype)]
    for index, file in enumerate(_list_files(path, name)):
        with _reading_file(path, file):
            parts.append(np.asarray(array.blocks[index]))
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


def _read_into(file: Path, pieces: list[tuple[int, np.ndarray]]) -> None:
    """Fill each array with the bytes at its offset."""
    with file.open("rb", buffering=0) as stream:
        for offset, piece in pieces:
            stream.seek(offset)
            rest = piece.data.cast("B")
            while rest:
                if not (count := stream.readinto(rest)):
                    raise ValueError("it is cut short")
                rest = rest[count:]


def _open_array(path: Path, name: str) -> zarr.Array:
    with _reading_file(path, path / name):
        return zarr.open_array(path / name, mode="r")


def _list_files(path: Path, name: str) -> list[Path]:
    """Zarr would take a missing chunk for the fill value, so look for each one's file."""
    array = _open_array(path, name)
    files = [Path(path, name, "c", str(n), *["0"] * (array.ndim - 1)) for n in range(array.nchunks)]
    for file in files:
        with _reading_file(path, file):
            file.stat()
    return files


@contextmanager
def _reading_file(path: Path, file: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, RuntimeError) as error:
        cause = "is missing" if isinstance(error, FileNotFoundError) else "is damaged"
        raise damaged(path, f"{file.relative_to(path)} {cause}") from error
