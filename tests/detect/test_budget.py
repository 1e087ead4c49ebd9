from collections import Counter

import numpy as np
import pytest

from dkt.core.errors import InputError, collecting_left_out
from dkt.detect.budget import best_first, most_useful
from dkt.detect.relatives import signatures_of
from dkt.io.pictures import list_pictures
from tests.detect.footage import WIDTH, box_at, film, ground, with_animals
from tests.photos import scene

VISITS = [*range(60, 80), *range(300, 320)]


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return tmp_path_factory.mktemp("work")


@pytest.fixture(scope="module")
def trap(work):
    """A fixed camera with two visits in 400 frames, changing light, and a bush in the wind."""
    rng, frames = np.random.default_rng(0), []
    for n in range(400):
        frame = with_animals(ground(), box_at(20 + 6 * (n % 20))) if n in VISITS else ground()
        frame[:30, :30] = np.roll(frame[:30, :30], rng.integers(-2, 3), axis=1)
        frames.append(frame * (0.85 + 0.15 * np.sin(n / 20)))
    return film(work / "trap.mp4", frames)


@pytest.fixture(scope="module")
def pan(work):
    wide = ground(1, 4 * WIDTH)
    return film(work / "pan.mp4", [wide[:, 3 * n :][:, :WIDTH] for n in range(160)])


def numbers(pictures):
    return [picture.frame for picture in pictures]


@pytest.mark.parametrize("seed", range(3))
def test_most_show_the_rare_visits_and_some_nothing(trap, work, seed):
    chosen = numbers(most_useful(trap, 16, work, seed))
    assert chosen == sorted(set(chosen))
    visits = Counter(n // 100 if n in VISITS else None for n in chosen)
    assert (visits[0] >= 5, visits[3] >= 5, visits[None] >= 2, visits.total()) == (1, 1, 1, 16)


def test_steady_change_is_sampled_evenly(pan, work):
    assert np.diff([0, *numbers(most_useful(pan, 16, work)), 160]).max() <= 20


def test_a_short_clip_and_a_still_one_are_heard_beside_a_long_one(pan, work, tmp_path):
    short = film(tmp_path / "short.mp4", [with_animals(ground(2), box_at(9 * n)) for n in range(8)])
    still = film(tmp_path / "still.mp4", [ground(3)] * 8)
    names = Counter(picture.name for picture in most_useful(pan + short + still, 16, work))
    assert names["pan.mp4"] > names["short.mp4"] >= 1
    assert names["still.mp4"] >= 1


def test_more_of_either_keeps_the_choice(trap, pan, work):
    assert best_first(trap + pan, 60, work)[:20] == best_first(trap + pan, 20, work)
    assert len({*most_useful(pan[:120], 12, work)} - {*most_useful(pan, 18, work)}) <= 1
    assert {*most_useful(pan, 10, work)} <= {*most_useful(trap + pan, 30, work)}


def test_weights_and_seen_frames_steer_it(pan, work):
    weights = np.where(np.arange(160) < 40, 90.0, 5.0)
    assert sum(n < 40 for n in numbers(best_first(pan, 10, work, weights=weights))) >= 9
    assert len(best_first(pan, 10, work, weights=np.zeros(160))) == 10
    assert min(numbers(best_first(pan, 5, work, seen=pan[:80:4]))) > 80
    assert best_first(pan, 5, work, seen=pan[1:]) == pan[:1]


def test_copies_come_last_and_unreadable_photos_never(tmp_path):
    for n in range(18):
        scene(n % 6).save(tmp_path / f"{n:02}.jpg", quality=90 + n // 12)
    (tmp_path / "broken.jpg").write_bytes(b"\xff\xd8")
    pool = list_pictures(tmp_path)
    with collecting_left_out():
        order = [int(picture.stem) % 6 for picture in best_first(pool, 30, tmp_path / "work")]
    assert (sorted(order[:6]), len(order)) == ([*range(6)], 18)


def test_counts_at_the_limits(pan, tmp_path):
    assert most_useful(pan, 160, tmp_path / "work") == pan
    assert not (tmp_path / "work").exists()
    assert best_first([], 3, tmp_path) == []
    with pytest.raises(InputError, match="1 or more"):
        most_useful(pan, 0, tmp_path)


def test_another_choice_from_a_pool_is_not_decoded_again(tmp_path, pan, monkeypatch):
    every = signatures_of(pan, tmp_path)
    monkeypatch.delattr("dkt.detect.relatives.decode")
    assert signatures_of(pan[5::7], tmp_path).tobytes() == every[5::7].tobytes()
