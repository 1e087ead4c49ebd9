"""Fitting a classifier's parts: the SVMs, the head, and the shares of methods in the default.

Whatever must see scores of unseen rows takes them from a first fit without the held-out rows. What
is stored is a second fit, to every row.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from dkt.classify.encoders.base import load_encoder
from dkt.classify.encoders.scaling import Scaling
from dkt.classify.knowledge.facts import ClassKnowledge
from dkt.classify.methods.base import ClassifierTable, Method, Tuning
from dkt.classify.methods.method_set import SAMPLE_ROWS, MethodSet
from dkt.classify.methods.tuning import TRIAL_ROWS, Trial, tune, validation_folds
from dkt.classify.scoring import block_scores, gather
from dkt.classify.splits import relabel
from dkt.classify.svm.columns import Linear, Training
from dkt.core.keys import fingerprint
from dkt.learning.calibration import blend, softmax
from dkt.learning.heads import Head, even_sample, fit_head, one_hot, with_strangers
from dkt.learning.pool import learn_from_pool
from dkt.learning.rows import Rows, squares
from dkt.store.features import FeatureStore
from dkt.store.format import write_store
from dkt.store.models import FORMAT, StoredWeights

_FEWEST_TO_BLEND, _MOST_UNEVEN = 40, 20  # held-out rows, and the largest class over the smallest
_STRANGERS = 1_000
_FARTHEST_ORIGIN = 30  # in rows' lengths; beyond, float32 could not tell their directions apart
_BLENDED = ("one-vs-all", "all-nodes", "attributes:all")


@dataclass(frozen=True, eq=False)
class Examples:
    """The rows of a store, as one model may use them.

    Attributes
    ----------
    held_out
        bool (rows,): the rows that give statistics and train the stacking.
    kin
        (rows,) numbers, which relatives share.
    validation
        The user's validation set, which then judges the settings and the epochs.
    """

    store: FeatureStore
    held_out: np.ndarray
    kin: np.ndarray
    validation: FeatureStore | None

    def choose(self, known: Sequence[str], settings: Training, folder: Path) -> Training:
        """Fill in the open `settings`."""
        from dkt.classify.svm.search import choose_settings  # a head is fitted without numba

        used = np.array([name in known for name in self.store.classes])
        return choose_settings(self.store, used, settings=settings, folder=folder, **self._checks())

    def train(self, table: ClassifierTable, settings: Training, folder: Path) -> Linear:
        """Train the classifiers of a `table`. The rows of other classes have no effect."""
        from dkt.classify.svm.train import train_columns

        places = {name: place for place, name in enumerate(self.store.classes)}
        targets = np.zeros((len(places), len(table.kinds)), np.int8)
        targets[[places[name] for name in table.names[: table.leaves]]] = table.targets
        return train_columns(
            self.store, targets, settings=settings, folder=folder, **self._checks()
        )

    def _checks(self) -> dict:
        checks: dict = {"held_out": self.held_out}
        if self.validation:
            checks["validation"] = self.validation, relabel(self.validation, self.store.classes)
        return checks


def fit(
    examples: Examples,
    facts: ClassKnowledge,
    settings: Training,
    folder: Path,
    *,
    stacking: bool = True,
) -> tuple[Linear, MethodSet, StoredWeights]:
    """Train every classifier that the `facts` call for, and study their held-out scores."""
    table = ClassifierTable.of(facts)
    linear = examples.train(table, settings, folder / "checkpoints")
    weights = StoredWeights(folder.absolute() / "svms", fingerprint(linear.bias), linear.bias)
    root = xr.Dataset({"weights": (("column", "feature"), linear.weights)})
    write_store(weights.path, FORMAT, {"": root.assign_attrs(fingerprint=weights.fingerprint)})

    labels = relabel(examples.store, facts.known)
    rows = np.flatnonzero(examples.held_out & (labels >= 0))
    blocks, labels = gather(block_scores(examples.store, rows, weights)), labels[rows]
    kin = examples.kin[rows]
    method_set = replace(MethodSet.of(facts, blocks, labels), sample_kin=kin[:SAMPLE_ROWS])
    if stacking:
        from dkt.classify.methods.stacking import stack_all

        scores = method_set.scores(blocks)
        method_set = replace(
            method_set, stacked=stack_all(method_set, scores, labels, kin, settings.seed)
        )
    return linear, method_set, weights


def fit_svms(
    examples: Examples, facts: ClassKnowledge, settings: Training, folder: Path
) -> tuple[Linear, MethodSet]:
    """Like `fit`, but the classifiers that it returns are trained again, on every row."""
    first, method_set, _ = fit(examples, facts, settings, folder)
    errors = first.errors
    del first
    every = replace(examples, held_out=np.zeros_like(examples.held_out))
    linear = every.train(method_set.table, settings, folder / "all-rows")
    return linear if examples.validation else replace(linear, errors=errors), method_set


def validate_pseudo_unseen(
    examples: Examples, facts: ClassKnowledge, settings: Training, folder: Path, *, paper: bool
) -> Tuning:
    """Tune zero-shot recognition on known classes, by models that are trained without them."""
    trials = []
    for number, absent in enumerate(validation_folds(facts, settings.seed)):
        fewer, place = facts.without(absent), folder / f"fold-{number}"
        _, method_set, weights = fit(examples, fewer, settings, place, stacking=False)
        truth = relabel(examples.store, absent)
        rows = np.flatnonzero(truth >= 0)[:TRIAL_ROWS]
        scores = method_set.scores(gather(block_scores(examples.store, rows, weights)))
        trials.append(Trial(method_set, absent, scores, truth[rows]))
    return tune(trials, paper=paper)


@dataclass(frozen=True, eq=False)
class HeadInputs:
    """All that a head of some `classes` learns from.

    Attributes
    ----------
    labels
        (rows,): the class of each row of the `examples`, or -1.
    several
        bool (labels, classes), where a label stands for several classes.
    answers
        A mentor's: see `learn_from_pool`.
    """

    classes: Sequence[str]
    examples: Examples
    labels: np.ndarray
    several: np.ndarray | None
    pool: FeatureStore | None
    answers: tuple[np.ndarray, np.ndarray] | None
    seed: int

    @property
    def labelled(self) -> np.ndarray:
        """The rows that have a label."""
        return np.flatnonzero(self.labels >= 0)

    @property
    def held_out(self) -> np.ndarray:
        """Those of the `labelled` rows whose scores a model keeps."""
        return self.labelled[self.examples.held_out[self.labelled]][:SAMPLE_ROWS]

    @property
    def can_blend(self) -> bool:
        """Whether the `held_out` rows are enough to weigh methods by, and speak for every class."""
        sizes = np.bincount(self.labels[self.labelled], minlength=len(self.classes))
        return len(self.held_out) >= _FEWEST_TO_BLEND and sizes.max() <= _MOST_UNEVEN * sizes.min()

    def head(self, index: np.ndarray | None = None) -> Head:
        """Fit it to the rows at `index`, by default every labelled one, and to the pool."""
        index = self.labelled if index is None else index
        labels = self.labels[index] if self.several is None else self.several[self.labels[index]]
        given = Rows(self.examples.store, index, spread=True), labels
        classes, groups, seed = len(self.classes), self.examples.kin[index], self.seed
        if self.pool is None:
            return fit_head(*given, classes=classes, groups=groups, seed=seed)
        return learn_from_pool(
            Rows(self.pool, np.flatnonzero(self.pool.good), spread=True),
            *(given if len(index) else (None, None)),
            classes=classes,
            answers=self.answers,
            groups=groups if len(index) else None,
            seed=seed,
        )

    def final_head(self) -> Head:
        """Fit it to every label. Strangers are told by their direction in the user's own features.

        About the centre of a few classes, each would lie opposite the others, unlike a stranger.
        """
        head, encoder = self.head(), load_encoder(self.examples.store.path)
        if not isinstance(encoder, Scaling):
            return head
        origin = -encoder.centre * encoder.gain
        origin /= max(1, np.linalg.norm(origin) / _FARTHEST_ORIGIN)
        index = self.labelled[even_sample(self.labels[self.labelled], _STRANGERS, self.seed)]
        labels = self.labels[index] if self.several is None else self.several[self.labels[index]]
        sample = Rows(self.examples.store, index).take(), one_hot(labels, len(self.classes))
        return with_strangers(replace(head, origin=origin.astype("f4")), *sample, self.seed)

    def baseline(self) -> Method | None:
        """Return the head without the pool, if there is a pool and any label."""
        if self.pool is None or not len(self.labelled):
            return None
        head = replace(self, pool=None).head()
        return Method("features", head.weights, np.where(head.counts > 0, head.bias, -np.inf))

    def held_out_scores(self, most: int | None = None) -> np.ndarray:
        """Score the `held_out` rows by a head fitted to the others, or to `most` of them."""
        rest = self.labelled[~self.examples.held_out[self.labelled]]
        rest = rest[even_sample(self.labels[rest], most or len(rest), self.seed)]
        return _scores(self.head(rest), self.examples.store, self.held_out)

    def leaves(self, head: Head, *, blending: bool) -> tuple[Linear, MethodSet]:
        """Let a head's rows be a model's one-vs-all classifiers, in place of SVMs.

        Unless methods are `blending`, their sample serves only to standardise classes that may be
        added later, so a cheap one will do.
        """
        blocks = self.examples.store.blocks
        bias = np.repeat(head.bias[:, None] / len(blocks), len(blocks), axis=1)
        if len(self.held_out) and self.several is None and (blending or self.pool is None):
            scores = self.held_out_scores(None if blending else max(500, 2 * len(self.classes)))
            labels = self.labels[self.held_out]
        else:
            store = self.pool or self.examples.store
            rows = np.flatnonzero(store.good) if self.pool else self.labelled
            scores = _scores(head, store, rows[:SAMPLE_ROWS])
            labels = scores.argmax(axis=1)
        sample = np.repeat(scores[..., None] / len(blocks), len(blocks), axis=2)
        method_set = MethodSet.of(ClassKnowledge.blank(self.classes), sample, labels)
        return Linear(head.weights, bias, blocks), method_set


def _scores(head: Head, store: FeatureStore, rows: np.ndarray) -> np.ndarray:
    return np.vstack([*Rows(store, rows).map("scores", head.scores)])


def blended_methods(method_set: MethodSet) -> dict[str, np.ndarray]:
    """Return the held-out rows' scores by the linear methods that reach every known class."""
    methods = method_set.sharing()
    found = {name: methods.get((name, "default")) for name in _BLENDED}
    return {name: m(method_set.reference) for name, m in found.items() if m and m.reached.all()}


def choose_shares(
    sources: Mapping[str, np.ndarray], labels: np.ndarray, kin: np.ndarray, usual: str
) -> dict[str, float]:
    """Return the factor of each of the `sources`, if their blend clearly beats the `usual` one.

    Each half of the held-out rows judges the factors that the other half chose, by Brier's score.
    Rows with one number in `kin` are relatives: they lie in one half, and count as one witness.
    """
    groups, distinct = pd.factorize(kin)

    def losses(scores: np.ndarray) -> np.ndarray:
        found, halves = np.empty(scores.shape[1:]), groups % 2 == [[0], [1]]
        for half in halves:
            factors = blend(list(scores[:, ~half]), labels[~half])
            found[half] = softmax(np.tensordot(factors, scores[:, half], 1))
        found[np.arange(len(labels)), labels] -= 1
        return squares(found)

    if min(len(sources), len(distinct)) < 2:
        return {}
    gains = losses(sources[usual][None]) - losses(np.array([*sources.values()]))
    error = np.linalg.norm(np.bincount(groups, gains - gains.mean())) / len(gains)
    if gains.mean() <= 2 * error + 1e-3:
        return {}
    factors = blend([*sources.values()], labels).tolist()
    return {name: factor for name, factor in zip(sources, factors, strict=True) if factor > 0}
