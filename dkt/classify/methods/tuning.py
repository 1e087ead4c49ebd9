"""Pseudo-unseen validation: zero-shot settings are chosen on known classes that are left out."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.special import log_softmax

from dkt.classify.knowledge.facts import ClassKnowledge
from dkt.classify.methods.base import ClassifierTable, Tuning
from dkt.classify.methods.method_set import MethodSet, fit_temperature
from dkt.classify.methods.scores import Scores, mean_log_rank, tie_break_keys
from dkt.classify.methods.transfer import FAMILIES, Family

logger = logging.getLogger(__name__)

FEWEST_CLASSES = 6
TRIAL_ROWS = 4_000
PRIOR_STRENGTH = 0.5
"""The penalty on the shares' distance from the prior, in nats, for one validated class."""

_PLENTY = 32  # classes left out, past which further folds would add little
_CLASSES_FOR_SETTINGS = 20  # with fewer, a family's usual setting does better than a chosen one
_CALIBRATED_ROWS = 500
_FEW_ROWS = 4  # a class with this many rows counts half
_NEGLIGIBLE, _TRACE = 0.01, 1e-4


@dataclass(frozen=True, eq=False)
class Trial:
    """A `model` that was trained without some `classes`, and its `scores` of their rows.

    `truth` is each row's index in `classes`.
    """

    model: MethodSet
    classes: Sequence[str]
    scores: Scores
    truth: np.ndarray


def fold_sizes(known: int) -> list[int]:
    """Return how many classes each fold trains on, if some source reaches all the `known` ones."""
    return [known - len(fold) for fold in _folds([str(n) for n in range(known)], 0)]


def validation_folds(facts: ClassKnowledge, seed: int) -> list[list[str]]:
    """Return the known classes that each fold leaves out. There is no fold if they are too few."""
    reached = facts.coverage().loc[list(facts.known)].any(axis=1)
    if folds := _folds(reached.index[reached].tolist(), seed):
        logger.info(
            "Validating zero-shot recognition on %d known classes, left out %d at a time.",
            len(set().union(*folds)),
            len(folds[0]),
        )
    return folds


def _folds(classes: Sequence[str], seed: int) -> list[list[str]]:
    """Leave out each third in turn, until plenty have been; of many classes, one fifth."""

    def shuffled(word: str) -> list[str]:
        order = np.argsort(tie_break_keys(f"{word} {seed} {name}" for name in classes))
        return [classes[index] for index in order]

    if (count := len(classes)) < FEWEST_CLASSES:
        return []
    if count >= 3 * _PLENTY:
        return [sorted(shuffled("rehearsal")[: max(_PLENTY, round(count / 5))])]
    orders = map(shuffled, ["rehearsal", "again"] if count < 10 else ["rehearsal"])
    thirds = [sorted(order[start::3]) for order in orders for start in range(3)]
    return thirds[: -(-_PLENTY // len(thirds[0]))]


def tune(trials: Sequence[Trial], *, paper: bool) -> Tuning:
    """Return the tuning that suits the `trials`.

    With `paper`, only what the paper lacks is chosen: the shares and the seen-class biases.
    """
    trials, validated = _usable(trials)
    tuning = Tuning(standardise=not paper, validated=validated)
    if not trials:
        return tuning
    if not paper and validated >= _CLASSES_FOR_SETTINGS:
        for family in FAMILIES:
            tuning = _with_best_setting(tuning, family, trials)
    tuning = replace(tuning, shares=fit_shares(_under(tuning, trials)))
    tuning = replace(tuning, handicaps=_seen_class_biases(_under(tuning, trials)))
    return replace(tuning, temperatures=_temperatures(_under(tuning, trials)))


def tuned_on_sample(model: MethodSet) -> MethodSet:
    """Choose the shares of a model whose classifiers are sums of its leaves, with no training.

    A fold strikes some classes' leaves from the sample, and treats their rows as new. The other
    leaves have seen those classes, which leaves the sources' order intact but not the biases.
    """
    facts, trials = model.facts, []
    for absent in validation_folds(facts, 0):
        fewer = facts.without(absent)
        places = pd.Index(fewer.classes).get_indexer(facts.known)
        leaves = model.sample[:, np.argsort(places)[: len(fewer.known)]].astype(np.float32)
        blocks = ClassifierTable.of(fewer).mix_of_leaves().T @ leaves
        labels = places[model.sample_labels]
        if (seen := labels < len(fewer.known)).any():
            rest = MethodSet.of(fewer, blocks[seen], labels[seen])
            truth = labels[~seen] - len(fewer.known)
            trials.append(Trial(rest, absent, rest.scores(blocks[~seen]), truth))
    trials, validated = _usable(trials)
    return model.tuned(shares=fit_shares(trials), validated=validated) if trials else model


def _usable(trials: Sequence[Trial]) -> tuple[list[Trial], int]:
    """Return the trials that have rows and methods, and how many classes they try."""
    usable = [trial for trial in trials if len(trial.truth) and trial.model.parts(trial.classes)]
    return usable, len({each.classes[index] for each in usable for index in np.unique(each.truth)})


def _temperatures(trials: Sequence[Trial]) -> dict[str, float]:
    """Calibrate each method among the left-out classes, and among all with as many seen rows."""
    contests: dict[str, list[tuple[np.ndarray, np.ndarray]]] = {}
    for trial in trials:
        model, known = trial.model, np.arange(trial.model.table.leaves)
        count = min(len(trial.truth), len(model.sample), _CALIBRATED_ROWS)
        unseen, truth = model.scores(trial.scores.blocks[:count]), trial.truth[:count]
        both = model.scores(np.vstack([unseen.blocks, model.sample[:count]]))
        truths = np.append(truth + len(known), model.sample_labels[:count])
        for setting, methods, scores, labels in (
            ("zero-shot", model.zero_shot(trial.classes), unseen, truth),
            ("generalized", model.generalized(known, trial.classes), both, truths),
        ):
            for name in (name for name, variant in methods if variant == "default"):
                contest = methods[name, "default"](scores), labels
                contests.setdefault(f"{setting}/{name}", []).append(contest)
    return {key: fit_temperature(each) for key, each in contests.items()}


def _under(tuning: Tuning, trials: Sequence[Trial]) -> list[Trial]:
    return [replace(trial, model=replace(trial.model, tuning=tuning)) for trial in trials]


def _with_best_setting(tuning: Tuning, family: Family, trials: Sequence[Trial]) -> Tuning:
    """Choose a family's setting by those of its methods that have a prior weight."""
    if family.setting is None:
        return tuning

    def error(tried: Tuning) -> float:
        errors = [
            mean_log_rank(method.standardised(trial.model.reference)(trial.scores), trial.truth)
            for trial in _under(tried, trials)
            for key, method in family.build(trial.model, trial.classes).items()
            if "/".join(key) in family.prior(trial.model)
        ]
        return sum(errors)

    name, values = family.setting
    return min((Tuning(**{**vars(tuning), name: value}) for value in values), key=error)


def fit_shares(trials: Sequence[Trial]) -> dict[str, float]:
    """Return the weights in ``combined`` under which the left-out classes' rows are likeliest.

    Any method may get all the weight, or none. What the trials show depends on which classes were
    left out far more than on which rows, so each class counts once. Chance gains grow with the root
    of their number, and so does the penalty: the shares stay at the prior unless a gain is larger.
    """
    folds = [_Fold(trial) for trial in trials]
    parts = list(dict.fromkeys(part for fold in folds for part in fold.parts))
    usual = trials[0].model.prior()
    prior = np.array([usual.get(part, 0) for part in parts], float)
    prior /= prior.sum() or 1
    places = [[parts.index(part) for part in fold.parts] for fold in folds]
    classes = [name for trial in trials for name in trial.classes]
    once = len(set(classes)) / len(classes)
    penalty = PRIOR_STRENGTH * np.sqrt(len(set(classes)))

    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        shares, sharpness = point[:-1] / point[:-1].sum(), point[-1]
        distance = np.sqrt(((shares - prior) ** 2).sum() + _NEGLIGIBLE**2)
        loss, slope = penalty * distance, np.append(penalty * (shares - prior) / distance, 0)
        for fold, own in zip(folds, places, strict=True):
            value, gradient = fold.loss(shares[own], sharpness)
            loss += once * value
            slope[[*own, -1]] += once * gradient
        slope[:-1] = (slope[:-1] - slope[:-1] @ shares) / point[:-1].sum()
        return loss, slope

    from scipy.optimize import minimize  # slow to import, and seldom needed

    bounds = [(1e-4, None)] * len(parts) + [(0, 20)]
    fit = minimize(objective, np.append(prior + 1e-3, 1), jac=True, bounds=bounds, tol=1e-7).x[:-1]
    fitted = dict(zip(parts, (fit / fit.sum()).round(3).tolist(), strict=True))
    # A dropped part of the prior keeps a trace, for the classes that no other reaches.
    kept = {part: _TRACE for part in parts if part in usual}
    return kept | {part: share for part, share in fitted.items() if share >= _NEGLIGIBLE}


class _Fold:
    """A trial's standardised scores by each part of ``combined``: 0 where it reaches no class."""

    def __init__(self, trial: Trial) -> None:
        reference, parts = trial.model.reference, trial.model.parts(trial.classes)
        methods = [method.standardised(reference) for method in parts.values()]
        self.parts = ["/".join(key) for key in parts]
        scores = [np.where(method.reached, method(trial.scores), 0).T for method in methods]
        self.scores = np.array(scores, np.float32)  # (parts, classes, rows)
        self.reached = np.array([method.reached for method in methods], float)
        self.true = trial.truth, np.arange(len(trial.truth))
        self.weights = 1 / (np.bincount(trial.truth)[trial.truth] + _FEW_ROWS)

    def loss(self, shares: np.ndarray, sharpness: float) -> tuple[float, np.ndarray]:
        """Return a blend's cross-entropy, summed over the classes, and its gradient."""
        totals = np.maximum(shares @ self.reached, 1e-12)[:, None]
        blended = np.tensordot(shares.astype(np.float32), self.scores, 1) / totals
        logs = log_softmax(sharpness * blended, axis=0)
        errors = np.exp(logs)
        errors[self.true] -= 1
        errors *= self.weights
        along = (errors * blended).sum(axis=1)
        by_share = np.tensordot(self.scores, (errors / totals).astype(np.float32))
        by_share = sharpness * (by_share - self.reached @ (along / totals[:, 0]))
        return -logs[self.true] @ self.weights, np.append(by_share, along.sum())


Contest = tuple[np.ndarray, np.ndarray]
"""For some rows: the known classes' lead, and whether the best class on the true side is right."""


def _seen_class_biases(trials: Sequence[Trial]) -> dict[str, float]:
    contests: dict[str, list[tuple[np.ndarray, ...]]] = {}
    for trial in trials:
        model = trial.model
        for (name, variant), method in model.zero_shot(trial.classes).items():
            if variant == "default":
                seen = model.leads(method, model.reference), model.sample_is_right
                right = method(trial.scores).argmax(axis=1) == trial.truth
                unseen = model.leads(method, trial.scores), right
                contests.setdefault(name, []).append((*seen, *unseen))
    pooled = {n: list(map(np.concatenate, zip(*c, strict=True))) for n, c in contests.items()}
    return {name: seen_class_bias((a, b), (c, d)) for name, (a, b, c, d) in pooled.items()}


def seen_class_bias(seen: Contest, unseen: Contest) -> float:
    """Return what to take from known classes' scores for the best harmonic mean of accuracies."""
    biases = np.quantile(np.append(seen[0], unseen[0]), np.linspace(0, 1, 41))[:, None]
    kept = (seen[1] & (seen[0] >= biases)).mean(axis=1)
    gained = (unseen[1] & (unseen[0] < biases)).mean(axis=1)
    return float(biases[np.argmax(harmonic_mean(kept, gained)), 0])


def harmonic_mean(seen: np.ndarray | float, unseen: np.ndarray | float) -> np.ndarray:
    """Return the usual summary of the generalized setting's two accuracies."""
    return 2 * seen * unseen / np.maximum(seen + unseen, 1e-12)
