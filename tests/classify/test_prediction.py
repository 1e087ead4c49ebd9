import numpy as np
import pandas as pd
import pytest

import dkt
from tests.classify import zoo

KNOWN = sorted(set(zoo.CLASSES) - set(zoo.UNSEEN))


def accuracy(model, classes, **options):
    features, labels = zoo.sample(25, 1, classes)
    return np.mean(model.predict(features, **options)["class"] == labels)


def test_known_classes_are_the_answers_until_new_ones_are_added(zoo_model):
    assert accuracy(zoo_model, KNOWN) > 0.85
    assert accuracy(zoo_model, zoo.UNSEEN) == 0
    wider = zoo_model.with_new_classes(zoo.UNSEEN)
    assert accuracy(wider, zoo.UNSEEN, only_classes=zoo.UNSEEN) > 0.9
    assert min(accuracy(wider, zoo.UNSEEN), accuracy(wider, KNOWN)) > 0.25


def test_a_class_never_heard_of_needs_only_its_row_of_traits(zoo_model):
    rows = zoo.TRAITS.loc[["a3", "c1"]].set_axis(["yeti", "nessie"])
    model = zoo_model.with_new_classes(list(rows.index), dkt.Knowledge(attributes=rows))
    features, _ = zoo.sample(25, 1, ["a3", "c1"])
    named, twins = (
        model.predict(features, only_classes=names, method="attributes:table")
        for names in (["yeti", "nessie"], ["a3", "c1"])
    )
    assert named.replace({"yeti": "a3", "nessie": "c1"}).equals(twins)
    assert np.mean(named["class"] == np.repeat(["yeti", "nessie"], 25)) > 0.7


def test_a_class_never_heard_of_needs_only_its_parent(zoo_model):
    links = pd.DataFrame({"parent": ["family b"], "child": ["zzq"]})
    model = zoo_model.with_new_classes(["zzq"], dkt.Knowledge(hierarchy=links))
    drawn = model.explain("zzq").query("source == 'hierarchy'")
    assert drawn["item"].tolist() == ["b0", "b1", "b3", "family b", "left"]
    assert drawn["weight"].tolist() == pytest.approx([0.2] * 5)


def test_unknown_turns_away_the_stated_share_of_other_classes(zoo_model):
    listed, others = KNOWN[::2], KNOWN[1::2]
    strangers = zoo_model.predict(zoo.sample(50, 1, others)[0], only_classes=listed, unknown=0.8)
    assert np.mean(strangers["class"] == "unknown") == pytest.approx(0.8, abs=0.15)
    assert accuracy(zoo_model, listed, only_classes=listed, unknown=0.8) > 0.7


def test_a_set_gets_the_answers_that_arrays_get(zoo_model, tmp_path):
    features, _ = zoo.sample(2, 1)
    out = tmp_path / "answers.csv"
    dkt.predict_classes(zoo_model.path, features, out, new_classes=zoo.UNSEEN, top=2)
    expected = zoo_model.with_new_classes(zoo.UNSEEN).predict(features, top=2)
    pd.testing.assert_frame_equal(pd.read_csv(out), expected, check_dtype=False, atol=0.02)
    assert set(pd.read_csv(tmp_path / "answers-explained.csv")["class"]) == set(zoo.UNSEEN)


def test_a_table_of_the_users_is_not_overwritten(zoo_model, tmp_path):
    (out := tmp_path / "photos.csv").write_text("path,label\n")
    with pytest.raises(dkt.InputError, match="holds other data"):
        dkt.predict_classes(zoo_model, np.zeros((1, 20)), out)
    assert out.read_text() == "path,label\n"


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        (np.zeros((2, 3)), {}, "rows of 20 numbers"),
        (np.full(20, np.nan), {}, "NaN"),
        (np.zeros(20), {"method": "all-node"}, "These are: all-nodes"),
        (np.zeros(20), {"method": "attributes:image"}, "--captions"),
        (np.zeros(20), {"only_classes": ["e1"]}, "no such class"),
        (np.zeros(20), {"unknown": 80}, "between 0 and 1"),
    ],
)
def test_mistakes_are_named(zoo_model, inputs, options, message):
    with pytest.raises(dkt.InputError, match=message):
        zoo_model.predict(inputs, **options)
