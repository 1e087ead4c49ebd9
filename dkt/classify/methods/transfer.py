"""The families of methods, and their table.

Each method is one matrix from the classifiers' scores to the classes' scores, so a new class is a
new row. To add a method, write a function that returns it, and give it a line in `FAMILIES`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from dkt.classify.knowledge.facts import ClassKnowledge
from dkt.classify.methods.base import (
    ACTIVE,
    ClassifierTable,
    Method,
    associate,
    cost_sensitive,
    mean_of,
    one_vs_all,
    product_of,
    sum_of,
)
from dkt.learning.rows import unit

if TYPE_CHECKING:
    from dkt.classify.methods.method_set import MethodSet

Methods = dict[tuple[str, str], Method]  # by name and variant
Evidence = dict[str, tuple[str, np.ndarray]]

_RIDGE = 1.0  # for trait vectors of unit length
_BRANCH = "pass a --hierarchy or --senses in which classes branch"


@dataclass(frozen=True)
class Family:
    """Methods that are made together: a line of `FAMILIES`.

    Attributes
    ----------
    build
        Returns the methods for some classes: either all the known ones, or new ones.
    known, new
        Which of those two it can score.
    prior
        Returns the weight in ``combined`` of some of its ``NAME/VARIANT``, before validation.
    setting
        A field of `Tuning` that its methods depend on, and the values to try, the usual one first.
    remedies
        Returns, for each of its methods that a model may lack, what would enable it.
    evidence
        Returns what explanations list. For each source: the name of the method whose weights are
        shown, and how close each class is to each classifier, as (classes, columns).
    """

    build: Callable[[MethodSet, Sequence[str]], Methods]
    known: bool = False
    new: bool = False
    prior: Callable[[MethodSet], Mapping[str, float]] = lambda model: {}
    setting: tuple[str, Sequence[float]] | None = None
    remedies: Callable[[MethodSet], Mapping[str, str]] = lambda model: {}
    evidence: Callable[[MethodSet, Sequence[str]], Evidence] = lambda model, classes: {}


def _one_vs_all(model: MethodSet, classes: Sequence[str]) -> Methods:
    return {("one-vs-all", "default"): one_vs_all(len(classes), len(model.table.kinds))}


def _hierarchical(model: MethodSet, classes: Sequence[str]) -> Methods:
    known = classes[0] in model.facts.known
    if known and not model.table.has_nodes:
        return {}
    leaves = leaf_nodes(model.facts, model.table, classes)
    inner = inner_nodes(model.facts, model.table, classes)
    methods = {
        ("leaf-nodes", "default"): mean_of(leaves),
        ("inner-nodes", "default"): mean_of(inner),
        ("inner-nodes", "product"): product_of(inner),
        ("all-nodes", "default"): mean_of(leaves | inner),
    }
    if known:
        methods["cost-sensitive", "default"] = cost_sensitive(model.facts.hierarchy.costs(classes))
    return methods


def leaf_nodes(facts: ClassKnowledge, table: ClassifierTable, classes: Sequence[str]) -> np.ndarray:
    """(classes, columns): a class's own leaf, or else those under its nearest ancestor."""
    own = np.array(classes, object)[:, None] == np.array(facts.known, object)
    nearest = facts.hierarchy.nearest_known(classes, facts.known)
    return table.widen("leaf", np.where(own.any(axis=1, keepdims=True), own, nearest))


def inner_nodes(
    facts: ClassKnowledge, table: ClassifierTable, classes: Sequence[str]
) -> np.ndarray:
    """(classes, columns): the hypernyms H of equation 1.

    An ancestor of a new class may branch only because of that class. It has no classifier of its
    own then, and is served by the leaf or node that has the same known members (Figure 4).
    """
    hierarchy = facts.hierarchy
    nodes = table.names[table.kinds == "node"].tolist()
    linked = table.widen("node", hierarchy.membership(classes, nodes))

    columns = np.flatnonzero(table.in_hierarchy)[::-1]
    by_members = {(table.targets[:, column] > 0).tobytes(): column for column in columns}
    known = set(facts.known)
    new = {row: hierarchy.ancestors(n) for row, n in enumerate(classes) if n not in known}
    others = sorted(set().union(*new.values()).difference(nodes))
    members = dict(zip(others, hierarchy.membership(facts.known, others).T, strict=True))
    for row, ancestors in new.items():
        for node in ancestors.intersection(others):
            if (column := by_members.get(members[node].tobytes())) is not None:
                linked[row, column] = True
    return linked


def _hierarchy_prior(model: MethodSet) -> dict[str, float]:
    """What the user wrote about these very classes counts double."""
    share = 0.25 if model.facts.hierarchy.in_wordnet else 0.5
    return dict.fromkeys(("all-nodes/default", "inner-nodes/product"), share)


def _hierarchy_remedies(model: MethodSet) -> dict[str, str]:
    return dict.fromkeys(("inner-nodes", "all-nodes", "cost-sensitive"), _BRANCH)


def _hierarchy_evidence(model: MethodSet, classes: Sequence[str]) -> Evidence:
    """Narrow nodes are the closest."""
    members = (model.table.targets > 0).sum(axis=0)
    return {"hierarchy": ("all-nodes", np.broadcast_to(-members, (len(classes), len(members))))}


def _attribute_based(model: MethodSet, classes: Sequence[str]) -> Methods:
    """Equations 4 and 5, over the attributes that have a classifier."""
    active = ACTIVE if classes[0] in model.facts.known else model.tuning.active
    linked = {}
    for source, values in model.facts.attributes.items():
        own = _rows(values, classes)
        own = pd.DataFrame(associate(own, source, active), columns=own.columns)
        linked[source] = model.table.widen_named(f"attributes:{source}", own)
    if not linked:
        return {}
    linked["all"] = np.any(list(linked.values()), axis=0)
    methods = {(f"attributes:{name}", "default"): mean_of(a) for name, a in linked.items()}
    return methods | {("attributes:all", "product"): product_of(linked["all"])}


def _attribute_prior(model: MethodSet) -> dict[str, float]:
    return {"attributes:table/default": 0.5} | _fusion_prior("attributes", model.facts.attributes)


def _attribute_evidence(model: MethodSet, classes: Sequence[str]) -> Evidence:
    sources = {f"attributes:{source}": v for source, v in model.facts.attributes.items()}
    return {n: (n, model.table.widen_named(n, _rows(v, classes))) for n, v in sources.items()}


def _regression(model: MethodSet, classes: Sequence[str]) -> Methods:
    """Ridge regression of a class's traits on the known classes', whose leaves it mixes so."""
    if "table" not in model.facts.attributes:
        return {}
    known, new = (_rows(model.facts.attributes["table"], c) for c in (model.facts.known, classes))
    known, new = (
        unit((traits - known.mean()).fillna(0).to_numpy(float)) for traits in (known, new)
    )
    weights = np.linalg.solve(known @ known.T + _RIDGE * np.eye(len(known)), known @ new.T).T
    return {("regression:table", "default"): sum_of(model.table.widen("leaf", weights))}


def _direct(model: MethodSet, classes: Sequence[str]) -> Methods:
    """Equation 6, over the K most related known classes."""
    count = model.tuning.neighbours
    if model.tuning.validated is not None:  # the mean of all known classes tells none apart
        count = min(count, (model.table.leaves + 1) // 2)
    linked = {
        source: model.table.widen("leaf", most_similar(_rows(values, classes), count))
        for source, values in model.facts.similarities.items()
    }
    if linked:
        linked["all"] = np.sum(list(linked.values()), axis=0)
    return {(f"direct:{name}", "default"): mean_of(a) for name, a in linked.items()}


def most_similar(similarities: ArrayLike, k: int = 5) -> np.ndarray:
    """Return ``[classes, known]``: equation 6's weights, 1 / `k` on each class's most similar.

    Classes that tie for the last place share it. A class with fewer than `k` similarities gets less
    weight in all, so that a source with little to say counts for little in a fusion.
    """
    values = np.asarray(similarities)
    values = np.where(np.isnan(values), -np.inf, values)
    last = np.sort(values, axis=1)[:, [-min(k, values.shape[1])]]
    above, tied = values > last, (values == last) & np.isfinite(values)
    left = k - above.sum(axis=1, keepdims=True)
    weights = above + tied * np.minimum(1, left / np.maximum(1, tied.sum(axis=1, keepdims=True)))
    return weights / k


def _direct_prior(model: MethodSet) -> dict[str, float]:
    return {"direct:table/default": 0.25} | _fusion_prior("direct", model.facts.similarities)


def _direct_evidence(model: MethodSet, classes: Sequence[str]) -> Evidence:
    sources = {f"direct:{source}": v for source, v in model.facts.similarities.items()}
    return {n: (n, model.table.widen_named("leaf", _rows(v, classes))) for n, v in sources.items()}


def _fusion_prior(kind: str, sources: Collection[str]) -> dict[str, float]:
    """With no source but the table, their fusion would only count it twice."""
    return {f"{kind}:all/default": 0.25} if set(sources) - {"table"} else {}


def _rows(values: xr.DataArray, classes: Sequence[str]) -> pd.DataFrame:
    return values.to_pandas().loc[list(classes)]


def _source_remedies(prefix: str, model: MethodSet) -> dict[str, str]:
    return {name: remedy for name, remedy in model.facts.skipped.items() if name.startswith(prefix)}


def _stacked(model: MethodSet, classes: Sequence[str]) -> Methods:
    return {(name, "default"): method for name, method in model.stacked.items()}


def _stacking_remedies(model: MethodSet) -> dict[str, str]:
    more = "give about 25 training images a class"
    remedies = {"stacking-nodes": more if model.table.has_nodes else _BRANCH}
    return remedies | ({} if model.table.in_hierarchy.all() else {"stacking-attributes": more})


FAMILIES = (
    Family(_one_vs_all, known=True),
    Family(
        _hierarchical,
        known=True,
        new=True,
        prior=_hierarchy_prior,
        remedies=_hierarchy_remedies,
        evidence=_hierarchy_evidence,
    ),
    Family(
        _attribute_based,
        known=True,
        new=True,
        prior=_attribute_prior,
        setting=("active", (ACTIVE, 0.015, 0.06)),
        remedies=partial(_source_remedies, "attributes:"),
        evidence=_attribute_evidence,
    ),
    Family(_regression, new=True, prior=lambda model: {"regression:table/default": 0.5}),
    Family(
        _direct,
        new=True,
        prior=_direct_prior,
        setting=("neighbours", (5, 3, 10, 20)),
        remedies=partial(_source_remedies, "direct:"),
        evidence=_direct_evidence,
    ),
    Family(_stacked, known=True, remedies=_stacking_remedies),
)
"""Every method, in the order of the results. ``combined`` weighs those that score new classes."""
