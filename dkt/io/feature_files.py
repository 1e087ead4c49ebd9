"""Features that users made elsewhere: arrays, .npz, .npy and Zarr files, and Xian et al.'s .mat."""

import errno
import logging
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
import zarr
from scipy.io import loadmat
from scipy.io.matlab import MatReadError

from dkt.core.errors import InputError
from dkt.core.text import choices, fold, some
from dkt.io.labels import (
    NO_LABELS,
    SEVERAL,
    RowList,
    as_one_label,
    list_rows,
    read_label_list,
    refuse_several,
    select_split,
    without_marks,
)
from dkt.io.paths import is_file, is_url, open_binary, read_error
from dkt.io.remote import is_remote, locate, reaching
from dkt.io.tables import TABLE_SUFFIXES, open_table, read_rows

logger = logging.getLogger(__name__)

SLAB_VALUES = 2**23
"""About how many values are read at a time."""

_ARRAYS = {
    "features": ("features", "x", "data", "embeddings"),
    "labels": ("labels", "label", "y", "target"),
    "names": ("names", "paths"),
    "groups": ("groups", "group"),
    "split": ("split", "splits"),
}
_UNREADABLE = (OSError, ValueError, EOFError, NotImplementedError, zipfile.BadZipFile, MatReadError)


@dataclass(frozen=True, eq=False)
class FeatureSet:
    """Rows of a 2-D NumPy, Zarr or dask `array`; `positions` says where each row is in it."""

    source: str
    rows: RowList
    array: Any
    positions: np.ndarray

    @property
    def classes(self) -> tuple[str, ...]:
        """The names of the classes."""
        return self.rows.classes

    @property
    def width(self) -> int:
        """The number of features."""
        return self.array.shape[1]

    def take(self, rows: np.ndarray) -> "FeatureSet":
        """The given rows, in the given order."""
        return replace(self, rows=self.rows.take(rows), positions=self.positions[rows])

    def slabs(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Read the array once, front to back: yield indices into `rows`, and their values."""
        order = np.argsort(self.positions)
        positions = self.positions[order]
        step = max(1, SLAB_VALUES // self.width)
        chunk = int(np.max((getattr(self.array, "chunks", None) or [1])[0]))
        span = min(-(-step // chunk) * chunk, 16 * step)  # whole chunks, if memory allows
        for start in range(0, self.array.shape[0], span):
            first, last = np.searchsorted(positions, (start, start + span))
            if first < last:
                with _reading(self.source):
                    values = np.asarray(self.array[start : start + span])
                for i in range(first, last, step):
                    part = slice(i, min(i + step, last))
                    yield order[part], values[positions[part] - start].astype(np.float64)


def holds_features(source: object) -> bool:
    """Whether `source` is an array or a file of them, as opposed to images."""
    if not isinstance(source, str | Path):
        return hasattr(source, "shape") and not hasattr(source, "columns")
    named = str(source).lower().rstrip("/").endswith((".npz", ".npy", ".mat", ".zarr"))
    return named or any(Path(source, name).exists() for name in ("zarr.json", ".zarray", ".zgroup"))


def read_feature_set(
    source: Any,
    *,
    labels: Any = None,
    label_column: str | None = None,
    split: str | None = None,
    groups: Any = None,
    multi_label: bool = False,
) -> FeatureSet:
    """Open features, without reading more than their format makes necessary.

    Parameters
    ----------
    source
        A 2-D array; a .npy file or Zarr array; a .npz file or Zarr group with ``features`` and
        ``labels``, and perhaps ``names``, ``groups`` and ``split``; or res101.mat.
    labels, groups
        One value a row: an array, a file, or the name of an array in `source`. For res101.mat,
        `labels` is att_splits.mat, if that is not beside it.
    label_column
        The column of the file `labels`, or the array of `source`, that holds the labels.
    split
        A value of the ``split`` array, or a list of att_splits.mat such as ``trainval``.
    multi_label
        Whether a row may have several labels: in one text, or as (rows, classes) of 0 and 1.
    """
    where = str(source) if isinstance(source, str | Path) else "The array"
    features = _read(where, source, labels, label_column, split, groups, multi_label)
    if isinstance(source, str | Path):
        size = f"{len(features.rows):,} rows of {features.width:,}"
        logger.info("Read %s as features: %s, %s.", where, size, features.rows.summary())
    return features


def _read(
    where: str,
    source: Any,
    labels: Any,
    label_column: str | None,
    split: str | None,
    groups: Any,
    several: bool,
) -> FeatureSet:
    try:
        if where.lower().endswith(".mat"):
            return _read_xian(where, labels, split)
        arrays = _open(where) if isinstance(source, str | Path) else {"features": source}
        features = _find(where, arrays, "features")
        given = {"groups": groups, "names": None, "split": None}
        lists = {name: _find(where, arrays, name, value) for name, value in given.items()}
        if labels is not None or fold(label_column or "") != NO_LABELS:
            named = label_column if labels is None else labels
            by_name = _by_name(labels, label_column, lists["names"], features)
            lists["labels"] = by_name or _find(where, arrays, "labels", named, label_column)
    except InputError:
        raise
    except _UNREADABLE as error:
        if isinstance(error, OSError) and error.errno in (errno.EIO, errno.EACCES, errno.ESTALE):
            raise read_error(where, error) from None
        if "Object arrays" in str(error):
            raise InputError(
                f"{where} holds pickled objects, which are not safe to load. Save it with "
                "numpy.savez, and the labels as text: labels.astype(str)."
            ) from None
        cause = "it is not NumPy's format" if "pickled" in str(error) else error
        raise InputError(f"{where} cannot be read as features ({cause}). Save it again.") from None
    if features is None:
        raise InputError(f"{where} has no array named features. It has: {some(arrays)}.")
    if split and lists["split"] is None:
        raise InputError(f"{where} has no array named split, so {split!r} cannot be chosen.")
    return _feature_set(where, features, lists, split, several)


def _by_name(table: Any, column: str | None, names: Any, features: Any) -> list[str] | None:
    """Return each row's label from a path,label table, if its paths are rows' names or numbers."""
    is_table = isinstance(table, str | Path) and str(table).lower().endswith(TABLE_SUFFIXES)
    if not (is_table and features is not None and is_file(str(table))):
        return None
    rows = read_rows(table)
    if not (rows and {"path", "label"} <= set(map(fold, rows[0]))):
        return None
    names = np.arange(features.shape[0]) if names is None else np.asarray(names).ravel()
    found = open_table(table, {"path": (), "label": ()})
    paths, labels = found.get("path"), found.column(found.named(column or "label"))
    if not (paths.is_unique and paths.isin(names := names.astype(str)).all()):
        return None
    return labels.set_axis(paths).reindex(names, fill_value="").tolist()


def _reading(source: str) -> AbstractContextManager[None]:
    return reaching(source) if is_remote(source) else nullcontext()


def _open(path: str) -> Mapping[str, Any]:
    if not (is_url(path) or Path(path).exists()):
        raise InputError(f"{path} does not exist. Check the path.")
    if not path.lower().endswith((".npz", ".npy")):
        store: Any = path
        if is_remote(path):
            filesystem, inner = locate(path, asynchronous=True)
            store = zarr.storage.FsspecStore(filesystem, read_only=True, path=inner)
        with _reading(path):
            node = zarr.open(store, mode="r")
            return dict(node.arrays()) if isinstance(node, zarr.Group) else {"features": node}
    if is_url(path):
        with open_binary(path) as file:
            loaded = np.load(file)
            return {"features": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    loaded = np.load(path, mmap_mode="r")
    return {"features": loaded} if isinstance(loaded, np.ndarray) else loaded


def _find(
    where: str, arrays: Mapping[str, Any], role: str, given: Any = None, column: str | None = None
) -> Any:
    """The array that has a role: the one given, or else the one with a usual name."""
    if given is not None and not isinstance(given, str | Path):
        return given
    keys = {fold(key): key for key in arrays}
    names = _ARRAYS[role] if given is None else [fold(str(given))]
    found = [keys[name] for name in names if name in keys]
    if len(found) > 1 and fold(found[0]) != role:
        remedy = f"Name one with --{role}" if role in ("labels", "groups") else "Rename one"
        raise InputError(
            f"{where} has several arrays that could be {role}: {some(found)}. {remedy}."
        )
    if found or given is None:
        return arrays[found[0]] if found else None
    if not is_file(str(given)):
        raise InputError(f"{given} is not a file, nor an array of {where}. It has: {some(arrays)}.")
    if str(given).lower().endswith(".npy"):
        return np.load(given)
    return read_label_list(given, column)


def _feature_set(
    where: str, array: Any, lists: dict[str, Any], split: str | None, several: bool
) -> FeatureSet:
    if isinstance(array, da.Array) and np.isnan(array.shape).any():
        array = array.copy().compute_chunk_sizes()
    if hasattr(array, "toarray"):
        raise InputError(f"{where} is sparse. Give a dense array.")
    if len(array.shape) != 2 or 0 in array.shape or array.dtype.kind not in "biuf":
        raise InputError(
            f"{where} has features of shape {array.shape} and type {array.dtype}. "
            "They must be numbers, in one row an image."
        )
    count = array.shape[0]
    columns = {name: np.asarray(values) for name, values in lists.items() if values is not None}
    if "labels" in columns and _is_one_hot(marks := columns["labels"], count):
        if not several and marks.sum(axis=1).max() > 1:
            raise InputError(f"{where} has rows with several labels. Pass --multi-label.")
        numbers = (map(str, np.flatnonzero(row)) for row in marks)
        columns["labels"] = np.array(list(map(SEVERAL.join, numbers)), object)
    for name, values in columns.items():
        if values.size != count:
            raise InputError(
                f"{where} has {count:,} rows of features, but {name} of shape {values.shape}. "
                "Give one for each row."
            )
    positions = select_split(columns["split"].ravel(), split, where) if split else np.arange(count)
    chosen = {name: values.ravel()[positions] for name, values in columns.items()}
    names = chosen.get("names", positions).astype(str).tolist()
    labels = without_marks(chosen.get("labels", [""] * len(names)), where, keep_words=True)
    if several:
        labels = np.array([as_one_label([label]) for label in labels], object)
    else:
        refuse_several(labels, where, commas=False)
    return FeatureSet(where, list_rows(names, labels, chosen.get("groups")), array, positions)


def _is_one_hot(labels: np.ndarray, count: int) -> bool:
    if labels.ndim != 2 or len(labels) != count or labels.shape[1] < 2:
        return False
    return bool(np.isin(labels, (0, 1)).all() and labels.any())


def _read_xian(path: str, splits_path: Any, split: str | None) -> FeatureSet:
    """res101.mat has a column an image, and att_splits.mat the names and lists; both from 1."""
    data = _load_mat(path, "features", "labels")
    splits_path = str(splits_path or path[: path.rfind("/") + 1] + "att_splits.mat")
    splits = _load_mat(splits_path, "allclasses_names")
    names = np.array([np.ravel(name)[0] for name in splits["allclasses_names"].ravel()], object)
    numbers = data["labels"].ravel().astype(int) - 1
    lists = {k.removesuffix("_loc"): v.ravel() for k, v in splits.items() if k.endswith("_loc")}
    if {"test_seen", "test_unseen"} <= lists.keys():
        lists["test"] = np.concatenate([lists["test_seen"], lists["test_unseen"]])
    if split and fold(split) not in lists:
        raise InputError(f"{splits_path} has no split {split!r}. It has: {choices(split, lists)}.")
    chosen = np.unique(lists[fold(split)]).astype(int) - 1 if split else np.arange(len(numbers))
    if not (
        np.isin(numbers, range(len(names))).all() and np.isin(chosen, range(len(numbers))).all()
    ):
        raise InputError(f"{splits_path} does not fit {path}. Give the files of one data set.")
    features = _feature_set(path, data["features"].T, {"labels": numbers}, None, several=False)
    rows = list_rows(chosen.astype(str).tolist(), names[numbers[chosen]])
    return replace(features, rows=rows, positions=chosen)


def _load_mat(path: str, *needed: str) -> dict[str, Any]:
    with open_binary(path) as file:
        variables = loadmat(file)
    if missing := [name for name in needed if name not in variables]:
        raise InputError(f"{path} lacks {some(missing)}. Give res101.mat and its att_splits.mat.")
    return variables
