"""The sets that a classifier is made from, by role, and the step that gives them features."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from dkt.classify.encoders.extract import Extraction
from dkt.classify.encoders.sets import AnySet, read_set
from dkt.classify.options import ClassifyOptions, holds_examples
from dkt.classify.relatives import plan_relatives, relatives_of, without_copies
from dkt.classify.splits import rows_to_test, subset
from dkt.core.errors import InputError
from dkt.core.keys import code_version, fingerprint
from dkt.io.image_sets import ImageSet
from dkt.io.images import is_tar
from dkt.io.labels import NO_LABELS
from dkt.io.output import check_output
from dkt.io.paths import is_folder
from dkt.learning.relatives import Relatives, SplitRecord
from dkt.runtime.checkpoint import read_part, write_part
from dkt.runtime.plan import Plan
from dkt.runtime.workers import Resources
from dkt.store.features import FORMAT as FEATURES
from dkt.store.features import FeatureStore, is_store

logger = logging.getLogger(__name__)

_KEPT_APART = (
    *(("train", "test"), ("val", "test"), ("train", "val")),
    *(("pool", "test"), ("pool", "val")),
)


def labelled_sets(
    source: Any,
    label_column: str | None = None,
    *,
    multi_label: bool = False,
    new_classes: Any = None,
    pool: Any = None,
    **more: Any,
) -> dict[str, AnySet]:
    """List a ``train`` set, a ``pool`` and `more` sets by role, where given.

    A folder of `new_classes` joins the training set. A set that needs labels is refused with none.
    """
    sets = {}
    for role, given in {"train": source, **more}.items():
        if given is not None:
            column = label_column if given is source or shares_column(given, source) else None
            sets[role] = read_set(given, label_column=column, multi_label=multi_label)
            _check_labelled(sets[role])
    if holds_examples(new_classes) and not isinstance(new_classes, Mapping):
        _check_labelled(examples := read_set(new_classes))
        sets["train"] = _joined(sets["train"], examples) if "train" in sets else examples
    return sets if pool is None else sets | {"pool": read_pool(pool)}


def read_pool(source: Any) -> AnySet:
    """List a set as unlabelled, whatever its folders or columns say."""
    found = read_set(source, label_column=NO_LABELS)
    if isinstance(found, FeatureStore):
        return found
    rows = replace(found.rows, classes=(), labels=np.full(len(found.rows), -1, np.int32))
    return replace(found, rows=rows)


def _check_labelled(found: AnySet) -> None:
    if (found.rows.labels < 0).all():
        raise InputError(
            f"{found.source} has no labels. Give a folder for each class, or a table whose "
            "label column is filled in."
        )


def _joined(first: AnySet, second: AnySet) -> ImageSet:
    if not (isinstance(first, ImageSet) and isinstance(second, ImageSet)):
        raise InputError(
            f"The photos in {second.source} can only join a set of photos. Train on "
            f"{first.source}, and then give that model as the SET."
        )
    more = replace(second.rows, names=f"{Path(second.source).name}:" + second.rows.names)
    return ImageSet(first.source, first.rows.joined(more), np.append(first.refs, second.refs))


def shares_column(other: Any, train: Any) -> bool:
    """Whether the training set's label column is meant for another set too.

    It is not for a set that is read already, nor for class folders beside a table.
    """

    def is_tree(source: Any) -> bool:
        return isinstance(source, str | Path) and (is_folder(str(source)) or is_tar(str(source)))

    if isinstance(other, AnySet | tuple) or (is_tree(other) and is_store(other)):
        return False
    return is_tree(train) or not is_tree(other)


class Features:
    """The features of a training set, and of the pool, validation and test sets that go with it.

    Parameters
    ----------
    sets, places
        The sets and their stores, by role: ``train``, ``pool``, ``val`` or ``test``. Where
        ``test`` has a place and no set, it is cut from the training set.
    withheld
        The classes that have no say in the encoder.

    Attributes
    ----------
    record
        What was kept together and left out, once the `stores` are made.
    """

    def __init__(
        self,
        sets: Mapping[str, AnySet],
        places: Mapping[str, Path],
        work: Path,
        options: ClassifyOptions,
        withheld: Sequence[str] = (),
    ) -> None:
        if "train" not in sets and not ("pool" in sets and options.mentor):
            raise InputError(
                "Give a SET of labelled photos, or --new-classes, --pool and --mentor."
            )
        if "train" not in sets and "test" in places and "test" not in sets:
            raise InputError("There is no labelled photo to measure on. Give --test, or use train.")
        self.sets, self.places, self.work = dict(sets), places, work
        self.options, self.withheld = options, withheld
        self.record, self._splits = SplitRecord(), work / "splits"
        self._whole = sets["train"] if "test" in places and "test" not in sets else None
        self._is_cut, self._to_read = self._whole is not None, []
        if self._whole is not None:  # a plan takes the last run's parts, or else goes by the names
            parts = rows_to_test(self._whole, options.settings.seed)
            if last := read_part(self._last_parts(self._whole)):
                parts = last.arrays["train"], last.arrays["test"]
            else:
                self._to_read = plan_relatives(self._whole)
            if not isinstance(self._whole, FeatureStore):
                self._cut(self._whole, *parts)
        for role, found in self.sets.items():
            if not isinstance(found, FeatureStore):
                inputs = [other.source for other in sets.values()]
                check_output(places[role], store=FEATURES.name, overwrite=True, inputs=inputs)
        self._steps = self._extractions()
        first, train = next(iter(self._steps.values())), self.sets.get("train")
        self.blocks, self.bits, self.encoding = first.blocks, first.bits, first.encoding
        self.classes, self.rows = (train.classes, len(train.rows)) if train else ((), 0)

    def plan(self, available: Resources) -> list[Plan]:
        """Return what is still to be extracted."""
        return self._to_read + [p for step in self._steps.values() for p in step.plan(available)]

    @cached_property
    def stores(self) -> dict[str, FeatureStore]:
        """The stores by role, made at the first use. None holds a copy of a later one's rows."""
        if self._whole is not None:
            self._hold_out_test(self._whole)
        stores = {role: step.run() for role, step in self._steps.items()}
        self.sets.pop("train", None)  # a set holds every path, or the features
        del self._steps, self._whole
        for role, other in _KEPT_APART:
            is_apart = self._is_cut and (role, other) == ("train", "test")
            if {role, other} <= stores.keys() and not is_apart:
                stores[role] = without_copies(
                    stores[role], stores[other], self._splits, self.record, (role, other)
                )
        return stores

    @cached_property
    def relatives(self) -> Relatives:
        """Those of the training store."""
        relatives = relatives_of(self.stores["train"], self._splits)
        if not self._is_cut:
            self.record.count_related(relatives, "training images")
        return relatives

    def _hold_out_test(self, whole: AnySet) -> None:
        relatives = relatives_of(whole, self._splits)
        self.record.count_related(relatives, "images")
        train, test = rows_to_test(whole, self.options.settings.seed, relatives, self.record)
        logger.info("There is no --test, so %d rows are held out.", test.sum())
        if isinstance(whole, FeatureStore):
            logger.warning("The store's codebook may have been fitted on some of them.")
        parts, last = {"train": train, "test": test}, read_part(file := self._last_parts(whole))
        if not last or fingerprint(last.arrays) != fingerprint(parts):
            write_part(file, parts)
        self._cut(whole, train, test)
        self._steps = self._extractions()

    def _last_parts(self, whole: AnySet) -> Path:
        key = fingerprint(code_version(), whole.rows, self.options.settings.seed)
        return self._splits / f"{key}.part"

    def _cut(self, whole: AnySet, train: np.ndarray, test: np.ndarray) -> None:
        parts = {"train": train, "test": test}
        self.sets |= {r: subset(whole, parts[r], self.work / f"{r}-part.zarr") for r in parts}

    def _extractions(self) -> dict[str, Extraction]:
        """The first fits the encoder: a larger pool's, unless it may show what must be unseen."""
        options, sets = self.options, self.sets
        stored = [role for role in ("train", "pool") if isinstance(sets.get(role), FeatureStore)]
        sizes = {role: len(sets[role].rows) if role in sets else 0 for role in ("train", "pool")}
        is_measured = self.withheld or "test" in self.places
        pool_leads = "pool" in sets and sizes["pool"] >= sizes["train"] and not is_measured
        lead = stored[0] if stored else "pool" if pool_leads or "train" not in sets else "train"
        seed = options.settings.seed
        extraction = partial(Extraction, bits=options.bits, seed=seed, overwrite=True)
        first = extraction(
            sets[lead],
            self.places[lead],
            withhold=self.withheld if lead == "train" else (),
            kind=options.kind,
            encoder=options.encoder,
            image_size=options.image_size,
        )
        rest = sorted(sets.keys() - {lead})
        return {lead: first} | {
            r: extraction(sets[r], self.places[r], codebook=first) for r in rest
        }
