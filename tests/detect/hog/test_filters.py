from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dkt.core.boxes import areas, intersections
from dkt.detect.hog.filters import are_unnested, best_moves, distance_transform, respond, suppress
from dkt.detect.hog.pyramid import pack, pyramid
from tests.detect.hog.twins import slow_placement, slow_response
from tests.detect.pictures import clutter, random_component

seeds = st.integers(0, 2**32 - 1)


def normal(rng, *shape):
    return rng.normal(size=shape).astype(np.float32)


def level_of_clutter(component, number):
    pixels = pack(clutter(np.random.default_rng(0)))
    (level,) = pyramid(pixels, {number}, {number}, component.overhang)
    return level


@given(seeds, st.integers(1, 7), st.integers(1, 7), st.integers(1, 18))
def test_responses_equal_their_slow_twin(seed, height, width, columns):
    rng = np.random.default_rng(seed)
    features, weights = normal(rng, 12, 36, 32), normal(rng, height, width, 32)
    expected = [
        [slow_response(features, weights, 2 + y, 1 + x) for x in range(columns)] for y in range(3)
    ]
    np.testing.assert_allclose(respond(features, weights, 2, 1, 3, columns), expected, atol=1e-3)


@given(seeds, st.sampled_from([0.001, 0.1, 10]))
def test_the_distance_transform_equals_its_slow_twin(seed, stiffness):
    rng = np.random.default_rng(seed)
    response, deformation = normal(rng, 13, 15), stiffness * normal(rng, 2, 2)
    deformation[:, 0] = abs(deformation[:, 0])
    ys, xs = np.mgrid[4:9, 4:11].reshape(2, -1)
    expected = [
        slow_placement(response.item, deformation, y, x)[0] for y, x in zip(ys, xs, strict=True)
    ]
    np.testing.assert_allclose(
        distance_transform(response, deformation, ys, xs), expected, atol=1e-4
    )


def test_the_best_moves_are_those_of_the_slow_twin():
    rng = np.random.default_rng(0)
    features, weights = normal(rng, 24, 40, 32), normal(rng, 6, 6, 32) / 30
    deformation = np.array([[0.05, 0.1], [0.02, -0.1]], np.float32)
    ys, xs = rng.integers(4, 14, 10), rng.integers(4, 18, 10)
    at = partial(slow_response, features, weights)
    expected = [slow_placement(at, deformation, y, x)[1] for y, x in zip(ys, xs, strict=True)]
    np.testing.assert_array_equal(best_moves(features, weights, deformation, ys, xs), expected)


@pytest.mark.parametrize("number", [-3, 4, 13])
def test_a_window_scores_its_root_and_its_best_placed_parts(number):
    component = random_component(1, parts=3)
    level = level_of_clutter(component, number)
    windows = component.scan(level, -np.inf, fine=True, cascade=False)
    for i in np.linspace(0, len(windows.scores) - 1, 7).astype(int):  # both far corners too
        corner = np.array([windows.rows[i], windows.columns[i]])
        expected = slow_response(level.roots, component.root, *corner + level.pad) - 0.5 + 0.25
        for p, weights in enumerate(component.parts):
            anchor = 2 * corner + component.anchors[p] + level.part_pad
            at = partial(slow_response, level.parts, weights)
            expected += slow_placement(at, component.deformations[p], *anchor)[0]
        assert windows.scores[i] == pytest.approx(expected, abs=1e-4)


def test_the_cascade_gives_exact_scores_for_a_few_windows():
    component = random_component(2, parts=4)
    level = level_of_clutter(component, 0)
    exact, few = (
        {(y, x): score for y, x, score in zip(w.rows, w.columns, w.scores, strict=True)}
        for w in (component.scan(level, -np.inf, fine=False, cascade=c) for c in (False, True))
    )
    assert 0 < len(few) < len(exact) / 10
    assert few.items() <= exact.items()


def test_suppression_goes_by_the_share_of_a_boxs_own_area():
    big, inside, half, beside = [0, 0, 40, 40], [5, 5, 15, 15], [30, 0, 50, 40], [60, 0, 70, 9]
    boxes = np.array([inside, big, half, beside])
    assert suppress(boxes, np.array([1.0, 4, 2, 3])).tolist() == [1, 3, 2]
    assert suppress(boxes, np.array([5.0, 4, 2, 3])).tolist() == [0, 1, 3, 2]


@given(seeds)
def test_unnesting_equals_its_slow_twin(seed):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, 150, (80, 2))
    boxes = np.c_[corners, corners + rng.uniform(5, 90, (80, 2))]
    shared, sizes, kept = intersections(boxes, boxes), areas(boxes), []
    for i in range(80):
        if not any(shared[i, k] > 0.8 * sizes[k] > 0.8 * 0.15 * sizes[i] for k in kept):
            kept.append(i)
    assert np.flatnonzero(are_unnested(boxes)).tolist() == kept


@given(seeds)
def test_suppression_equals_its_slow_twin(seed):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, 300, (150, 2))
    boxes, scores = np.c_[corners, corners + rng.uniform(5, 90, (150, 2))], rng.random(150)
    kept = []
    for i in np.argsort(-scores):
        sides = np.minimum(boxes[i, 2:], boxes[kept, 2:]) - np.maximum(
            boxes[i, :2], boxes[kept, :2]
        )
        if (sides.clip(0).prod(axis=1) <= (boxes[i, 2:] - boxes[i, :2]).prod() / 2).all():
            kept.append(i)
    assert suppress(boxes, scores).tolist() == kept
