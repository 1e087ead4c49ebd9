from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

from dkt.core.boxes import areas, intersections, overlaps
from dkt.core.errors import InputError
from dkt.detect.hog.component import Component
from dkt.detect.hog.detector import HogDetector, detect_together
from dkt.detect.hog.features import hog
from dkt.detect.hog.pyramid import pack
from dkt.detect.model import Detections, load_detector
from tests.detect.pictures import clutter, draw_sign, random_component

FIXTURE = Path(__file__).parents[2] / "fixtures" / "detector-v1.zarr"
SMALL, MIDDLE, LARGE = [24, 160, 56, 208], [104, 40, 168, 136], [220, 30, 340, 210]


@pytest.fixture(scope="module")
def frame():
    rgb = clutter(np.random.default_rng(0), 240, 360)
    for x1, y1, _, y2 in SMALL, MIDDLE, LARGE:
        draw_sign(rgb, x1, y1, y2 - y1)
    return rgb


@pytest.fixture(scope="module")
def template(frame):
    """Matches the middle sign, whose box is a whole number of cells, with a score of 1."""
    cells = hog(pack(frame), 8, 0, 0)[5:17, 13:21]
    root = cells - cells.mean(axis=(0, 1))
    root -= root.mean(axis=2, keepdims=True)
    return HogDetector.of("sign", (Component(root / (root * cells).sum()),), threshold=0.7)


@pytest.fixture(scope="module")
def dpm():
    components = random_component(0, 6, 4, parts=2), random_component(1, 3, 7, parts=2)
    return HogDetector.of("thing", components, threshold=0.5, finest_level=-2, training={"seed": 3})


def signs_in(found):
    best = overlaps(found.boxes, np.array([SMALL, MIDDLE, LARGE]))
    assert (best.max(axis=1) > 0.8).all()
    return sorted(["small", "middle", "large"][index] for index in best.argmax(axis=1))


def assert_same(first, second):
    assert len(first.scores)
    np.testing.assert_array_equal(first.boxes, second.boxes)
    np.testing.assert_array_equal(first.scores, second.scores)


def test_a_template_finds_its_own_source_exactly(template, frame):
    boxes, scores = template.detect(frame)
    assert boxes[0].tolist() == MIDDLE
    assert scores[0] == pytest.approx(1, abs=1e-4)
    assert (np.diff(scores) <= 0).all()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["large", "middle"]),
        ({"fast": True}, ["large", "middle"]),
        ({"threshold": 0.99}, ["middle"]),
        ({"min_size": 48}, ["large", "middle", "small"]),
        ({"min_size": 150}, ["large"]),
        ({"min_size": 48, "max_size": 100}, ["middle", "small"]),
        ({"region": (200, 8, 999, 240)}, ["large"]),
    ],
)
def test_options_choose_which_objects_are_found(template, frame, options, expected):
    assert signs_in(template.detect(frame, **options)) == expected


def test_no_box_encloses_a_better_one_of_a_like_size(template, frame):
    boxes, _ = template.detect(frame, threshold=0, min_size=48)
    within = np.tril(intersections(boxes, boxes) / areas(boxes), -1) > 0.8
    assert (areas(boxes) / areas(boxes)[:, None])[within].max(initial=0) <= 0.15
    assert boxes[0].tolist() == MIDDLE


def test_several_classes_are_found_as_each_is_alone(template, dpm, frame):
    both = HogDetector((*template.models, *dpm.models))
    found = both.detect(frame)
    assert (np.diff(found.scores) <= 0).all()
    for alone in template, dpm:
        own = found.labels == alone.label
        assert_same(Detections(found.boxes[own], found.scores[own], None), alone.detect(frame))
        assert both.of_class(alone.label.upper()).fingerprint == alone.fingerprint


def test_frames_may_be_bgr_grey_or_have_alpha(dpm, frame):
    expected = dpm.detect(frame)
    assert_same(dpm.detect(frame[..., ::-1], channels="bgr"), expected)
    assert_same(dpm.detect(np.dstack([frame, frame[..., 0]])), expected)
    assert_same(dpm.detect(frame[..., 0]), dpm.detect(frame[..., [0, 0, 0]]))


@pytest.mark.parametrize("fast", [False, True])
def test_a_shared_pyramid_changes_nothing(template, dpm, frame, fast):
    detectors = [template, dpm, dpm.from_height(64), template.from_height(39)]
    for detector, found in zip(
        detectors, detect_together(detectors, frame, fast=fast), strict=True
    ):
        assert_same(found, detector.detect(frame, fast=fast))


@pytest.mark.parametrize("shape", [(1, 1), (2, 900), (3, 3), (9, 300), (31, 33)])
def test_tiny_frames_give_boxes_inside_them_or_none(dpm, shape):
    boxes, _ = dpm.detect(np.zeros(shape, np.uint8), threshold=-9, min_size=10)
    assert boxes.shape[1] == 4
    assert ((boxes >= 0) & (boxes <= [*shape[::-1], *shape[::-1]])).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frame": np.zeros((50, 50, 3))}, "float64 of shape"),
        ({"frame": np.zeros((3, 50, 50), np.uint8)}, r"\(3, 50, 50\)"),
        ({"frame": None}, "object of shape"),
        ({"channels": "hsv"}, "'hsv'"),
        ({"min_size": 0}, "min_size is 0"),
        ({"min_size": 90, "max_size": 50}, "above max_size"),
        ({"min_size": 0.5}, "passes the limit"),
        ({"region": (400, 0, 500, 50)}, "holds no pixel"),
    ],
)
def test_mistakes_are_named(template, frame, options, message):
    with pytest.raises(InputError, match=message):
        template.detect(**{"frame": frame} | options)


def test_detectors_survive_storage(template, dpm, frame, tmp_path):
    for detector in template, dpm:
        detector.save(tmp_path / "model")
        loaded = load_detector(tmp_path / "model")
        assert (loaded.fingerprint, repr(loaded)) == (detector.fingerprint, repr(detector))
        assert_same(loaded.detect(frame), detector.detect(frame))
    assert xr.open_zarr(tmp_path / "model", consolidated=False).sizes["part"] == 2


def test_the_first_stored_format_still_opens(dpm):
    (stored,) = load_detector(FIXTURE).models
    assert (stored.label, stored.kind, stored.threshold) == ("thing", "dpm", 0.5)
    assert (stored.finest_level, stored.training) == (-2, {"seed": 3})
    assert [component.root.shape for component in stored.components] == [(6, 4, 32), (3, 7, 32)]
    assert stored.fingerprint == replace(dpm.models[0], nested=True).fingerprint
