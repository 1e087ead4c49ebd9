"""What all stored formats share: a named, versioned Zarr group that xarray opens as it is."""

import os
import re
import shutil
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xarray as xr
from numpy.dtypes import StringDType
from zarr.codecs import Crc32cCodec, ZstdCodec

from dkt import __version__
from dkt.core.errors import InputError
from dkt.io.late import patiently
from dkt.io.output import (
    atomic_write,
    check_output,
    format_name,
    set_aside,
    store_attrs,
    work_folder,
)
from dkt.store.places import Place, for_zarr

_CHUNK_BYTES = 2**26
ZARRS_FILE = re.compile(r"(?:(.*)/)?(?:zarr\.json|c(?:/\d+)*)")  # with its array or group


@dataclass(frozen=True)
class Format:
    """A stored layout, such as ``Format("dkt-classifier", 1)``."""

    name: str
    version: int

    @property
    def attrs(self) -> dict[str, Any]:
        """The attributes that mark a group as being in this format."""
        return {"format": self.name, "format_version": self.version, "dkt_version": __version__}

    def check(self, path: Place) -> dict[str, Any]:
        """Return the attributes of the store at `path`, or refuse another format or a part."""
        if isinstance(path, Path):
            with suppress(OSError):  # it is stale while this host remembers one that was replaced
                patiently(path, (path / "zarr.json").exists)
        if not path.exists():
            raise InputError(f"{path} does not exist. Give the path of a {self.name} store.")
        attrs = store_attrs(path)
        if attrs.get("format") != self.name:
            if isinstance(path, Path):
                check_root(path)
            found = f"a {attrs['format']} store" if "format" in attrs else "not a store of dkt's"
            raise InputError(f"{path} is {found}. Give the path of a {self.name} store.")
        self.check_version(path, attrs)
        for member in attrs.get("members", ()):
            if not (path / member / "zarr.json").exists():
                raise damaged(path, f"{member} is missing")
        return attrs

    def check_version(self, path: Place, attrs: Mapping[str, Any]) -> None:
        """Refuse what a later dkt wrote in a later version of this format."""
        if attrs["format_version"] > self.version:
            raise InputError(
                f"{path} is in version {attrs['format_version']} of the {self.name} format, and "
                f"dkt {__version__} reads up to version {self.version}. Upgrade dkt."
            )


def check_root(path: Path) -> None:
    """Refuse a folder of arrays that has lost the file which says what they are."""
    inside = (file.parent for file in path.glob("*/zarr.json"))
    if not store_attrs(path) and any(not (format_name(p) or p.suffix == ".zarr") for p in inside):
        raise damaged(path, "its zarr.json is missing or empty")


def damaged(path: Place, cause: object) -> InputError:
    """Return what to raise for a store that is not whole."""
    return InputError(
        f"{path} is damaged ({cause}). Copy it again, or run the command that made it again."
    )


def write_store(
    path: Path,
    layout: Format,
    groups: Mapping[str, xr.Dataset],
    *,
    overwrite: bool = False,
    aside: Path | None = None,
) -> None:
    """Write a store whole. `groups` maps names to datasets, and ``""`` to the root's.

    The other arguments are those of `replacing_store`.
    """
    members = [*groups, *(f"{name}/{key}" for name in groups for key in groups[name].variables)]
    listed = sorted(filter(None, (member.lstrip("/") for member in members)))
    with replacing_store(path, layout, overwrite=overwrite, aside=aside) as draft:
        write_group(draft, "", groups[""].assign_attrs(layout.attrs, members=listed))
        for name in sorted(groups.keys() - {""}):
            write_group(draft, name, groups[name])


def write_model(
    path: Path,
    layout: Format,
    groups: Mapping[str, xr.Dataset],
    *,
    overwrite: bool,
    work: Path | None = None,
) -> None:
    """Write a model. Another one at `path` is set aside in `work`, by default ``PATH.work``."""
    aside = None if overwrite else work or work_folder(path)
    write_store(path, layout, groups, overwrite=overwrite, aside=aside)


@contextmanager
def replacing_store(
    path: Path, layout: Format, *, overwrite: bool = False, aside: Path | None = None
) -> Iterator[Path]:
    """Yield where to build a store, which replaces an earlier one only once it is complete.

    Files that the user keeps in the earlier one stay. If that differs from the new one, it moves
    to the work folder `aside`, or else is deleted.
    """
    check_output(path, store=layout.name, overwrite=overwrite)
    path = path.resolve()
    with atomic_write(path) as draft:
        yield draft
        if path.is_dir():
            own, others = _sort_files(path)
            differs = aside and _contents(path, own) != _contents(draft, _sort_files(draft)[0])
            for name in others:
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(path / name, draft / name, follow_symlinks=False)
            if aside and own and differs:
                set_aside(path, work=aside)


def write_group(path: Place, name: str, dataset: xr.Dataset) -> None:
    """Write one group with checksums, and with every chunk present so that a lost one shows."""
    dataset = dataset.drop_encoding()
    for key, variable in dataset.variables.items():
        if variable.dtype.kind in "OUT":
            dataset[key] = (
                variable.dims,
                variable.values.astype(StringDType(), order="C"),
                variable.attrs,
            )
    encoding = {key: _encoding(variable) for key, variable in dataset.variables.items()}
    dataset.to_zarr(
        for_zarr(path),
        group=name or None,
        mode="w",
        consolidated=False,
        encoding=encoding,
        write_empty_chunks=True,
    )


def read_store(path: Path, layout: Format, group: str = "") -> xr.Dataset:
    """Read one group of a store into memory."""
    layout.check(path)
    return read_group(path, group)


def read_group(path: Place, name: str) -> xr.Dataset:
    """Read one group into memory, whatever the store's format, or refuse it if it is damaged."""
    with reading(path), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Object at .* is not recognized")  # the user's own files
        store = for_zarr(path)
        dataset = xr.open_zarr(store, group=name or None, consolidated=False, chunks=None).load()
        for key, variable in dataset.variables.items():
            _check_chunks(path / name / str(key), variable)
    return dataset


def axis_names(dataset: xr.Dataset | xr.DataArray, axis: object) -> list[Any]:
    """Return the names along an axis. xarray itself would number an axis that has lost them."""
    if axis not in dataset.coords:
        raise KeyError(axis)
    return dataset.coords[axis].values.tolist()


@contextmanager
def reading(path: Place) -> Iterator[None]:
    """Call the store at `path` damaged if the body misses an array or cannot decode one."""
    try:
        yield
    except InputError:
        raise
    except KeyError as error:
        raise damaged(path, f"{str(error).partition('.')[0]} is missing") from error
    except (OSError, ValueError) as error:
        raise damaged(path, error) from error


def _sort_files(store: Path) -> tuple[list[str], list[str]]:
    """Return the paths of a store's own files, and of the others in its folder."""
    members, own, others = store_attrs(store).get("members"), list[str](), list[str]()
    inner = [f.parent for f in store.glob("*/**/zarr.json") if format_name(f.parent)]
    for file in sorted(store.rglob("*")):
        if file.is_symlink() or not file.is_dir():
            match = ZARRS_FILE.fullmatch(name := file.relative_to(store).as_posix())
            is_own = match and (not match[1] or members is None or match[1] in members)
            (own if is_own and not any(map(file.is_relative_to, inner)) else others).append(name)
    return own, others


def _contents(store: Path, names: list[str]) -> object:
    """Each chunk ends in its checksum, and a group's attributes are short."""
    ends = {}
    for name in names:
        with (store / name).open("rb") as file:
            file.seek(0 if name.endswith(".json") else max(0, file.seek(0, os.SEEK_END) - 4))
            ends[name] = file.read()
    return ends


def _encoding(variable: xr.Variable) -> dict[str, Any]:
    chunks = [max(1, length) for length in variable.shape]
    if chunks and variable.nbytes > _CHUNK_BYTES:
        chunks[0] = max(1, chunks[0] * _CHUNK_BYTES // variable.nbytes)
    squeeze = [] if variable.dtype.kind == "f" else [ZstdCodec(level=1)]
    return {"chunks": tuple(chunks), "compressors": [*squeeze, Crc32cCodec()]}


def _check_chunks(folder: Place, variable: xr.Variable) -> None:
    """Zarr reads a missing chunk as the fill value, so look for each chunk's file."""
    if not variable.ndim:
        (folder / "c").stat()
    elif variable.size:
        for index in range(-(-variable.shape[0] // variable.encoding["chunks"][0])):
            (folder / f"c/{index}{'/0' * (variable.ndim - 1)}").stat()
