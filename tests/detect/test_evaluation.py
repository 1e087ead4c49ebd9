from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from dkt.core.errors import InputError, collecting_left_out
from dkt.detect import evaluation
from dkt.detect.evaluation import evaluate, seen_by
from dkt.io.annotations.box_set import BoxSet
from dkt.io.pictures import Picture, list_pictures
from dkt.store.detections import read_detections, write_detections
from tests.detect.pictures import clutter

PICTURES = [Picture(f"/data/{n}.jpg", None, f"{n}.jpg") for n in range(4)]


def boxes(*rows, pictures=PICTURES, **columns):
    """Rows are a picture, a class and a place along the top edge."""
    table = pd.DataFrame(rows, columns=["picture", "label", "x1"])
    return BoxSet(pictures, table.assign(y1=0, x2=table["x1"] + 10, y2=10, **columns))


def ap(found, truth, classes=None):
    results = evaluate(found, truth, classes).results.query("metric == 'ap50-all-points'")
    return results.set_index("class")["value"].to_dict()


def photos(folder, seeds, suffix="png"):
    folder.mkdir()
    for n, seed in enumerate(seeds):
        Image.fromarray(clutter(np.random.default_rng(seed))).save(folder / f"{n}.{suffix}")
    return list_pictures(folder)


def test_every_labelled_class_counts_and_only_by_its_own_boxes():
    rows = (0, "car", 0), (1, "Car", 0), (1, "bus", 20), (2, "van", 0)
    truth = boxes(*rows, ignore=[False, False, False, True])
    found = boxes((0, "CAR", 0), (1, "CAR", 0), (1, "tram", 20))
    assert ap(found, truth) == {"bus": 0, "car": 100}
    assert ap(found, truth, ["car"]) == {"car": 100}
    assert ap(boxes(), truth) == {"bus": 0, "car": 0}
    with pytest.raises(InputError, match="no box of class 'van'"):
        ap(found, truth, ["van"])
    with pytest.raises(InputError, match="--rename"):
        ap(boxes((0, "auto", 0)), truth)


def test_boxes_without_a_class_count_for_one_at_most():
    nameless = replace(boxes((0, "object", 0)), nameless=True)
    one, two = boxes((0, "car", 0)), boxes((0, "car", 0), (0, "bus", 0))
    assert ap(one, nameless) == ap(nameless, one) == ap(nameless, two, ["car"]) == {"car": 100}
    for sides in (two, nameless), (nameless, two):
        with pytest.raises(InputError, match="class"):
            ap(*sides)


def test_pictures_that_nobody_labelled_do_not_count():
    found = boxes((0, "car", 0), (1, "car", 0), (2, "car", 0), score=[0.1, 0.9, 0.5])
    assert ap(found, boxes((0, "car", 0), (2, "car", 0)).take([2, 0])) == {"car": 100}
    assert ap(found, boxes((0, "car", 0), (2, "car", 0))) == {"car": pytest.approx(66.6667)}


def test_a_picture_that_was_not_seen_is_counted_and_is_no_miss(tmp_path):
    truth = boxes((0, "car", 0), (1, "car", 0), pictures=photos(tmp_path / "test", [0, 1]))
    found, lost = truth.take([0]), truth.pictures[1].source
    assert ap(found, truth) == {"car": 50}
    assert seen_by(found, truth).pictures == found.pictures
    with collecting_left_out() as left_out:
        assert ap(replace(found, store="found"), truth) == {"car": 100}
    assert [entry.name for entry in left_out] == [lost]
    (tmp_path / "test/1.png").write_bytes(b"damaged")
    with collecting_left_out() as left_out:
        assert ap(found, truth) == {"car": 100}
    assert [entry.name for entry in left_out] == [lost]


def test_namesakes_must_show_the_same_thing(tmp_path):
    truth = boxes((0, "car", 0), pictures=photos(tmp_path / "test", [0, 1]))
    exported = replace(truth, pictures=photos(tmp_path / "export", [0, 1], "jpg"))
    assert ap(exported, truth) == {"car": 100}
    with pytest.raises(InputError, match=r"other pictures .*elsewhere/1\.png"):
        ap(replace(truth, pictures=photos(tmp_path / "elsewhere", [0, 2])), truth)


def test_a_models_boxes_are_true_only_from_its_threshold_up(tmp_path):
    mentor = boxes((0, "car", 0), (1, "car", 0), score=[0.9, 0.1])
    write_detections(mentor, tmp_path / "mentor", thresholds={"car": 0.5}, settings={})
    mentor = read_detections(tmp_path / "mentor")
    assert ap(boxes((0, "car", 0), score=1), mentor) == {"car": 100}
    with pytest.raises(InputError, match="detections first"):
        ap(boxes((0, "car", 0)), mentor)


def test_pictures_are_paired_once_however_many_classes_there_are():
    truth = boxes(*((n % 4, f"class {n}", 0) for n in range(6)))
    with patch.object(evaluation, "match_pictures", wraps=evaluation.match_pictures) as pairing:
        assert list(ap(truth.take([3, 2, 1, 0]), truth).values()) == [100] * 6
    assert pairing.call_count == 1
