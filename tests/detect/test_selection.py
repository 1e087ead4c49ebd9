import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dkt.core.boxes import overlaps
from dkt.detect import results
from dkt.detect.selection import drop_repeats, select
from dkt.io.pictures import list_pictures
from dkt.report.detect_scores import Estimate
from tests.detect.signs import box_set, photos, signs_in, write_clip

SCORES = [0.2, 0.9, np.nan, 0.6, 0.1, 0.4, 0.3, 0.0]


def ranked(tmp_path, most=9):
    rows = [(n // 2, 10 * n, 0, 10 * n + 9, 9, score) for n, score in enumerate(SCORES)]
    return select(box_set(photos(*"abcd"), rows), 0.5, tmp_path, most=most, thin=False)


def test_boxes_are_added_in_order_of_score_and_those_without_one_always(tmp_path):
    np.testing.assert_array_equal(ranked(tmp_path).examples.boxes["score"], [np.nan, 0.9, 0.6])
    np.testing.assert_array_equal(ranked(tmp_path, 1).examples.boxes["score"], [np.nan, 0.9])


def test_what_is_not_yet_added_or_doubtful_is_no_background(tmp_path):
    extension = ranked(tmp_path).extension(2)
    assert [picture.name for picture in extension.pictures] == [*"abcd"]
    assert extension.boxes.query("ignore")["score"].tolist() == [0.6, 0.4, 0.3, 0.2]


def test_boxes_from_the_doubted_score_up_are_no_background_even_if_none_passes(tmp_path):
    found = box_set(photos("a"), [(0, 0, 0, 9, 9, score) for score in (0.7, 0.6, 0.1)])
    boxes = select(found, 0.9, tmp_path, most=9, thin=False, doubted=0.5).extension().boxes
    assert boxes[["score", "ignore"]].to_numpy().tolist() == [[0.7, True], [0.6, True]]


def test_a_parked_object_counts_once(tmp_path):
    frames = list_pictures(write_clip(tmp_path / "parked.mp4", 20, moving=False))
    rows = [(n, 40, 20, 93, 100, n) for n in range(20)]
    selection = select(box_set(frames, rows), 0, tmp_path / "work", most=99, thin=True)
    assert (selection.examples.boxes["score"].tolist(), selection.repeats) == ([19], 19)
    finding = results.unlabelled_diversity(selection, None)
    assert (finding.verdict, "only 5% are new" in finding.finding) == ("no", True)


def test_different_things_in_one_place_all_count(tmp_path):
    pictures = signs_in(tmp_path / "signs", 6, 0).pictures
    found = box_set(pictures, [(n, 10, 10, 160, 120, 1) for n in range(6)])
    selection = select(found, 0, tmp_path / "work", most=99, thin=True)
    assert len(selection.added) == 6
    finding = results.unlabelled_diversity(selection, found.take([0, 1, 2]))
    assert finding.verdict == "yes"
    assert finding.finding.endswith("already finds 3 of the 6 added: 50% are new.")


@given(st.integers(0, 2**16))
def test_dropping_repeats_equals_trying_every_pair(seed):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, 20, (40, 2))
    boxes = np.hstack([corners, corners + rng.uniform(20, 40, (40, 2))])
    pictures, looks = rng.integers(0, 8, 40), np.eye(2)[rng.integers(0, 2, 40)]
    same = (overlaps(boxes, boxes) >= 0.7) & (looks @ looks.T > 0) & (pictures != pictures[:, None])
    expected = []
    for row in range(40):
        if not same[row, expected].any():
            expected.append(row)
    kept, repeats = drop_repeats(boxes, pictures, looks, 99)
    assert (kept.tolist(), repeats) == (expected, 40 - len(expected))


def test_conditions_say_yes_or_no_only_beyond_the_noise():
    rng = np.random.default_rng(0)

    def ap(value):
        return Estimate(value, value + rng.normal(size=1000), blocks=50, boxes=500)

    for mentor, verdict in (ap(40), "yes"), (ap(22), "unclear"), (ap(9), "no"), (None, "unknown"):
        assert results.adept_mentor(mentor, ap(20), "baseline").verdict == verdict
    helps = results.sufficient_flexibility({1200: ap(30), 100: ap(20)}, "AP")
    assert helps.verdict == "yes"
    assert helps.finding.startswith("AP is 20.0 with 100 boxes, 30.0 with 1,200 boxes: +10.0 ± 2.")
    assert results.sufficient_flexibility({1: ap(20), 2: ap(19.1)}, "AP").verdict == "unclear"
    assert results.sufficient_flexibility({100: ap(20)}, "AP").verdict == "unknown"
