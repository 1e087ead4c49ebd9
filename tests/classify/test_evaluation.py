import numpy as np
import pandas as pd
import pytest

import dkt
from dkt.classify import scoring
from dkt.classify.answers import ANSWER
from dkt.classify.evaluation import Metrics
from dkt.classify.predict import Evaluate
from tests.classify import zoo


def answers(guesses):
    found = np.zeros(guesses.shape, ANSWER)
    found["class"], found["probability"] = guesses, 0.75
    return found


@pytest.mark.parametrize("parts", [1, 3])
def test_metrics_of_a_case_worked_out_from_the_rules(parts):
    guesses = np.array([[0, 1, 2], [1, 0, -1], [0, 1, 2], [2, -1, -1], [1, -1, -1]])
    costs = np.array([[0, 1, 2], [1, 0, 2], [2, 2, 0]])
    truth, rows = np.array([0, 0, 0, 2, 2]), np.arange(5)
    metrics = Metrics("generalized", "m", "v", "abc", 2, costs, made_of=["m"])
    for part in np.array_split(rows, parts):
        metrics.add(part, truth[part], answers(guesses[part]))
    assert {name: value for name, value, _ in metrics.overall()} == pytest.approx(
        {
            "top1-error": 40,
            "top5-error": 20,
            "top1-hierarchical": 3 / 5,
            "top5-hierarchical": 2 / 5,
            "class-accuracy": (200 / 3 + 50) / 2,
            "calibration-error": 15,
            "seen-accuracy": 200 / 3,
            "unseen-accuracy": 50,
            "harmonic-mean": 400 / 7,
        }
    )


def test_results_depend_on_neither_chunks_nor_workers(zoo_model, tmp_path, monkeypatch, request):
    test = zoo.sample(10, 1)
    whole = dkt.evaluate_classifier(zoo_model, test, tmp_path / "a.csv")
    assert whole.groupby("setting")["n"].max().to_dict() == {
        "sharing": 120,
        "zero-shot": 40,
        "generalized": 160,
    }
    by_class = pd.read_csv(tmp_path / "a-by-class.csv").query("method == 'one-vs-all'")
    overall = whole.query("method == 'one-vs-all' and metric == 'top1-error'")["value"].item()
    assert by_class["top1-error"].mean() == pytest.approx(overall, abs=0.01)

    monkeypatch.setattr(scoring, "TASK_ROWS", 7)
    request.getfixturevalue("client")
    pd.testing.assert_frame_equal(
        dkt.evaluate_classifier(zoo_model, test, tmp_path / "a.csv"), whole
    )


def test_results_do_not_depend_on_the_order_of_classes(zoo_model):
    features, _ = zoo.sample(10, 1)
    answers = [
        zoo_model.with_new_classes(names).predict(features, method="inner-nodes", top=16)
        for names in (["a3", "b2"], ["b2", "a3"])
    ]
    pd.testing.assert_frame_equal(*answers)


def test_one_unseen_class_is_no_zero_shot_choice(zoo_model, tmp_path, caplog):
    test = zoo.sample(3, 1, ["a0", "a3"])
    results, *_, notes = Evaluate(zoo_model, test, tmp_path / "a.csv").run()
    assert set(results["setting"]) == {"sharing", "generalized"}
    assert "a3 is one" in caplog.text
    assert "no image to measure on of a1" in " ".join(notes)


def test_a_corrected_trait_changes_the_results(zoo_model, tmp_path):
    swapped = dkt.Knowledge(attributes=zoo.TRAITS.loc[["a3", "b2"]].set_axis(["b2", "a3"]))
    test = zoo.sample(10, 1, ["a3", "b2"])
    errors = [
        dkt.evaluate_classifier(zoo_model, test, tmp_path / "a.csv", knowledge=knowledge)
        .query("method == 'attributes:table' and metric == 'top1-error'")["value"]
        .item()
        for knowledge in (None, swapped)
    ]
    assert errors[0] == 100 - errors[1] < 50


def test_a_set_of_other_classes_is_refused(zoo_model, tmp_path):
    features, labels = zoo.sample(3, 1)
    with pytest.raises(dkt.InputError, match="not the model's"):
        dkt.evaluate_classifier(
            zoo_model, (features, np.char.add("zzq", labels)), tmp_path / "a.csv"
        )


@pytest.mark.parametrize("strangers", [["zzq"], ["zzq", "qqz"], ["zzq", "a3"]])
def test_a_class_that_nothing_is_known_of_counts_as_errors(zoo_model, tmp_path, strangers):
    features, labels = zoo.sample(10, 1, ["a0", "c0", "a3", "a3"][: 2 + len(strangers)])
    labels = [*labels[:20], *np.repeat(strangers, 10)]
    results, *_, notes = Evaluate(zoo_model, (features, labels), tmp_path / "a.csv").run()
    errors = results.query("setting == 'generalized' and metric == 'top1-error'")
    assert set(errors["n"]) == {len(labels)}
    assert errors["value"].min() >= round(1000 / len(labels), 3)
    assert any("zzq" in line and "count as errors" in line for line in notes)
    by_class = pd.read_csv(tmp_path / "a-by-class.csv")
    assert set(by_class.query("`class` == 'zzq'")["top5-error"]) == {100}


def test_a_second_spelling_of_a_class_is_not_dropped(zoo_model, tmp_path):
    features, _ = zoo.sample(5, 1, ["a0", "a0", "c0"])
    labels = np.repeat(["a0", "a0_", "c0"], 5)
    assert (
        dkt.evaluate_classifier(zoo_model, (features, labels), tmp_path / "a.csv")["n"].max() == 15
    )


def test_photos_that_trained_the_model_are_left_out_with_their_relatives(zoo_model, tmp_path):
    old, new = zoo.sample(60, 0), zoo.sample(5, 1, ["a0", "c0"])
    alone = dkt.evaluate_classifier(zoo_model, new, tmp_path / "a.csv")
    rows = np.vstack([new[0], old[0][:20], old[0][:3] + 1e-4])
    mixed = Evaluate(zoo_model, (rows, [*new[1], *["a0"] * 23]), tmp_path / "b.csv").run()
    pd.testing.assert_frame_equal(mixed.results, alone)
    assert "Left out 23 photos" in mixed.notes[-1]
    assert not any("could not be read" in note for note in mixed.notes)
    with pytest.raises(dkt.InputError, match="every labelled photo is one that trained"):
        dkt.evaluate_classifier(zoo_model, (old[0][:99], old[1][:99]), tmp_path / "c.csv")


def test_copies_of_the_test_photos_do_not_narrow_the_interval(zoo_model, tmp_path):
    rows, labels = zoo.sample(5, 1, ["a0", "a1", "a2", "c0"])
    rows = np.random.default_rng(0).normal(rows, 0.5)
    once, tenfold = (
        Evaluate(zoo_model, (rows.repeat(n, 0), labels.repeat(n)), tmp_path / f"{n}.csv")
        .run()
        .accuracy.iloc[0]
        for n in (1, 10)
    )
    assert (once["n"], tenfold["n"], tenfold["groups"]) == (20, 200, 20)
    assert tenfold[["low", "high"]].tolist() == pytest.approx(once[["low", "high"]].tolist())
