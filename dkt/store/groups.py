"""What all stored formats share: a named, versioned Zarr group that xarray opens as it is."""

import json
import shutil
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xarray as xr
from numpy.dtypes import StringDType
from zarr.codecs import Crc32cCodec, ZstdCodec

from dkt import __version__
from dkt.errors import InputError

_CHUNK_BYTES = 2**26


@dataclass(frozen=True)
class Format:
    """A stored layout, such as ``Format("dkt-classifier", 1)``."""

    name: str
    version: int

    @property
    def attrs(self) -> dict[str, Any]:
        """The attributes that mark a group as being in this format."""
        return {"format": self.name, "format_version": self.version, "dkt_version": __version__}

    def check(self, path: Path) -> dict[str, Any]:
        """Return the attributes of the store at `path`, or refuse it if this is not its format."""
        if not path.exists():
            raise InputError(f"{path} does not exist. Give the path of a {self.name} store.")
        attrs = _root_attrs(path)
        if attrs.get("format") != self.name:
            found = f"a {attrs['format']} store" if "format" in attrs else "not a store of dkt's"
            raise InputError(f"{path} is {found}. Give the path of a {self.name} store.")
        self.check_version(path, attrs)
        return attrs

    def check_version(self, path: Path, attrs: Mapping[str, Any]) -> None:
        """Refuse what a later dkt wrote in a later version of this format."""
        if attrs["format_version"] > self.version:
            raise InputError(
                f"{path} is in version {attrs['format_version']} of the {self.name} format, and "
                f"dkt {__version__} reads up to version {self.version}. Upgrade dkt."
            )


def format_name(path: Path) -> str | None:
    """Return the name of the format of the store at `path`, or None if dkt did not write it."""
    attrs = _root_attrs(path)
    return attrs.get("format") if "dkt_version" in attrs else None


def check_replaceable(path: Path, layout: Format, *, overwrite: bool = False) -> None:
    """Refuse to write a store over another kind, and over the user's own files even if asked."""
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        return
    if (name := format_name(path)) is None:
        raise InputError(f"{path} exists, and dkt did not write it. Choose another --out.")
    if name != layout.name and not overwrite:
        raise InputError(
            f"{path} is a {name} store. Choose another --out, or pass --overwrite to replace it."
        )


def write_store(
    path: Path, layout: Format, groups: Mapping[str, xr.Dataset], *, overwrite: bool = False
) -> None:
    """Write a store whole, replacing an earlier one of its kind only once the new one is complete.

    `groups` maps names to datasets, and ``""`` to the root's.
    """
    check_replaceable(path, layout, overwrite=overwrite)
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        write_group(draft / "new", "", groups[""].assign_attrs(layout.attrs))
        for name in sorted(groups.keys() - {""}):
            write_group(draft / "new", name, groups[name])
        if path.exists():
            path.rename(draft / "old")
        (draft / "new").rename(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def write_group(path: Path, name: str, dataset: xr.Dataset) -> None:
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
        path,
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


def read_group(path: Path, name: str) -> xr.Dataset:
    """Read one group into memory, whatever the store's format, or refuse it if it is damaged."""
    try:
        dataset = xr.open_zarr(path, group=name or None, consolidated=False, chunks=None).load()
        for key, variable in dataset.variables.items():
            _check_chunks(path / name / str(key), variable)
    except (OSError, ValueError, KeyError) as error:
        raise InputError(
            f"{path} is damaged ({error}). Run the command that made it again."
        ) from error
    return dataset


def _encoding(variable: xr.Variable) -> dict[str, Any]:
    chunks = [max(1, length) for length in variable.shape]
    if chunks and variable.nbytes > _CHUNK_BYTES:
        chunks[0] = max(1, chunks[0] * _CHUNK_BYTES // variable.nbytes)
    squeeze = [] if variable.dtype.kind == "f" else [ZstdCodec(level=1)]
    return {"chunks": tuple(chunks), "compressors": [*squeeze, Crc32cCodec()]}


def _check_chunks(folder: Path, variable: xr.Variable) -> None:
    """Zarr reads a missing chunk as the fill value, so look for each chunk's file."""
    if variable.size and variable.ndim:
        for index in range(-(-variable.shape[0] // variable.encoding["chunks"][0])):
            folder.joinpath("c", str(index), *"0" * (variable.ndim - 1)).stat()


def _root_attrs(path: Path) -> dict[str, Any]:
    try:
        return json.loads((path / "zarr.json").read_bytes()).get("attributes", {})
    except (OSError, ValueError):
        return {}
