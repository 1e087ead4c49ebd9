import shutil
from dataclasses import replace

import pytest

from dkt.core.errors import InputError, counting_left_out
from dkt.detect.apprenticeship import Apprenticeship
from dkt.detect.hog import trainer
from dkt.detect.hog.detector import HogDetector
from dkt.detect.mentors.base import Prediction
from dkt.detect.mentors.stored import read_boxes
from dkt.detect.model import load_detector
from dkt.detect.options import DetectOptions, Scan
from dkt.detect.predict import Predict, predict_boxes
from dkt.detect.train import Train, _pool_of, train_detectors
from dkt.io.annotations.box_set import concatenate
from dkt.store.detections import write_detections
from tests.detect.pictures import random_component
from tests.detect.signs import box_set, find_plates, signs_in, write_clip


def test_frames_exported_for_review_come_back_as_labels_and_teach_in_turn(tmp_path, caplog):
    caplog.set_level("INFO")
    clip, review = write_clip(tmp_path / "clip.mp4", 8), tmp_path / "review"
    predict_boxes(find_plates, clip, review, classes="sign", out_format="voc")
    first = train_detectors("sign", tmp_path / "first", extend=review)["sign"]
    assert first.training["boxes_given"] == 6  # two of the frames repeat another

    signs_in(tmp_path / "pool", 5, 1)
    predict_boxes(tmp_path / "first", tmp_path / "pool", tmp_path / "found")
    labelled = signs_in(tmp_path / "labelled", 6, 2)
    second = train_detectors(
        "all", tmp_path / "second", labelled=labelled, extend=tmp_path / "found"
    )
    assert "sees the labelled set, to choose the threshold" in caplog.text
    assert 9 <= second["sign"].training["boxes_given"] <= 12


def test_a_threshold_that_nothing_passes_is_explained(tmp_path):
    signs_in(tmp_path / "pool", 2, 1)
    predict_boxes(find_plates, tmp_path / "pool", tmp_path / "found", classes="sign")
    with pytest.raises(InputError, match="Lower --threshold"):
        train_detectors("sign", tmp_path / "model", extend=tmp_path / "found", threshold=2)


class Shown(Exception):
    pass


@pytest.fixture
def examples(monkeypatch, tmp_path):
    """Returns what `train_detectors` would train each class on."""

    def fit(examples, *arguments, **options):
        raise Shown(examples)

    def train(classes, **options):
        with pytest.raises(Shown) as shown:
            train_detectors(classes, tmp_path / "model", **options)
        return shown.value.args[0]

    monkeypatch.setattr(trainer, "fit", fit)
    return train


@pytest.mark.parametrize("score", [0.9, float("nan")])
def test_a_source_of_another_class_is_no_background(tmp_path, examples, score):
    pictures = signs_in(tmp_path / "pool", 2, 0).pictures
    cars = box_set(pictures[:1], [(0, 0, 0, 30, 30, score)], "car")
    people = box_set(pictures[1:], [(0, 0, 0, 30, 30, 0.9)], "person")
    assert examples("person", extend=[cars, people])["person"].pictures == pictures[1:]
    both = examples("all", labelled=cars, extend=people)
    assert (both["car"].pictures, both["person"].pictures) == (pictures[:1], pictures[1:])


@pytest.mark.parametrize("given_as", ["labelled", "extend"])
def test_boxes_without_a_class_teach_one_class_at_most(tmp_path, examples, given_as):
    signs = signs_in(tmp_path / "signs", 2, 0)
    nameless = {given_as: replace(signs, declared=(), nameless=True)}
    assert len(examples("car", **nameless)["car"].boxes) == 2
    with pytest.raises(InputError, match="class"):
        examples(["car", "bus"], **nameless)


@pytest.mark.parametrize(("name", "rename"), [("Car", {}), ("auto", {"car": "auto"})])
def test_a_store_keeps_its_threshold_when_renamed_or_narrowed(tmp_path, examples, name, rename):
    pictures = signs_in(tmp_path / "pool", 3, 0).pictures
    found = box_set(pictures, [(n, 0, 0, 30, 30, s) for n, s in enumerate([0.9, 0.6, 0.9])], "car")
    write_detections(found, tmp_path / "found", thresholds={"car": 0.8}, settings={})
    narrowed = read_boxes(tmp_path / "found", frames=slice(2))
    assert examples(name, extend=narrowed, rename=rename)[name].pictures == pictures[:1]
    with pytest.raises(InputError, match="no splits"):
        read_boxes(tmp_path / "found", split="val")


def test_the_threshold_is_chosen_in_the_scan_mode_of_the_store(tmp_path, examples, monkeypatch):
    labelled, scans, run = signs_in(tmp_path / "signs", 2, 0), [], Prediction.run
    signs_in(tmp_path / "pool", 2, 1)
    HogDetector.of("own", (random_component(0),)).save(tmp_path / "mentor")
    monkeypatch.setattr(Prediction, "run", lambda job: scans.append(job.scan) or run(job))
    options = {"rename": {"own": "Board"}, "min_size": 60}
    predict_boxes(tmp_path / "mentor", tmp_path / "pool", tmp_path / "found", **options)
    examples("sign", labelled=labelled, extend=tmp_path / "found", rename={"board": "sign"})
    assert scans == [Scan(60, fast=False)] * 2


def test_a_model_that_changed_since_its_store_does_not_choose_the_threshold(
    tmp_path, examples, monkeypatch
):
    labelled = signs_in(tmp_path / "signs", 2, 0)
    signs_in(tmp_path / "pool", 2, 1)
    HogDetector.of("sign", (random_component(0),)).save(tmp_path / "mentor")
    predict_boxes(tmp_path / "mentor", tmp_path / "pool", tmp_path / "found", min_size=60)
    HogDetector.of("sign", (random_component(1),)).save(tmp_path / "mentor")
    monkeypatch.setattr(Prediction, "run", None)
    assert len(examples("sign", labelled=labelled, extend=tmp_path / "found")["sign"].pictures) >= 2


def test_a_mentor_trained_on_the_labels_is_judged_on_halves_that_it_did_not_see(tmp_path, examples):
    labelled = signs_in(tmp_path / "signs", 4, 0)
    counts = {"pictures": 4, "boxes_given": 4}
    HogDetector.of("sign", (random_component(0),), training=counts).save(tmp_path / "mentor")
    predict_boxes(tmp_path / "mentor", tmp_path / "signs", tmp_path / "found", min_size=60)
    first = examples("sign", labelled=labelled, extend=tmp_path / "found")["sign"]
    assert len(first.pictures) == 2


def unsure_of_some(frame):
    """Sure of a plate on the left, and doubtful of one on the right."""
    ((x1, y1, x2, y2), _), _ = find_plates(frame)
    return [[x1, y1, x2, y2], [0, 0, 30, 40]], [0.9 if x1 < 50 else 0.3, 0.2]


def table_of(boxes):
    return boxes.boxes.drop(columns="score").round().to_numpy().tolist()


@pytest.mark.parametrize("out_format", ["voc", "yolo"])
@pytest.mark.parametrize("given_as", ["extend", "labelled"])
def test_an_uncorrected_export_teaches_what_its_store_would(
    tmp_path, examples, out_format, given_as
):
    signs_in(pool := tmp_path / "pool", 6, 0)
    predict_boxes(unsure_of_some, pool, tmp_path / "found", classes="sign")
    predict_boxes(unsure_of_some, pool, tmp_path / "out", classes="sign", out_format=out_format)
    review = shutil.move(tmp_path / "out", tmp_path / "passed on")
    assert not any(bytes(tmp_path) in f.read_bytes() for f in review.rglob("zarr.json"))
    expected = examples("sign", extend=tmp_path / "found")["sign"]
    taught = examples("sign", **{given_as: review})["sign"]
    assert 0 < len(expected.pictures) < 6
    assert [p.stem[-3:] for p in taught.pictures] == [p.stem for p in expected.pictures]
    assert table_of(taught) == table_of(expected)


@pytest.mark.parametrize("given_as", ["extend", "labelled"])
def test_only_corrected_pictures_of_an_export_are_labels(tmp_path, examples, given_as):
    signs_in(pool := tmp_path / "pool", 6, 0)
    predict_boxes(unsure_of_some, pool, out := tmp_path / "out", classes="sign", out_format="voc")
    wrong, *right = (f for f in sorted(out.glob("Annotations/*")) if "<object>" in f.read_text())
    wrong.write_text("<annotation></annotation>")
    taught = examples("sign", **{given_as: out}, threshold=99)["sign"]
    assert sorted(p.source[-7:-4] for p in taught.pictures) == [f.stem for f in [wrong, *right]]
    assert (~taught.boxes["ignore"]).sum() == len(right) > 0


def test_training_again_into_one_place_keeps_every_earlier_detector(tmp_path):
    signs, out = signs_in(tmp_path / "signs", 3, 0), tmp_path / "model"
    labelled = concatenate([signs, replace(signs, boxes=signs.boxes.assign(label="plate"))])
    for classes in ["sign"], ["plate", "sign"], ["plate"]:
        train_detectors(classes, out, labelled=labelled)
        assert list(load_detector(out).labels) == classes
    assert load_detector(tmp_path / "model.work/replaced/1/model").labels == ("sign",)


def test_plans_leave_finished_work_out(tmp_path):
    signs = signs_in(pool := tmp_path / "pool", 3, 0)
    clip, found, model = write_clip(tmp_path / "a.mp4", 2), tmp_path / "found", tmp_path / "model"
    predict_boxes(find_plates, pool, found)
    for inputs, count in (pool, 0), ([pool, clip], 2):
        assert [p.count for p in Predict(find_plates, inputs, found, Scan()).plan(None)] == [count]
    train_detectors("sign", model, labelled=signs)
    for seed, count in (0, 0), (1, 1):
        step = Train("sign", model, DetectOptions(seed=seed), labelled=signs)
        assert len(step.plan(None)) == count


def test_a_models_low_scores_are_no_labels(tmp_path, examples):
    signs_in(pool := tmp_path / "pool", 2, 0)
    predict_boxes(find_plates, pool, tmp_path / "found", classes="sign")
    assert len(examples("sign", labelled=tmp_path / "found")["sign"].boxes) == 2


def test_a_moved_project_still_asks_the_model_that_made_its_store(tmp_path, examples, caplog):
    caplog.set_level("INFO")
    labelled, old, new = signs_in(tmp_path / "signs", 2, 0), tmp_path / "old", tmp_path / "new"
    signs_in(old / "pool", 2, 1)
    HogDetector.of("sign", (random_component(0),)).save(old / "mentor")
    predict_boxes(old / "mentor", old / "pool", old / "found", min_size=60)
    old.rename(new)
    examples("sign", labelled=labelled, extend=new / "found")
    assert f"{new}/mentor sees the labelled set" in caplog.text
    shutil.rmtree(new / "mentor/root")
    examples("sign", labelled=labelled, extend=new / "found")
    assert "is not asked" in caplog.text


def test_stored_boxes_do_not_teach_on_a_namesake_that_replaced_their_photo(
    tmp_path, examples, caplog
):
    pictures = signs_in(tmp_path / "card", 2, 0).pictures
    found = predict_boxes(find_plates, tmp_path / "card", tmp_path / "found", classes="sign")
    shutil.copy(signs_in(tmp_path / "next", 1, 1).pictures[0].source, pictures[0].source)
    with counting_left_out():
        for stored in tmp_path / "found", found:
            assert examples("sign", extend=stored)["sign"].pictures == pictures[1:]
    assert len(read_boxes(tmp_path / "found").pictures) == 2
    assert "Left out 1 picture (changed since" in caplog.text


def test_a_store_of_chosen_frames_gives_back_those_between_them(tmp_path, examples, monkeypatch):
    clip, pools, mine = write_clip(tmp_path / "clip.mp4", 24), [], Apprenticeship.mine
    monkeypatch.setattr(
        Apprenticeship, "mine", lambda *given, pool: pools.append(pool) or mine(*given)
    )
    options = {"classes": "sign", "frames": slice(1, None, 2), "mentor_images": 4}
    seen = [p.frame for p in predict_boxes(find_plates, clip, tmp_path / "a", **options).pictures]
    examples("sign", extend=read_boxes(tmp_path / "a", frames=slice(seen[3])))
    assert [picture.frame for picture in pools[0]] == list(range(seen[0], seen[2] + 1, 2))


def test_no_frames_are_given_back_of_another_split_or_of_a_lost_clip(tmp_path):
    (home := tmp_path / "set").mkdir()
    clip, table = write_clip(home / "clip.mp4", 12), home / "boxes.csv"
    rows = (f"clip.mp4,{n},{'test' if n % 2 else 'train'},sign,5,5,50,70" for n in range(12))
    table.write_text("\n".join(["image,frame,split,label,x1,y1,x2,y2", *rows]))
    options = {"classes": "sign", "mentor_images": 3}
    assert not _pool_of(predict_boxes(find_plates, home, tmp_path / "a", split="train", **options))
    assert _pool_of(found := predict_boxes(find_plates, clip, tmp_path / "b", **options))
    clip.unlink()
    assert not _pool_of(found)
