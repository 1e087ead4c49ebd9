import json
import re
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pandas as pd
import pytest

from dkt.core.errors import InputError
from dkt.detect.evaluation import evaluate_detections
from dkt.detect.hog import trainer
from dkt.detect.mentors.detectors import trained_source
from dkt.detect.mentors.python import PythonMentor
from dkt.detect.model import load_detector
from dkt.detect.options import DetectOptions
from dkt.detect.predict import predict_boxes
from dkt.detect.study import Study, run_detect_study
from dkt.detect.train import train_detectors
from dkt.io.annotations.box_set import concatenate
from dkt.runtime.checkpoint import read_part
from dkt.store.detections import read_detections
from tests.detect.signs import find_named, find_plates, signs_in, write_clip


def table(run, name):
    return pd.read_csv(run / "tables" / f"{name}.csv")


def test_a_study_with_labels_holds_some_out_and_resumes_without_training(tmp_path, monkeypatch):
    labelled, run = signs_in(tmp_path / "labelled", 10, 1), tmp_path / "run"
    signs_in(tmp_path / "pool", 8, 2)
    pool = [tmp_path / "pool", tmp_path / "labelled"]
    options = {"classes": "all", "labelled": labelled, "mentors": find_plates, "curve_points": 1}
    results = run_detect_study(pool, run, **options)

    ap = results.query("metric == 'ap50'").set_index("method")
    assert list(ap.index) == ["mentor", "baseline", "self-trained", "apprentice"]
    assert (set(ap["split"]), set(ap["n"]), set(ap["value"])) == ({"holdout"}, {2}, {100})
    summary = table(run, "summary").iloc[0]
    assert summary[["labelled", "added", "threshold", "precision"]].tolist() == [8, 7, 0.5, 100]
    assert "8 boxes, 1 repeat" in table(run, "conditions")["finding"][2]
    added = read_detections(run / "detections/added.zarr")
    assert all("/pool/" in picture.source for picture in added.pictures)
    assert table(run, "boxes_added").query("metric == 'ap50'")["added"].tolist() == [0, 3, 7]
    assert table(run, "conditions")["verdict"].tolist()[:2] == ["unclear", "unclear"]
    assert load_detector(run / "models/apprentice/sign").training["boxes_given"] == 15
    assert json.loads((run / "settings.json").read_text())["settings"]["classes"] == ["sign"]

    monkeypatch.setattr("dkt.detect.hog.trainer._advance", None)
    monkeypatch.setattr("dkt.report.detect.write_report", lambda run: None)
    pd.testing.assert_frame_equal(run_detect_study(pool, run, **options), results)
    assert not (run / "work/replaced").exists()


def test_without_labels_agreement_is_measured_on_the_end_of_the_clip(tmp_path, caplog):
    caplog.set_level("INFO")
    clip, run = write_clip(tmp_path / "clip.mp4", 20), tmp_path / "run"
    results = run_detect_study(
        clip, run, classes="sign", mentors=find_plates, kind=["template", "mixture"], curve_points=0
    )
    assert results.drop(columns=["value", "related"]).to_numpy().tolist() == [
        ["sign", "apprentice", variant, "holdout", "agreement50", 4, 1]
        for variant in ("default", "mixture")
    ]
    assert results["value"].min() > 80
    truth, added = (read_detections(run / f"detections/{name}.zarr") for name in ("truth", "added"))
    assert [picture.frame for picture in truth.pictures] == [16, 17, 18, 19]
    assert max(picture.frame for picture in added.pictures) == 14
    assert "Left out 1 of the pool" in (run / "report.html").read_text()
    assert load_detector(run / "models/apprentice-mixture/sign").kind == "mixture"
    assert "added from a score of 0.50" in caplog.text


def test_the_default_mentor_is_a_part_model_trained_on_the_labels(tmp_path, monkeypatch):
    monkeypatch.setattr("dkt.report.detect.write_report", lambda run: None)
    signs_in(tmp_path / "pool", 4, 2)
    results = run_detect_study(
        tmp_path / "pool",
        tmp_path / "run",
        classes="sign",
        labelled=signs_in(tmp_path / "labelled", 6, 1),
        test=signs_in(tmp_path / "test", 3, 3),
        curve_points=0,
        self_training=False,
    )
    assert load_detector(tmp_path / "run/models/mentor/sign").kind == "dpm"
    assert results.query("metric == 'ap50' and method == 'mentor'")["value"].item() > 60
    assert table(tmp_path / "run", "summary")["added"].item() >= 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": "sing"}, "The classes are: sign"),
        ({"labelled": None}, "Give --labelled or --mentor"),
        ({"labelled": None, "classes": "all"}, "there are no labels"),
        ({"preset": "papre"}, "Choose from default, paper"),
        ({"queries": ["car"]}, "list of URLs"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(tmp_path, options, message):
    options = {"classes": "sign", "labelled": signs_in(tmp_path / "signs", 2, 0)} | options
    with pytest.raises(InputError, match=message):
        run_detect_study(tmp_path / "signs", tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


QUICK = {"curve_points": 0, "self_training": False}


@pytest.fixture
def no_report(monkeypatch):
    monkeypatch.setattr("dkt.report.detect.write_report", lambda run: None)


def test_a_run_gives_what_its_steps_give(tmp_path, no_report):
    labelled, test = signs_in(tmp_path / "labelled", 6, 1), signs_in(tmp_path / "test", 3, 3)
    signs_in(pool := tmp_path / "pool", 5, 2)
    train_detectors("sign", mentor := tmp_path / "mentor", labelled=signs_in(tmp_path / "m", 5, 4))
    both, run = {"labelled": labelled, "min_size": 50}, tmp_path / "run"
    results = run_detect_study(
        pool, run, classes="sign", mentors=mentor, test=test, **both, **QUICK
    )

    predict_boxes(mentor, pool, tmp_path / "found", fast=True, min_size=50)
    model = train_detectors("sign", tmp_path / "model", extend=tmp_path / "found", **both)["sign"]
    assert model.training["boxes_given"] > 6
    assert model.fingerprint == load_detector(run / "models/apprentice").fingerprint
    found = predict_boxes(model, tmp_path / "test", tmp_path / "tested", min_size=50)
    own = results.query("method == 'apprentice' and metric != 'agreement50'")
    assert evaluate_detections(found, test)["value"].tolist() == own["value"].tolist()


def test_a_rerun_with_fewer_classes_leaves_nothing_of_the_others(tmp_path, no_report):
    signs, run = signs_in(tmp_path / "signs", 5, 1), tmp_path / "run"
    labelled = concatenate([signs, replace(signs, boxes=signs.boxes.assign(label="plate"))])
    options = {"labelled": labelled, "mentors": {"sign": find_plates}, **QUICK}
    signs_in(pool := tmp_path / "pool", 2, 2)
    two = options | {"mentors": [find_named, "sign=tests.detect.signs:find_plates"]}
    run_detect_study(pool, run, classes="all", **two)
    assert load_detector(run / "models/apprentice").labels == ("plate", "sign")
    copy = shutil.copytree(run / "models/apprentice", tmp_path / "copy")
    shutil.rmtree(copy / "plate")
    with pytest.raises(InputError, match="damaged"):
        load_detector(copy)
    run_detect_study(pool, run, classes="sign", **options)
    assert load_detector(run / "models/apprentice").labels == ("sign",)
    assert load_detector(run / "work/replaced/1/models/apprentice").labels == ("plate", "sign")
    assert not any(str(tmp_path) in f.read_text() for f in run.glob("models/**/zarr.json"))
    with pytest.raises(InputError, match="holds the input"):
        run_detect_study(pool, run, classes="sign", mentors=run / "models/baseline")


def test_an_uncorrected_export_is_not_taken_for_labels(tmp_path):
    signs_in(pool := tmp_path / "pool", 2, 2)
    predict_boxes(
        find_plates, pool, review := tmp_path / "review", classes="sign", out_format="voc"
    )
    with pytest.raises(InputError, match="nothing has been corrected"):
        run_detect_study(pool, tmp_path / "run", classes="sign", labelled=review)


def test_only_the_corrected_pictures_of_an_export_are_a_studys_labels(tmp_path):
    signs_in(pool := tmp_path / "pool", 3, 2)
    predict_boxes(find_plates, pool, out := tmp_path / "out", classes="sign", out_format="voc")
    file = out / "Annotations/001.xml"
    file.write_text(re.sub(r"<xmin>[\d.]+", "<xmin>1", file.read_text()))
    given = {"classes": "sign", "mentors": find_plates, "test": out}
    study = Study(pool, tmp_path / "run", DetectOptions(), **given)
    assert [picture.stem for picture in study.test.pictures] == ["001"]


def test_a_mentor_that_learnt_from_the_held_out_pictures_gets_no_ap(tmp_path, caplog):
    labelled, run = signs_in(tmp_path / "labelled", 5, 1), tmp_path / "run"
    signs_in(pool := tmp_path / "pool", 2, 2)
    mentor = train_detectors("sign", tmp_path / "mentor", labelled=labelled)["sign"]
    source = trained_source(mentor)
    assert source.trained_on(labelled.take(range(4)))
    assert not source.has_learnt(signs_in(tmp_path / "as many", 5, 3))

    given = {"classes": "sign", "labelled": labelled, "mentors": mentor}
    results = run_detect_study(pool, run, **given, threshold=0, min_size=60, **QUICK)
    assert set(results["method"]) == {"baseline", "apprentice"}
    assert "learnt from test pictures" in caplog.text
    for threshold, is_done in (0, True), (0.1, False):
        options = DetectOptions(threshold=threshold, min_size=60, **QUICK)
        counts = [plan.count for plan in Study(pool, run, options, **given).plan(None)]
        assert any(counts) != is_done


def test_a_budget_bounds_all_that_the_mentor_sees_of_the_pool(tmp_path, no_report, caplog):
    caplog.set_level("INFO")
    clip, run = write_clip(tmp_path / "clip.mp4", 40), tmp_path / "run"
    given = {"classes": "sign", "mentors": find_plates}
    study = Study(clip, run, DetectOptions(mentor_images=10, **QUICK), **given)
    planned = [(plan.name, plan.count) for plan in study.plan(None)]
    assert planned == [("predict pool, 8 of 32 by --mentor-images", 8), ("test mentors", 2)]
    study.run()
    parts = (run / "work/predictions").glob("*/*.part")
    seen = [part.arrays for part in map(read_part, parts)]
    assert sum(len(part["key"]) for part in seen if "" in part["label"]) == 10
    assert [p.frame for p in read_detections(run / "detections/truth.zarr").pictures] == [34, 38]
    assert "and 2 of the 8 held out" in caplog.text
    assert not any(plan.count for plan in study.plan(None))


@pytest.mark.parametrize(
    ("is_network", "options", "budget"),
    [
        (True, {}, 1500),
        (True, {"preset": "paper"}, "all"),
        (True, {"mentor_images": "all"}, "all"),
        (False, {}, "all"),
    ],
)
def test_only_a_network_has_a_budget_by_default(tmp_path, monkeypatch, is_network, options, budget):
    if is_network:
        monkeypatch.setattr("dkt.detect.study.NetworkMentor", PythonMentor)
    signs_in(pool := tmp_path / "pool", 2, 0)
    given = {"classes": "sign", "mentors": find_plates}
    study = Study(pool, tmp_path / "run", DetectOptions(**options), **given)
    assert study.settings["mentor images"] == budget


@pytest.fixture
def trainings(monkeypatch):
    """Puts a template in a network's place, and lists the kind and the boxes of each training."""
    calls = []

    def plan(examples, kind, **settings):
        calls.append((kind, (~examples["sign"].boxes["ignore"]).sum()))
        return []

    def fit(examples, kind, *, folder, seed, **settings):
        plan(examples, kind)
        return trainer.fit(examples, "template", folder=folder, seed=seed)

    stand_in = SimpleNamespace(plan=plan, fit=fit)
    monkeypatch.setattr("dkt.detect.apprenticeship.trainer_of", lambda kind: stand_in)
    monkeypatch.setattr(trainer.HogDetector, "kind", "neural")
    return calls


def test_a_network_is_taught_by_its_baseline_and_has_no_rivals(tmp_path, no_report, trainings):
    signs_in(pool := tmp_path / "pool", 3, 2)
    sets = {"labelled": signs_in(tmp_path / "a", 5, 1), "test": signs_in(tmp_path / "b", 2, 3)}
    results = run_detect_study(pool, run := tmp_path / "run", classes="sign", kind="neural", **sets)
    added = table(run, "summary")["added"].item()
    assert added > 0
    assert set(trainings) == {("neural", 5), ("neural", 8), ("neural", 5 + added)}
    assert set(results["method"]) == {"mentor", "baseline", "apprentice"}
    assert load_detector(run / "models/mentor").training["boxes_given"] == 5


def test_a_network_is_planned_without_labels_on_what_the_mentor_will_see(tmp_path, trainings):
    clip, options = (
        write_clip(tmp_path / "clip.mp4", 20),
        DetectOptions.of("neural", mentor_images=10),
    )
    Study(clip, tmp_path / "run", options, classes="sign", mentors=find_plates).plan(None)
    assert trainings == [("neural", 8)]
