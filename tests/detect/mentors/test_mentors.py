import sys
import threading
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from dkt.core.boxes import CORNERS
from dkt.core.errors import InputError
from dkt.detect.hog.detector import HogDetector
from dkt.detect.mentors import assign_mentors
from dkt.detect.mentors.base import Prediction
from dkt.detect.mentors.python import from_callable, from_module
from dkt.detect.mentors.stored import StoredBoxes
from dkt.detect.options import Scan
from dkt.io.annotations.formats import write_boxes
from dkt.io.pictures import Picture, list_pictures
from tests.detect.pictures import random_component
from tests.detect.signs import box_set, find_plates, photos, signs_in

FRAME = np.zeros((20, 30, 3), np.uint8)


@pytest.fixture
def signs(tmp_path):
    return signs_in(tmp_path / "signs", 3, 0)


def ask(mentors, classes, pictures, folder, renames=None):
    sources = assign_mentors(mentors, classes, renames or {})
    return Prediction("x", sources, pictures, Scan(), folder).run()


def detector(label):
    return HogDetector.of(label, (random_component(0),))


def test_a_function_without_labels_serves_the_one_class(signs, tmp_path):
    (found,) = ask(find_plates, ["sign"], signs.pictures, tmp_path)
    sure = found.boxes.query("score > 0.5")
    assert sure[CORNERS].to_numpy().tolist() == signs.boxes[CORNERS].to_numpy().tolist()
    assert found.classes == ["sign"]
    with pytest.raises(InputError, match="one class only"):
        ask(find_plates, ["sign", "car"], signs.pictures, tmp_path)


def test_names_are_mapped_and_other_classes_dropped(signs, tmp_path, caplog):
    mentor = "tests.detect.signs:find_named"
    (found,) = ask(mentor, ["Sign"], signs.pictures, tmp_path, {"plate": "sign"})
    assert found.boxes["label"].tolist() == ["Sign"] * 3
    (found,) = ask(mentor, ["sign"], signs.pictures, tmp_path)
    assert found.boxes.empty
    assert "only Plate, corner" in caplog.text


def test_a_file_of_detections_covers_only_the_pictures_that_it_names(signs, tmp_path):
    scored = replace(signs, boxes=signs.boxes.assign(score=0.75)).take([2, 0])
    write_boxes(scored, tmp_path / "found.csv", "csv")
    (found,) = ask(tmp_path / "found.csv", ["sign"], signs.pictures, tmp_path)
    assert [picture.name for picture in found.pictures] == ["000.png", "002.png"]
    assert found.boxes["score"].tolist() == [0.75, 0.75]
    namesakes = signs_in(tmp_path / "others", 3, 1).pictures
    assert not ask(scored, ["sign"], namesakes, tmp_path)[0].pictures


def test_each_class_gets_the_mentor_named_for_it_or_one_that_knows_it(tmp_path):
    for label in "car", "bus", "tram":
        detector(label).save(tmp_path / "models" / label)
    mentors = [str(tmp_path / "models"), f"van={tmp_path / 'models/car'}", detector("inriaperson")]
    sources = assign_mentors(mentors, ["Bus", "van", "person", "dog"], {})
    served = {source.classes: source.detector.label for source in sources}
    assert served == {("van",): "car", ("Bus",): "bus", ("person",): "inriaperson"}


@pytest.mark.parametrize(
    ("mentors", "message"),
    [
        (detector("bus"), r"cannot find car\. .*--mentor owlvit.*Known: bus"),
        ({"cra": detector("car")}, "not among the classes: car"),
        ("missing.mat", "missing.mat does not exist"),
        ("no_such_module:detect", "No module named 'no_such_module'"),
        (partial(print, threading.Lock()), "cannot be sent to workers"),
        ("math:pi", "pi is not a function"),
    ],
)
def test_mistakes_in_naming_a_mentor_are_explained(mentors, message):
    with pytest.raises(InputError, match=message):
        assign_mentors(mentors, ["car"], {})


@pytest.mark.parametrize(
    "answer", [None, ([[1, 2, 3]], [1]), ([[1, 2, 3, 4]], [np.nan]), ([[9, 9, 3, 4]], [1]), {}]
)
def test_an_unusable_answer_is_explained(answer):
    with pytest.raises(InputError, match="x1, y1, x2, y2"):
        from_callable(lambda frame: answer).detect(FRAME)


def test_answers_may_be_empty_and_are_clipped():
    assert from_callable(lambda frame: ([], [])).detect(FRAME)[0].shape == (0, 4)
    mentor = from_callable(lambda frame: ([[-5, 1, 99, 9], [40, 1, 50, 9]], [1, 2]))
    assert mentor.detect(FRAME)[0].tolist() == [[0, 1, 30, 9]]


def test_a_class_is_made_once_and_an_edit_changes_the_fingerprint(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    file = tmp_path / "own_mentor.py"
    file.write_text("class Net:\n    def __call__(self, frame):\n        return [], []\n")
    mentor = from_module(f"{file}:Net")
    assert mentor.load() is mentor.load()
    file.write_text(file.read_text() + "# better weights\n")
    assert from_module(f"{file}:Net").digest != mentor.digest


def test_pictures_are_enlarged_only_for_a_pool_of_small_objects(data, tmp_path):
    (source,) = assign_mentors(data / "dpm-models/inria_person.mat", ["person"], {})
    (model,) = source.detector.models
    source = replace(source, detector=HogDetector((replace(model, finest_level=0),)))
    distant = list_pictures(data / "pets2009/video.avi", slice(140, 200, 20))
    assert source.for_sizes_in(distant, tmp_path).detector.models[0].finest_level == -10
    assert source.for_sizes_in(signs_in(tmp_path / "signs", 2, 0).pictures, tmp_path) is source


def test_a_module_in_a_package_may_import_its_neighbours(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (package := tmp_path / "own_package").mkdir()
    (package / "weights.py").write_text("SCORE = 0.25")
    for file in "__init__.py", "net.py":
        text = "from .weights import SCORE\ndetect = lambda frame: ([[1, 1, 9, 9]], [SCORE])"
        (package / file).write_text(text)
    for name in "own_package", "own_package.net":
        assert from_module(f"{name}:detect").detect(FRAME).scores.tolist() == [0.25]


def write_mentor(file, score):
    file.parent.mkdir(exist_ok=True)
    file.write_text(
        "import numpy as np\n@np.errstate(all='ignore')\n"
        f"def detect(frame):\n    return [[1, 1, 9, 9]], [{score}]\n"
    )


@pytest.mark.parametrize("name", ["edited_mentor", "edited_mentor.py", "./edited_mentor"])
def test_an_edited_mentor_runs_its_new_code(tmp_path, monkeypatch, name):
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.chdir(tmp_path)
    fingerprints = set()
    for score in 0.1, 0.9:
        write_mentor(tmp_path / "edited_mentor.py", score)
        mentor = from_module(f"{name}:detect")
        fingerprints.add(mentor.digest)
        assert mentor.detect(FRAME)[1].tolist() == [score]
    assert len(fingerprints) == 2


def test_files_of_one_name_are_mentors_with_parses_of_their_own(signs, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    mentors = {name: f"{tmp_path / name}/mentor.py:detect" for name in "ab"}
    write_mentor(tmp_path / "a/mentor.py", 0.25)
    write_mentor(tmp_path / "b/mentor.py", 0.75)
    answers = ask(mentors, ["a", "b"], signs.pictures, tmp_path / "work")
    assert [set(found.boxes["score"]) for found in answers] == [{0.25}, {0.75}]
    (again,) = ask({"a": mentors["a"]}, ["a"], signs.pictures, tmp_path / "work")
    assert again.boxes.equals(answers[0].boxes)


def test_detections_go_to_the_pool_first_and_elsewhere_only_by_name():
    def frames(clip):
        return [Picture(f"/{clip}", number, clip) for number in range(4)]

    def places(named, pool, others):
        found = box_set(named, [(n, 0, 0, 1, 1, n) for n in range(len(named))])
        result = StoredBoxes(name="x", found=found).for_pictures(pool, others).found
        return {result.pictures[box.picture].source for box in result.boxes.itertuples()}, result

    monday, friday = frames("mon.mp4"), frames("fri.mp4")
    pool, stills = ([Picture(f"/{f}/0001.jpg", None, "0001.jpg")] for f in ("pool", "stills"))
    for others in friday, stills:
        assert places(frames("det"), monday[2:], others)[0] == {"/mon.mp4"}
    assert list(places(frames("det"), monday[:2], monday[2:])[1].pictures) == monday
    rows = photos("stills/0001.jpg", "pool/0001.jpg")
    assert places(rows[1:], pool, stills)[0] == {"/pool/0001.jpg"}
    assert places(rows[:1], pool, stills)[0] == {"/stills/0001.jpg"}
    assert places(rows, pool, stills)[1].boxes["score"].tolist() == [1, 0]
