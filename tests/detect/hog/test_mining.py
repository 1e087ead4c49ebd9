from dataclasses import replace

import numpy as np
import pytest

from dkt.core.boxes import EVERYWHERE
from dkt.detect.hog.component import length_of, mirror_vectors, window_vectors, with_weights
from dkt.detect.hog.mining import Miner, Scene
from dkt.detect.hog.pyramid import pack, pyramid
from dkt.detect.hog.shapes import blank_views, finest_level, modal_aspect, orient, with_parts
from dkt.detect.hog.trainer import Schedule
from dkt.io.pictures import Picture
from tests.detect.pictures import clutter, random_component, write_signs

NONE = np.empty((0, 4))


def boxes_of(*sizes):
    return np.array([[0, 0, width, height] for height, width in sizes], float)


def scenes_of(count, boxes=NONE, ignored=NONE):
    return [Scene(Picture(f"/{n}.jpg", None, f"{n}.jpg"), boxes, ignored) for n in range(count)]


@pytest.mark.parametrize("parts", [0, 3])
def test_a_score_is_the_product_of_weights_and_window_vector(parts):
    rng, blank = np.random.default_rng(0), random_component(0, parts=parts)
    weights, centre = rng.normal(0, 0.1, (2, length_of(blank))).astype(np.float32)
    view = with_weights(blank, weights, centre)
    (level,) = pyramid(pack(clutter(rng)), {2}, {2}, view.overhang)
    for component in view, view.mirrored():
        windows = component.scan(level, -np.inf, fine=True, cascade=False)[::17]
        vectors = window_vectors(component, level, windows, fine=True)
        vectors = vectors if component is view else mirror_vectors(view, vectors)
        np.testing.assert_allclose((vectors - centre) @ weights, windows.scores, atol=1e-3)


def test_a_mixtures_view_keeps_its_boxes_from_one_that_scores_higher(tmp_path):
    (picture,) = write_signs(tmp_path, 1).pictures
    boxes = boxes_of((60, 60), (72, 60)) + 20
    square, tall = blank_views(boxes, 2, 1, np.random.default_rng(0))
    miner = Miner((replace(square, bias=5.0), tall), paired=False, finest_level=-5)
    found = miner.positives([Scene(picture, boxes, NONE)])
    assert [len(rows) for rows in found.values()] == [1, 1]


def test_background_is_apart_from_objects_and_outside_ignored_boxes():
    (scene,) = scenes_of(1, np.array([[0, 0, 100, 100]]), np.array([[200, 0, 400, 200]]))
    on_object, piece_of_object = [10, 10, 110, 110], [0, 0, 30, 30]
    in_crowd, beside_crowd = [210, 10, 240, 40], [390, 0, 440, 50]
    windows = np.array([on_object, piece_of_object, in_crowd, beside_crowd])
    assert scene.is_background(windows).tolist() == [False, True, False, True]


def test_roots_take_the_commonest_shape_not_the_mean():
    boxes = boxes_of(*[(150, 50)] * 6, (50, 50), (40, 80), (20, 80), (20, 160))
    assert modal_aspect(boxes) == pytest.approx(3)
    views = blank_views(boxes_of((200, 100), (50, 100), (100, 100)), 3, 1, np.random.default_rng(0))
    assert [np.divide(*view.box_size) for view in views] == pytest.approx([0.5, 1, 2])


@pytest.mark.parametrize(("side", "level"), [(400, 20), (100, 0), (50, -10), (35, -16), (5, -20)])
def test_the_scale_range_reaches_the_small_boxes(side, level):
    view = replace(random_component(0, 13, 13), inset=(0.25, 0.25))  # a box of 100 pixels
    assert finest_level(boxes_of((side, side), (side, side), (900, 900)), [view], 10) == level


def test_examples_are_turned_to_face_one_way():
    rng, view = np.random.default_rng(0), random_component(0)
    facing = rng.random(length_of(view)) + 0.3 * rng.random((20, length_of(view)))
    mixed = np.where(rng.random((20, 1)) < 0.5, facing, mirror_vectors(view, facing))
    turned = orient(view, mixed)
    assert np.array_equal(turned, facing) or np.array_equal(turned, mirror_vectors(view, facing))


def test_the_first_part_covers_the_strongest_positive_weights():
    view = random_component(0, 8, 8)
    view.root[4:7, 1:4] = 1
    view.root[0:3, 5:8] = -5
    assert with_parts(view).anchors[0].tolist() == [8, 2]


def test_a_pass_mines_each_picture_that_has_background_once():
    box = boxes_of((50, 50))
    scenes = scenes_of(700, box) + scenes_of(50, box, np.array([EVERYWHERE]))
    schedule = Schedule.of(scenes, False, 300, np.random.default_rng(0))
    mined = [scene for task in schedule.sweep for batch in task.negatives for scene in batch]
    assert len(mined) == 700
    assert set(mined) == set(scenes[:700])
    assert sum(map(len, schedule.latent[0].positives)) == pytest.approx(300, abs=40)


def test_mining_stops_once_a_pass_adds_little():
    schedule = Schedule.of(scenes_of(20, boxes_of((50, 50))), False, 99, np.random.default_rng(0))
    so_far = [10.0] * (len(schedule.latent) + 1)
    assert schedule.next_round(so_far) is not None
    assert schedule.next_round([*so_far, 10.6]) is not None
    assert schedule.next_round([*so_far, 10.4]) is None


def test_background_among_many_boxes_is_found_by_neighbourhood(monkeypatch):
    low = np.random.default_rng(0).uniform(0, 900, (1300, 2))
    boxes = np.hstack([low, low + 40])
    scene, windows = Scene(None, boxes[:200], boxes[200:300]), boxes[300:]
    quick = scene.is_background(windows)
    monkeypatch.setattr("dkt.core.boxes._FEW", 10**6)
    assert 0.2 < quick.mean() < 0.8
    np.testing.assert_array_equal(quick, scene.is_background(windows))
