import json

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from markupsafe import escape

import dkt
from dkt.classify import study as study_module
from dkt.cli.classify import print_study
from tests.classify import zoo


def study(source, out, **options):
    options = {"knowledge": zoo.KNOWLEDGE, "training": zoo.QUICK} | options
    return dkt.run_classify_study(source, out, **options)


def test_a_study_measures_every_method_in_every_setting(tmp_path):
    results = study(zoo.sample(60, 0), tmp_path, test=zoo.sample(20, 1), withhold=zoo.UNSEEN)
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "results.csv"), results)
    assert list(results) == ["setting", "method", "variant", "split", "metric", "value", "n"]
    errors = results.query("metric == 'top1-error' and variant == 'default'")
    errors = errors.set_index(["setting", "method"])["value"]
    shared = {"leaf-nodes", "inner-nodes", "all-nodes", "attributes:table", "attributes:all"}
    shared |= {"default"}
    assert set(errors["sharing"].index) == shared | {
        *("head", "one-vs-all", "cost-sensitive", "stacking-nodes", "stacking-attributes")
    }
    assert set(errors["zero-shot"].index) == shared | {
        *("direct:table", "direct:all", "regression:table", "combined")
    }
    assert errors["sharing", "one-vs-all"] < 20
    assert errors["zero-shot", "combined"] < 10
    assert dkt.load(tmp_path / "models/all-classes").classes == tuple(zoo.CLASSES)
    assert (
        json.loads((tmp_path / "settings.json").read_text())["settings"]["withheld"] == zoo.UNSEEN
    )
    assert (tmp_path / "report.html").exists()


@pytest.mark.parametrize("images", [False, True])
def test_no_unseen_or_test_image_reaches_the_zero_shot_model(tmp_path, images):
    def zero_shot_model(name, seed):
        features, labels = zoo.sample(12, 0)
        unseen = np.isin(labels, zoo.UNSEEN)
        features[unseen] = (1 + seed) * zoo.sample(12, seed)[0][unseen]
        train, test = (features, labels), zoo.sample(2, seed)
        options = {"withhold": zoo.UNSEEN, "training": None}
        if images:
            train = zoo.save_as_images(tmp_path / name / "train", *train)
            test = zoo.save_as_images(tmp_path / name / "test", *test)
            options["kind"] = "bow"
        study(train, tmp_path / name / "run", test=test, **options)
        path = tmp_path / name / "run/models/zero-shot"
        groups = xr.open_groups(path, engine="zarr", consolidated=False)
        del groups["/"].attrs["fingerprint"]  # of the whole training store
        return groups

    first, second = zero_shot_model("first", 1), zero_shot_model("second", 2)
    assert {"/", "/encoder", "/transfer", "/knowledge"} <= first.keys() == second.keys()
    for name, group in first.items():
        xr.testing.assert_identical(group, second[name])


@pytest.mark.parametrize("stored", [False, True])
def test_without_a_test_set_a_fifth_is_held_out(tmp_path, caplog, stored):
    source = zoo.sample(20, 0)
    source = dkt.extract_features(source, tmp_path / "store") if stored else source
    with caplog.at_level("INFO"):
        results = study(source, tmp_path / "run", transfer=False)
    assert set(zip(results["split"], results["n"], strict=True)) == {("holdout", 64)}
    assert "no --test" in caplog.text
    place = "run/work/{}-part.zarr" if stored else "run/features/{}.zarr"
    train, test = (
        xr.open_zarr(tmp_path / place.format(n), consolidated=False) for n in ("train", "test")
    )
    assert len({*train["name"].values, *test["name"].values}) == 320 == len(train.row) + 64


def test_known_classes_stand_in_for_new_ones(tmp_path):
    known = [name for name in zoo.CLASSES if name not in ("a3", "b2")]
    results = study(zoo.sample(20, 0, known), tmp_path, new_classes=["a3", "b2"])
    assert set(results.query("setting == 'zero-shot'")["n"]) == {8}
    assert {"a3", "b2"} <= set(pd.read_csv(tmp_path / "tables/knowledge.csv")["class"])


def test_new_classes_with_test_images_need_no_stand_ins(tmp_path):
    known = [name for name in zoo.CLASSES if name not in ("a3", "b2")]
    test = zoo.sample(7, 1, ["a3", "b2"])
    results = study(zoo.sample(10, 0, known), tmp_path, test=test, new_classes=["a3", "b2"])
    assert set(zip(results["setting"], results["n"], strict=True)) == {("zero-shot", 14)}
    assert [path.name for path in (tmp_path / "models").iterdir()] == ["all-classes"]
    assert "stacking-nodes" in set(pd.read_csv(tmp_path / "tables/skipped.csv")["method"])


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "results.csv").write_text("mine")
    with pytest.raises(dkt.InputError, match="not a run"):
        study(zoo.sample(5, 0), tmp_path)
    assert (tmp_path / "results.csv").read_text() == "mine"


def test_a_run_gives_what_its_steps_give(tmp_path):
    train, test = zoo.sample(30, 0), zoo.sample(5, 1)
    run = study(train, tmp_path / "run", test=test, withhold=zoo.UNSEEN, seed=3)

    store = dkt.extract_features(train, tmp_path / "store", withhold=zoo.UNSEEN, seed=3)
    options = {"knowledge": zoo.KNOWLEDGE, "training": zoo.QUICK, "seed": 3}
    tables = []
    for name, withhold in ("all-classes", None), ("zero-shot", zoo.UNSEEN):
        model = dkt.train_classifier(store, tmp_path / name, withhold=withhold, **options)
        results = dkt.evaluate_classifier(model, test, tmp_path / f"{name}.csv")
        tables.append(results[(results["setting"] == "sharing") == (withhold is None)])
        assert (
            dkt.load(tmp_path / "run/models" / name).predict(test[0]).equals(model.predict(test[0]))
        )
    pd.testing.assert_frame_equal(pd.concat(tables, ignore_index=True), run)


@pytest.mark.parametrize("also", [[], ["c1"]])
def test_withheld_classes_may_be_in_the_test_set_alone(tmp_path, also):
    known = [name for name in zoo.CLASSES if name not in ("a3", "b2")]
    results = study(
        zoo.sample(10, 0, known), tmp_path, test=zoo.sample(4, 1), withhold=["A3", "b2", *also]
    )
    assert set(results.query("setting == 'zero-shot'")["n"]) == {4 * (2 + len(also))}
    assert results.query("setting == 'generalized'")["n"].max() == 64
    with pytest.raises(dkt.InputError, match="names b9, but there is no such class"):
        study(zoo.sample(10, 0, known), tmp_path, test=zoo.sample(4, 1), withhold=["a3", "b9"])


def test_a_rerun_replaces_the_whole_run_or_none_of_it(tmp_path, monkeypatch):
    def contents():
        files = (file for file in tmp_path.rglob("*") if file.is_file())
        names = (file.relative_to(tmp_path) for file in files)
        return {
            n: (tmp_path / n).read_bytes() for n in names if n.parts[0] not in ("work", "features")
        }

    rows = zoo.sample(10, 0, zoo.CLASSES[::3])
    study(rows, tmp_path, withhold=2, val=zoo.sample(2, 1, zoo.CLASSES[::3]))
    before = contents()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(study_module, "write_report", lambda run: 1 / 0)
        study(rows, tmp_path, seed=1)
    assert contents() == before

    results = study(rows, tmp_path, seed=1)
    assert set(results["setting"]) == {"sharing"}
    assert [path.name for path in tmp_path.glob("models/*")] == ["all-classes"]
    assert dkt.load(tmp_path / "models/all-classes").training.seed == 1
    assert not (tmp_path / "features/val.zarr").exists()
    assert not (tmp_path / "tables/ranked.csv").exists()
    assert len(dkt.load(tmp_path / "work/zero-shot/replaced/1/zero-shot").classes) == 4


def test_a_corrected_table_of_senses_is_kept_and_edited_results_are_not_replaced(tmp_path):
    rows = zoo.sample(10, 0, ["a0", "b0"])
    study(rows, tmp_path)
    (tmp_path / "senses.csv").write_text(corrected := "class,sense\na0,dog.n.01\n")
    study(rows, tmp_path, seed=1)
    assert (tmp_path / "senses.csv").read_text() == corrected

    (tmp_path / "results.csv").write_text("my notes")
    with pytest.raises(dkt.InputError, match=r"results\.csv.*--overwrite"):
        study(rows, tmp_path)
    assert (tmp_path / "results.csv").read_text() == "my notes"


def test_the_verdict_says_when_zero_shot_could_not_be_validated(tmp_path, capsys):
    study(zoo.sample(10, 0, ["a0", "a1", "c0", "c1"]), tmp_path, withhold=["a1", "c1"])
    caveat = dkt.load(tmp_path / "models/zero-shot").method_set.tuning.caveat
    print_study(tmp_path, tables=True)
    printed, page = capsys.readouterr().out, (tmp_path / "report.html").read_text()
    assert printed.index(caveat) < printed.index("Next: ") < printed.index("top 1")
    assert page.index(str(escape(caveat))) < page.index("<table")


def test_two_models_tell_of_their_knowledge_once(tmp_path, caplog):
    names = dict(zip(zoo.CLASSES, ["coat", "boot", "bag", "dress"], strict=False))
    rows, labels = zoo.sample(5, 0, list(names))
    knowledge = dkt.Knowledge(senses={"bag": "bag.n.04"}, wordnet=zoo.WORDNET)
    with caplog.at_level("INFO"):
        study((rows, list(map(names.get, labels))), tmp_path, withhold=2, knowledge=knowledge)
    assert caplog.text.count("these WordNet senses") == caplog.text.count("as senses") == 1


def test_neither_model_nor_report_holds_the_folder_of_an_input(photos, tmp_path):
    zoo.TRAITS.to_csv(traits := tmp_path / "traits.csv")
    knowledge = dkt.Knowledge(attributes=traits, wordnet=zoo.WORDNET)
    study(photos, tmp_path / "run", knowledge=knowledge, kind="bow")
    groups = xr.open_groups(tmp_path / "run/models/all-classes", engine="zarr", consolidated=False)
    model = str([group.to_dict() for group in groups.values()])
    assert str(tmp_path.parent) not in model + (tmp_path / "run/report.html").read_text()
