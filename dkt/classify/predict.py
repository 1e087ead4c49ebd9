"""The steps that score a set with a classifier: its answers, and its errors."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dkt.classify.advice import Options, Typed, are_photos
from dkt.classify.answers import check_answer_options
from dkt.classify.encoders.extract import Extraction
from dkt.classify.encoders.sets import AnySet, read_set
from dkt.classify.evaluation import Evaluation, class_table, measure, summarise
from dkt.classify.extend import Extension
from dkt.classify.features import labelled_sets
from dkt.classify.knowledge.sources import Knowledge
from dkt.classify.mentor import mentor_features
from dkt.classify.model import Classifier, load_classifier
from dkt.classify.options import Names
from dkt.classify.relatives import relatives_of
from dkt.classify.scoring import gather, plan_scoring, rank
from dkt.classify.verdicts import of_answers, of_test
from dkt.core.errors import InputError, counting_left_out, leave_out
from dkt.core.keys import fingerprint
from dkt.io.labels import NO_LABELS
from dkt.io.output import check_output, staged, work_folder
from dkt.io.tables import write_table
from dkt.report.verdict import Verdict
from dkt.runtime.plan import Plan, run_step
from dkt.runtime.workers import Resources
from dkt.store.features import FeatureStore, bits_of

logger = logging.getLogger(__name__)

_TRAINED = "one that trained the model, or a close relative"


@counting_left_out()
def predict_classes(
    model: Classifier | str | Path,
    source: Any,
    out: str | Path,
    *,
    new_classes: Names | Mapping[str, Any] | None = None,
    only_classes: Names | None = None,
    knowledge: Knowledge | None = None,
    method: str | None = None,
    top: int = 1,
    unknown: float | None = None,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Recognise every image of a set, write the answers to `out`, and return them.

    The options and the table are those of `Classifier.with_new_classes` and `Classifier.predict`,
    but `image` is the image's path within the set. The features are kept in ``OUT.work``.

    Examples
    --------
    >>> import dkt, numpy as np
    >>> rows = np.random.default_rng(0).normal(np.eye(2).repeat(20, axis=0), 0.1)
    >>> labels = np.repeat(["cat", "dog"], 20)
    >>> model = dkt.train_classifier((rows, labels), "model")
    >>> dkt.predict_classes("model", np.eye(2), "answers.csv")[["image", "rank", "class"]]
      image  rank class
    0     0     1   cat
    1     1     1   dog
    """
    step = Predict(
        model,
        source,
        out,
        new_classes=new_classes,
        only_classes=only_classes,
        knowledge=knowledge,
        method=method,
        top=top,
        unknown=unknown,
        overwrite=overwrite,
    )
    return run_step(step)


@counting_left_out()
def evaluate_classifier(
    model: Classifier | str | Path,
    source: Any,
    out: str | Path,
    *,
    label_column: str | None = None,
    knowledge: Knowledge | None = None,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Measure a classifier on a labelled set, write the results to `out`, and return them.

    Each class's errors go beside `out`, in ``NAME-by-class.csv``, and each photo's answer in
    ``NAME-answers.csv``. Photos that the model was trained on are left out, with their relatives.
    Classes that it was not trained on are measured zero-shot, from its own `knowledge` or that
    given here. Where nothing is known of one, its images count as errors in ``generalized``.

    Examples
    --------
    >>> import dkt, numpy as np
    >>> rows = np.random.default_rng(0).normal(np.eye(2).repeat(20, axis=0), 0.1)
    >>> labels = np.repeat(["cat", "dog"], 20)
    >>> model = dkt.train_classifier((rows, labels), "model")
    >>> results = dkt.evaluate_classifier(model, (np.eye(2), ["cat", "cat"]), "results.csv")
    >>> results.query("metric == 'top1-error'")[["setting", "method", "value", "n"]].head(1)
       setting   method  value  n
    0  sharing  default   50.0  2
    """
    model = load_classifier(model)
    found = read_set(source, label_column=label_column, multi_label=model.multi_label)
    return run_step(Evaluate(model, found, out, knowledge=knowledge, overwrite=overwrite)).results


class _Scoring:
    """What `Predict` and `Evaluate` share: a model, perhaps with new classes, meets a set."""

    def __init__(
        self, extension: Extension, found: AnySet, out: Path, beside: list[Path], overwrite: bool
    ) -> None:
        self.extension, self.out, self.beside, self.overwrite = extension, out, beside, overwrite
        model = extension.model
        if out.is_dir():
            raise InputError(f"{out} is a folder. Give --out the name of a CSV file.")
        check_output(out, *beside, overwrite=overwrite, inputs=[found.source])
        key = fingerprint(
            found.source, model.encoder and model.encoder.fingerprint, bits_of(model.path)
        )
        place = work_folder(out) / f"features-{key[:8]}.zarr"
        self.features = Extraction(found, place, codebook=model.path, overwrite=True)
        if self.features.blocks != model.linear.blocks:
            raise InputError(
                f"{found.source} has other features than the {model.linear.weights.shape[1]:,} a "
                f"row that {model.path} takes. Make both in the same way."
            )

    def plan(self, available: Resources) -> list[Plan]:
        """Return what the new classes, the features and their scores need."""
        shape = self.extension.model.linear.weights.shape
        rows, packed = len(self.features.found.rows), self.features.bits < 16
        scoring = plan_scoring(rows, *shape, packed=packed)
        return [*self.extension.plan(available), *self.features.plan(available), scoring]

    def _write(self, *tables: pd.DataFrame) -> None:
        with staged(self.out, overwrite=self.overwrite) as draft:
            for table, path in zip(tables, [draft, *self.beside], strict=True):
                write_table(table, draft.with_name(path.name))


class Predict(_Scoring):
    """A model's answers for a whole set. See `predict_classes`."""

    def __init__(
        self,
        model: Classifier | str | Path,
        source: Any,
        out: str | Path,
        *,
        new_classes: Any,
        only_classes: Names | None,
        knowledge: Knowledge | None,
        method: str | None,
        top: int,
        unknown: float | None,
        overwrite: bool,
    ) -> None:
        model, out = load_classifier(model), Path(out)
        if knowledge and new_classes is None:
            raise InputError("Knowledge is used for new classes alone. List them in --new-classes.")
        extension = Extension(model, new_classes, knowledge, work_folder(out))
        model, new = extension.model, extension.new
        told = list(dict.fromkeys([*model.told, *new]))
        self._only = sorted(check_answer_options(told, only_classes, top, unknown)) or None
        self._options: dict[str, Any] = {"method": method, "top": top, "unknown": unknown}
        # Which methods reach new classes shows only once their knowledge is gathered.
        self._predictor = None if new else model.predictor(self._only, **self._options)
        beside = [_sibling(out, "explained")] if extension.explains else []
        found = read_set(source, label_column=NO_LABELS)
        super().__init__(extension, found, out, beside, overwrite)

    def run(self) -> pd.DataFrame:
        """Write the answers, and what each new class draws on."""
        model = self.extension.run()
        predictor = self._predictor or model.predictor(self._only, **self._options)
        store = self.features.run()
        self._scored = model, predictor, store
        rows = np.flatnonzero(store.good)
        best = gather(rank(store, rows, model.weights, model.method_set, [predictor]))[:, 0]
        names = store.names[rows]
        order = np.argsort(names.astype(float) if all(map(str.isdecimal, names)) else names)
        answers = predictor.table(names[order], best[order])
        if self.beside:
            by_name = [name for name in model.new_classes if name not in model.learnt]
            self._write(answers, model.method_set.explain(by_name))
            logger.info("What each new class draws on is in %s.", *self.beside)
            if caveat := model.method_set.tuning.caveat:
                logger.warning("%s", caveat)
        else:
            self._write(answers)
        return answers

    def verdict(self, answers: pd.DataFrame, typed: Typed) -> Verdict:
        """Sum up the `answers` that `run` gave, and say what could follow the `typed` command."""
        model, predictor, store = self._scored
        found = self.features.found
        options = Options(model, model.path, typed, self.out, are_photos({"source": found}))
        return of_answers(answers, options, predictor, found, store)


class Evaluate(_Scoring):
    """A model's errors on a labelled set. See `evaluate_classifier`."""

    def __init__(
        self,
        model: Classifier | str | Path,
        source: Any,
        out: str | Path,
        *,
        knowledge: Knowledge | None = None,
        overwrite: bool = False,
    ) -> None:
        model, out = load_classifier(model), Path(out)
        (found,) = labelled_sets(source).values()
        extension = Extension.for_set(model, found, knowledge, work_folder(out))
        beside = [_sibling(out, "by-class"), _sibling(out, "answers")]
        super().__init__(extension, found, out, beside, overwrite)
        texts, place = model.matrices.texts, work_folder(out) / "mentor.zarr"
        self.mentor = mentor_features(texts and texts.mentor, found, place)

    def plan(self, available: Resources) -> list[Plan]:
        """Return what the model needs, and its mentor, which is measured too."""
        shown = self.mentor.plan(available) if self.mentor else []
        return super().plan(available) + [replace(plan, name="mentor") for plan in shown]

    def run(self) -> Evaluation:
        """Write the results: overall, by class and by photo."""
        model, work = self.extension.run(), work_folder(self.out)
        store = self._store = _without_trained(self.features.run(), model, work)
        found = measure(model, store, mentor=self.mentor.run() if self.mentor else None)
        evaluation = summarise(found, model, self.features.found, store, work)
        if store.excluded:
            evaluation.notes.append(f"Left out {len(store.excluded):,} photos, each {_TRAINED}.")
        elif not (len(model.matrices.labelled) or model.matrices.named):
            evaluation.notes.append(
                "This model does not record its training photos. Any among these flatter it."
            )
        self._write(evaluation.results, class_table(found), evaluation.answers)
        return evaluation

    def verdict(self, evaluation: Evaluation, typed: Typed) -> Verdict:
        """Sum up what `run` gave, and say what could follow the `typed` command."""
        model = self.extension.model
        options = Options(model, model.path, typed, self.out)
        verdict = of_test(evaluation, options, self.features.found, self._store)
        return replace(verdict, facts={**verdict.facts, "Results": self.out.absolute()})


def _without_trained(store: FeatureStore, model: Classifier, work: Path) -> FeatureStore:
    """Leave out the rows that the model was trained on, and their copies and bursts in the set."""
    tested = store.good & (store.labels >= 0)
    if not (trained := store.good & np.isin(store.digests, model.matrices.labelled)).any():
        return store
    kin = relatives_of(store, work / "test-relatives").groups
    rows = np.flatnonzero(tested & np.isin(kin, kin[trained]))
    source = store.settings.get("source", store.path)
    if len(rows) == tested.sum():
        raise InputError(
            f"{source}: every labelled photo is {_TRAINED}, so none can measure it. Give other "
            "photos, or use dkt classify run, which holds some out."
        )
    leave_out((f"{source}/{name}" for name in store.names[rows]), _TRAINED)
    return store.without(rows)


def _sibling(out: Path, ending: str) -> Path:
    return out.with_name(f"{out.stem}-{ending}.csv")
