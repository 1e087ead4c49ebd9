"""What a run, a training, an evaluation and a prediction come to, in a few plain lines."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from dkt.classify.advice import GOOD_ENOUGH, Advice, Options, Typed, are_photos
from dkt.classify.answers import UNKNOWN, Predictor
from dkt.classify.encoders.base import ImageEncoder
from dkt.classify.encoders.sets import AnySet
from dkt.classify.evaluation import Evaluation, accuracy_of, difference, photo_files
from dkt.classify.knowledge.senses import readable
from dkt.classify.methods.scores import tie_break_keys
from dkt.classify.model import Classifier
from dkt.classify.train import Train
from dkt.core.errors import InputError
from dkt.core.text import some
from dkt.io.image_sets import ImageSet
from dkt.io.images import read_image
from dkt.report.verdict import Verdict, Word
from dkt.store.features import FeatureStore
from dkt.store.places import Address

DOUBTFUL = 0.7  # an answer's probability
_TIMED_PHOTOS, _TIMED_ROWS, _TIMED_SECONDS = 4, 64, 0.08
_MOST_REFITTED = 20_000  # rows, of a head that is fitted only to be judged
_UNEVEN = 3  # points between the accuracy and its mean over classes
_RIVALS = {"baseline": "Without the pool", "mentor": "The mentor itself"}
_LABEL_MORE = "Label the photos of the pool that it would learn most from, and then train again."
_USE = "Put it to use. This answers for the same photos; give it others in their place."


class JudgedTrain(Train):
    """A training that also answers for its held-out rows, by the fit that has not seen them."""

    held_out: pd.DataFrame | None = None
    photos: Mapping[str, bool]
    timed: ImageSet | None

    def run(self) -> Classifier:
        self.photos, self.timed = are_photos(self.features.sets), _few(self.features.sets)
        model, inputs = super().run(), self._inputs()
        if self.options.mentor or not len(rows := inputs.held_out):
            return model
        shares = model.matrices.shares or {"one-vs-all" if model.training.complete else "head": 1}
        methods = model.method_set.sharing()
        scores: Any = sum(
            share * inputs.held_out_scores(_MOST_REFITTED)
            if name == "head"
            else share * methods[name, "default"](model.method_set.reference)
            for name, share in shares.items()
        )
        labels, best = inputs.labels[rows], scores.argmax(axis=1)
        right = best == labels
        if inputs.several is not None:
            given = (scores >= 0) | np.eye(scores.shape[1], dtype=bool)[best]
            right = (given == inputs.several[labels]).all(axis=1)
        kin = self.features.relatives.groups
        leaks = np.isin(kin[rows], kin[np.setdiff1d(inputs.labelled, rows)])
        columns = {"label": labels, "right": right, "group": kin[rows], "leaks": leaks}
        self.held_out = pd.DataFrame(columns)
        return model


def of_training(model: Classifier, step: object, typed: Typed) -> Verdict:
    """Return the verdict on a model that a `JudgedTrain`, or a step with no labels, has made."""
    photos = step.photos if isinstance(step, JudgedTrain) else {}
    options = Options(model, model.path, typed, model.path, photos)
    count = len({*model.classes, *model.new_classes})
    headline = f"The model knows {count:,} classes. It has not been measured on any photo."
    facts: dict[str, Word] = {}
    notes, advice, low = [], None, 0.0
    if isinstance(step, JudgedTrain):
        if (held := step.held_out) is not None:
            figures, noun = accuracy_of(held), "labelled photos that a first fit held out"
            low = figures["low"]
            headline = f"The model of {count:,} classes {_how_good(model, figures, noun)}."
            facts["Against"] = _against_guessing(held)
            notes.append(
                "Most held-out photos have close relatives that trained, which flatters the figure."
                if held["leaks"].mean() > 0.5
                else "New photos may be harder: dkt classify evaluate measures on a set of them."
            )
        store = step.features.stores.get("train") or step.features.stores["pool"]
        facts["Speed"] = speed(model, step.timed or store, store)
        if low < GOOD_ENOUGH:
            advice = options.pretrained("train") or options.review("pool", _LABEL_MORE)
        advice = advice or options.export() or (options.run() if held is not None else None)
        if not advice and "source" in typed:
            advice = options.predict(_USE)
    if model.told != model.learnt and (caveat := model.method_set.tuning.caveat):
        notes.append(caveat)
    advice = advice or options.export()
    advice = advice or Advice("Give it photos.", ["dkt", "classify", "predict", "--help"])
    return _verdict(headline, facts | {"Model": model.path}, notes, options, advice)


def of_test(
    evaluation: Evaluation,
    options: Options,
    test: AnySet,
    store: FeatureStore,
    *,
    is_study: bool = False,
    zero_shot: str | None = None,
) -> Verdict:
    """Return the verdict on a model's results on the `store` of a `test` set.

    A study names the model that measured any withheld classes.
    """
    model, table = options.model, evaluation.accuracy
    defaults = table[table["method"] == "default"].set_index("setting")
    own = defaults.loc[["sharing"]] if zero_shot and "sharing" in defaults.index else defaults
    main = own["n"].idxmax()
    figures, answers = own.loc[main], evaluation.answers.query("setting == @main")
    rivals = table[(table["setting"] == main) & (table["variant"] == "default")]
    against = [
        f"{_RIVALS[rival.method]}: {_beside(rival.accuracy, rival.difference)}"
        for rival in rivals.itertuples()
        if rival.method in _RIVALS
    ]
    facts: dict[str, Word] = {"Against": " ".join([*against, _against_guessing(answers)])}
    facts |= dict(_details(evaluation, defaults, main, zero_shot))
    facts |= {"Speed": speed(model, test, store), "Model": options.path}

    where = str(store.path) if isinstance(store.path, Address) else store.path
    advice, place = None, where if is_study else None
    better = rivals.query("difference == 'better' and method != 'mentor' and setting == 'sharing'")
    is_weak = is_study and figures["low"] < GOOD_ENOUGH
    if is_weak:
        advice = options.pretrained("run")
    if not advice and len(better):
        best = better.loc[better["accuracy"].idxmax()]
        words = f"The method {best['method']} is clearly better here: {best['accuracy']:.1f}%."
        advice = options.predict(words, "--method", best["method"], store=place)
    if is_weak:
        advice = advice or options.review("pool", _LABEL_MORE)
    advice = advice or (options.train() if is_study else None) or options.export()
    advice = advice or options.predict(_USE, store=place)

    kind = " of unseen classes, among those alone" if main == "zero-shot" else ""
    headline = f"The model {_how_good(model, figures, f'test photos{kind}')}."
    return _verdict(headline, facts, evaluation.notes, options, advice)


def of_answers(
    answers: pd.DataFrame,
    options: Options,
    predictor: Predictor,
    found: AnySet,
    store: FeatureStore,
) -> Verdict:
    """Return the verdict on a table of `answers`, for which there is no truth."""
    best, model = answers[answers["rank"] == 1], options.model
    headline = f"The model answered for {len(best):,} photos"
    named = best[best["class"] != UNKNOWN] if np.isfinite(predictor.floor) else best
    counts, doubtful = best["class"].value_counts(), (named["probability"] < DOUBTFUL).sum()
    facts: dict[str, Word] = {"Found": some(f"{name} ({n:,})" for name, n in counts.items())}
    if len(named):
        headline += f", and expects to be right on {100 * named['probability'].mean():.0f}%"
        headline += f" of the {len(named):,} that it named" * (len(named) < len(best))
        facts["Doubtful"] = f"{doubtful:,} answers have a probability under {DOUBTFUL}."
    facts |= {"Speed": speed(model, found, store, predictor), "Answers": options.out.absolute()}
    notes = ["That is its own estimate, and holds only for photos like those that it learnt from."]
    words = "Check and correct the answers that it would learn most from."
    advice = options.review("source", words) if len(named) < len(best) or doubtful else None
    advice = advice or (None if "new_classes" in options.typed else options.export())
    return Verdict(f"{headline}.", facts, notes if len(named) else [], *(advice or ("", ())))


def speed(
    model: Classifier, found: AnySet, store: FeatureStore, predictor: Predictor | None = None
) -> str:
    """Time the model on a few of a set's photos, from the file to the answer, or on its rows."""
    predictor, rows = predictor or model.predictor(), np.flatnonzero(store.good)[:_TIMED_ROWS]
    features, keys = store.read_rows(rows).astype(np.float32), tie_break_keys(rows)
    noun, encoder = "rows of features", model.encoder
    refs = found.refs if isinstance(found, ImageSet) else photo_files(found, store)
    files = [ref for ref in refs[:_TIMED_PHOTOS] if ref]
    with threadpool_limits(1):
        seconds = _seconds(lambda: predictor(model.scores(features), keys)) / len(rows)
        if files and isinstance(encoder, ImageEncoder):
            with suppress(InputError):
                encoding = _seconds(
                    lambda: encoder.encode([read_image(f, at_least=encoder.side) for f in files])
                )
                seconds, noun = seconds + encoding / len(files), "photos"
    rate = float(f"{1 / seconds:.2g}")
    return f"About {rate:,.10g} {noun} a second on one core."


def _seconds(function: Callable[[], object]) -> float:
    """Return the processor time of a warm call. That clock may tick only every few milliseconds."""
    function()
    start, calls = time.process_time(), 0
    while (spent := time.process_time() - start) < _TIMED_SECONDS:
        function()
        calls += 1
    return spent / max(calls, 1)


def _few(sets: Mapping[str, AnySet]) -> ImageSet | None:
    """Return photos to time a model on. A whole set is too large to keep during training."""
    found = next(iter(sets.values()))
    rows = np.arange(min(len(found.rows), _TIMED_PHOTOS))
    return found.take(rows) if isinstance(found, ImageSet) else None


def _verdict(
    headline: str, facts: Mapping[str, Word], notes: list[str], options: Options, advice: Advice
) -> Verdict:
    if options.uses_sift and "--encoder" not in advice.command:
        notes = [*notes, "A pretrained network needs far fewer labels: see --encoder dinov2."]
    return Verdict(headline, facts, notes, *advice)


def _how_good(model: Classifier, figures: Any, photos: str) -> str:
    count, groups = int(figures["n"]), int(figures["groups"])
    related = f"; they are {groups:,} groups of related ones" if groups < 0.9 * count else ""
    return (
        f"{'gives exactly the right labels to' if model.multi_label else 'is right on'} "
        f"{figures['accuracy']:.1f}% of {count:,} {photos} ({_interval(figures)}{related})"
    )


def _interval(figures: Any) -> str:
    return f"95% interval: {figures['low']:.1f} to {figures['high']:.1f}"


def _beside(accuracy: float, verdict: str) -> str:
    words = {"noise": "a difference within the noise", "same": "the same"}
    return f"{accuracy:.1f}%, {words.get(verdict, f'which is clearly {verdict}')}."


def _against_guessing(answers: pd.DataFrame) -> str:
    guessed = answers.assign(right=answers["label"] == answers["label"].mode()[0])
    beside = _beside(100 * guessed["right"].mean(), difference(guessed, answers))
    return f"Always giving the commonest answer: {beside}"


def _details(
    evaluation: Evaluation, defaults: pd.DataFrame, main: str, zero_shot: str | None
) -> Iterator[tuple[str, str]]:
    """Yield what the headline hides: rare classes, unseen ones, and the commonest mistakes."""
    results = evaluation.results.query("setting == @main and method == 'default'")
    values = results.set_index("metric")["value"]
    if "f1" in values:
        yield "Labels", "Precision {precision:.1f}%, recall {recall:.1f}%.".format(**values)
    elif abs(values["class-accuracy"] - defaults.loc[main, "accuracy"]) >= _UNEVEN:
        yield "Classes", f"With every class counting the same, {values['class-accuracy']:.1f}%."
    answers, who = evaluation.answers, f"the {zero_shot} model" if zero_shot else "it"
    if len(unseen := answers[(answers["setting"] == "generalized") & answers["unseen"]]):
        names, figures = some(sorted(map(readable, set(unseen["label"]))), 3), accuracy_of(unseen)
        share = f"{figures['accuracy']:.1f}% of them among all classes ({_interval(figures)})"
        yield "Unseen", f"With no labelled photo of {names}, {who} recognises {share}."
    wrong = answers[(answers["setting"] == main) & ~answers["right"]]
    pairs = wrong.groupby(["label", "class"]).size().nlargest(3)
    if listed := [
        f"{readable(truth)} taken for {readable(given)} ({count:,})"
        for (truth, given), count in pairs.items()
        if count > 1
    ]:
        yield "Mistakes", ", ".join(listed)
