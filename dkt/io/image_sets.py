"""Labelled images: a folder or tar file a class, shards, or images and a table that names them."""

import logging
import posixpath
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dkt.core.errors import InputError, leave_out
from dkt.core.text import choices, fold, hide_secrets, some
from dkt.io.images import PACKED, SUFFIXES, find_files, find_images, is_image, is_tar
from dkt.io.label_tables import LabelTable, read_label_table
from dkt.io.labels import (
    NO_LABELS,
    PATH_HEADERS,
    SEVERAL,
    UNLABELLED,
    RowList,
    as_one_label,
    list_rows,
    read_label_list,
    without_marks,
)
from dkt.io.markup import read_json
from dkt.io.namesakes import Listings, as_on_disk, image_stem, match_paths, path_key
from dkt.io.paths import (
    FileRef,
    folders_among,
    is_file,
    is_folder,
    is_url,
    list_folder,
    read_bytes,
    refuse_secrets,
)
from dkt.io.remote import is_remote
from dkt.io.tables import column_key, load_rows, read_table
from dkt.io.traits import read_meta

logger = logging.getLogger(__name__)

SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}

# Tiny ImageNet's, Roboflow's, Camtrap DP's, GBIF's and Timelapse's
_OWN_LABELS = (
    *("val_annotations.txt", "_classes.csv", "observations.csv", "occurrence.txt"),
    "TimelapseData.csv",
)


@dataclass(frozen=True, eq=False)
class ImageSet:
    """Images, with an object array `refs` that says where each row's can be read."""

    source: str
    rows: RowList
    refs: np.ndarray

    @property
    def classes(self) -> tuple[str, ...]:
        """The names of the classes."""
        return self.rows.classes

    def take(self, rows: np.ndarray) -> "ImageSet":
        """The given rows, in the given order."""
        return ImageSet(self.source, self.rows.take(rows), self.refs[rows])


def read_image_set(
    source: str | Path | pd.DataFrame,
    *,
    labels: str | Path | None = None,
    label_column: str | None = None,
    split: str | None = None,
    groups: str | Path | None = None,
    meta: str | Path | None = None,
    multi_label: bool = False,
) -> ImageSet:
    """List a set of images, without decoding any, and log how it was read.

    Parameters
    ----------
    source
        A folder, a tar file, one image, or a table of paths (relative to itself) and labels.
    labels
        For a folder: a table or an export, or one label a line in the order of the file names.
    label_column
        The table's column of labels. With ``none``, no table is asked or searched for labels.
    split
        A subfolder of `source`, the name of some of its shards, or a value of a ``split`` column.
    groups
        A column of the table (by default ``group``), or a path,group table of its own.
    meta
        ILSVRC's meta.mat, which names the numbers in `labels`, if it is not beside that file.
    multi_label
        Whether a table may give an image several labels.
    """
    group_file = groups if groups and is_file(str(groups)) else None
    group = None if group_file or not groups else str(groups)
    asked = _Request(label_column, split, group, meta, multi_label)
    if isinstance(source, pd.DataFrame):
        images, how = _from_table(asked.read(source), _absolute("."))
    elif is_folder(root := _absolute(source)) or is_tar(root):
        images, how = _from_folder(root, labels, asked)
    elif not is_file(root):
        raise InputError(f"{source} does not exist. Give a folder of images, or a table of them.")
    elif root.lower().endswith(PACKED):
        raise InputError(f"{source} is compressed. Unpack it, and give the folder.")
    elif labels:
        raise InputError(f"{source} is not a folder, so it takes no labels from {labels}.")
    elif root.lower().endswith(SUFFIXES):
        images, how = _image_set(root, {posixpath.basename(root): root}, [""]), "an image"
    else:
        images, how = _from_table(asked.read(root), posixpath.dirname(root))
    if not len(images.rows):
        raise InputError(f"{images.source} holds no images. Check the path.")
    images = _with_groups(images, group_file) if group_file else images
    count = f"{len(images.rows):,}"
    logger.info("Read %s as %s: %s images, %s.", images.source, how, count, images.rows.summary())
    return images


@dataclass(frozen=True)
class _Request:
    label_column: str | None
    split: str | None
    group: str | None
    meta: str | Path | None
    multi_label: bool

    @property
    def wants_labels(self) -> bool:
        return fold(self.label_column or "") != NO_LABELS

    def read(self, source: str | Path | pd.DataFrame) -> LabelTable:
        return read_label_table(
            source,
            label_column=self.label_column,
            split=self.split,
            group=self.group,
            multi_label=self.multi_label,
        )


def _from_table(table: LabelTable, folder: str) -> tuple[ImageSet, str]:
    """Paths start at `folder`. If an export's do not, its images are sought below that."""
    if not any(any(paths) for paths in table.paths.values()) and not table.named_by_event:
        raise InputError(f"{table.where} holds no images. Check the path.")
    listings: Listings = {}

    def ref(path: str) -> str:
        if is_url(path):
            return refuse_secrets(path)
        if is_remote(folder) and not path.startswith("/"):
            return refuse_secrets(f"{folder}/{path}")
        return as_on_disk(posixpath.join(folder, path.removeprefix("./")), listings)

    def share_found(column: str) -> float:
        paths = [path for path in table.paths[column] if path]
        probes = paths[:: max(1, len(paths) // 20)]
        found = (not (table.is_export and is_url(path)) and is_file(ref(path)) for path in probes)
        return sum(found) / max(1, len(probes)) * len(paths) / max(1, len(table.rows))

    counts = {column: share_found(column) for column in table.paths}
    column = max(counts, key=counts.__getitem__, default="")
    if table.is_export and counts.get(column, 0) < 1:
        refs = find_images(folder)
        rows, column = _matched(table, refs, folder)
        return _labelled(table.where, refs, rows), _how(table, column)
    if not counts[column]:
        raise InputError(
            f"{table.where} lists images that do not exist, such as "
            f"{ref(next(filter(None, table.paths[column]), ''))}. Give paths relative to the "
            "table, or give the images' folder and this table as its labels."
        )
    if not table.is_export:
        best = (name for name in counts if counts[name] == counts[column])
        _refuse_rivals(table, {name: table.paths[name].map(ref) for name in best})
    rows = table.rows.assign(path=table.paths[column].str.removeprefix("./").to_numpy())
    rows = _once(rows[rows["path"] != ""], table)
    return _labelled(table.where, {p: ref(p) for p in rows["path"]}, rows), _how(table, column)


def _from_folder(root: str, labels: str | Path | None, asked: _Request) -> tuple[ImageSet, str]:
    entries = [] if is_tar(root) else list_folder(root)
    others = (entry for entry in entries if not entry.lower().endswith(SUFFIXES))
    folders = [posixpath.basename(entry) for entry in folders_among(root, others)]
    split = asked.split
    if split and (chosen := [name for name in folders if fold(name) == fold(split)]):
        return _from_folder(f"{root}/{chosen[0]}", labels, replace(asked, split=None))
    if labels is None and asked.wants_labels:
        present = set(map(posixpath.basename, entries))
        present -= set() if "media.csv" in present else {"observations.csv"}
        labels = next((f"{root}/{name}" for name in _OWN_LABELS if name in present), None)
    if labels is not None:
        return _with_labels(root, find_images(root), labels, asked)
    if asked.group:
        raise InputError(f"The groups {asked.group!r} are not a file. Give a path,group table.")
    if not split:
        _refuse_splits(root, folders)
    files = find_files(root)
    refs = {name: ref for name, ref in files.items() if is_image(ref)}
    if _are_shards(root, files, refs):
        return _from_shards(root, files, refs, asked)
    if split:
        raise InputError(f"{root} has no split {split!r}. It has: {choices(split, folders)}.")
    if asked.label_column and asked.wants_labels:
        raise InputError(f"{root} is no table, so it has no label column. Give one as --labels.")
    tops = [name.partition("/")[0] if "/" in name else "" for name in refs]
    used = set(tops)
    _refuse_splits(root, sorted(used))
    if used == {"images"}:  # as in Tiny ImageNet's test folder
        tops = [""] * len(tops)
    elif "" in used and len(used) > 1 and asked.wants_labels:
        logger.warning("%s: %d images are in no class's folder.", root, tops.count(""))
    if refs and asked.wants_labels and (empty := [name for name in folders if name not in used]):
        logger.warning("%s: left out classes that have no images: %s.", root, some(empty))
    tops = ["" if top.lower() in UNLABELLED else top for top in tops]
    return _image_set(root, refs, tops), "a folder a class" if any(tops) else "a folder"


def _refuse_splits(root: str, folders: Sequence[str]) -> None:
    if len(splits := [name for name in folders if fold(name) in SPLITS]) > max(1, len(folders) / 2):
        raise InputError(f"{root} holds splits ({some(splits)}), not classes. Give one of them.")


def _sample(name: str) -> str:
    """WebDataset's key: a file's path up to the first dot of its name."""
    folder, slash, file = name.rpartition("/")
    return folder + slash + file.partition(".")[0]


def _shard(ref: FileRef) -> str:
    return posixpath.basename(getattr(ref, "archive", ""))[: -len(".tar")]


def _are_shards(root: str, files: Collection[str], refs: Mapping[str, FileRef]) -> bool:
    """Whether images come with .cls files, or loose in tar files that are numbered as shards."""
    if any(f"{_sample(name)}.cls" in files for name in refs):
        return True
    if is_tar(root) and any("/" in name for name in refs):
        return False
    # Classes may be numbered too, but their images have no files of their own beside them.
    described = any(f"{_sample(name)}.{end}" in files for name in refs for end in ("json", "txt"))
    numbered = r"(.*[-_])?0\d{2,}(-of-\d+)?" if described else r".*-0\d{3,}(-of-\d+)?"
    return bool(refs) and all(re.fullmatch(numbered, s) for s in set(map(_shard, refs.values())))


def _from_shards(
    root: str, files: Mapping[str, FileRef], refs: dict[str, FileRef], asked: _Request
) -> tuple[ImageSet, str]:
    """Label each image by its sample's .cls file, or by a field of its .json file."""
    parts = {
        shard: next((word for word in re.split(r"[\W_]", fold(shard)) if word in SPLITS), "")
        for shard in set(map(_shard, refs.values()))
    }
    if not asked.split:
        _refuse_splits(root, sorted(set(parts.values())))
    elif (split := fold(asked.split)) in parts.values():
        refs = {name: ref for name, ref in refs.items() if parts[_shard(ref)] == split}
    else:
        known = choices(split, set(parts.values()) - {""})
        raise InputError(f"{root} has no split {asked.split!r}. It has: {known}.")
    # KEY.seg.png is a part of the sample whose photo is KEY.jpg.
    photos = {_sample(name) for name in refs if _sample(name) == image_stem(name)}
    refs = {
        n: ref for n, ref in refs.items() if _sample(n) == image_stem(n) or _sample(n) not in photos
    }
    fields = [asked.label_column] if asked.label_column else ["cls", "label", "class"]

    def label(key: str) -> object:
        for field in fields:
            if ref := files.get(f"{key}.{field}"):
                return read_bytes(ref).decode(errors="replace")
        described: Any = files.get(f"{key}.json")
        record = read_json(described) if described else {}
        return next((record[f] for f in fields if isinstance(record, dict) and f in record), "")

    keys = list(map(_sample, refs))
    labels = [str(label(key)) if asked.wants_labels else "" for key in keys]
    if asked.label_column and asked.wants_labels and not any(labels):
        raise InputError(f"{root} has no file or JSON field named {asked.label_column}.")
    rows = pd.DataFrame({"path": list(refs), "label": without_marks(labels, root)}, dtype=object)
    rows = rows.assign(event=keys) if len(set(keys)) < len(keys) else rows
    return _labelled(root, refs, rows), "WebDataset shards"


def _with_labels(
    root: str, refs: dict[str, FileRef], path: str | Path, asked: _Request
) -> tuple[ImageSet, str]:
    """Label a folder's images from a file, and leave out those that it does not mention."""
    if not (asked.split or asked.group) and _is_label_list(path):
        labels = without_marks(read_label_list(path, asked.label_column), path)
        if len(labels) != len(refs):
            raise InputError(
                f"{path} has {len(labels):,} labels, but {root} has {len(refs):,} images. Give "
                "one a line in the order of the file names, or a path,label table."
            )
        rows = pd.DataFrame({"path": sorted(refs), "label": labels}, dtype=object)
        how = f"a folder, with a label a line in {path}"
    else:
        table = asked.read(path)
        if asked.wants_labels and not any(table.rows["label"]):
            raise InputError(f"{path} gives no label. Put them in a column named label or class.")
        rows, column = _matched(table, refs, root, report_rest=not asked.split)
        how = f"a folder, with {path} as {_how(table, column)}"
    rows["label"] = _name_numbers(list(rows["label"]), path, root, asked.meta)
    return _labelled(root, refs, rows), how


def _is_label_list(path: str | Path) -> bool:
    if str(path).lower().endswith(".json"):
        return False
    cells = [[cell for cell in row if cell] for row in load_rows(path, {})[1].values()]
    named = any(word.endswith(SUFFIXES) for word in cells[-1][0].lower().split())
    return not named and all(len(row) == 1 for row in cells)


def _with_groups(images: ImageSet, path: str | Path) -> ImageSet:
    columns = {"path": PATH_HEADERS, "group": ("groups", "camera", "site")}
    table = read_table(path, columns, headerless=True, what="groups")
    found = match_paths(table["path"], images.rows.names, images.source)
    if not any(found):
        raise _names_none(str(path), table["path"], images.rows.names)
    table = table.assign(path=found, key=table["group"].map(fold)).dropna()
    table = table[table["key"] != ""].drop_duplicates(["path", "key"])
    if len(twice := table[table["path"].duplicated()]):
        raise InputError(
            f"{path}, line {twice.index[0]}: {twice['path'].iloc[0]} already has another group. "
            "Keep one of its rows."
        )
    groups = table.set_index("path")["group"].reindex(images.rows.names)
    if len(rest := groups.index[groups.isna()]):
        logger.warning("%s gives no group to %s, so each is its own.", path, some(rest))
    listed = list_rows(images.rows.names, images.rows.labels, groups)
    return replace(images, rows=replace(images.rows, groups=listed.groups))


def _how(table: LabelTable, column: str) -> str:
    return f"{table.format}, images by {column!r}, labels from {table.label_source}"


def _matched(
    table: LabelTable, refs: Collection[str], root: str, *, report_rest: bool = False
) -> tuple[pd.DataFrame, str]:
    """Return a row for each image that a table names, and the column that names the most."""
    ways = {
        column: pd.Series(match_paths(paths, refs, root), dtype=object).dropna()
        for column, paths in table.paths.items()
    }
    if table.named_by_event:
        ways = {"id": _by_event(table.rows["event"], refs)} | {
            column: found for column, found in ways.items() if column_key(column) != "id"
        }
    counts = {column: found.nunique() for column, found in ways.items()}
    column = max(counts, key=counts.__getitem__, default="")
    paths = table.paths.get(column, next(iter(table.paths.values()), table.rows["event"]))
    if not counts.get(column):
        raise _names_none(table.where, paths, refs)
    _refuse_rivals(table, {c: ways[c] for c in ways if counts[c] == counts[column]})
    found = ways[column]
    rows = table.rows.iloc[found.index].assign(path=found.to_numpy())
    if lost := [path for path in np.delete(paths.to_numpy(), found.index) if path]:
        names = Counter(posixpath.basename(path_key(name)) for name in refs)
        if twice := [path for path in lost if names[path_key(path)] > 1]:
            raise InputError(
                f"{table.where}: several images are called {some(twice, 3)}. "
                f"Give their paths from {root}."
            )
        logger.warning(
            "%s: no image is called %s.", table.where, hide_secrets(some(dict.fromkeys(lost)))
        )
    if report_rest:
        leave_out(sorted(set(refs) - set(found)), f"not in {posixpath.basename(table.where)}")
    return _once(rows, table), column


def _by_event(events: pd.Series, names: Iterable[str]) -> pd.Series:
    """Return images by row, where a word of the file's name, or its folder's, is a row's event."""
    rows = {event: row for row, event in enumerate(events) if event}
    found = {}
    for name in names:
        *folders, file = name.split("/")
        # A short number further on counts the photos, as in 7100001_2.jpg.
        first, *rest = re.split(r"[\W_]", image_stem(file))
        words = [first, *(word for word in rest if len(word) > 4), *folders[-1:]]
        if event := next((word for word in words if word in rows), None):
            found[name] = rows[event]
    return pd.Series(list(found), list(found.values()), object)


def _names_none(where: str, paths: Iterable[str], names: Iterable[str]) -> InputError:
    return InputError(
        f"{where} names none of the images. It has {some(paths, 2)}, and they are called "
        f"{some(names, 2) or 'nothing: there are none'}. Give the folder that holds its images, "
        "and this file as --labels."
    )


def _refuse_rivals(table: LabelTable, ways: Mapping[str, pd.Series]) -> None:
    """Refuse a user's table in which two columns name as many images, but not the same."""
    first, *others = ways
    rivals = [name for name in others if not ways[name].equals(ways[first])]
    if rivals and not (table.is_export or first.startswith("folder + ")):
        raise InputError(
            f"{table.where} names images in both {first!r} and {rivals[0]!r}. Remove one column."
        )


def _once(rows: pd.DataFrame, table: LabelTable) -> pd.DataFrame:
    """Drop repeated rows. An image with two labels is a slip, or in an export shows two classes."""
    if table.multi_label:  # an export has a row for each, and its names may hold commas
        join = (lambda c: SEVERAL.join(sorted(set(c) - {""}))) if table.is_export else as_one_label
        labels = rows.groupby("path", sort=False)["label"].agg(join)
        return rows.drop_duplicates("path").assign(label=labels.to_numpy())
    if not rows["path"].duplicated().any():
        return rows
    rows = rows.assign(key=rows["label"].map(fold)).drop_duplicates(["path", "key"])
    rows = rows[(rows["key"] != "") | ~rows["path"].duplicated(keep=False)]
    twice = rows["path"][rows["path"].duplicated()]
    if len(twice) and not table.is_export:
        raise InputError(
            f"{table.where}, line {twice.index[0]}: {twice.iloc[0]} already has another label. "
            "If these are two images, give their folders too. If not, keep one label, or pass "
            "--multi-label."
        )
    leave_out(twice, "labelled with several classes")
    return rows[~rows["path"].isin(twice)].copy()


def _name_numbers(
    labels: list[str], path: str | Path, root: str, meta: str | Path | None
) -> list[str]:
    """Replace ILSVRC's class numbers by WordNet ids, if there is a meta.mat to give them."""
    places = [meta, Path(path).parent / "meta.mat", Path(root).parent / "meta.mat"]
    meta = next((place for place in places if place and Path(place).is_file()), None)
    if meta is None or not all(label.isdigit() for label in labels):
        return labels
    wnids = {str(synset.number): synset.wnid for synset in read_meta(Path(meta))}
    if unknown := sorted(set(labels) - wnids.keys()):
        raise InputError(f"{path}: {meta} has no class {some(unknown)}. Use the same year's files.")
    return [wnids[label] for label in labels]


def _labelled(source: str, refs: Mapping[str, FileRef], rows: pd.DataFrame) -> ImageSet:
    """The images in a table with a row each."""
    known = {
        f"{role}s": rows[role].to_numpy(float if role == "time" else object)
        for role in ("event", "camera", "time")
        if role in rows and (rows[role].notna() & (rows[role] != "")).any()
    }
    listed = {name: refs[name] for name in rows["path"]}
    return _image_set(source, listed, rows["label"], rows.get("group"), known)


def _image_set(
    source: str,
    refs: dict[str, FileRef],
    labels: object,
    groups: object = None,
    known: Mapping[str, Any] | None = None,
) -> ImageSet:
    rows = replace(list_rows(refs, labels, groups), **(known or {}))
    images = ImageSet(source, rows, np.fromiter(refs.values(), object, len(refs)))
    return images.take(np.array(sorted(range(len(rows)), key=rows.names.tolist().__getitem__), int))


def _absolute(path: str | Path) -> str:
    return refuse_secrets(str(path)).rstrip("/") if is_url(path) else str(Path(path).absolute())
