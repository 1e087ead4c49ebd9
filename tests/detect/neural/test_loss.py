import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dkt.core.boxes import overlaps
from dkt.detect.neural.tiles import Objects

POINTS = np.stack(np.meshgrid(*[np.arange(4, 96, 8)] * 2), -1).reshape(-1, 2).astype(np.float32)


@pytest.fixture(scope="module")
def loss(hf):
    from dkt.detect.neural import loss

    return loss


def objects_of(*rows):
    """Rows are (x1, y1, x2, y2, class, sure)."""
    table = np.array(rows, np.float32).reshape(-1, 6)
    return Objects(table[:, :4], table[:, 4].astype(int), table[:, 5] > 0)


def answers(rng):
    reach = rng.uniform(2, 30, (len(POINTS), 4)).astype(np.float32)
    boxes = np.tile(POINTS, 2) + reach * np.float32([-1, -1, 1, 1])
    return boxes, rng.random((len(POINTS), 2), np.float32)


def slow_scores(objects, boxes, scores):
    table, claims = overlaps(objects.boxes, boxes), {}
    for n, (box, label, _) in enumerate(zip(*objects, strict=True)):
        inside = [p for p, xy in enumerate(POINTS) if (box[:2] < xy).all() and (xy < box[2:]).all()]
        fits = {p: scores[p, label] ** 0.5 * float(table[n, p]) ** 6 for p in inside}
        for p in sorted(fits, key=fits.get)[-10:]:
            claims[p, label] = max(claims.get((p, label), (0,)), (table[n, p], n, fits[p]))
    best = {p: max(c[0] for (q, _), c in claims.items() if q == p) for p, _ in claims}
    claims = {key: claim for key, claim in claims.items() if claim[0] >= 0.9 * best[key[0]]}
    wanted = np.zeros_like(scores)
    for (p, _), (_, n, fit) in claims.items():
        own = [claim for claim in claims.values() if claim[1] == n]
        wanted[p, objects.classes[n]] = fit / max(c[2] for c in own) * max(c[0] for c in own)
    return wanted


@given(st.integers(0, 999), st.integers(0, 6))
def test_points_are_assigned_as_by_the_slow_twin(loss, seed, count):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, 50, (count, 2))
    boxes = np.hstack([corners, corners + rng.uniform(11, 45, (count, 2))])
    objects = objects_of(*([*box, rng.integers(2), 1] for box in boxes))
    targets = loss.assign(objects, POINTS, *(answer := answers(rng)))
    np.testing.assert_allclose(targets.scores, slow_scores(objects, *answer), atol=1e-4)
    assert targets.counted.all()


def test_an_object_between_the_points_still_gets_one(loss):
    objects = objects_of([6, 6, 10, 10, 1, 1])
    assert loss.assign(objects, POINTS, *answers(np.random.default_rng(0))).scores[:, 1].any()


def test_two_classes_on_one_box_are_both_taught(loss):
    objects = objects_of([0, 0, 24, 24, 0, 1], [0, 0, 24, 24, 1, 1])
    scores = loss.assign(objects, POINTS, *answers(np.random.default_rng(0))).scores
    assert (scores > 0).sum(axis=0).tolist() == [9, 9]


def test_a_doubtful_object_is_neither_example_nor_background_of_its_own_class(loss):
    objects = objects_of([0, 0, 32, 32, 0, 0])
    targets = loss.assign(objects, POINTS, *answers(np.random.default_rng(0)))
    assert not targets.scores.any()
    np.testing.assert_array_equal(~targets.counted[:, 0], (POINTS < 32).all(axis=1))
    assert targets.counted[:, 1].all()


def test_a_poor_copy_of_a_sure_object_is_background_even_inside_a_doubtful_one(loss):
    objects = objects_of([0, 0, 48, 48, 0, 1], [0, 0, 96, 96, 0, 0])
    boxes, scores = answers(np.random.default_rng(0))
    boxes[:] = 0, 0, 48, 40
    counted = loss.assign(objects, POINTS, boxes, scores).counted[:, 0]
    np.testing.assert_array_equal(counted, (POINTS < 48).all(axis=1))


def test_overlaps_are_those_of_torchvision(loss):
    import torch
    from torchvision import ops

    first, second = (torch.tensor(answers(np.random.default_rng(n))[0]) for n in (0, 1))
    plain, generalised = loss._overlaps(first, second := second.roll(14, 0))
    torch.testing.assert_close(plain, ops.box_iou(first, second).diag())
    torch.testing.assert_close(generalised, ops.generalized_box_iou(first, second).diag())
