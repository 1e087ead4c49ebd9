"""Pseudo-unseen validation, in made-up worlds where the right source of knowledge is known."""

from collections import Counter
from dataclasses import asdict, replace

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import approx_fprime

from dkt import Knowledge
from dkt.classify.knowledge.facts import ClassKnowledge
from dkt.classify.methods.base import ClassifierTable, Tuning
from dkt.classify.methods.method_set import MethodSet
from dkt.classify.methods.scores import Statistics
from dkt.classify.methods.tuning import (
    Trial,
    _Fold,
    fold_sizes,
    tune,
    tuned_on_sample,
    validation_folds,
)
from tests.classify.methods.choosing import choose

CLASSES = [f"c{n:02}" for n in range(36)]
KNOWN, NEW = CLASSES[:30], CLASSES[30:]
FAMILY = np.arange(36) % 6
TRAITS = np.random.default_rng(0).integers(2, size=(36, 12))
LOOKS = {"traits": TRAITS * 1.0, "hierarchy": 1.5 * np.eye(6)[FAMILY]}
LOOKS["both"] = 0.6 * np.hstack(list(LOOKS.values()))


def gather(known, new, untraited=()):
    links = pd.DataFrame({"parent": [f"family {n}" for n in FAMILY], "child": CLASSES})
    traits = pd.DataFrame(TRAITS, CLASSES).add_prefix("trait ").drop(list(untraited))
    return Knowledge(hierarchy=links, attributes=traits).prepare(known, new, None).facts


def trial(facts, looks, new=None):
    """Least squares in place of the SVMs, and rows of the classes without images."""
    rng, table = np.random.default_rng(1), ClassifierTable.of(facts)

    def rows(classes, count):
        labels = np.repeat(np.arange(len(classes)), count)
        means = looks[[CLASSES.index(name) for name in classes]][labels]
        return np.c_[means + rng.normal(0, 0.5, means.shape), np.ones(len(means))], labels

    features, labels = rows(facts.known, 20)
    weights = np.linalg.lstsq(features, table.targets[labels])[0]
    features, labels = rows(facts.known, 20)
    sample = (features @ weights)[..., None]
    model = MethodSet(facts, table, Statistics.fit(sample, labels, table.targets), sample, labels)
    new = new or facts.classes[len(facts.known) :]
    features, truth = rows(new, 60)
    return Trial(model, new, model.scores((features @ weights)[..., None]), truth)


def tuned(facts, looks):
    trials = [trial(facts.without(absent), looks) for absent in validation_folds(facts, 0)]
    test = trial(facts, looks)
    return replace(test, model=replace(test.model, tuning=tune(trials, paper=False)))


def errors(test):
    methods = test.model.zero_shot(test.classes).items()
    return {
        name: 100 * np.mean(method(test.scores).argmax(axis=1) != test.truth)
        for (name, variant), method in methods
        if variant == "default"
    }


@pytest.mark.parametrize(
    ("world", "right", "useless"),
    [("traits", "attributes:table", "nodes"), ("hierarchy", "all-nodes", ":")],
)
def test_a_useless_source_is_dropped(world, right, useless):
    test = tuned(gather(KNOWN, NEW), LOOKS[world])
    found, shares = errors(test), test.model.tuning.shares
    assert found["combined"] < found[right] + 2
    assert sum(share for part, share in shares.items() if useless in part) < 0.15
    assert test.model.tuning.caveat is None


@pytest.mark.parametrize("world", ["traits", "hierarchy"])
def test_a_model_of_leaves_alone_drops_a_useless_source_too(world):
    leaves = trial(ClassKnowledge.blank(KNOWN), LOOKS[world], NEW)
    model, mix = leaves.model.informed(gather(KNOWN, NEW))
    test = replace(leaves, model=model, scores=model.scores(mix.T @ leaves.scores.blocks))
    found = errors(replace(test, model=tuned_on_sample(model)))
    assert found.pop("combined") < min(found.values()) + 3 < errors(test)["combined"]


def test_sources_that_both_help_are_blended():
    found = errors(tuned(gather(KNOWN, NEW), LOOKS["both"]))
    assert found.pop("combined") < min(found.values()) - 3


def test_a_dropped_source_still_serves_a_class_that_no_other_reaches(caplog):
    test = tuned(gather(KNOWN, NEW, untraited=NEW[:1]), LOOKS["traits"])
    assert choose(test.model, NEW).reached.all()
    assert "c30 are little more than guesses: validation found regression:table" in caplog.text


def test_the_gradient_of_the_loss():
    fold = _Fold(trial(gather(KNOWN, NEW, untraited=NEW[:1]), LOOKS["both"]))
    point = np.random.default_rng(0).uniform(0.5, 1.5, len(fold.parts) + 1)
    slow = approx_fprime(point, lambda p: fold.loss(p[:-1], p[-1])[0], 1e-3)
    np.testing.assert_allclose(fold.loss(point[:-1], point[-1])[1], slow, atol=2e-3)


@pytest.mark.parametrize(
    ("known", "sizes"),
    [(5, []), (7, [4, 5, 5] * 2), (30, [20] * 3), (60, [40] * 2), (100, [68]), (1000, [800])],
)
def test_few_classes_get_more_folds(known, sizes):
    assert fold_sizes(known) == sizes


def test_folds_depend_on_names_alone_and_leave_each_class_out_once():
    folds = validation_folds(gather(KNOWN, NEW), 0)
    assert folds == validation_folds(gather(KNOWN[::-1], []), 0)
    assert Counter(name for fold in folds for name in fold) == Counter(KNOWN)
    assert validation_folds(ClassKnowledge.blank(KNOWN), 0) == []


@pytest.mark.parametrize(("known", "said"), [(4, "is not validated"), (7, "had 7")])
def test_too_few_classes_are_owned_up_to(known, said):
    assert said in tuned(gather(KNOWN[:known], NEW), LOOKS["both"]).model.tuning.caveat


def test_without_validation_new_classes_are_still_told_apart_and_answered():
    test = tuned(gather(KNOWN[:5], NEW[:2]), LOOKS["hierarchy"] @ np.eye(6, 12) + TRAITS)
    model = test.model
    weights = choose(model, NEW[:2], "direct:table").weights.toarray() > 0
    assert (weights[0] != weights[1]).any()

    methods = model.methods([*KNOWN[:5], *NEW[:2]])
    answers = methods["combined", "default"](model.reference).argmax(axis=1)
    kept = (answers == model.sample_labels)[model.sample_is_right]
    assert kept.mean() == pytest.approx(0.9, abs=0.02)
    assert np.mean(methods["combined", "default"](test.scores).argmax(axis=1) >= 5) > 0.5


def test_stored_tunings_of_each_version():
    tuning = Tuning(shares={"direct:esa/default": 1.0}, validated=40)
    assert Tuning.from_attrs(asdict(tuning)) == tuning
    first = Tuning.from_attrs({"neighbours": 10, "shares": [1, 2, 1, 1], "handicaps": {}})
    assert (first.shares["inner-nodes/product"], first.validated, first.caveat) == (2, None, None)
