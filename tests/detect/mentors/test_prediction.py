import sys

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from dkt.core.boxes import CORNERS
from dkt.core.errors import InputError
from dkt.detect.hog.detector import LOWEST_SCORE, HogDetector
from dkt.detect.mentors import open_mentor
from dkt.detect.mentors.base import Prediction
from dkt.detect.options import Scan
from dkt.detect.predict import detection_bag
from dkt.detect.units import stable_batches
from dkt.io.pictures import decode, list_pictures
from tests.detect.pictures import random_component
from tests.detect.signs import find_plates, photos, signs_in, write_clip

MODELS = [
    HogDetector.of("a", (random_component(0),)),
    HogDetector.of("b", (random_component(1, 6, 3),)),
]


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_clip(tmp_path_factory.mktemp("clip") / "clip.mp4", 40)


CALLS = []


def counting(frame):
    CALLS.append(frame.sum())
    return find_plates(frame)


@pytest.fixture(autouse=True)
def no_calls_yet():
    CALLS.clear()


def predict(mentors, pictures, folder, scan=None):
    sources = [source for mentor in mentors for source in open_mentor(mentor, {})]
    return Prediction("x", sources, pictures, scan or Scan(), folder).run()


def test_workers_give_each_frame_once_and_what_each_model_gives_alone(clip, tmp_path, client):
    frames = list_pictures(clip)
    for model, found in zip(MODELS, predict(MODELS, frames, tmp_path), strict=True):
        assert [picture.frame for picture in found.pictures] == list(range(40))
        for (_, rows), (_, rgb, _) in zip(found.by_picture(), decode(frames), strict=True):
            boxes, scores = model.detect(rgb, threshold=LOWEST_SCORE)
            np.testing.assert_array_equal(rows[CORNERS], boxes)
            np.testing.assert_array_equal(rows["score"], scores)


def test_one_more_clip_is_the_only_one_predicted_whatever_the_scan(clip, tmp_path):
    (first,) = predict([counting], list_pictures(clip), tmp_path)
    more = list_pictures([clip, write_clip(tmp_path / "more.mp4", 2)])
    (second,) = predict([counting], more, tmp_path, Scan(min_size=30, fast=True))
    assert len(CALLS) == 40 + 2 + 3  # three are shown again, to see that it is the same mentor
    pd.testing.assert_frame_equal(second.take(range(40)).boxes, first.boxes)


def test_another_choice_of_frames_repeats_none(clip, tmp_path):
    frames = list_pictures(clip)
    predict([counting], frames[::2], tmp_path)
    for calls in 20 + 7 + 3, 20 + 7 + 6:
        (found,) = predict([counting], frames[::3], tmp_path)
        assert len(CALLS) == calls
    (fresh,) = predict([counting], frames[::3], tmp_path / "fresh")
    assert found.pictures == fresh.pictures
    pd.testing.assert_frame_equal(found.boxes, fresh.boxes)


class Counter:
    def __init__(self, score):
        self.score, self.calls = score, 0

    def __call__(self, frame):
        self.calls += 1
        return [[1, 1, 9, 9]], [self.score]


def test_an_object_stays_the_same_mentor_through_calls_but_not_through_new_settings(clip, tmp_path):
    mentor, frames = Counter(0.25), list_pictures(clip)
    for calls in 40, 43, 46:
        predict([mentor], frames, tmp_path)
        assert mentor.calls == calls
    predict([fresh := Counter(0.25)], frames, tmp_path)
    assert fresh.calls == 3
    mentor.score = 0.75
    assert set(predict([mentor], frames, tmp_path)[0].boxes["score"]) == {0.75}


WEIGHED = """import pathlib
def weight():
    return float(pathlib.Path(__file__).with_name("weights.txt").read_text())
AT_IMPORT = weight()
def function(frame):
    return ([[1, 1, 9, 9]], [AT_IMPORT]) if frame.any() else ([], [])
class Network:
    def __init__(self):
        self.weight = weight()
    def __call__(self, frame):
        return ([[1, 1, 9, 9]], [self.weight]) if frame.any() else ([], [])
"""


@pytest.mark.parametrize("name", ["function", "Network"])
def test_new_weights_are_noticed_though_most_pictures_are_empty(tmp_path, monkeypatch, name):
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "mentor.py").write_text(WEIGHED)
    for number in range(40):
        Image.new("L", (20, 20), int(number in (17, 33))).save(tmp_path / f"{number:02}.png")
    pictures = list_pictures(tmp_path)
    for weight, shown in (0.5, pictures[:30]), (0.51, pictures[30:]), (0.51, pictures):
        (tmp_path / "weights.txt").write_text(str(weight))
        (found,) = predict([f"{tmp_path}/mentor.py:{name}"], shown, tmp_path / "work")
        assert set(found.boxes["score"]) == {weight}


def test_an_edited_photo_is_not_taken_for_a_changed_mentor(clip, tmp_path):
    pictures = signs_in(tmp_path / "signs", 6, 0).pictures
    predict([counting], [*pictures, *list_pictures(clip)], tmp_path / "work")
    for photo in pictures[:3]:
        Image.new("RGB", (50, 50)).save(photo.source)
    predict([counting], list_pictures(clip), tmp_path / "work")
    assert len(CALLS) == 6 + 40 + 3


def test_a_crowd_keeps_all_its_sure_boxes_and_only_unlikely_ones_are_cut(tmp_path):
    pictures = signs_in(tmp_path / "signs", 1, 0).pictures
    for sure, kept in (500, 500), (20, 300):
        answer = [[1, 1, 9, 9]] * 900, [0.9] * sure + [0.01] * (900 - sure)
        assert len(predict([lambda _, a=answer: a], pictures, tmp_path)[0].boxes) == kept


def test_one_more_photo_changes_one_batch():
    names = [f"{number:04}.jpg" for number in range(300)]
    before = stable_batches(photos(*names[:7], *names[8:]))
    assert sum(batch not in before for batch in stable_batches(photos(*names))) <= 2
    assert [photo for batch in before for photo in batch] == photos(*names[:7], *names[8:])


def test_a_broken_photo_is_left_out_and_predicted_once_mended(tmp_path):
    pictures = signs_in(tmp_path / "signs", 3, 0).pictures
    file = tmp_path / "signs/001.png"
    whole = file.read_bytes()
    for content, count in (whole[:200], 2), (whole, 3):
        file.write_bytes(content)
        (found,) = predict([counting], pictures, tmp_path / "work")
        assert len(found.pictures) == count


def test_the_bag_is_lazy_and_has_numbers_and_times(clip, client):
    def refuse(frame):
        raise AssertionError

    assert detection_bag(refuse, clip).npartitions > 1
    records = detection_bag(MODELS[0], clip, frames=slice(3, 40, 2)).compute()
    assert [record["frame"] for record in records] == list(range(3, 40, 2))
    assert [record["seconds"] for record in records] == pytest.approx(np.arange(3, 40, 2) / 10)
    ((_, rgb, _),) = decode(list_pictures(clip, slice(3, 4)))
    expected = MODELS[0].detect(rgb, threshold=LOWEST_SCORE)
    np.testing.assert_array_equal(records[0]["boxes"], expected.boxes)


@pytest.mark.parametrize("sizes", [(0, None), (80, 40), (np.nan, None)])
def test_impossible_sizes_are_refused(sizes):
    with pytest.raises(InputError, match="--min-size"):
        Scan(*sizes)
