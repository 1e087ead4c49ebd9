"""How detectors lie on disk: a store for each class, and a folder of them for several."""

import os
import shutil
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
import zarr

from dkt.core.errors import InputError
from dkt.core.text import safe_name, some
from dkt.io.output import check_output, format_name, set_aside, store_attrs, work_folder
from dkt.store.format import Format, check_root, damaged, reading, write_model

DETECTOR = Format("dkt-detector", 1)
"""One class's store. With the attribute ``labels``, a folder that holds one for each of those."""


def write_classes(path: Path, datasets: Mapping[str, xr.Dataset], *, overwrite: bool) -> None:
    """Write each class's dataset, and put away the other classes of an earlier detector."""
    stores = check_detector_output(path, [*datasets], overwrite=overwrite)
    earlier = _class_stores(path)
    write = partial(write_model, layout=DETECTOR, overwrite=overwrite, work=work_folder(path))
    if path not in stores.values():
        if format_name(path) and "labels" not in store_attrs(path):  # a store is in the way
            write(path, groups={"": xr.Dataset()})
        if format_name(path) or set(path.glob("[!.]*")) <= set(earlier):  # not the user's
            record_classes(path, [*datasets])
    for label, store in stores.items():
        write(store, groups={"": datasets[label]})
    for stale in set(_class_stores(path)) - set(stores.values()):  # Car may have become car
        shutil.rmtree(stale) if overwrite else set_aside(stale, work=work_folder(path))


def read_arrays(store: Path, names: Iterable[str]) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return one class's attributes and arrays. Zarr alone reads them, as xarray imports Dask."""
    attrs, arrays = DETECTOR.check(store), {}
    with reading(store):
        for name in names:
            array = zarr.open_array(store / name, mode="r")
            if array.size and array.nchunks_initialized < array.nchunks:
                raise damaged(store, f"a chunk of {name} is missing")
            arrays[name] = np.asarray(array[...])
    return attrs, arrays


def is_detector(path: str | os.PathLike[str]) -> bool:
    """Whether `path` is a stored detector, or a folder of them."""
    return format_name(Path(path)) == DETECTOR.name or bool(_inner_stores(Path(path)))


def check_detector_output(
    path: Path, labels: Sequence[str], *, overwrite: bool, inputs: Sequence[object] = ()
) -> dict[str, Path]:
    """Return where each class is saved, or refuse if that would cost the user something."""
    is_folder = len(labels) > 1 or ("label" not in store_attrs(path) and _class_stores(path))
    stores = {label: path / safe_name(label) if is_folder else path for label in labels}
    is_taken = path.is_file() or (path / "zarr.json").exists()
    for store in [path] * (is_taken and format_name(path) != DETECTOR.name) + [*stores.values()]:
        check_output(store, store=DETECTOR.name, overwrite=overwrite, inputs=inputs)
    return stores


def record_classes(folder: Path, labels: Sequence[str]) -> None:
    """Make a folder of detectors list its classes, so that a copy which lacks one shows."""
    attrs = DETECTOR.attrs | {"labels": list(labels), "members": []}
    zarr.open_group(folder, mode="a", zarr_format=3).attrs.put(attrs)


def stores_of(path: Path) -> list[Path]:
    """Return the store of each class of the detector at `path`, or refuse a part of one."""
    is_plain_folder = not format_name(path) and _inner_stores(path)
    attrs = {"labels": []} if is_plain_folder else DETECTOR.check(path)
    if "labels" not in attrs:
        return [path]
    stores = is_plain_folder or _class_stores(path)
    listed = [path / safe_name(label) for label in attrs["labels"]]
    if lacking := [store.name for store in listed if store not in stores]:
        raise damaged(path, f"the class {some(lacking)} is missing")
    for folder in path.iterdir():
        check_root(folder)
    owners: dict[str, Path] = {}
    for store in [*listed, *stores]:
        label = store_attrs(store)["label"]
        if (other := owners.setdefault(label, store)) != store:
            raise InputError(f"{other} and {store} both detect {label!r}. Give one of them.")
    return [*owners.values()]


def _inner_stores(folder: Path) -> list[Path]:
    """Return the detectors of one class that lie directly in a folder."""
    inside = sorted(folder.glob("[!.]*/"))
    return [p for p in inside if format_name(p) == DETECTOR.name and "label" in store_attrs(p)]


def _class_stores(folder: Path) -> list[Path]:
    """Return those that are named by their class. One that the user has named is the user's."""
    return [p for p in _inner_stores(folder) if p.name == safe_name(store_attrs(p)["label"])]
