"""The features step: from any set to a feature store."""

import logging
from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from dkt.classify.encoders.base import (
    Encoder,
    ImageEncoder,
    find_encoder,
    load_encoder,
)
from dkt.classify.encoders.copying import Copy
from dkt.classify.encoders.scaling import Scaling
from dkt.classify.encoders.sets import classes_of, known_rows, mixing_order, read_set
from dkt.classify.encoders.writing import ArrayWriter, ImageWriter, Writer, find_keys
from dkt.core.errors import (
    InputError,
    collecting_left_out,
    counting_left_out,
    leave_out,
)
from dkt.core.keys import fingerprint
from dkt.core.text import fold, some
from dkt.io.feature_files import FeatureSet
from dkt.io.image_sets import ImageSet
from dkt.io.output import store_attrs
from dkt.io.tables import read_names
from dkt.runtime.checkpoint import read_part, write_part
from dkt.runtime.plan import Plan, run_step
from dkt.runtime.workers import Resources
from dkt.store import buckets
from dkt.store import features as stores
from dkt.store.features import FeatureStore
from dkt.store.places import Address, Place, place_of

logger = logging.getLogger(__name__)

_OUTGROWN = 4  # a codebook is fitted again once it could learn from so many times its images


def extract_features(
    source: Any,
    out: str | Path,
    *,
    label_column: str | None = None,
    codebook: str | Place | None = None,
    withhold: Collection[str] | str | Path = (),
    kind: str | None = None,
    encoder: str | None = None,
    image_size: int | None = None,
    bits: int | None = None,
    seed: int = 0,
    overwrite: bool = False,
) -> FeatureStore:
    """Turn a set into a feature store at `out`, or finish, mend or extend the one that is there.

    Parameters
    ----------
    source
        Images, or features made elsewhere, which are mixed and scaled: see `read_set`. A feature
        store is checked against `codebook` and returned as it is. It is copied only to pack it
        into fewer `bits`, or to or from an object store.
    out
        A path, or an ``s3://`` or ``gs://`` address.
    label_column
        As for `read_set`.
    codebook
        A store or model whose encoding to use, as test features must. By default one is fitted.
    withhold
        Classes, or a file that lists them, whose rows are encoded but have no say in the fit.
    kind
        ``fisher+llc`` (the default), ``fisher``, ``llc``, ``bow-spm`` or ``bow``.
    encoder
        A pretrained network to use instead: ``dinov2``, ``siglip``, ``hf:NAME`` or ``hf:FOLDER``.
    image_size
        The pixels a side at which that network sees the whole photo.
    bits
        16, 4, 2 or 1 for each feature. By default, those of the store at `out`, or else of the
        `codebook`; or else 4 for Fisher and LLC, and 16 for the others.
    overwrite
        Delete a store of another set or codebook. Otherwise it moves to ``OUT.work``.

    Examples
    --------
    >>> import dkt, numpy as np
    >>> values = np.random.default_rng(0).normal(size=(6, 4))
    >>> train = dkt.extract_features((values, ["cat", "dog"] * 3), "train.zarr")
    >>> train.shape, train.classes
    ((6, 4), ('cat', 'dog'))
    >>> test = dkt.extract_features(values[:2] + 1, "test.zarr", codebook="train.zarr")
    >>> test.encoder_fingerprint == train.encoder_fingerprint
    True
    """
    with counting_left_out():
        step = Extraction(
            read_set(source, label_column=label_column),
            out,
            codebook=codebook,
            withhold=withhold,
            kind=kind,
            encoder=encoder,
            image_size=image_size,
            bits=bits,
            seed=seed,
            overwrite=overwrite,
            fetch=True,
        )
        return run_step(step)


class Extraction:
    """The step behind `extract_features`, with the same options.

    `codebook` may also be another extraction, which must run before this one does. A store in a
    bucket is read where it is, unless one asks to `fetch` it.

    Attributes
    ----------
    found
        The set.
    place, out
        Where the store goes, and what a run locks. They differ only for a store in a bucket.
    blocks
        The columns of each kind of feature that the store will have.
    bits
        In how many it will hold a feature.
    """

    blocks: dict[str, slice]
    bits: int

    def __init__(
        self,
        source: Any,
        out: str | Path,
        *,
        codebook: "str | Place | Extraction | None" = None,
        withhold: Collection[str] | str | Path = (),
        kind: str | None = None,
        encoder: str | Encoder | None = None,
        image_size: int | None = None,
        bits: int | None = None,
        seed: int = 0,
        overwrite: bool = False,
        fetch: bool = False,
    ) -> None:
        self.found, self.place = read_set(source), (place := place_of(out))
        self.out = buckets.local_folder(place) if isinstance(place, Address) else place
        self._seed, self._overwrite = seed, overwrite
        self._copy: Copy | None = None
        listed = read_names(withhold) if isinstance(withhold, str | Path) else withhold
        self._withhold = [*map(str, listed)]
        if bits is not None and bits not in stores.BITS:
            raise InputError(f"--bits is 16, 4, 2 or 1, and not {bits!r}.")
        followed = codebook.bits if isinstance(codebook, Extraction) else None
        if isinstance(codebook, Extraction) and isinstance(codebook.found, FeatureStore):
            codebook = codebook.found.path
        self._leader = codebook if isinstance(codebook, Extraction) else None
        self._codebook = codebook.place if isinstance(codebook, Extraction) else codebook
        self._encoder: Encoder | None = self._choose_encoder(kind, encoder, image_size)
        if isinstance(store := self.found, FeatureStore):
            self.blocks, self.bits = store.blocks, int(bits or store.bits)
            is_far = isinstance(place, Address) or (fetch and isinstance(store.path, Address))
            copies = self.bits != store.bits or (is_far and place != store.path)
            self._copy = Copy(store, place, self.bits) if copies else None
            if not self._leader:
                self._check_comparable(store)
            if copies:
                self._prepare(store.path)
            return
        assert self._encoder
        self._prepare(self.found.source)
        self.blocks = self._encoder.blocks
        self.bits = int(bits or followed or self._usual_bits())
        if self._codebook is None:
            known = known_rows(self.found.rows, self._withhold)
            if isinstance(self.found, ImageSet):
                earlier = store_attrs(self.out).get("encoder_fingerprint")
                self._encoder = self._encoder.suited(self.found.take(known), earlier)

    @property
    def encoding(self) -> str | None:
        """The tag of the encoder, such as ``network``."""
        return self._encoder.tag if self._encoder else None

    def plan(self, available: Resources) -> list[Plan]:
        """Return what is still to do."""
        is_far = isinstance(self.place, Address)
        return [replace(plan, disk=0) if is_far else plan for plan in self._plan()]

    def _plan(self) -> list[Plan]:
        if isinstance(self.found, FeatureStore):
            return [self._copy.plan()] if self._copy else []
        assert self._encoder
        with collecting_left_out():
            fitted = self._recall()
            encoder = fitted or self._encoder
            writing = self._writer.plan(encoder, is_fitted=fitted is not None)
        if fitted or self._codebook is not None:
            return [writing]
        assert writing.estimate
        count, seconds = len(self._sample), cache(writing.estimate)
        share, noun = count / writing.count, writing.noun
        needs = encoder.memory, 0, lambda: share * seconds(), encoder.sample_bytes
        return [Plan(encoder.tag, count, noun, 1, *needs), replace(writing, estimate=seconds)]

    def run(self) -> FeatureStore:
        """Return the store, once all that it lacks is made."""
        if isinstance(store := self.found, FeatureStore):
            self._check_comparable(store)
            self._warn_of_leak(self._encoder, store.path)
            folder = store.settings.get("source", store.path)
            leave_out((f"{folder}/{name}" for name in store.names[~store.good]), "unreadable")
            if not self._copy:
                return store
        stores.claim_store(place := self.place)
        with buckets.keeping_progress(place) if isinstance(place, Address) else nullcontext():
            return self._copy.write(overwrite=self._overwrite) if self._copy else self._extract()

    def _prepare(self, source: object) -> None:
        stores.check_place(self.place, overwrite=self._overwrite, inputs=[source])
        if isinstance(self.place, Address):
            buckets.fetch_progress(self.place)

    def _extract(self) -> FeatureStore:
        encoder = self._fit()
        self._warn_of_leak(encoder, self._codebook)
        settings = {"source": self.found.source, "seed": self._seed}
        store = self._writer.write(encoder, settings, overwrite=self._overwrite)
        lost = np.setdiff1d(store.labels, [-1, *np.unique(store.labels[store.good])])
        if len(lost):
            names = some([store.classes[label] for label in lost])
            logger.warning("%s: no usable row is left of the classes %s.", self.found.source, names)
        return store

    def _choose_encoder(
        self, kind: str | None, name: str | Encoder | None, size: int | None
    ) -> Encoder | None:
        """Return the encoder that the options ask for, which may be yet to be fitted."""
        if kind and name:
            raise InputError(f"Features are either {kind} or from {name}. Ask for one of them.")
        found, name = self.found, kind or name
        asked = partial(find_encoder, name, size) if not isinstance(name, Encoder) else lambda: name
        if home := found.path if isinstance(found, FeatureStore) else self._codebook:
            follows = self._leader and not isinstance(found, FeatureStore)
            chosen = self._leader._encoder if self._leader and follows else load_encoder(home)
            if not isinstance(found, FeatureStore):
                _check_suits(found, chosen, home)
            if (name or size) and not (chosen and asked().allows(chosen)):
                raise InputError(f"{home} has other features than {name}. Omit that option.")
            return chosen
        if not isinstance(found, FeatureSet):
            return asked()
        if name or size:
            raise InputError(
                f"{found.source} holds features, but {name or '--image-size'} needs images."
            )
        return Scaling.unfitted(found.width)

    def _usual_bits(self) -> int:
        """Those of an earlier store of this kind, of the codebook's, or that suit the kind."""
        if [name for name, *_ in store_attrs(self.place).get("blocks", ())] == [*self.blocks]:
            return stores.bits_of(self.place)
        if self._codebook is not None:
            return stores.bits_of(place_of(self._codebook))
        return 4 if self.blocks.keys() <= {"fisher", "llc"} else 16

    def _check_comparable(self, store: FeatureStore) -> None:
        if self._codebook is not None:
            own, wanted = self._encoder, load_encoder(self._codebook)
            if (own and own.fingerprint) != (wanted and wanted.fingerprint):
                raise InputError(
                    f"{store.path} was made with another codebook than {self._codebook}, so their "
                    f"features cannot be compared. Make it again with --codebook {self._codebook}."
                )

    def _warn_of_leak(self, encoder: Encoder | None, path: object) -> None:
        withheld = set(map(fold, self._withhold))
        if encoder and (seen := [name for name in encoder.classes if fold(name) in withheld]):
            logger.warning(
                "The %s of %s was fitted on withheld classes (%s), which may flatter zero-shot "
                "results. Make the features with the same --withhold.",
                *(encoder.tag, path, some(seen)),
            )

    @cached_property
    def _writer(self) -> Writer:
        assert not isinstance(self.found, FeatureStore)
        mixed = self.found.take(mixing_order(self.found.rows, self._seed))
        if isinstance(mixed, ImageSet):
            is_own = self._codebook is None and self._encoder and self._encoder.sample_rows
            return ImageWriter(mixed, self.place, self.bits, borrows=not is_own)
        return ArrayWriter(mixed, self.place, self.bits)

    @cached_property
    def _known(self) -> np.ndarray:
        return known_rows(self._writer.found.rows, self._withhold)

    @cached_property
    def _sample(self) -> np.ndarray:
        """The rows to fit on. A codebook keeps its images, so that a set may grow under it.

        It does not once one of them has gone, which may be a test image by now, or if they are few.
        """
        assert self._encoder
        fresh = self._known[: self._encoder.sample_rows]
        if isinstance(self._writer, ImageWriter) and (earlier := read_part(self._sample_file)):
            for kind, keys in self._writer.both_keys.items():
                rows = find_keys(earlier.arrays[kind], keys, np.isin(range(len(keys)), self._known))
                if rows.min() >= 0 and _OUTGROWN * len(rows) >= len(fresh):
                    return rows
        return fresh

    @property
    def _sample_file(self) -> Path:
        key = fingerprint(self._seed, sorted(self._withhold))
        return stores.progress_folder(self.place) / "codebook" / f"{key}.sample"

    def _recall(self) -> Encoder | None:
        """Return the encoder, or None if it has yet to be fitted."""
        if self._leader:
            return self._leader._recall()
        assert self._encoder
        if self._codebook is not None or not self._encoder.sample_rows:
            return self._encoder
        sample = self._writer.found.take(self._sample)
        return self._encoder.recall(sample, self._seed, self._sample_file.parent)

    def _fit(self) -> Encoder:
        encoder = load_encoder(self._leader.place) if self._leader else self._encoder
        assert encoder
        if self._codebook is not None or not encoder.sample_rows:
            return encoder
        mixed, rows = self._writer.found, self._sample
        if isinstance(self._writer, ImageWriter):
            sample = {kind: keys[rows] for kind, keys in self._writer.both_keys.items()}
            earlier = read_part(self._sample_file)
            if fingerprint(sample) != fingerprint(earlier and earlier.arrays):
                write_part(self._sample_file, sample)
        fitted = encoder.fit(mixed.take(rows), self._seed, self._sample_file.parent)
        return replace(fitted, classes=classes_of(mixed.rows.take(self._known)))


def _check_suits(found: ImageSet | FeatureSet, encoder: Encoder | None, home: object) -> None:
    """Refuse a set that the encoder of the store or model `home` does not take."""
    if encoder is None:
        raise InputError(f"{home} has no codebook, so it goes only with a feature store.")
    if (is_images := isinstance(found, ImageSet)) != isinstance(encoder, ImageEncoder):
        has, needs = ("images", "features") if is_images else ("features", "images")
        raise InputError(
            f"{found.source} holds {has}, but {home} was made from {needs}. Give {needs} too."
        )
    if isinstance(found, FeatureSet) and found.width != encoder.width:
        raise InputError(
            f"{found.source} has {found.width:,} features a row, but {home} has "
            f"{encoder.width:,}. Make both in the same way."
        )
