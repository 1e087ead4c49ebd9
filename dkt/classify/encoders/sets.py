"""Whatever a user gives as a set: images, features made elsewhere, or a feature store."""

import hashlib
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from dkt.core.errors import InputError
from dkt.core.text import choices, fold, some
from dkt.io.feature_files import FeatureSet, holds_features, read_feature_set
from dkt.io.image_sets import ImageSet, read_image_set
from dkt.io.labels import NO_LABELS, RowList
from dkt.io.remote import is_remote
from dkt.store.features import FeatureStore, is_store
from dkt.store.places import place_of

AnySet = ImageSet | FeatureSet | FeatureStore


def read_set(
    source: Any,
    *,
    labels: Any = None,
    label_column: str | None = None,
    split: str | None = None,
    groups: Any = None,
    meta: str | Path | None = None,
    multi_label: bool = False,
) -> AnySet:
    """List a set of images or features, which any step of classification then takes.

    Parameters
    ----------
    source
        A folder, tar file or table of images; a file or array of features, or a pair
        (features, labels); or a feature store.
    labels
        The labels, if `source` holds none: a file, or for features an array.
    label_column
        The column of a table that holds the labels. ``none`` reads no labels.
    split
        The part to take, such as ``train``.
    groups
        What must stay together when rows are held out: a column, a file or an array.
    meta
        ILSVRC's ``meta.mat``, which names the numbers in `labels`.
    multi_label
        An image may have several labels: in several rows, columns of 0 and 1, or one cell.

    Examples
    --------
    >>> import dkt, numpy as np
    >>> found = dkt.read_set(np.eye(3), labels=["cat", "dog", "cat"], groups=["a", "a", "b"])
    >>> found.classes, len(found.rows)
    (('cat', 'dog'), 3)
    """
    if isinstance(source, tuple) and len(source) == 2:
        source, labels = source
    if isinstance(source, str | Path) and is_store(source):
        source = FeatureStore.open(source)
    if isinstance(source, AnySet):
        column = None if fold(label_column or NO_LABELS) == NO_LABELS else label_column
        if any(option is not None for option in (labels, column, split, groups)):
            raise InputError("A feature store has its own labels and groups, and no splits.")
        return source
    given = {"labels": labels, "label_column": label_column, "split": split, "groups": groups}
    if holds_features(source):
        if is_remote(source) and not place_of(source).exists():
            raise InputError(f"{source} does not exist. Check the address.")
        return read_feature_set(source, **given, multi_label=multi_label)
    if not (isinstance(source, str | Path) or hasattr(source, "columns")):
        raise InputError(f"A {type(source).__name__} is not a set. Give a path or a 2-D array.")
    return read_image_set(source, **given, meta=meta, multi_label=multi_label)


def mixing_order(rows: RowList, seed: int) -> np.ndarray:
    """An order that mixes the classes, and in which no row's place depends on another's name."""
    return np.argsort(text_keys(f"{seed}/{name}" for name in rows.names), kind="stable")


def text_keys(texts: Iterable[str]) -> np.ndarray:
    """Return a uint64 hash of each text."""
    keys = (hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8) for text in texts)
    return np.fromiter((int.from_bytes(key.digest()) for key in keys), np.uint64)


def known_rows(rows: RowList, withhold: Collection[str]) -> np.ndarray:
    """The indices of the rows that an encoder may be fitted on.

    A row with no label may show a withheld class, so it counts only if no class is withheld.
    """
    withheld = set(map(fold, withhold))
    present = set(map(fold, rows.classes))
    if missing := [name for name in withhold if fold(name) not in present]:
        raise InputError(
            f"There is no class {some(missing)} to withhold. "
            f"The classes are: {choices(missing[0], rows.classes)}."
        )
    allowed = np.array([*(fold(name) not in withheld for name in rows.classes), not withheld])
    known = np.flatnonzero(allowed[rows.labels])
    if not len(known):
        raise InputError("Every class is withheld, so nothing is left to learn. Withhold fewer.")
    return known


def classes_of(rows: RowList) -> tuple[str, ...]:
    """The classes that have a row."""
    return tuple(rows.classes[label] for label in np.unique(rows.labels) if label >= 0)
