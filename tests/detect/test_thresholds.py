import numpy as np
import pytest

from dkt.core.metrics import Curve
from dkt.detect.thresholds import above_strays, best_f1, cross_validate, neutral, without_labels
from tests.detect.signs import box_set, photos

OWLVIT = 0.15, 0.5, 0.001
PICTURES = photos("a", "b")
TRUTH = box_set(PICTURES, [(0, 0, 0, 9, 9, np.nan), (1, 0, 0, 9, 9, np.nan)])


def test_best_f1_lies_between_two_scores_and_never_inside_a_tie():
    # F1 after each detection is 2/4, 4/5, 4/6, 6/7, 6/8.
    hits = np.array([1, 2, 2, 3, 3])
    assert best_f1(Curve(np.array([5.0, 4, 3, 2, 1]), hits, 3)) == 1.5
    assert best_f1(Curve(np.array([5.0, 4, 3, 2, 2]), hits, 3)) == 3.5


def test_each_folds_threshold_is_tried_on_the_other():
    rows = [(0, 0, 0, 9, 9, 8), (0, 20, 0, 29, 9, 6), (1, 0, 0, 9, 9, 4), (1, 20, 0, 29, 9, 2)]
    chosen = cross_validate(box_set(PICTURES, rows), TRUTH, np.array([0, 1]))
    # 7 finds nothing in b, and 3 finds one true and one false box in a.
    assert (chosen.score, chosen.precision, chosen.recall) == pytest.approx((5, 0.5, 0.5))


def test_without_a_true_box_there_is_no_threshold():
    assert cross_validate(box_set(PICTURES, [(0, 20, 0, 29, 9, 1)]), TRUTH, np.arange(2)) is None


@pytest.mark.parametrize(("scores", "middle"), [([-1, 2], -0.5), ([0.1, 1], 0.5), ([5, 97], 50)])
def test_the_neutral_threshold_follows_the_scale(scores, middle):
    assert neutral(np.array(scores, float)) == middle


@pytest.mark.parametrize(
    ("scores", "stated", "expected"),
    [
        ([-1, -0.9, -0.6, -0.2, 1.2, 2], -0.5, 0.5),
        ([-1.1, -1, -1, -0.7], -0.5, -0.5),
        ([0.8, 0.81, 0.98, 0.99], 0.5, 0.5),
    ],
)
def test_without_labels_only_margins_are_parted_into_heaps(scores, stated, expected):
    found = box_set(PICTURES, [(0, 0, 0, 1, 1, score) for score in scores])
    assert without_labels(found, stated) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("pictures", "objects", "least", "most"),
    [(5000, 0, 0.5, 0.5), (5000, 25, 0.35, 0.45), (200, 20, 0.2, 0.35), (200, 400, 0.15, 0.25)],
)
def test_an_emptier_pool_gets_a_higher_threshold(pictures, objects, least, most):
    random = np.random.default_rng(0)
    strays = random.exponential(0.06, pictures // 4)  # as many as OWL-ViT gives
    true = random.uniform(0.25, 0.65, objects)
    threshold = above_strays(np.append(strays, true), pictures, *OWLVIT)
    assert least <= threshold <= most
    assert np.sum(strays >= threshold) <= 0.2 * np.sum(true >= threshold)


def test_the_threshold_follows_the_best_scores_and_a_lone_box_counts():
    assert above_strays(np.array([0.2, 0.2, 0.8, 0.8, 0.79]), 1, *OWLVIT) == pytest.approx(
        0.32, 0.04
    )
    assert above_strays(np.array([0.2]), 1, *OWLVIT) == 0.15
    assert above_strays(np.empty(0), 0, *OWLVIT) == 0.5
