from dataclasses import replace

import pandas as pd
import pytest

from dkt.detect.apprentice.box_files import read_boxes
from dkt.errors import InputError
from dkt.io.pictures import list_pictures
from dkt.store.detections import read_thresholds
from dkt.study.detect_steps import evaluate_detections, predict_boxes, train_detectors
from tests.detect.apprentice.signs import find_named, find_plates, signs_in, write_clip

NAMED = {"classes": "sign", "rename": {"plate": "sign", "corner": "sign"}}


def ap(results):
    return results.set_index("metric")["value"]["ap50"]


@pytest.mark.parametrize(
    ("name", "out_format", "boxes"),
    [("a", None, 6), ("a.json", None, 6), ("a.csv", None, 6), ("a", "voc", 3), ("a", "yolo", 3)],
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
    assert read_thresholds(tmp_path / "found") == {"sign": 0.5}
    assert ap(evaluate_detections(tmp_path / "found", tmp_path / "gt.txt", frames=slice(3))) == 100
    half = evaluate_detections(tmp_path / "found", clip, labels=tmp_path / "gt.txt")
    assert ap(half) == pytest.approx(600 / 11, abs=1e-3)
    assert "3 of 6 labelled pictures were not parsed" in caplog.text


def test_evaluating_other_pictures_or_classes_is_refused(tmp_path):
    truth = signs_in(tmp_path / "signs", 2, 0)
    with pytest.raises(InputError, match="on other pictures"):
        evaluate_detections(truth.take([0]), truth.take([1]))
    plates = replace(truth, boxes=truth.boxes.assign(label="plate"))
    with pytest.raises(InputError, match="--rename"):
        evaluate_detections(plates, truth)
    assert ap(evaluate_detections(plates, truth, rename={"Plate": "sign"})) == 100


def test_frames_exported_for_review_come_back_as_labels_and_teach_in_turn(tmp_path, caplog):
    caplog.set_level("INFO")
    clip, review = write_clip(tmp_path / "clip.mp4", 8), tmp_path / "review"
    predict_boxes(find_plates, clip, review, classes="sign", out_format="voc")
    first = train_detectors("sign", tmp_path / "first", extend=review, threshold=99)["sign"]
    assert first.training["boxes_given"] == 8

    signs_in(tmp_path / "pool", 5, 1)
    predict_boxes(tmp_path / "first", tmp_path / "pool", tmp_path / "found")
    labelled = signs_in(tmp_path / "labelled", 6, 2)
    second = train_detectors(
        "all", tmp_path / "second", labelled=labelled, extend=tmp_path / "found"
    )
    assert "parses the labelled set, to choose the threshold" in caplog.text
    assert 9 <= second["sign"].training["boxes_given"] <= 12


def test_a_threshold_that_nothing_passes_is_explained(tmp_path):
    signs_in(tmp_path / "pool", 2, 1)
    predict_boxes(find_plates, tmp_path / "pool", tmp_path / "found", classes="sign")
    with pytest.raises(InputError, match="Lower --threshold"):
        train_detectors("sign", tmp_path / "model", extend=tmp_path / "found", threshold=2)


def test_predict_does_not_replace_a_users_folder(tmp_path):
    signs_in(tmp_path / "signs", 1, 0)
    with pytest.raises(InputError, match="--overwrite"):
        predict_boxes(find_plates, tmp_path / "signs", tmp_path / "signs")
