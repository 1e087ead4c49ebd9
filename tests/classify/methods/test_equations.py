"""Each equation on the vegetables of the paper's Figures 1 and 4, worked out by hand."""

import math

import numpy as np
import pandas as pd
import pytest

from dkt import Knowledge
from dkt.classify.methods.base import ClassifierTable, Tuning, blend, mean_of
from dkt.classify.methods.method_set import MethodSet
from dkt.classify.methods.scores import Statistics
from dkt.classify.methods.tuning import seen_class_bias
from tests.classify.zoo import WORDNET

KNOWN = ["fries", "bell", "pimento", "parsnip", "turnip"]
NEW = ["mash", "jalapeno"]
CHILDREN = {
    "vegetable": ["solanaceous", "root"],
    "solanaceous": ["potato", "pepper"],
    "potato": ["fries", "mash"],
    "pepper": ["bell", "pimento", "jalapeno"],
    "root": ["parsnip", "turnip"],
}
TRAITS = {"hot": [0, 0, 1, 0, 0, 0, 1], "pale": [1, 0, 0, 1, 1, 1, 0]}
LIKENESS = [[0.9, 0.1, 0.2, 0.3, 0.6], [0.1, 0.8, 0.9, 0.2, 0.3]]
Z = {"fries": 1, "bell": 2, "pimento": 4, "parsnip": -1, "turnip": -3}
Z |= {"solanaceous": 3, "pepper": 5, "root": -2}
Z |= {"hot": 2, "pale": -1, "not hot": -2, "not pale": 0.5}


def sigmoid(z):
    return 1 / (1 + math.exp(-z))


@pytest.fixture(scope="module")
def catalogue(tmp_path_factory):
    links = [(parent, child) for parent, children in CHILDREN.items() for child in children]
    knowledge = Knowledge(
        hierarchy=pd.DataFrame(links, columns=["parent", "child"]),
        attributes=pd.DataFrame(TRAITS, KNOWN + NEW),
        relatedness=pd.DataFrame(LIKENESS, NEW, KNOWN),
        senses=dict.fromkeys(KNOWN + NEW, "none"),
        wordnet=WORDNET,
    )
    facts = knowledge.gather(KNOWN, NEW, tmp_path_factory.mktemp("facts"))
    table = ClassifierTable.of(facts)
    ones = np.ones(len(table.kinds), "f4")
    statistics = Statistics(mean=10 * ones, deviation=2 * ones, slope=ones, intercept=0 * ones)
    sample = np.random.default_rng(0).normal(10, 2, (50, len(ones), 1))
    tuning = Tuning(neighbours=2, standardise=False)
    return MethodSet(facts, table, statistics, sample, np.zeros(50, int), {}, tuning)


def score(catalogue, classes, method, variant="default"):
    raw = np.array([10 + 2 * Z[name] for name in catalogue.table.names], "f4")
    scores = catalogue.scores(np.stack([raw - 1, raw * 0 + 1], axis=-1)[None])
    return dict(zip(classes, catalogue.methods(classes)[method, variant](scores)[0], strict=True))


def test_the_root_and_nodes_with_one_known_child_get_no_classifier(catalogue):
    table = catalogue.table
    assert set(table.names[table.kinds == "node"]) == {"solanaceous", "pepper", "root"}
    assert table.targets[:, list(table.names).index("pepper")].tolist() == [-1, 1, 1, -1, -1]


@pytest.mark.parametrize(
    ("method", "variant", "expected"),
    [
        ("one-vs-all", "default", {"fries": 12, "turnip": 4}),
        ("inner-nodes", "default", {"fries": 3, "bell": (3 + 5) / 2, "turnip": -2}),
        ("all-nodes", "default", {"fries": (1 + 3) / 2, "bell": (2 + 3 + 5) / 3}),
        ("inner-nodes", "product", {"bell": math.log(2 * sigmoid(3) * 2 * sigmoid(5))}),
        ("attributes:table", "default", {"pimento": (2 + 0.5) / 2, "fries": (-2 - 1) / 2}),
        ("attributes:all", "product", {"pimento": math.log(4 * sigmoid(2) * sigmoid(0.5))}),
    ],
)
def test_known_classes(catalogue, method, variant, expected):
    found = score(catalogue, KNOWN, method, variant)
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-5)


def test_equation_3_weighs_probabilities_by_the_height_of_the_common_ancestor(catalogue):
    p = {name: sigmoid(Z[name]) / sum(sigmoid(Z[other]) for other in KNOWN) for name in KNOWN}
    expected = -(1 * p["pimento"] + 2 * p["fries"] + 3 * p["parsnip"] + 3 * p["turnip"])
    assert score(catalogue, KNOWN, "cost-sensitive")["bell"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("method", "mash", "jalapeno"),
    [
        ("leaf-nodes", 1, (2 + 4) / 2),
        ("inner-nodes", (1 + 3) / 2, (5 + 3) / 2),  # potato is served by its one known leaf
        ("all-nodes", (1 + 3) / 2, (2 + 4 + 5 + 3) / 4),
        ("attributes:table", (-2 - 1) / 2, (2 + 0.5) / 2),
        ("direct:table", (1 - 3) / 2, (2 + 4) / 2),
    ],
)
def test_new_classes(catalogue, method, mash, jalapeno):
    assert score(catalogue, NEW, method) == pytest.approx({"mash": mash, "jalapeno": jalapeno})


def test_combined_is_a_weighted_mean_of_standardised_methods(catalogue):
    keys = ["leaf-nodes/default", "inner-nodes/product", "attributes:table/default"]
    shares = dict.fromkeys(catalogue.prior(), 0) | dict(zip(keys, [1, 2, 3], strict=True))
    methods = catalogue.tuned(shares=shares).zero_shot(NEW)
    parts = np.array([methods[*key.split("/")](catalogue.reference) for key in keys])
    parts = (parts - parts.mean(axis=1, keepdims=True)) / parts.std(axis=1, keepdims=True)
    expected = np.average(parts, axis=0, weights=[1, 2, 3])
    np.testing.assert_allclose(
        methods["combined", "default"](catalogue.reference), expected, atol=1e-5
    )


def test_known_classes_are_handicapped_among_new_ones(catalogue):
    tuned, classes = catalogue.tuned(handicaps={"leaf-nodes": 1.5}), ["bell", "mash"]
    assert score(tuned, classes, "leaf-nodes") == pytest.approx({"bell": 0.5, "mash": 1})
    assert score(tuned, classes, "leaf-nodes", "uncalibrated")["bell"] == pytest.approx(2)


def test_a_class_out_of_reach_is_no_zero_and_does_not_dilute_a_blend():
    first = mean_of(np.array([[1, 0], [0, 0], [0, 0]]))
    second = mean_of(np.array([[0, 1], [0, 1], [0, 0]]))
    mixed = blend([first, second], [3, 1])
    assert mixed.weights.toarray().tolist() == [[0.75, 0.25], [0, 1], [0, 0]]
    assert mixed.offset.tolist() == [0, 0, -np.inf]


def test_the_handicap_falls_between_the_leads_on_seen_and_unseen_rows():
    seen, unseen = ((np.full(10, lead), np.ones(10, bool)) for lead in (5.0, 2.0))
    assert 2 < seen_class_bias(seen, unseen) <= 5
