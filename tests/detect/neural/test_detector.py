import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import dkt
from dkt.core.errors import InputError
from dkt.detect.neural.graph import Scale
from dkt.detect.neural.tiles import Sizes
from dkt.networks.run import start_session
from tests.detect.neural.cells import GREEN, RED, cell_detector, painted, white_boxes

FIXTURE = Path(__file__).parents[2] / "fixtures" / "detector-neural-v1"
SCENE = painted((128, 192), (0, 5, GREEN), (2, 1, RED))
BOXES = [[32, 64, 64, 96], [160, 0, 192, 32]]
DETECTOR = cell_detector()


def test_boxes_come_best_first_with_their_classes():
    found = DETECTOR.detect(SCENE)
    assert found.boxes.tolist() == BOXES
    assert found.labels.tolist() == ["red", "green"]
    np.testing.assert_allclose(found.scores, [0.971, 0.881], atol=1e-3)
    assert DETECTOR.detect(SCENE[..., ::-1], channels="bgr").boxes.tolist() == BOXES
    assert DETECTOR.of_class("Green").detect(SCENE).boxes.tolist() == BOXES[1:]
    assert DETECTOR.detect(SCENE, threshold=0.9).boxes.tolist() == BOXES[:1]
    assert not len(DETECTOR.detect(SCENE, max_size=20).boxes)


@given(st.integers(1, 90), st.integers(1, 90), st.integers(0, 99))
def test_tiles_find_each_object_once(rows, columns, seed):
    places = np.argwhere(np.random.default_rng(seed).random((rows, columns)) < 0.2)
    found = DETECTOR.detect(painted((32 * rows, 32 * columns), *((*at, RED) for at in places)))
    expected = 32 * (places[:, [1, 0, 1, 0]] + [0, 0, 1, 1])
    assert sorted(found.boxes.tolist()) == sorted(expected.tolist())


def test_a_relative_scale_sees_a_scene_alike_at_any_resolution_and_in_a_region():
    detector = cell_detector(Scale((128 * 192) ** 0.5, relative=True))
    large = SCENE.repeat(3, axis=0).repeat(3, axis=1)
    assert (detector.detect(large).boxes / 3).tolist() == BOXES
    assert (detector.detect(large, region=(96, 96, 288, 384)).boxes / 3).tolist() == BOXES[:1]


def test_a_detector_of_chips_finds_their_objects_in_a_survey_and_at_a_finer_resolution(tmp_path):
    (tmp_path / "chips").mkdir()
    chips = white_boxes(tmp_path / "chips", (256, 256), [[32, 64, 64, 96]])
    cell_detector(Sizes.for_objects(chips).scale).save(tmp_path / "model")
    detector = dkt.load(tmp_path / "model")
    exported = start_session(detector.to_onnx())
    onnx.checker.check_model(detector.to_onnx(), full_check=True)
    chip = painted((256, 256), (2, 1, RED))
    survey = painted((1600, 2560), (2, 1, RED), (45, 70, GREEN))
    for rgb, boxes in (chip, BOXES[:1]), (survey, [BOXES[0], [2240, 1440, 2272, 1472]]):
        assert detector.detect(rgb).boxes.tolist() == exported(rgb)[0].tolist() == boxes
    assert detector.detect(survey, region=(0, 0, 256, 256)).boxes.tolist() == BOXES[:1]
    finer = chip.repeat(4, axis=0).repeat(4, axis=1)
    assert [128, 256, 256, 384] in detector.detect(finer).boxes.tolist()
    assert detector.detect(finer, min_size=100).boxes.tolist() == [[128, 256, 256, 384]]


def test_a_minimum_size_sets_the_scale():
    halved = SCENE[::2, ::2]
    assert not len(DETECTOR.detect(halved).boxes)
    finer = DETECTOR.from_height(DETECTOR.min_size / 2)
    for found in finer.detect(halved), DETECTOR.detect(halved, min_size=finer.min_size):
        assert (found.boxes * 2).tolist() == BOXES
    with pytest.raises(InputError, match="Raise the minimum size"):
        DETECTOR.detect(SCENE, min_size=0.01)


@pytest.mark.parametrize("shape", [(128, 192), (140, 2100), (1500, 90), (1, 1), (3, 5)])
def test_the_export_gives_the_boxes_of_detect(tmp_path, shape):
    detector = cell_detector(Scale(200, relative=True), thresholds=(0.3, 0.85))
    detector.export(tmp_path / "cells.onnx")
    model = onnx.load(tmp_path / "cells.onnx")
    onnx.checker.check_model(model, full_check=True)
    (classes,) = (json.loads(each.value) for each in model.metadata_props if each.key == "classes")
    run = start_session(model.SerializeToString())
    scene = Image.fromarray(painted((64, 64), (0, 0, RED), (1, 1, GREEN))).resize(shape[::-1], 0)
    for rgb, is_empty in (np.array(scene), False), (painted(shape), True):
        (boxes, scores, labels), found = run(rgb), detector.detect(rgb)
        assert len(boxes) == 0 if is_empty else len(boxes) > 0
        ours = zip(boxes.tolist(), scores, np.take(classes, labels), strict=True)
        theirs = zip(found.boxes.tolist(), found.scores, found.labels, strict=True)
        assert sorted(ours) == sorted(theirs)


def test_an_export_of_one_class_numbers_it_from_zero():
    boxes, _, labels = start_session(DETECTOR.of_class("green").to_onnx())(SCENE)
    assert (boxes.tolist(), labels.tolist()) == (BOXES[1:], [0])


def test_classes_of_two_trainings_detect_together_but_make_no_single_file(tmp_path):
    DETECTOR.of_class("red").save(tmp_path / "red")
    cell_detector(Scale(2.0, relative=False)).of_class("green").save(tmp_path / "green")
    both = dkt.load(tmp_path)
    assert set(both.detect(SCENE).labels) == {"red", "green"}
    with pytest.raises(InputError, match="not trained together"):
        both.export(tmp_path / "both.onnx")


def test_it_is_stored_whole_and_a_class_at_a_time(tmp_path):
    DETECTOR.save(tmp_path / "model")
    loaded = pickle.loads(pickle.dumps(dkt.load(tmp_path / "model")))
    assert (loaded.fingerprint, loaded.kind) == (DETECTOR.fingerprint, "neural")
    assert loaded.models[0].graph is loaded.models[1].graph
    assert dkt.load(tmp_path / "model/green").detect(SCENE).boxes.tolist() == BOXES[1:]
    (tmp_path / "model/red/onnx/c/0").write_bytes(b"cut short")
    with pytest.raises(InputError, match="damaged"):
        dkt.load(tmp_path / "model")


def test_the_stored_format_opens_without_torch_or_a_cluster(tmp_path):
    np.save(tmp_path / "scene.npy", SCENE)
    code = f"""
import sys, dkt, numpy as np
print(dkt.load({str(FIXTURE)!r}).detect(np.load("scene.npy")).boxes.astype(int).tolist())
assert not {{"torch", "distributed"}} & sys.modules.keys()"""
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
    assert json.loads(done.stdout) == BOXES
    assert not done.returncode, done.stderr


def test_it_predicts_and_mentors_like_any_detector(tmp_path):
    Image.fromarray(SCENE).save(tmp_path / "scene.png")
    found = dkt.predict_boxes(FIXTURE, tmp_path / "scene.png", tmp_path / "found.csv")
    assert found.boxes[["label", "x1"]].to_numpy().tolist() == [["red", 32], ["green", 160]]
    student = dkt.train_detectors("red", tmp_path / "hog", extend=found, threshold=0.5)["red"]
    assert student.training["boxes_given"] == 1
