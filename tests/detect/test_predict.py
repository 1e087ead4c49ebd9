import json
from dataclasses import replace

import pandas as pd
import pytest
import zarr

from dkt.core.errors import InputError
from dkt.detect.evaluation import evaluate_detections
from dkt.detect.hog.detector import HogDetector
from dkt.detect.mentors.stored import read_boxes
from dkt.detect.predict import predict_boxes
from dkt.io.annotations.formats import write_boxes
from dkt.io.pictures import list_pictures
from tests.detect.pictures import random_component
from tests.detect.signs import box_set, find_named, find_plates, signs_in, write_clip

NAMED = {"classes": "sign", "rename": {"plate": "sign", "corner": "sign"}}


def ap(results):
    return results.set_index("metric")["value"]["ap50"]


@pytest.mark.parametrize(
    ("name", "out_format", "boxes"),
    [("a", None, 6), ("a.json", None, 6), ("a.csv", None, 3), ("a", "voc", 3), ("a", "yolo", 3)],
)
def test_what_predict_writes_evaluates_alike(tmp_path, name, out_format, boxes):
    truth = signs_in(tmp_path / "signs", 3, 0)
    predict_boxes(find_named, tmp_path / "signs", tmp_path / name, out_format=out_format, **NAMED)
    assert len(read_boxes(tmp_path / name).boxes) == boxes
    results = evaluate_detections(tmp_path / name, truth, tmp_path / "results.csv")
    assert results.iloc[0].tolist() == ["sign", "detections", "default", "test", "ap50", 100, 3]
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "results.csv"), results)


def test_a_clip_is_drawn_and_its_mot_file_evaluates_on_a_range(tmp_path, caplog):
    clip = write_clip(tmp_path / "clip.mp4", 6)
    options = {"classes": "sign", "threshold": 0.5, "draw": tmp_path / "out.mp4"}
    predict_boxes(find_plates, clip, tmp_path / "gt.txt", **options)
    assert len(list_pictures(tmp_path / "out.mp4")) == 6
    predict_boxes(find_plates, clip, tmp_path / "found", classes="sign", frames=slice(0, 3))
    assert read_boxes(tmp_path / "found").thresholds == {"sign": 0.5}
    assert ap(evaluate_detections(tmp_path / "found", tmp_path / "gt.txt", frames=slice(3))) == 100
    half = evaluate_detections(tmp_path / "found", clip, labels=tmp_path / "gt.txt")
    assert (ap(half), half["n"][0]) == (100, 3)
    assert "Left out 3 pictures" in caplog.text


def test_evaluating_other_pictures_or_classes_is_refused(tmp_path):
    truth = signs_in(tmp_path / "signs", 2, 0)
    with pytest.raises(InputError, match="on other pictures"):
        evaluate_detections(truth.take([0]), truth.take([1]))
    plates = replace(truth, boxes=truth.boxes.assign(label="plate"))
    with pytest.raises(InputError, match="--rename"):
        evaluate_detections(plates, truth)
    assert ap(evaluate_detections(plates, truth, rename={"Plate": "sign"})) == 100


@pytest.mark.parametrize("out", ["mine", "mine/signs"])
def test_an_output_never_replaces_an_input(tmp_path, out):
    signs, out = tmp_path / "mine/signs", tmp_path / out
    truth = signs_in(signs, 1, 0)
    for options in {"out": out}, {"out": out, "out_format": "yolo"}, {"draw": out}:
        with pytest.raises(InputError, match="holds the input"):
            predict_boxes(find_plates, signs, **{"out": tmp_path / "a"} | options, overwrite=True)
    with pytest.raises(InputError, match="holds the input"):
        evaluate_detections(truth, signs, out, overwrite=True)


def test_evaluating_another_clip_is_refused(tmp_path):
    clips = write_clip(tmp_path / "mon.mp4", 2), write_clip(tmp_path / "fri.mp4", 3)
    with pytest.raises(InputError, match="on other pictures"):
        evaluate_detections(*(box_set(list_pictures(c), [(0, 0, 0, 9, 9, 1)]) for c in clips))


def test_low_scores_reach_a_table_only_when_asked_for(tmp_path):
    signs_in(tmp_path / "signs", 2, 0)
    for options, scores in [
        ({}, {0.9}),
        ({"low_scores": True}, {0.1, 0.9}),
        ({"threshold": 0.05}, {0.1, 0.9}),
    ]:
        predict_boxes(find_named, tmp_path / "signs", tmp_path / "a.csv", **NAMED, **options)
        assert set(pd.read_csv(tmp_path / "a.csv")["score"]) == scores


def test_megadetectors_output_is_a_mentor_at_its_own_threshold(tmp_path):
    signs_in(tmp_path / "survey/camera", 2, 0)
    boxes = [{"category": "1", "conf": p, "bbox": [0, 0, 0.5, 0.5]} for p in (0.3, 0.1)]
    output = {
        "images": [{"file": f"camera/00{n}.png", "detections": boxes[n:]} for n in range(2)],
        "detection_categories": {"1": "animal", "2": "person"},
        "info": {"detector_metadata": {"typical_detection_threshold": 0.2}},
    }
    (tmp_path / "results").mkdir()
    (file := tmp_path / "results/md.json").write_text(json.dumps(output))
    found = predict_boxes(file, tmp_path / "survey", tmp_path / "a.csv", classes="animal")
    assert (len(found.pictures), found.boxes["score"].tolist()) == (2, [0.3])


def test_a_drawing_takes_the_place_of_no_clip_in_the_pool_and_of_no_export(tmp_path):
    signs_in(pool := tmp_path / "pool", 1, 0)
    clip, out = write_clip(pool / "clip.mp4", 2), tmp_path / "out"
    with pytest.raises(InputError, match="holds the input"):
        predict_boxes(find_plates, pool, out, draw=clip, overwrite=True)
    with pytest.raises(InputError, match="--draw and --out"):
        predict_boxes(find_plates, pool, out, out_format="voc", draw=out)
    for _ in range(2):
        predict_boxes(find_plates, pool, out, draw=pool / "drawn", overwrite=True)


def test_a_users_zarr_group_does_not_make_labels_a_damaged_store(tmp_path):
    write_boxes(signs_in(tmp_path / "signs", 2, 0), tmp_path / "voc", "voc")
    zarr.create_group(tmp_path / "voc/weather.zarr")
    assert len(read_boxes(tmp_path / "voc").boxes) == 2


def test_classes_of_a_detector_that_are_renamed_alike_all_count(tmp_path):
    signs_in(pool := tmp_path / "pool", 1, 0)
    for seed, label in enumerate(["bus", "car"]):
        HogDetector.of(label, (random_component(seed),)).save(tmp_path / "model" / label)
    apart = predict_boxes(tmp_path / "model", pool, tmp_path / "found", min_size=60)
    options = {"classes": "car", "rename": {"bus": "car"}, "min_size": 60}
    merged = predict_boxes(tmp_path / "model", pool, tmp_path / "found", **options)
    assert (apart.classes, merged.classes) == (["bus", "car"], ["car"])
    assert sorted(merged.boxes["score"]) == sorted(apart.boxes["score"])


def test_what_a_store_did_not_see_does_not_become_empty(tmp_path):
    signs_in(pool := tmp_path / "pool", 3, 0)
    first = predict_boxes(find_plates, pool, tmp_path / "a", classes="sign", frames=slice(2))
    assert predict_boxes(tmp_path / "a", pool, tmp_path / "b").pictures == first.pictures
