"""The step that trains a classifier, from labels, a pool, a mentor and knowledge."""

import logging
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any, Self

import numpy as np

from dkt.classify.encoders.base import encoder_groups
from dkt.classify.encoders.sets import AnySet
from dkt.classify.extend import Extend, is_model
from dkt.classify.features import Features, labelled_sets
from dkt.classify.fitting import (
    Examples,
    HeadInputs,
    blended_methods,
    choose_shares,
    fit_svms,
    validate_pseudo_unseen,
)
from dkt.classify.knowledge.facts import ClassKnowledge
from dkt.classify.knowledge.senses import match_names
from dkt.classify.knowledge.sources import Knowledge
from dkt.classify.mentor import Mentoring
from dkt.classify.methods.base import Tuning
from dkt.classify.methods.method_set import MethodSet
from dkt.classify.methods.tuning import fold_sizes, tuned_on_sample
from dkt.classify.model import (
    Classifier,
    Matrices,
    load_classifier,
    model_groups,
)
from dkt.classify.options import ClassifyOptions, Names, describe_classes, holds_examples
from dkt.classify.splits import relabel, rows_to_validate, withheld_classes
from dkt.classify.svm.columns import Linear, Training
from dkt.core.errors import InputError, counting_left_out
from dkt.core.keys import code_version, fingerprint
from dkt.core.text import some
from dkt.io.labels import several_labels, single_labels
from dkt.io.output import check_output, store_attrs, work_folder
from dkt.runtime.plan import Plan, run_step
from dkt.runtime.workers import Resources
from dkt.store.features import CHUNK_ROWS
from dkt.store.format import replacing_store, write_store
from dkt.store.models import FORMAT

logger = logging.getLogger(__name__)


Parts = tuple[Linear, MethodSet, Matrices, Training]

HEAD_VALUES = 2**24  # of the labelled rows; with more, SVMs need no head beside them


@counting_left_out()
def train_classifier(
    source: Any,
    out: str | Path,
    *,
    label_column: str | None = None,
    multi_label: bool = False,
    pool: Any = None,
    mentor: str | None = None,
    mentor_images: int | None = None,
    new_classes: Names | Mapping[str, str] | None = None,
    val: Any = None,
    withhold: Names | int | None = None,
    knowledge: Knowledge | None = None,
    training: Training | None = None,
    preset: str = "default",
    transfer: bool | None = None,
    kind: str | None = None,
    encoder: str | None = None,
    image_size: int | None = None,
    bits: int | None = None,
    seed: int | None = None,
    overwrite: bool = False,
) -> Classifier:
    """Train a classifier, store it at `out`, and return it. The same call again resumes.

    Parameters
    ----------
    source
        The training set: see `read_set`. Its features are kept in ``OUT.work``. It may be None with
        a `mentor`, or a stored classifier, of which `out` is then a copy with the `new_classes`.
    label_column
        The column that holds the labels, where a table has several that could.
    multi_label
        A table gives a photo several labels: in several rows, columns of 0 and 1, or one cell.
    pool
        Unlabelled photos to learn from. Any labels that they have are ignored.
    mentor, mentor_images
        An image-text model (``siglip``, ``hf:NAME``) that labels so many photos of the pool from
        the classes' names. By default it sees 200, or 4 a class if that is more.
    new_classes
        Classes that `source` lacks: names, a file of names or of names and descriptions, a mapping
        from names to descriptions, or a folder with a folder of example photos for each.
    val
        A set that judges the SVMs' settings and the epochs, in place of held-out training rows.
    withhold
        Classes whose images are kept out, to measure zero-shot recognition; or how many to draw.
    knowledge
        The hierarchy, traits and corpora. By default, WordNet.
    training
        Settings of the SVMs. Those left open are chosen on held-out rows.
    preset
        ``paper`` takes the open settings from the paper instead.
    transfer
        Whether to train and validate classifiers of nodes and attributes. By default, only where
        `knowledge`, the paper's preset or classes with no photos call for them.
    kind, encoder, image_size, bits
        Which features to make of images, and how to store them: see `extract_features`.
    seed
        Fixes every random choice, those of `training` too. By default the seed of `training`, or 0.
    overwrite
        Delete what is at `out`. Otherwise a model that other settings made moves to ``OUT.work``.

    Examples
    --------
    >>> import dkt, numpy as np
    >>> pool = np.random.default_rng(0).normal(np.eye(2).repeat(20, axis=0), 0.1)
    >>> model = dkt.train_classifier((pool[[0, -1]], ["cat", "dog"]), "model", pool=pool)
    >>> dkt.load("model").predict([[0, 1]])["class"].item()
    'dog'
    """
    options = ClassifyOptions(
        knowledge=knowledge,
        training=training,
        preset=preset,
        transfer=transfer,
        kind=kind,
        encoder=encoder,
        image_size=image_size,
        bits=bits,
        mentor=mentor,
        mentor_images=mentor_images,
        seed=seed,
        overwrite=overwrite,
    )
    if is_model(source):
        return run_step(Extend(source, out, options, new_classes, unused=(pool, val, withhold)))
    sets = labelled_sets(
        source, label_column, multi_label=multi_label, new_classes=new_classes, pool=pool, val=val
    )
    return run_step(Train.of(sets, out, options, withhold, new_classes))


def named_classes(
    new_classes: Any, classes: Sequence[str], options: ClassifyOptions
) -> tuple[list[str], dict[str, str]]:
    """Return the `new_classes` that a set's `classes` lack, and the description of each listed."""
    is_folder = holds_examples(new_classes) and not isinstance(new_classes, Mapping)
    described = {} if is_folder else describe_classes(new_classes)
    trained = match_names(described, classes, "The training set")
    if trained and not options.mentor:
        raise InputError(
            f"--new-classes names {some(trained)}, but the training set has such images. "
            "Use --withhold to keep a class's images out."
        )
    if any(described.values()) and not options.mentor:
        logger.warning("Only a --mentor reads descriptions, so they are not used.")
    new = [name for name in described if name not in trained]
    return new, {trained.get(name, name): text for name, text in described.items()}


class Train:
    """From `features` to a classifier at `out`, which has no labelled image of `unseen` classes.

    A mentor teaches it those. With none it knows them from knowledge, and answers with the `new`.
    """

    def __init__(
        self,
        features: Features,
        out: Path,
        work: Path,
        options: ClassifyOptions,
        unseen: Sequence[str] = (),
        *,
        new: Sequence[str] = (),
        descriptions: Mapping[str, str] | None = None,
    ) -> None:
        options = options.for_unseen(unseen)
        self.features, self.out, self.work, self.options = features, out, work, options
        self.labelled = [name for name in features.classes if name not in unseen]
        self.named, self.new = (list(unseen), []) if options.mentor else ([], list(new))
        self.known, self.several = self.labelled + self.named, None
        if several_labels(features.classes):
            if options.transfer or options.mentor or options.insists_on_svms:
                raise InputError(
                    "With several labels a photo, a model learns from photos alone. Omit the "
                    "mentor, knowledge, classes with no photos and settings of the SVMs."
                )
            self.known, self.several = single_labels(self.labelled)
        if len(self.known) < 2:
            count = f"one class, {some(self.known)}" if self.known else "no class"
            raise InputError(f"There is {count}. Give 2 or more, in the SET or as --new-classes.")
        if options.knowledge and not options.transfer:
            logger.warning("With --no-transfer, no source of knowledge is used.")
        inputs = [found.source for found in features.sets.values()]
        check_output(out, store=FORMAT.name, overwrite=options.overwrite, inputs=inputs)
        self._gathering, self._mentoring, pool = None, None, features.sets.get("pool")
        if options.transfer:
            sources, told = options.knowledge or Knowledge(), () if options.mentor else unseen
            self._gathering = sources.prepare(self.known, told, features.work / "knowledge")
        if options.mentor:
            texts = descriptions or {}
            self._mentoring = Mentoring(options, pool, self.known, texts, features.work)
        asked = options.transfer or options.insists_on_svms
        suited = pool is None and features.encoding != "network"
        self._svms = bool(asked or suited) and self.several is None and not options.mentor

    @classmethod
    def of(
        cls,
        sets: Mapping[str, AnySet],
        out: str | Path,
        options: ClassifyOptions,
        withhold: Names | int | None = None,
        new_classes: Any = None,
    ) -> Self:
        """Return the step for `labelled_sets`, whose features it keeps in ``OUT.work``."""
        out, classes = Path(out).absolute(), sets["train"].classes if "train" in sets else ()
        withheld, work = (
            withheld_classes(withhold, classes, options.settings.seed),
            work_folder(out),
        )
        new, described = named_classes(new_classes, classes, options)
        places = {role: work / f"{role}.zarr" for role in sets} | {"train": work / "features.zarr"}
        features = Features(sets, places, work, options, withheld)
        return cls(features, out, work, options, withheld + new, new=new, descriptions=described)

    def plan(self, available: Resources) -> list[Plan]:
        """Return what the features and the model need."""
        return self.features.plan(available) + self.plan_fit(available)

    def plan_fit(self, available: Resources, *, first: bool = True) -> list[Plan]:
        """Return what `fit` needs. No attribute is mined yet, so it guesses five a class.

        Only the `first` model of a study indexes the corpora, asks the mentor and is tuned.
        """
        features, transfer = self.features, bool(self.options.transfer)

        def svms(classes: int) -> list[Plan]:
            from dkt.classify.svm.plan import plan_training  # a head is fitted without numba

            return plan_training(
                features.rows * classes // len(features.classes),
                features.blocks,
                bits=features.bits,
                classes=classes,
                columns=classes + min(5 * classes, 4000) * transfer,
                settings=self.options.settings,
                available=available,
            )

        steps = filter(None, [self._gathering, self._mentoring] if first else [])
        plans = [plan for step in steps for plan in step.plan(available)]
        if not self._svms or "pool" in features.sets:
            count = features.rows + sum(
                len(s.rows) for r, s in features.sets.items() if r == "pool"
            )
            width = max(block.stop for block in features.blocks.values())
            piece = 16 * min(count, CHUNK_ROWS) * (width + len(self.known))
            plans.append(Plan("head", count, "rows", 1, piece + 12 * len(self.known) * width))
        if self._svms:
            plans += svms(len(self.known))
            plans.append(replace(plans[-1], name="train on all rows"))
            folds = fold_sizes(len(self.known)) if transfer and first else []
            plans += [replace(svms(count)[-1], name="tune") for count in folds]
        return plans

    def run(self) -> Classifier:
        """Train the model, and put it in its place."""
        return self.publish(self.fit())

    @cached_property
    def knowledge(self) -> ClassKnowledge:
        """What is known of the classes, gathered at the first use."""
        return self._gathering.run() if self._gathering else ClassKnowledge.blank(self.known)

    def fit(self, tuning: Tuning | None = None) -> Classifier:
        """Train the model in the work folder, unless these inputs have made it already.

        A given `tuning` spares the pseudo-unseen validation.
        """
        knowledge, options, mentoring = self.knowledge, self.options, self._mentoring
        inputs = self._inputs()
        examples, pool = inputs.examples, inputs.pool
        stores = [s and s.fingerprint for s in (examples.store, examples.validation, pool)]
        rows = stores, examples.held_out, examples.kin[inputs.labelled], self.named, self.new
        choices = options.settings, options.paper, tuning, mentoring and mentoring.key
        identity = fingerprint(code_version(), rows, knowledge.fingerprint, choices)
        draft = self.work / "model"
        if model := _finished(self.out, identity) or _finished(draft, identity):
            return model

        if mentoring:
            inputs = replace(inputs, answers=mentoring.run(self.features.stores["pool"]))
        has_svms = self._svms and examples.held_out.any()
        if options.insists_on_svms and not has_svms:
            logger.warning(
                "SVMs need 2 photos of a class and no mentor, so a head is fitted instead."
            )
        parts = self._with_svms(inputs, tuning) if has_svms else self._with_head(inputs)
        linear, method_set, matrices, settings = parts
        matrices = replace(
            matrices,
            baseline=inputs.baseline(),
            texts=mentoring.texts if mentoring else None,
            named=self.named,
            labelled=np.sort(examples.store.digests[inputs.labelled]),
        )
        groups = model_groups(
            linear, method_set, matrices, settings, fingerprint=identity, new_classes=self.new
        )
        write_store(draft, FORMAT, groups | encoder_groups(examples.store.path))
        shutil.rmtree(self.work / "training", ignore_errors=True)
        return load_classifier(draft)

    def _inputs(self) -> HeadInputs:
        stores, seed = self.features.stores, self.options.settings.seed
        store, pool = stores.get("train") or stores["pool"], stores.get("pool")
        labels = relabel(store, self.labelled)
        present = np.isin(range(len(self.labelled)), labels)
        if self.several is not None:
            present = self.several[present].sum(axis=0) > 0
        if not present.all():
            raise InputError(
                f"The training set has no usable image of {some(compress(self.known, ~present))}. "
                "Add some, or remove the class; --new-classes recognises a class without images."
            )
        held_out, kin = np.zeros(len(labels), bool), np.arange(len(labels))
        if self.labelled:
            held_out, kin = rows_to_validate(store, self.labelled, seed, self.features.relatives)
        examples = Examples(store, held_out, kin, stores.get("val"))
        if pool and not self._mentoring:
            withheld = store.digests[store.good & (store.labels >= 0) & (labels < 0)]
            pool = pool.without(np.flatnonzero(pool.good & np.isin(pool.digests, withheld)))
        pool = pool if pool and pool.good.any() else None
        return HeadInputs(self.known, examples, labels, self.several, pool, None, seed)

    def _with_head(self, inputs: HeadInputs) -> Parts:
        """The head's rows are the one-vs-all classifiers, and any others are sums of them."""
        head, shares = inputs.final_head(), {}
        blending = not self.knowledge.is_blank and inputs.can_blend
        linear, method_set = inputs.leaves(head, blending=blending)
        if not self.knowledge.is_blank:
            method_set, mix = method_set.informed(self.knowledge)
            linear, method_set = linear.mixed(mix), tuned_on_sample(method_set)
        if blending:
            sources, kin = blended_methods(method_set), inputs.examples.kin[inputs.held_out]
            shares = choose_shares(sources, method_set.sample_labels, kin, "one-vs-all")
        return linear, method_set, Matrices(head, shares=shares), Training(seed=inputs.seed)

    def _with_svms(self, inputs: HeadInputs, tuning: Tuning | None) -> Parts:
        """SVMs lead on the papers' features and where their settings are given; else the head."""
        examples, options, scratch = inputs.examples, self.options, self.work / "training"
        settings = examples.choose(self.known, options.settings, self.work / "search")
        logger.info("Training with %s.", settings)
        if tuning is None:
            given = examples, self.knowledge, settings, scratch / "pseudo-unseen"
            tuning = validate_pseudo_unseen(*given, paper=options.paper)
        linear, method_set = fit_svms(examples, self.knowledge, settings, scratch / "model")

        is_small = len(inputs.labelled) * examples.store.shape[1] <= HEAD_VALUES
        encoding = self.features.encoding
        head = inputs.final_head() if inputs.pool or encoding == "network" or is_small else None
        svms_lead = not inputs.pool and (options.insists_on_svms or encoding == "codebook")
        shares = {"head": 1.0} if head and not svms_lead else {}
        if inputs.can_blend and not options.insists_on_svms:
            sources = blended_methods(method_set)
            sources |= {"head": inputs.held_out_scores()} if head else {}
            usual, kin = "head" if shares else "one-vs-all", examples.kin[inputs.held_out]
            shares = choose_shares(sources, method_set.sample_labels, kin, usual) or shares
        return linear, replace(method_set, tuning=tuning), Matrices(head, shares=shares), settings

    def publish(self, model: Classifier) -> Classifier:
        """Move what `fit` returned to `out`. Another model that is there is set aside."""
        if model.path != self.out:
            overwrite = self.options.overwrite
            aside = None if overwrite else self.work
            with replacing_store(self.out, FORMAT, overwrite=overwrite, aside=aside) as draft:
                shutil.copytree(model.path, draft)  # so that an interruption loses nothing
            shutil.rmtree(model.path)
        return replace(model, path=self.out, weights=replace(model.weights, path=self.out))


def _finished(path: Path, identity: str) -> Classifier | None:
    """Return the model at `path` if it has this `identity` and is sound."""
    if store_attrs(path).get("fingerprint") != identity:
        return None
    try:
        return load_classifier(path)
    except InputError:
        logger.warning("%s is damaged, so it is trained again.", path)
        return None
