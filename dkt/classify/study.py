"""The classification study: features, a model of all classes, a zero-shot model, and results."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dkt.classify.advice import Options, Typed, are_photos
from dkt.classify.encoders.extract import Extraction
from dkt.classify.encoders.sets import AnySet, classes_of
from dkt.classify.evaluation import (
    Evaluation,
    Metrics,
    accuracy_of,
    class_table,
    measure,
    result_table,
    summarise,
)
from dkt.classify.extend import Extension
from dkt.classify.features import Features, labelled_sets
from dkt.classify.knowledge.senses import match_names, readable
from dkt.classify.knowledge.sources import Knowledge
from dkt.classify.mentor import mentor_features
from dkt.classify.model import Classifier, as_json
from dkt.classify.options import ClassifyOptions, Names, list_names
from dkt.classify.splits import draw_classes, withheld_classes
from dkt.classify.svm.columns import Training
from dkt.classify.train import Train, named_classes
from dkt.classify.verdicts import of_test
from dkt.core.errors import counting_left_out
from dkt.core.text import some
from dkt.io.output import format_name, set_aside
from dkt.io.paths import is_url
from dkt.io.tables import write_table
from dkt.report.classify import write_report
from dkt.report.verdict import Word
from dkt.runtime.plan import Plan, run_step
from dkt.runtime.workers import Resources
from dkt.store.features import FeatureStore
from dkt.store.runs import begin_run, check_run, publish_run

logger = logging.getLogger(__name__)

ALL_CLASSES, ZERO_SHOT = "all-classes", "zero-shot"
_ROLES = "train", "pool", "test", "val"
_SUREST = 8  # photos of each unseen class


@counting_left_out()
def run_classify_study(
    source: Any,
    out: str | Path,
    *,
    label_column: str | None = None,
    multi_label: bool = False,
    pool: Any = None,
    mentor: str | None = None,
    mentor_images: int | None = None,
    test: Any = None,
    val: Any = None,
    withhold: Names | int | None = None,
    new_classes: Names | Mapping[str, str] | None = None,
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
) -> pd.DataFrame:
    """Run the whole study in the folder `out`, and return its results. The same call resumes.

    Parameters
    ----------
    test
        The set to measure on. By default a fifth of `source` is held out.
    new_classes
        Classes with no training images. Unless `withhold` is given or `test` has such images,
        known classes are withheld in their place, to estimate how well they will be recognised.

    The others are those of `train_classifier`. `withhold` may name classes that only `test` has.

    Examples
    --------
    >>> import dkt, numpy as np
    >>> rows = np.random.default_rng(0).normal(np.eye(2).repeat(20, axis=0), 0.1)
    >>> labels = np.repeat(["cat", "dog"], 20)
    >>> results = dkt.run_classify_study((rows, labels), "run")
    >>> results[["setting", "method", "split", "metric", "value", "n"]].head(1)
       setting   method    split      metric  value  n
    0  sharing  default  holdout  top1-error    0.0  8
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
    more = {"new_classes": new_classes, "pool": pool, "test": test, "val": val}
    sets = labelled_sets(source, label_column, multi_label=multi_label, **more)
    typed = _as_typed(source, label_column, multi_label, pool=pool, test=test, val=val)
    step = Study(sets, out, options, withhold=withhold, new_classes=new_classes, typed=typed)
    return run_step(step)


def _as_typed(source: Any, label_column: str | None, multi_label: bool, **more: Any) -> Typed:
    """Return the words that give a command the same sets; none unless they are all files."""
    sets = {"source": source} | {role: given for role, given in more.items() if given is not None}
    typed: dict[str, list[Word]] = {}
    for role, given in sets.items():
        if not isinstance(given, str | Path):
            return {}
        place = str(given) if is_url(given) else Path(given).absolute()
        typed[role] = [place] if role == "source" else [f"--{role}", place]
    if label_column:
        typed["label_column"] = ["--label-column", label_column]
    return typed | ({"multi_label": ["--multi-label"]} if multi_label else {})


class Study:
    """The steps of a study of `labelled_sets`, in one folder. See `run_classify_study`.

    An earlier run's models and results stay in place, together, until the new ones are all ready.
    The verdict's next command builds on the words that were `typed`.
    """

    def __init__(
        self,
        sets: Mapping[str, AnySet],
        out: str | Path,
        options: ClassifyOptions,
        *,
        withhold: Names | int | None = None,
        new_classes: Any = None,
        typed: Typed | None = None,
    ) -> None:
        self.out, self.options, self.typed = Path(out).absolute(), options, typed or {}
        self.work, seed = self.out / "work", options.settings.seed
        check_run(self.out, "classify", overwrite=options.overwrite)
        tested = classes_of(sets["test"].rows) if "test" in sets else ()
        classes = sets["train"].classes if "train" in sets else ()
        new, described = named_classes(new_classes, classes, options)
        withheld, new = _unseen_classes(classes, tested, withhold, new, seed)
        options = options.for_unseen(withheld + new)

        places = {role: self.out / "features" / f"{role}.zarr" for role in _ROLES}
        self.features = Features(sets, places, self.work, options, withheld)
        self._inputs = {s.path.resolve() for s in sets.values() if isinstance(s, FeatureStore)}
        self.splits = {"test": "test" if "test" in sets else "holdout", "val": "val"}
        unseen = (
            {ZERO_SHOT: withheld + list(match_names(new, tested, "--test"))} if withheld else {}
        )
        with _said_once("dkt.io.tables", "dkt.io.traits"):
            self.training = {
                name: Train(
                    self.features,
                    self.out / "models" / name,
                    self.work / name,
                    options,
                    own,
                    descriptions=described,
                )
                for name, own in (unseen | {ALL_CLASSES: new}).items()
            }
        self.settings = {role: _described(found.source) for role, found in sets.items()}
        self.settings |= {"kind": options.kind, "encoder": _described(options.encoder)}
        self.settings |= {"image size": options.image_size, "bits": self.features.bits}
        self.settings |= {"mentor": options.mentor}
        self.settings |= {"mentor images": options.mentor_images, "transfer": options.transfer}
        self.settings |= {"withheld": withheld, "new classes": new}
        self.settings |= {"preset": options.preset, "seed": seed}
        sources = vars(options.knowledge or Knowledge())
        self.settings |= {name: _described(value) for name, value in sources.items()}

    def plan(self, available: Resources) -> list[Plan]:
        """Return what the features and the models need."""
        plans = self.features.plan(available)
        for number, step in enumerate(self.training.values()):
            plans += step.plan_fit(available, first=not number)
        shown = mentor.plan(available) if (mentor := self._mentor()) else []
        return plans + [replace(plan, name="mentor on the test set") for plan in shown]

    def _mentor(self) -> Extraction | None:
        test, place = self.features.sets.get("test"), self.work / "mentor-test.zarr"
        return mentor_features(self.options.mentor, test, place)

    def run(self) -> pd.DataFrame:
        """Train, measure, and write the results and the report."""
        overwrite = self.options.overwrite
        begin_run(self.out, "classify", self.settings, overwrite=overwrite)
        with _said_once("dkt.classify.knowledge.facts", alike=True):
            for step in reversed(self.training.values()):  # the last knows of every class
                _ = step.knowledge
        photos = are_photos(self.features.sets)
        models: dict[str, Classifier] = {}
        for name, step in self.training.items():
            logger.info("Making the %s model, of %d classes.", name, len(step.known))
            models[name] = step.fit(models[ZERO_SHOT].method_set.tuning if models else None)

        stores = {
            role: store for role, store in self.features.stores.items() if role in self.splits
        }
        mentor = {"test": shown.run()} if (shown := self._mentor()) else {}
        found = {role: self._measure(models, stores[role], mentor.get(role)) for role in stores}
        full, test = models[ALL_CLASSES], (self.features.sets["test"], stores["test"])
        evaluation = summarise(found["test"], full, *test, self.work)
        evaluation.notes.extend(self.features.record.sentences)
        options = Options(full, self.training[ALL_CLASSES].out, self.typed, self.out, photos)
        withholder = ZERO_SHOT if ZERO_SHOT in models else None
        verdict = of_test(evaluation, options, *test, is_study=True, zero_shot=withholder)
        tables = [result_table(found[role], self.splits[role]) for role in found if found[role]]
        results = self.features.record.added_to(pd.concat(tables, ignore_index=True))

        chosen = {f"{name} model": _choices(model) for name, model in models.items()}
        with publish_run(self.out, "classify", self.settings | chosen, overwrite=overwrite) as run:
            write_table(results, run / "results.csv")
            write_table(class_table(found["test"]), run / "results-by-class.csv")
            if not (knowledge := models[ALL_CLASSES].knowledge).is_blank:
                write_table(knowledge.sense_table(), run / "senses.csv")
            for name, table in self._tables(models, found["test"], evaluation).items():
                if not table.empty:
                    write_table(table, run / "tables" / f"{name}.csv")
            verdict.save(run / "tables" / "verdict.json", self.out)
            write_report(run)
        for name, model in models.items():
            self.training[name].publish(model)
        if ZERO_SHOT not in models and format_name(stale := self.out / "models" / ZERO_SHOT):
            set_aside(stale, work=self.work / ZERO_SHOT)
        used = {store.path.resolve() for store in self.features.stores.values()} | self._inputs
        earlier = {path.resolve() for path in self.features.places.values() if format_name(path)}
        set_aside(*sorted(earlier - used), work=self.work)
        return results

    def _measure(
        self, models: Mapping[str, Classifier], store: FeatureStore, mentor: FeatureStore | None
    ) -> list[Metrics]:
        """Measure the known classes by the full model, and unseen ones by the zero-shot one."""
        model = models.get(ZERO_SHOT, models[ALL_CLASSES])
        wider = Extension.for_set(model, store, None, self.work).run()
        found = measure(models[ALL_CLASSES], store, ["sharing"], mentor=mentor)
        return found + measure(wider, store, ["zero-shot", "generalized"], mentor=mentor)

    def _tables(
        self, models: Mapping[str, Classifier], found: Sequence[Metrics], evaluation: Evaluation
    ) -> dict[str, pd.DataFrame]:
        """Return what the report is made from."""
        full, answers = models[ALL_CLASSES], evaluation.answers
        classes = class_table([metrics for metrics in found if metrics.made_of])
        classes["accuracy"] = 100 - classes["top1-error"]
        classes = classes[["setting", "method", "class", "name", "accuracy", "n"]]
        if not full.multi_label:
            groups = answers.groupby(["setting", "label"])
            ends = pd.DataFrame({key: accuracy_of(own) for key, own in groups}).T[["low", "high"]]
            classes = classes.join(ends.round(2), on=["setting", "class"])
        ran = {metrics.method for metrics in found}
        names = list(dict.fromkeys([*full.knowledge.classes, *classes["class"]]))
        return {
            "accuracy": evaluation.accuracy,
            "answers": answers,
            "learning": _learning(models),
            "classes": classes,
            "ranked": _ranked(answers),
            "knowledge": _explanations(models),
            "names": pd.DataFrame({"class": names, "name": map(readable, names)}),
            "coverage": full.knowledge.coverage().reset_index(),
            "skipped": pd.DataFrame(
                full.method_set.skipped(ran).items(), columns=["method", "reason"]
            ),
        }


@contextmanager
def _said_once(*modules: str, alike: bool = False) -> Iterator[None]:
    """Drop what one model says after the other: the same words, or news that is only `alike`."""
    said: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        words = record.msg if alike and record.levelno < logging.WARNING else record.getMessage()
        count = len(said)
        said.add(words)
        return len(said) > count

    for name in modules:
        logging.getLogger(name).addFilter(is_new)
    try:
        yield
    finally:
        for name in modules:
            logging.getLogger(name).removeFilter(is_new)


def _unseen_classes(
    classes: Sequence[str],
    tested: Sequence[str],
    withhold: Names | int | None,
    new: list[str],
    seed: int,
) -> tuple[list[str], list[str]]:
    """Return the training set's `classes` to withhold, and those that it has no images of."""
    if withhold is not None and not isinstance(withhold, int | np.integer):
        listed = list_names(withhold, "--withhold")
        present = match_names(listed, classes, "The training set")
        absent = match_names([name for name in listed if name not in present], tested, "--test")
        named = match_names(absent.values(), new, "--new-classes")
        new += sorted(set(absent.values()) - set(named))
        rest = [name for name in listed if name not in absent]
        return withheld_classes(rest or None, classes, seed), new
    if new and withhold is None and len(match_names(new, tested, "--test")) < 2:
        if len(classes) >= 4:
            stand_ins = draw_classes(classes, max(2, len(classes) // 5), seed)
            logger.info("To estimate the new classes' errors, these stand in: %s.", some(stand_ins))
            return stand_ins, new
        logger.warning("It takes 4 classes with images to estimate the new classes' errors.")
    return withheld_classes(withhold, classes, seed), new


def _described(value: Any) -> object:
    """Return what ``settings.json`` says of a set, a network or a source of knowledge."""
    if isinstance(value, list | tuple):
        return list(map(_described, value))
    if value is None or isinstance(value, str | PathLike):
        return value
    return type(value).__name__


def _choices(model: Classifier) -> dict[str, object]:
    tuning = asdict(model.method_set.tuning)
    del tuning["handicaps"], tuning["temperatures"]
    svms = as_json(model.training) if model.training.complete else {}
    return (
        {"default": model.matrices.shares or "one-vs-all"}
        | svms
        | ({} if model.knowledge.is_blank else tuning)
    )


def _learning(models: Mapping[str, Classifier]) -> pd.DataFrame:
    settings = {ALL_CLASSES: "sharing", ZERO_SHOT: "zero-shot"}
    curves = {settings[name]: models[name].validation_error for name in sorted(models)}
    errors = pd.concat(curves).stack().rename_axis(["setting", "epoch", "weights"])
    return errors.rename("error").round(2).reset_index()


def _explanations(models: Mapping[str, Classifier]) -> pd.DataFrame:
    """What each unseen class draws on, in the first model that lacks its images."""
    tables, done = [], set[str]()
    for model in models.values():
        if unseen := [c for c in model.knowledge.classes[len(model.classes) :] if c not in done]:
            tables.append(model.method_set.explain(unseen))
            done.update(unseen)
    return pd.concat(tables) if tables else pd.DataFrame()


def _ranked(answers: pd.DataFrame) -> pd.DataFrame:
    """For each unseen class, the test images most surely taken for it, among all the classes."""
    unseen = answers.loc[answers["unseen"], "label"]
    widest = "generalized" if "generalized" in set(answers["setting"]) else "zero-shot"
    taken = answers[(answers["setting"] == widest) & answers["class"].isin(unseen)]
    taken = taken.sort_values(["class", "probability"], ascending=[True, False])
    taken = taken.rename(columns={"file": "image", "image": "name"}).groupby("class").head(_SUREST)
    taken = taken.assign(rank=taken.groupby("class").cumcount() + 1)
    return taken[["class", "rank", "image", "label", "score", "probability", "name"]]
