"""What methods are made of: a table of classifiers, and matrices over their scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse

from dkt.classify.knowledge.facts import ClassKnowledge
from dkt.classify.methods.scores import Scores, spread

Form = Literal[
    "features",
    "raw",
    "standard",
    "leaves_standard",
    "by_block",
    "log_doubled",
    "both",
    "leaf_probabilities",
]
"""The attributes of `Scores` that a method can take as its input."""

ACTIVE = 0.03
"""The share of the attributes that a class is associated with."""

ENOUGH_CLASSES = 12
"""With fewer, pseudo-unseen validation cannot be relied on to tell which source is best."""

_UNCERTAIN_TIMES = 3  # the attributes that rank within this many times the active ones
_UNCERTAIN_TRAIT = 0.25


@dataclass(frozen=True)
class Tuning:
    """The choices of zero-shot recognition. A model stores them under the names of the fields.

    Attributes
    ----------
    neighbours
        The K of equation 6, where that is at most half of the known classes.
    active
        The share of the attributes that a new class is associated with.
    standardise
        Whether new classes' scores are standardised again after averaging. The paper's are not.
    shares
        The weight of each ``NAME/VARIANT`` in ``combined``, in place of its prior weight.
    handicaps
        The seen-class bias of each method: what a known class's score loses among new classes.
    temperatures
        What makes logits of a method's scores, by ``SETTING/NAME``.
    validated
        How many classes the choices were validated on. It is None in a model of dkt 0.1, whose K
        has no bound, whose missing shares and biases are 0, and whose blend is standardised too.
    """

    neighbours: int = 5
    active: float = ACTIVE
    standardise: bool = True
    shares: Mapping[str, float] = field(default_factory=dict)
    handicaps: Mapping[str, float] = field(default_factory=dict)
    temperatures: Mapping[str, float] = field(default_factory=dict)
    validated: int | None = 0

    @classmethod
    def from_attrs(cls, attrs: Mapping[str, Any]) -> "Tuning":
        """Read the fields as a model stores them."""
        if "validated" in attrs:
            return cls(**attrs)
        parts = "all-nodes/default inner-nodes/product attributes:all/default direct:all/default"
        shares = dict(zip(parts.split(), attrs["shares"], strict=True))
        return replace(cls(**attrs), shares=shares, validated=None)

    @property
    def caveat(self) -> str | None:
        """A sentence for the verdict, if there were too few classes to choose by."""
        if self.validated is None or self.validated >= ENOUGH_CLASSES:
            return None
        if not self.validated:
            return (
                "The zero-shot method is not validated, which takes "
                f"{ENOUGH_CLASSES} known classes that a source reaches. The default blends the "
                "sources, and one alone (--method) may do much better."
            )
        return (
            f"There are too few classes with images to choose the zero-shot method by: validation "
            f"had {self.validated}, and needs {ENOUGH_CLASSES}. The default blends the "
            "sources, and one alone (--method) may do much better."
        )


@dataclass(frozen=True, eq=False)
class ClassifierTable:
    """What each of a model's classifiers separates. The leaves come first, in the classes' order.

    Attributes
    ----------
    kinds
        (columns,): ``leaf``, ``node`` or ``attributes:SOURCE``.
    names
        (columns,): the class, node or attribute.
    targets
        int8 (known classes, columns): +1 for a positive class, -1 for a negative, 0 for neither.
    """

    kinds: np.ndarray
    names: np.ndarray
    targets: np.ndarray

    @classmethod
    def of(cls, facts: ClassKnowledge) -> "ClassifierTable":
        """List every classifier that has both positive and negative classes among the known."""
        known, hierarchy = facts.known, facts.hierarchy
        nodes = hierarchy.inner_nodes(known)
        placed = np.array([[name in hierarchy.places] for name in known])
        parts = {
            "leaf": (np.array(known), 2 * np.eye(len(known), dtype=np.int8) - 1),
            "node": (
                np.array(nodes, str),
                np.where(hierarchy.membership(known, nodes), 1, -1 * placed),
            ),
        }
        for source, values in facts.attributes.items():
            targets = attribute_targets(values[: len(known)], source)
            useful = (targets > 0).any(axis=0) & (targets < 0).any(axis=0)
            parts[f"attributes:{source}"] = values["attribute"].values[useful], targets[:, useful]
        return cls(
            np.array([kind for kind, (names, _) in parts.items() for _ in names], object),
            np.array([str(name) for names, _ in parts.values() for name in names], object),
            np.hstack([targets.astype(np.int8) for _, targets in parts.values()]),
        )

    @property
    def leaves(self) -> int:
        """The number of known classes."""
        return len(self.targets)

    @property
    def has_nodes(self) -> bool:
        """Whether the known classes branch in the hierarchy."""
        return bool((self.kinds == "node").any())

    @property
    def in_hierarchy(self) -> np.ndarray:
        """bool (columns,): the leaves and the inner nodes."""
        return (self.kinds == "leaf") | (self.kinds == "node")

    def mix_of_leaves(self) -> np.ndarray:
        """Return (leaves, columns): each column as its positive leaves' mean less its negatives'.

        For a Gaussian discriminant that is the discriminant between the two sides.
        """
        sides = self.targets > 0, self.targets < 0
        positive, negative = (side / side.sum(axis=0).clip(1) for side in sides)
        return np.where(self.kinds == "leaf", positive, positive - negative).astype(np.float32)

    def widen(self, kind: str, values: np.ndarray) -> np.ndarray:
        """Spread (classes, columns of one `kind`) over all the columns, with zeros elsewhere."""
        wide = np.zeros((len(values), len(self.kinds)), values.dtype)
        wide[:, self.kinds == kind] = values
        return wide

    def widen_named(self, kind: str, values: pd.DataFrame) -> np.ndarray:
        """Like `widen`, for a table with named columns, of which some may have no classifier."""
        places = values.columns.get_indexer(self.names[self.kinds == kind])
        return self.widen(kind, values.to_numpy()[:, places])


def associate(values: ArrayLike, source: str, active: float = ACTIVE) -> np.ndarray:
    """Return ``bool[classes, attributes]``: each class's `active` share of closest attributes.

    `values` are NaN where the source is silent. Each class is thresholded by itself (section 2.4).
    The source ``table`` has its thresholds already, so a class has whatever it says.
    """
    values = np.asarray(values)
    if source == "table":
        return values > 0
    ranks = np.argsort(np.argsort(-values, axis=1, kind="stable"), axis=1)
    return (ranks < max(1, round(active * values.shape[1]))) & (values > 0)


def attribute_targets(values: ArrayLike, source: str, active: float = ACTIVE) -> np.ndarray:
    """Return ``int8[classes, attributes]``: +1, -1, or 0 for the uncertain middle and unknowns."""
    values = np.asarray(values)
    if source == "table":
        positive, negative = values >= _UNCERTAIN_TRAIT, values <= -_UNCERTAIN_TRAIT
    else:
        positive = associate(values, source, active)
        negative = np.isfinite(values) & ~associate(values, source, _UNCERTAIN_TIMES * active)
    return positive.astype(np.int8) - negative


@dataclass(frozen=True, eq=False)
class Method:
    """Scores some classes as ``scores @ weights.T + offset``.

    Attributes
    ----------
    form
        Which form of the `Scores` it takes.
    weights
        (classes, inputs): sparse, unless a class draws on most inputs.
    offset
        (classes,): minus infinity for a class that the method cannot reach.
    """

    form: Form
    weights: sparse.csr_array | np.ndarray
    offset: np.ndarray

    def __call__(self, scores: Scores) -> np.ndarray:
        """Return (rows, classes)."""
        return getattr(scores, self.form) @ self.weights.T + self.offset

    @property
    def reached(self) -> np.ndarray:
        """bool (classes,): which classes the method can score."""
        return np.isfinite(self.offset)

    def take(self, classes: np.ndarray) -> "Method":
        """Return the method for some of its classes."""
        return Method(self.form, self.weights[classes], self.offset[classes])

    def shifted(self, amount: float) -> "Method":
        """Return the method with `amount` added to every score."""
        return replace(self, offset=self.offset + np.float32(amount))

    def standardised(self, reference: Scores) -> "Method":
        """Return the method with each class's scores of `reference` at mean 0 and deviation 1.

        A mean of many classifiers varies less than a mean of few, and would seldom rank first.
        """
        scores = np.where(self.reached, self(reference), 0)
        scale = (1 / spread(scores)).astype(np.float32)
        offset = (self.offset - scores.mean(axis=0)) * scale
        return Method(self.form, sparse.diags_array(scale) @ self.weights, offset)


@dataclass(frozen=True, eq=False)
class Sum:
    """Methods of any forms that reach every class, each with its factor."""

    terms: Sequence[tuple[float, Method]]

    def __call__(self, scores: Scores) -> np.ndarray:
        """Return (rows, classes)."""
        return np.sum([np.float32(factor) * method(scores) for factor, method in self.terms], 0)

    @property
    def reached(self) -> np.ndarray:
        """bool (classes,): which classes it can score."""
        return self.terms[0][1].reached


Scorer = Method | Sum


def mean_of(associations: np.ndarray) -> Method:
    """Equations 1, 2, 5 and 6: the mean standardised score of a class's classifiers.

    `associations` is (classes, columns): which classifiers each class draws on, or how much.
    """
    totals = associations.sum(axis=1, keepdims=True)
    return _sparse("standard", associations / np.where(totals > 0, totals, 1))


def sum_of(weights: np.ndarray) -> Method:
    """The sum of standardised scores, by (classes, columns) weights of any sign."""
    return _sparse("standard", weights)


def product_of(associations: np.ndarray) -> Method:
    """Equation 4, as a logarithm: the product of 2 p(a|x) over a class's classifiers."""
    return _sparse("log_doubled", associations > 0)


def cost_sensitive(costs: np.ndarray) -> Method:
    """Equation 3: minus the cost that answering each class is expected to have."""
    return Method("leaf_probabilities", -costs.astype(np.float32), np.zeros(len(costs), np.float32))


def one_vs_all(leaves: int, columns: int, form: Form = "raw") -> Method:
    """Each known class's own classifier."""
    return _sparse(form, np.eye(leaves, columns, dtype=bool))


def blend(methods: Sequence[Method], shares: Sequence[float]) -> Method:
    """Return the weighted mean of `methods`, each class's among those that reach it."""
    methods = _in_one_form(methods)
    weights = np.array([share * m.reached for m, share in zip(methods, shares, strict=True)], "f4")
    totals = weights.sum(axis=0)
    weights /= np.where(totals > 0, totals, 1)
    pairs = list(zip(methods, weights, strict=True))
    matrices = [sparse.diags_array(weight) @ method.weights for method, weight in pairs]
    offset = sum(weight * np.where(method.reached, method.offset, 0) for method, weight in pairs)
    offset = np.where(totals > 0, offset, -np.inf).astype(np.float32)
    return Method(methods[0].form, sum(matrices[1:], matrices[0]), offset)


def side_by_side(first: Method, second: Method) -> Method:
    """Return the method that scores the classes of `first`, then those of `second`."""
    first, second = _in_one_form([first, second])
    weights = sparse.vstack([first.weights, second.weights], format="csr")
    return Method(first.form, weights, np.append(first.offset, second.offset))


def _in_one_form(methods: Sequence[Method]) -> Sequence[Method]:
    """Restate sums and products, if there are both, over the two forms side by side."""
    if len({method.form for method in methods}) == 1:
        return methods
    restated = []
    for method in methods:
        blank = sparse.csr_array(method.weights.shape, dtype=np.float32)
        halves = {"standard": [method.weights, blank], "log_doubled": [blank, method.weights]}
        weights = sparse.hstack(halves.get(method.form, [method.weights]), format="csr")
        restated.append(Method("both", weights, method.offset))
    return restated


def _sparse(form: Form, weights: np.ndarray) -> Method:
    offset = np.where(weights.any(axis=1), 0, -np.inf).astype(np.float32)
    return Method(form, sparse.csr_array(weights, dtype=np.float32), offset)
