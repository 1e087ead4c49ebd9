"""What dkt 0.1.0 stored still opens, and gives the answers that it gave then.

scripts/released_fixtures.py made the archives with that release. They are never made again: a
failure here is a fault in today's code. Their photos come from the samples in dkt/demo, under
those samples' licences.
"""

import functools
import json
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from matplotlib.figure import Figure
from PIL import Image

import dkt
from dkt.report.classify import write_report

FIXTURES = Path(__file__).parent / "fixtures"
MADE_IN = "/data/v1"
SCORE = 2e-3  # processors add in different orders, and features are then rounded to float16


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """The unpacked archives, with the runs' paths of photos pointed at their new place."""
    folder = tmp_path_factory.mktemp("released")
    for path in FIXTURES.glob("released/*.tar.xz"):
        with tarfile.open(path) as archive:
            archive.extractall(folder, filter="data")
    ranked = folder / "classify-run/run/tables/ranked.csv"
    ranked.write_text(ranked.read_text().replace(MADE_IN, str(folder)))
    for path in folder.glob("detect-run/run/detections/*/source"):
        sources = zarr.open_array(path, mode="r+")
        sources[:] = np.strings.replace(sources[:], MADE_IN, str(folder))
    return folder


def golden(home):
    return json.loads((home / "golden.json").read_text())


@functools.cache
def classifier(path, *new_classes):
    return dkt.load(path).with_new_classes(new_classes) if new_classes else dkt.load(path)


@pytest.mark.parametrize("name", ["default-classifier", "stacked-classifier", "classify-run"])
def test_a_classifier_gives_the_same_classes_and_scores(stored, name):
    home = stored / name
    for asked in golden(home):
        model = classifier(home / asked["model"], *asked["new_classes"])
        inputs = [home / each if isinstance(each, str) else each for each in asked["inputs"]]
        answers, expected = model.predict(inputs, **asked["options"]), asked["answers"]
        for column in "image", "rank", "class":
            assert answers[column].tolist() == expected[column], asked["options"]
        assert answers["score"].tolist() == pytest.approx(expected["score"], abs=SCORE)


def test_the_golden_scores_tell_stacking_from_one_vs_all(stored):
    plain, nodes, attributes = (
        np.array(asked["answers"]["score"]) for asked in golden(stored / "stacked-classifier")[:3]
    )
    for one, other in (plain, nodes), (plain, attributes), (nodes, attributes):
        assert np.abs(one - other).max() > 50 * SCORE


def test_a_stored_codebook_encodes_photos_into_a_store_that_its_model_takes(stored, tmp_path):
    home = stored / "default-classifier"
    asked = golden(home)[0]
    dkt.extract_features(home / "photos/coat", tmp_path / "coat.zarr", codebook=home / "model")
    answers = dkt.predict_classes(home / "model", tmp_path / "coat.zarr", tmp_path / "a.csv", top=3)
    assert asked["inputs"][0] == "photos/coat/20.png"
    assert answers["class"].tolist() == asked["answers"]["class"][:3]
    assert answers["score"].tolist() == pytest.approx(asked["answers"]["score"][:3], abs=SCORE)


@pytest.mark.parametrize(
    ("name", "kinds"), [("part-model", {"dpm"}), ("detect-run", {"template", "mixture"})]
)
def test_a_detector_finds_the_same_boxes_and_scores(stored, name, kinds):
    home = stored / name
    assert {dkt.load(home / asked["model"]).kind for asked in golden(home)} == kinds
    for asked in golden(home):
        frame = np.asarray(Image.open(home / asked["picture"]))
        boxes, scores = dkt.load(home / asked["model"]).detect(frame, **asked["options"])
        np.testing.assert_allclose(scores, asked["scores"], atol=SCORE, err_msg=str(asked))
        np.testing.assert_allclose(boxes, asked["boxes"], atol=0.01, err_msg=str(asked))


@pytest.mark.parametrize(
    ("model", "settings"),
    [("all-classes", ["sharing"]), ("zero-shot", ["zero-shot", "generalized"])],
)
def test_a_runs_models_and_features_give_its_errors_again(stored, tmp_path, model, settings):
    run, keys = stored / "classify-run/run", ["setting", "method", "variant", "metric"]
    again = dkt.evaluate_classifier(
        run / "models" / model, run / "features/test.zarr", tmp_path / "results.csv"
    )
    expected = pd.read_csv(run / "results.csv").set_index(keys)["value"].loc[settings]
    values = again.set_index(keys)["value"].loc[expected.index]
    assert values.tolist() == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.mark.parametrize("method", ["mentor", "baseline", "self-trained", "apprentice"])
def test_a_runs_detections_give_its_average_precision_again(stored, method):
    run, keys = stored / "detect-run/run", ["class", "metric"]
    again = dkt.evaluate_detections(
        run / f"detections/{method}.zarr", run / "detections/truth.zarr"
    )
    results = pd.read_csv(run / "results.csv").query("method == @method and variant == 'default'")
    expected = results.query("metric != 'agreement50'").set_index(keys)["value"]
    assert len(expected) == 10
    values = again.set_index(keys)["value"].loc[expected.index]
    assert values.tolist() == pytest.approx(expected.tolist(), abs=1e-3)


def test_every_detector_of_a_run_loads(stored):
    paths = list(stored.glob("detect-run/run/models/*/*"))
    assert len(paths) == 10
    assert [dkt.load(path).label for path in paths] == [path.name for path in paths]


@pytest.mark.parametrize(
    ("job", "figure", "drawn"),
    [
        ("classify", "learning_curves", "lines"),
        ("classify", "class_accuracy", "patches"),
        ("classify", "top_images", "images"),
        ("detect", "precision_recall", "lines"),
        ("detect", "boxes_added", "lines"),
        ("detect", "overlaps", "lines"),
        ("detect", "templates", "images"),
        ("detect", "mined_boxes", "images"),
        ("detect", "before_after", "images"),
    ],
)
def test_every_figure_of_a_run_draws(stored, job, figure, drawn):
    ax = getattr(dkt, f"plot_{figure}")(stored / f"{job}-run/run", ax=Figure().subplots())
    ax.figure.draw_without_rendering()
    assert any(getattr(each, drawn) for each in [ax, *ax.child_axes])


def test_a_classification_run_gives_its_report_again(stored, browser):
    run = stored / "classify-run/run"
    browser.view(390)
    browser.open_report(write_report(run).parent)
    error = pd.read_csv(run / "results.csv").query("metric == 'top1-error'")["value"].iloc[0]
    assert f"right on {100 - error:.1f}%" in browser.texts(".headline")[0]
    assert browser.texts(".photos figcaption")
    assert not browser.texts(".right, .wrong")  # it kept no answers to mark them by


FEATURES = "features(row,feature) name(row) label(row) good(row) digest(row) class(class)"
CLASSIFIER = (
    "weights(column,feature) bias(column,block) target(class,column) "
    "validation_error(epoch,estimate) kind(column) name(column)"
)
TRANSFER = (
    "mean(column) deviation(column) slope(column) intercept(column) sample(row,column,block) "
    "sample_label(row)"
)
DETECTOR = (
    "root(component,row,column,channel) root_shape(component,axis) inset(component,axis) "
    "bias(component) fine_bias(component) parts(component,part,part_row,part_column,channel) "
    "anchors(component,part,axis) deformations(component,part,axis,term)"
)
DETECTIONS = (
    "source(picture) name(picture) frame(picture) seconds(picture) box_picture(box) "
    "box_class(box) corners(box,corner) score(box) ignore(box) threshold(class)"
)


def assert_holds(path, variables, attributes=""):
    """Check that xarray reads a group whole, and finds the documented names and dimensions."""
    group = xr.open_zarr(path, consolidated=False, chunks=None).load()
    found = {f"{name}({','.join(each.dims)})" for name, each in group.variables.items()}
    assert set(variables.split()) <= found
    assert set(attributes.split()) <= set(group.attrs)


def assert_is_classifier(path):
    assert_holds(path, CLASSIFIER, "training")
    assert_holds(path / "transfer", TRANSFER, "tuning")
    for group in "encoder", "knowledge":
        assert_holds(path / group, "")


def test_xarray_finds_the_documented_variables_in_what_was_stored(stored):
    for path in FIXTURES / "features-v1.zarr", stored / "classify-run/run/features/test.zarr":
        assert_holds(path, FEATURES, "blocks fingerprint")
    for path in FIXTURES / "classifier-v1.zarr", stored / "stacked-classifier/model":
        assert_is_classifier(path)
        assert_holds(path / "transfer/stacking-nodes", "weights(class,input) offset(class)")
    for path in FIXTURES / "detector-v1.zarr", stored / "part-model/model":
        assert_holds(path, DETECTOR, "label kind threshold finest_level training")
    for path in FIXTURES / "detections-v1.zarr", stored / "detect-run/run/detections/added.zarr":
        assert_holds(path, DETECTIONS)


def test_xarray_finds_them_in_what_is_stored_today(stored, tmp_path):
    rows, labels = np.random.default_rng(0).normal(size=(60, 4)), np.repeat(list("abc"), 20)
    features = dkt.extract_features((rows, labels), tmp_path / "features")
    assert_holds(features.path, FEATURES, "blocks fingerprint")

    links = pd.DataFrame({"parent": ["root", "root", "ab", "ab"], "child": ["ab", "c", "a", "b"]})
    knowledge = dkt.Knowledge(hierarchy=links, wordnet=FIXTURES / "wordnet")
    fixed = {"regularization": 0.01, "step": 0.1, "balance": 2, "joined": True, "fast": False}
    training = dkt.Training(epochs=1, **fixed)
    dkt.train_classifier(features, tmp_path / "classifier", knowledge=knowledge, training=training)
    assert_is_classifier(tmp_path / "classifier")

    detector = dkt.load(stored / "detect-run/run/models/apprentice/ring")
    detector.save(tmp_path / "detector")
    assert_holds(tmp_path / "detector", DETECTOR, "label kind threshold finest_level training")
    dkt.predict_boxes(detector, stored / "detect-run/test/0.jpg", tmp_path / "found")
    assert_holds(tmp_path / "found", DETECTIONS)
