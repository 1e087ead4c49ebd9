import cv2
import numpy as np
import pandas as pd
import pytest

from dkt.core.boxes import CORNERS, areas, intersections, overlaps
from dkt.detect import tracks
from dkt.io.pictures import list_pictures
from tests.detect.footage import WIDTH, box_at, film, ground, with_animals
from tests.detect.signs import box_set, photos

WALK = [box_at(20 + 3 * n) for n in range(21)]


@pytest.fixture
def follow(tmp_path):
    def follow(pool, answers):
        """`answers` has the rows (x1, y1, x2, y2, score) of each place that the mentor saw."""
        rows = [(n, *row) for n, own in enumerate(answers.values()) for row in own]
        found = box_set([pool[place] for place in answers], rows)
        return found, tracks.follow(found, 0.5, pool, tmp_path / "work")

    return follow


@pytest.fixture
def shoot(tmp_path):
    return lambda frames: film(tmp_path / "clip.mp4", list(frames))


@pytest.fixture(scope="module")
def walk(tmp_path_factory):
    frames = [with_animals(ground(), box) for box in WALK]
    return film(tmp_path_factory.mktemp("walk") / "walk.mp4", frames)


def sure(boxes, *places):
    return {n: [(*boxes[n], 0.9)] for n in places or range(len(boxes))}


def boxes_on(found, picture, *, ignored=False):
    rows = found.boxes[found.boxes["picture"] == found.pictures.index(picture)]
    chosen = rows["ignore"] if ignored else ~rows["ignore"] & (rows["score"] >= 0.5)
    return rows[CORNERS][chosen].to_numpy()


def assert_right(found, pool, truth):
    for picture, box in zip(pool, truth, strict=True):
        (shared,) = overlaps(np.array([box]), boxes_on(found, picture))[0]
        assert shared > 0.85


def assert_unchanged(found, followed):
    assert followed.pictures == found.pictures
    pd.testing.assert_frame_equal(followed.boxes, found.boxes)


def test_a_gap_is_filled_and_a_low_score_promoted(follow, walk):
    found, followed = follow(walk, sure(WALK) | {5: [], 6: [], 12: [(*WALK[12], 0.1)]})
    assert_right(followed, walk, WALK)
    assert len(followed.boxes) == len(found.boxes) + 2


def test_a_flicker_is_ignored_and_not_removed(follow, walk):
    stone = box_at(140, 90)
    _, followed = follow(walk, sure(WALK) | {9: [(*WALK[9], 0.9), (*stone, 0.9)]})
    assert_right(followed, walk, WALK)
    assert boxes_on(followed, walk[9], ignored=True).tolist() == [stone]


def test_what_the_mentor_mostly_passes_by_is_not_promoted(follow, walk):
    answers = {n: [(*box_at(140, 90), 0.2 if n % 2 else 0.9)] for n in range(9)}
    answers |= {n: [(*box_at(140, 90), 0.2)] for n in (2, 6)}
    assert_unchanged(*follow(walk[:9], answers))


def test_a_fast_object_is_no_flicker(follow, shoot):
    dash = [box_at(10 + 70 * n) for n in range(3)]
    pool = shoot([ground()] * 3 + [with_animals(ground(), box) for box in dash] + [ground()] * 3)
    answers = {n: [(*dash[n - 3], 0.9)] if 3 <= n < 6 else [] for n in range(9)}
    assert_unchanged(*follow(pool, answers))


@pytest.mark.parametrize("between", [ground(), ground(5)], ids=["gone", "cut"])
def test_nothing_is_made_up_where_the_object_is_not_in_view(follow, shoot, between):
    there = with_animals(ground(), WALK[0])
    pool = shoot([there] * 5 + [between] * 2 + [there] * 5)
    assert_unchanged(*follow(pool, sure([WALK[0]] * 12) | {5: [], 6: []}))
    _, followed = follow(pool, sure([WALK[0]] * 12, 0, 11))
    assert not {*pool[5:7]} & {*followed.pictures}


def test_photos_distant_frames_and_boxes_without_scores_stay(follow, shoot, walk):
    assert_unchanged(*follow(photos(*"abcde"), sure([WALK[0]] * 5) | {2: []}))
    distant = shoot([with_animals(ground(), WALK[0])] * 121)[::30]
    assert_unchanged(*follow(distant, sure([WALK[0]] * 5) | {2: []}))
    assert_unchanged(*follow(walk, {n: [(*WALK[n], np.nan)] for n in (0, 4, 8)}))
    assert_unchanged(*follow(walk, sure(WALK) | {7: [(*WALK[7], np.nan)]}))
    assert_unchanged(*follow(walk, {0: [], 5: []}))


@pytest.mark.parametrize(("speed", "pan", "step"), [(0, 0, 1), (3, 0, 1), (2, 4, 1), (2, 0, 3)])
def test_boxes_are_carried_along_a_curve(follow, shoot, speed, pan, step):
    truth = [box_at(20 + speed * n, 20 + speed * (n - 15) ** 2 // 20) for n in range(31)]
    wide = ground(width=2 * WIDTH)
    pool = shoot(with_animals(wide[:, pan * n :][:, :WIDTH], box) for n, box in enumerate(truth))
    pool, truth = pool[::step], truth[::step]
    _, followed = follow(pool, sure(truth, 0, 15 // step, 30 // step))
    assert_right(followed, pool, truth)
    assert areas(followed.boxes.query("ignore")[CORNERS].to_numpy()).sum() < 500 * len(pool)


def test_neither_a_passer_by_nor_a_doubtful_object_becomes_background(follow, shoot):
    visits = {n: box_at(30 * n, 95) for n in range(3, 6)}
    sitter = box_at(150, 10)
    pool = shoot(with_animals(ground(), WALK[n], sitter, visits.get(n, sitter)) for n in range(9))
    _, followed = follow(pool, {n: [(*WALK[n], 0.9), (*sitter, 0.3)] for n in (0, 8)})
    assert_right(followed, pool, WALK[:9])
    for n, visit in visits.items():
        ignored = boxes_on(followed, pool[n], ignored=True)
        assert (intersections(np.array([visit, sitter]), ignored).max(axis=1) > 400).all()


def test_a_box_that_meets_no_other_is_carried_a_short_way(follow, walk):
    _, followed = follow(walk, sure(WALK, 10))
    assert sorted(picture.frame for picture in followed.pictures) == [*range(6, 15)]
    assert_right(followed, walk[6:15], WALK[6:15])


def test_boxes_without_an_area_in_the_frame_are_not_followed(follow, walk):
    odd = [(*box, 0.9) for box in ([np.nan] * 4, [5, 5, 5, 9], [-50, -50, -5, -5])]
    _, followed = follow(walk[:3], {n: [(*WALK[n], 0.9), *odd] for n in (0, 2)})
    assert_right(followed, walk[1:2], WALK[1:2])


def test_tasks_of_any_length_give_the_same(follow, walk, monkeypatch):
    answers = sure(WALK, 0, 1, 2, 4, 5, 12, 20) | {3: []}
    _, whole = follow(walk, answers)
    monkeypatch.setattr(tracks, "_STRETCH", 4)
    _, pieces = follow(walk, answers)
    assert_right(pieces, walk, WALK)
    for picture in walk:
        np.testing.assert_allclose(boxes_on(pieces, picture), boxes_on(whole, picture))


def test_large_numbered_stills_are_followed_in_their_own_pixels(follow, tmp_path):
    (folder := tmp_path / "img1").mkdir()
    for n, box in enumerate(WALK[:3], 1):
        large = cv2.resize(with_animals(ground(), box), None, fx=8, fy=8)
        cv2.imwrite(str(folder / f"{n:06}.jpg"), large)
    pool, truth = list_pictures(folder), 8 * np.array(WALK[:3])
    assert_right(follow(pool, sure(truth, 0, 2))[1], pool, truth)
