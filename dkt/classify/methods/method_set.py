"""The set of methods that a model offers, for any known and new classes."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse

from dkt.classify.knowledge.facts import ClassKnowledge
from dkt.classify.knowledge.senses import readable
from dkt.classify.methods.base import (
    ClassifierTable,
    Method,
    Scorer,
    Tuning,
    blend,
    one_vs_all,
    side_by_side,
)
from dkt.classify.methods.scores import Scores, Statistics
from dkt.classify.methods.transfer import FAMILIES, Family, Methods
from dkt.core.errors import InputError
from dkt.core.text import choices, some
from dkt.learning.calibration import temperature

logger = logging.getLogger(__name__)

SAMPLE_ROWS = 2_000  # of the held-out rows, kept in the model
_YIELDED = 0.1, 0.4  # the least and most of known classes' right answers that a bias gives up
_UNVALIDATED = {"zero-shot": 1.0, "generalized": 2.0}  # temperatures of standardised scores
_WEAK = 0.1  # of the weight in combined


@dataclass(frozen=True, eq=False)
class MethodSet:
    """All that turns a model's classifiers' scores into classes' scores.

    Attributes
    ----------
    sample, sample_labels
        (rows, columns, blocks): the scores of some held-out rows of known classes, and their
        classes. They show how any new class's score is distributed, with no image at hand.
    stacked
        The stacking methods, by name.
    sample_kin
        (rows,) numbers, which relatives in the `sample` share; None if they are not known.
    """

    facts: ClassKnowledge
    table: ClassifierTable
    statistics: Statistics
    sample: np.ndarray
    sample_labels: np.ndarray
    stacked: Mapping[str, Method] = field(default_factory=dict)
    tuning: Tuning = field(default_factory=Tuning)
    sample_kin: np.ndarray | None = None

    @classmethod
    def of(cls, facts: ClassKnowledge, blocks: np.ndarray, labels: np.ndarray) -> "MethodSet":
        """Study the (rows, columns, blocks) scores that held-out rows get from the facts' table."""
        table = ClassifierTable.of(facts)
        statistics = Statistics.fit(blocks, labels, table.targets)
        sample = blocks[:SAMPLE_ROWS].clip(-6e4, 6e4).astype(np.float16)
        return cls(facts, table, statistics, sample, labels[:SAMPLE_ROWS])

    def informed(self, facts: ClassKnowledge) -> tuple["MethodSet", np.ndarray]:
        """Give a set of leaves alone the nodes and attributes of `facts`, with no training.

        Return it, and the mix of the leaves that its classifiers are.
        """
        mix = ClassifierTable.of(facts).mix_of_leaves()
        wider = self.of(facts, mix.T @ self.sample.astype(np.float32), self.sample_labels)
        return replace(wider, sample_kin=self.sample_kin), mix

    def scores(self, blocks: np.ndarray, features: np.ndarray | None = None) -> Scores:
        """Wrap the classifiers' (rows, columns, blocks) scores for the methods."""
        return Scores(blocks, self.statistics, self.table.leaves, partial(np.asarray, features))

    @cached_property
    def reference(self) -> Scores:
        """The `sample`, wrapped."""
        return self.scores(self.sample)

    @cached_property
    def sample_is_right(self) -> np.ndarray:
        """bool (rows,): whether a row of the `sample` scores highest on its own class's leaf."""
        return self.reference.standard[:, : self.table.leaves].argmax(axis=1) == self.sample_labels

    def methods(self, classes: Sequence[str]) -> Methods:
        """Return the methods for a choice among `classes`, in which the known ones come first."""
        places = {name: place for place, name in enumerate(self.facts.known)}
        known = np.array([places[name] for name in classes if name in places], int)
        new = classes[len(known) :]
        if not new:
            return {key: method.take(known) for key, method in self.sharing().items()}
        return self.generalized(known, new) if len(known) else self.zero_shot(new)

    def sharing(self) -> Methods:
        """Return the methods of Table 3, which choose among the known classes."""
        return self._build([family for family in FAMILIES if family.known], self.facts.known)

    def parts(self, classes: Sequence[str]) -> Methods:
        """Return the methods of Table 4, which ``combined`` weighs, for new `classes`."""
        return self._build([family for family in FAMILIES if family.new], classes)

    def prior(self) -> dict[str, float]:
        """Return the weights in ``combined`` that hold unless validation speaks against them."""
        return {part: share for family in FAMILIES for part, share in family.prior(self).items()}

    def zero_shot(self, classes: Sequence[str]) -> Methods:
        """Return the `parts` and ``combined``, which choose among new `classes`."""
        methods = self.parts(classes)
        shares = self._shares(methods)
        standard = {key: method.standardised(self.reference) for key, method in methods.items()}
        methods = standard if self.tuning.standardise else methods
        if shares:
            combined = blend([standard[key] for key in shares], list(shares.values()))
            if self.tuning.standardise and self.tuning.validated is None:
                combined = combined.standardised(self.reference)
            methods["combined", "default"] = combined
        return methods

    def generalized(self, known: np.ndarray, classes: Sequence[str]) -> Methods:
        """Return the methods in which the `known` leaves compete with new `classes`."""
        leaves = one_vs_all(self.table.leaves, len(self.table.kinds), "standard").take(known)
        methods = {}
        for (name, variant), method in self.zero_shot(classes).items():
            if variant == "default":
                bias = self._bias(name, method)
                methods[name, "default"] = side_by_side(leaves.shifted(-bias), method)
                methods[name, "uncalibrated"] = side_by_side(leaves, method)
        return methods

    def leads(self, method: Method, scores: Scores) -> np.ndarray:
        """Return by how much each row's best known class beats the best new one of `method`."""
        return scores.standard[:, : self.table.leaves].max(axis=1) - method(scores).max(axis=1)

    def default(self, classes: Sequence[str]) -> str:
        """Return the name of the method that chooses among `classes` unless another is named."""
        return "one-vs-all" if classes[-1] in self.facts.known else "combined"

    def check_choice(
        self, classes: Sequence[str], name: str, methods: Mapping[tuple[str, str], Scorer]
    ) -> None:
        """Refuse a `name` that none of the `methods` for `classes` has, and warn of a weak one."""
        known = set(self.facts.known)
        new = [each for each in classes if each not in known]
        if not methods:
            raise InputError(
                f"Nothing is known of {some(new)}. "
                "Give each a WordNet sense (--senses), or a row in --hierarchy or --attributes."
            )
        if name not in (names := {other for other, _ in methods}):
            remedies = self.skipped({other for other, _ in self.sharing()} | names)
            remedy = remedies.get(name) or remedies.get("every transfer method")
            raise InputError(
                f"--method {name} is not available for these classes. "
                f"These are: {choices(name, names)}."
                + (f" To enable it, train again and {remedy}." if remedy else "")
            )
        reached = methods[name, "default"].reached
        if missed := [c for c, is_reached in zip(classes, reached, strict=True) if not is_reached]:
            logger.warning("%s cannot reach, and so never answers: %s.", name, some(missed, 30))
        if name in ("default", "combined") and ("combined", "default") in methods:
            self._warn_of_guesses(new)

    def temperature(self, classes: Sequence[str], name: str) -> float:
        """Return what makes logits of a method's scores of `classes`.

        Among known classes the `sample` tells. New ones take it from pseudo-unseen validation.
        """
        if classes[-1] not in self.facts.known:
            setting = "generalized" if classes[0] in self.facts.known else "zero-shot"
            return self.tuning.temperatures.get(f"{setting}/{name}", _UNVALIDATED[setting])
        return fit_temperature(
            [(self.sharing()[name, "default"](self.reference), self.sample_labels)]
        )

    def unknown_floor(self, classes: Sequence[str], method: Scorer, share: float) -> float:
        """Return the score that `share` of the images of unlisted classes stay under.

        A held-out image stands in for such an image once its own class is struck from the list.
        """
        if not 0 < share < 1:
            raise InputError(f"--unknown is {share}. Give a share between 0 and 1, such as 0.8.")
        truth = np.array(self.facts.known, object)[self.sample_labels]
        own = truth[:, None] == np.array(classes, object)
        best = np.where(own, -np.inf, method(self.reference)).max(axis=1)
        best = best[np.isfinite(best)]
        return float(np.quantile(best, share)) if len(best) else -np.inf

    def explain(self, classes: Sequence[str]) -> pd.DataFrame:
        """Tabulate the classifiers that each of the `classes` draws on, and their weights.

        The classes are all known or all new. Within a source the strongest come first.
        """
        methods, rows = self.methods(classes), []
        for family in FAMILIES:
            for source, (name, closeness) in family.evidence(self, classes).items():
                if method := methods.get((name, "default")):
                    weights = sparse.csr_array(method.weights).toarray()
                    totals = weights.sum(axis=1)
                    for row, column in zip(*np.nonzero(weights), strict=True):
                        item = readable(self.table.names[column])
                        share = weights[row, column] / totals[row]
                        rows.append((classes[row], source, item, share, closeness[row, column]))
        table = pd.DataFrame(rows, columns=["class", "source", "item", "weight", "closeness"])
        table = table.sort_values(["class", "source", "closeness"], ascending=[True, True, False])
        return table.drop(columns="closeness").round(3).reset_index(drop=True)

    def skipped(self, ran: Collection[str]) -> dict[str, str]:
        """Return what would enable each method that lacks something, but for those that `ran`."""
        if self.facts.is_blank:
            return {"every transfer method": "pass --transfer"}
        remedies = (item for family in FAMILIES for item in family.remedies(self).items())
        return {name: remedy for name, remedy in remedies if name not in ran}

    def tuned(self, **choices: Any) -> "MethodSet":
        """Return the set with some fields of its `tuning` changed."""
        return replace(self, tuning=replace(self.tuning, **choices))

    def to_datasets(self) -> dict[str, xr.Dataset]:
        """Return the groups ``transfer`` and ``knowledge``, and those below them."""
        transfer = xr.Dataset(
            {name: ("column", values) for name, values in asdict(self.statistics).items()},
            attrs={"tuning": asdict(self.tuning), "stacked": list(self.stacked)},
        )
        transfer["sample"] = ("row", "column", "block"), self.sample
        transfer["sample_label"] = "row", self.sample_labels
        if self.sample_kin is not None:
            transfer["sample_kin"] = "row", self.sample_kin
        groups = {"transfer": transfer}
        for name, method in self.stacked.items():
            variables = {
                "weights": (("class", "input"), method.weights),
                "offset": ("class", method.offset),
            }
            groups[f"transfer/{name}"] = xr.Dataset(variables)
        knowledge = self.facts.to_datasets()
        return groups | {
            f"knowledge/{name}".rstrip("/"): group for name, group in knowledge.items()
        }

    @classmethod
    def from_datasets(
        cls, read: Callable[[str], xr.Dataset], table: ClassifierTable
    ) -> "MethodSet":
        """Undo `to_datasets`, given a function that returns the group at one of its paths."""
        transfer = read("transfer")
        stacked = {name: read(f"transfer/{name}") for name in transfer.attrs["stacked"]}
        return cls(
            ClassKnowledge.from_datasets(lambda name: read(f"knowledge/{name}".rstrip("/"))),
            table,
            Statistics(*(transfer[each.name].values for each in fields(Statistics))),
            transfer["sample"].values,
            transfer["sample_label"].values,
            {
                name: Method("by_block", group["weights"].values, group["offset"].values)
                for name, group in stacked.items()
            },
            Tuning.from_attrs(transfer.attrs["tuning"]),
            transfer["sample_kin"].values if "sample_kin" in transfer else None,
        )

    def _shares(self, parts: Methods) -> dict[tuple[str, str], float]:
        """Return the weights in ``combined``. A part that was not validated has its prior one."""
        shares = {} if self.tuning.validated is None else self.prior()
        shares |= self.tuning.shares
        return {key: shares[part] for key in parts if shares.get(part := "/".join(key))}

    def _warn_of_guesses(self, classes: Sequence[str]) -> None:
        """Name the new `classes` that ``combined`` reaches only by parts of little weight."""
        parts = self.parts(classes)
        weights = np.sum([w * parts[key].reached for key, w in self._shares(parts).items()], axis=0)
        if weak := [c for c, w in zip(classes, weights, strict=True) if 0 < w < _WEAK]:
            logger.warning(
                "The answers %s are little more than guesses: validation found %s best, which "
                "says nothing of them. Pass that source with these classes in it.",
                some(weak, 30),
                max(self.tuning.shares, key=self.tuning.shares.__getitem__).rpartition("/")[0],
            )

    def _bias(self, name: str, method: Method) -> float:
        """Return the seen-class bias that validation found, or else estimate it from the `sample`.

        The estimate gives up a share of the known classes' right answers: the less, the fewer
        they get wrong. With no bias, a new class would seldom be an answer.
        """
        if name in self.tuning.handicaps or self.tuning.validated is None:
            return self.tuning.handicaps.get(name, 0)
        leads, right = self.leads(method, self.reference), self.sample_is_right
        share = np.clip(1 - right.mean(), *_YIELDED)
        return float(np.quantile(leads[right] if right.any() else leads, share))

    def _build(self, families: Sequence[Family], classes: Sequence[str]) -> Methods:
        built = (item for family in families for item in family.build(self, classes).items())
        return {key: method for key, method in built if method.reached.any()}


def fit_temperature(contests: Sequence[tuple[np.ndarray, np.ndarray]]) -> float:
    """Return the mean temperature of some (rows, classes) scores with their rows' true classes."""
    found = []
    for scores, truth in contests:
        reached = np.isfinite(scores).all(axis=0)
        if (rows := reached[truth]).any() and reached.sum() > 1:
            found.append(temperature(scores[rows][:, reached], np.cumsum(reached)[truth[rows]] - 1))
    return float(np.mean(found)) if found else 1.0
