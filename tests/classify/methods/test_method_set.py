"""What the table of families gives: the choice of a method, explanations, reasons for absence."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from dkt import Knowledge
from dkt.classify.knowledge.facts import ClassKnowledge
from dkt.classify.methods import transfer
from dkt.classify.methods.base import ClassifierTable, mean_of
from dkt.classify.methods.method_set import MethodSet
from dkt.classify.methods.scores import Statistics
from dkt.classify.methods.transfer import Family
from dkt.core.errors import InputError
from tests.classify.methods.choosing import choose
from tests.classify.zoo import WORDNET

KNOWN, NEW = ["horse", "tiger", "lion", "car"], ["zebra", "zzyzx"]


def method_set(facts):
    table = ClassifierTable.of(facts)
    ones = np.ones(len(table.kinds), "f4")
    sample = np.random.default_rng(0).normal(size=(40, len(ones), 1))
    labels = np.arange(40) % table.leaves
    return MethodSet(facts, table, Statistics(0 * ones, ones, ones, 0 * ones), sample, labels)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    stripes = pd.DataFrame({"stripes": ["no", "yes", "no", "no", "yes"]}, [*KNOWN, "zebra"])
    knowledge = Knowledge(attributes=stripes, wordnet=WORDNET)
    return method_set(knowledge.gather(KNOWN, NEW, tmp_path_factory.mktemp("facts")))


def test_the_default_depends_on_whether_a_new_class_takes_part(model, caplog):
    assert model.default(KNOWN) == "one-vs-all"
    assert model.default(NEW) == model.default(KNOWN + NEW) == "combined"
    assert choose(model, NEW).reached.tolist() == [True, False]
    assert "combined cannot reach, and so never answers: zzyzx" in caplog.text


@pytest.mark.parametrize(
    ("classes", "name", "message"),
    [
        (NEW, "Direct:Image", "train again and pass --captions"),
        (KNOWN, "stacking-nodes", "train again and give about 25 training images"),
        (NEW, "cost-sensitive", r"These are: [^.]*\.$"),
        (["zzyzx"], None, "Nothing is known of zzyzx"),
    ],
)
def test_a_method_that_is_absent_is_refused_with_its_remedy(model, classes, name, message):
    with pytest.raises(InputError, match=message):
        choose(model, classes, name)


def test_a_model_without_transfer_says_so():
    model = method_set(ClassKnowledge.blank(KNOWN))
    assert list(model.sharing()) == [("one-vs-all", "default")]
    assert model.skipped({"one-vs-all"}) == {"every transfer method": "pass --transfer"}


def test_explanations_give_the_closest_first(model):
    items = model.explain(["zebra"]).groupby("source")["item"].agg(list)
    assert items["attributes:table"] == ["stripes"]
    assert items["direct:table"][0] == "tiger"
    assert items["hierarchy"][0] == "horse"


def test_one_line_of_the_table_adds_a_method_everywhere(model, monkeypatch):
    def first_leaf(model, classes):
        return {("first", "default"): mean_of(np.eye(1, len(model.table.kinds)))}

    family = Family(
        first_leaf,
        new=True,
        remedies=lambda model: {"first": "ask for new classes"},
        evidence=lambda model, classes: {"first": ("first", np.ones((1, 1)))},
    )
    monkeypatch.setattr("dkt.classify.methods.method_set.FAMILIES", (*transfer.FAMILIES, family))
    assert choose(model, ["zebra"], "first").weights.nnz == 1
    assert ("first", "uncalibrated") in model.methods([*KNOWN, "zebra"])
    assert model.explain(["zebra"]).query("source == 'first'")["item"].tolist() == ["horse"]
    assert model.skipped([])["first"] == "ask for new classes"
    assert "first" not in model.skipped(["first"])


def test_the_stored_groups_give_the_same_methods(model):
    tuning = replace(model.tuning, neighbours=2, handicaps={"combined": 0.5})
    model = replace(model, tuning=tuning)
    again = MethodSet.from_datasets(model.to_datasets().__getitem__, model.table)
    assert again.tuning == tuning
    first, second = (choose(each, KNOWN + NEW)(model.reference) for each in (model, again))
    np.testing.assert_array_equal(first, second)


def test_predicting_needs_no_heavy_library():
    code = (
        "import sys, dkt.classify.methods.method_set, dkt.classify.knowledge.sources\n"
        "print(*{'dask', 'distributed', 'sklearn', 'matplotlib'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []
