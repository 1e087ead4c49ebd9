import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from PIL import Image

import dkt
from dkt.detect.folders import record_classes
from dkt.detect.hog.detector import ClassModel, HogDetector
from dkt.detect.model import Detections, detect_all
from tests.detect.pictures import clutter, random_component

RELEASED = Path(__file__).parents[1] / "fixtures" / "detector-v1.zarr"


def detector_of(*labels, seed=0):
    models = (
        ClassModel(label, (random_component(seed + n),), n / 10) for n, label in enumerate(labels)
    )
    return HogDetector(tuple(models))


def test_detections_are_a_pair_that_also_has_labels():
    frame = clutter(np.random.default_rng(0))
    found = pickle.loads(pickle.dumps(detector_of("fox", "badger").detect(frame, threshold=-9)))
    boxes, scores = found
    assert set(found.labels) == {"fox", "badger"}
    assert len(boxes) == len(scores) == len(found.labels)
    assert (boxes.dtype, scores.dtype) == (np.float32, np.float32)


def test_a_palette_image_is_seen_in_its_colours():
    image, detector = (
        Image.fromarray(clutter(np.random.default_rng(0))).quantize(),
        detector_of("a"),
    )
    expected = detector.detect(np.asarray(image.convert("RGB")), threshold=-9)
    np.testing.assert_array_equal(detector.detect(image, threshold=-9).scores, expected.scores)


def test_a_folder_is_one_detector_and_each_class_another(tmp_path):
    detector_of("fox", "cat/dog").save(tmp_path / "model")
    both = dkt.load(tmp_path / "model")
    assert isinstance(both, dkt.Detector)
    assert (both.thresholds, both.threshold) == ({"fox": 0, "cat/dog": 0.1}, 0)
    assert dkt.load(tmp_path / "model/cat%2Fdog").label == "cat/dog"
    assert xr.open_zarr(tmp_path / "model/fox", consolidated=False).attrs["label"] == "fox"
    with pytest.raises(dkt.InputError, match="several classes"):
        _ = both.label
    with pytest.raises(dkt.InputError, match="no class 'fix'"):
        both.of_class("fix")


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("first", [["a"], ["a", "b"], "plain folder"])
@pytest.mark.parametrize("second", [["c"], ["b", "c"]])
def test_a_new_detector_takes_the_whole_place_and_nothing_is_lost(
    tmp_path, first, second, overwrite
):
    out, old = tmp_path / "model", detector_of(*(first if isinstance(first, list) else "ab"))
    old.save(out)
    if first == "plain folder":
        (out / "zarr.json").unlink()
    (out / "notes.txt").write_text("mine")
    new = detector_of(*second, seed=5)
    new.save(out, overwrite=overwrite)
    assert dkt.load(out).fingerprint == new.fingerprint
    assert (out / "notes.txt").read_text() == "mine"
    kept = {dkt.load(p.parent).fingerprint for p in tmp_path.glob("model.work/**/root")}
    assert kept == (set() if overwrite else {old.of_class(c).fingerprint for c in old.labels})


def test_saving_the_same_again_sets_nothing_aside(tmp_path):
    for _ in range(2):
        detector_of("a", "b").save(tmp_path / "model")
    assert not (tmp_path / "model.work").exists()


def test_a_folder_that_lists_its_classes_misses_a_lost_one(tmp_path):
    for label in "fox", "owl":
        detector_of(label).save(tmp_path / label)
    record_classes(tmp_path, ["fox", "owl"])
    assert dkt.load(tmp_path).labels == ("fox", "owl")
    shutil.rmtree(tmp_path / "owl")
    with pytest.raises(dkt.InputError, match="owl is missing"):
        dkt.load(tmp_path)


def test_two_detectors_of_one_class_are_not_one_model(tmp_path):
    for name in "old", "new":
        detector_of("fox").save(tmp_path / name)
    with pytest.raises(dkt.InputError, match="both detect 'fox'"):
        dkt.load(tmp_path)


@pytest.mark.parametrize("released", [False, True])
def test_a_partial_copy_is_refused_or_is_the_same_detector(tmp_path, released):
    model = tmp_path / "model"
    shutil.copytree(RELEASED, model) if released else detector_of("a", "b").save(model)
    whole, refused = dkt.load(model).fingerprint, []
    for lost in [p for p in model.rglob("*") if p.name not in ("c", "0") or p.is_file()]:
        if lost.is_relative_to(model / "a"):
            continue
        lost.rename(tmp_path / "aside")
        try:
            assert dkt.load(model).fingerprint == whole, lost
        except dkt.InputError as error:
            assert "is damaged" in str(error), lost
            refused.append(lost.name)
        (tmp_path / "aside").rename(lost)
    assert {"root", "zarr.json", "0"} <= set(refused)


def test_loading_and_detecting_import_no_heavy_library():
    program = (
        f"import sys, numpy, dkt; dkt.load({str(RELEASED)!r}).detect(numpy.zeros((64, 64), 'u1'))\n"
        "print(*{'dask', 'distributed', 'sklearn', 'matplotlib'} & set(sys.modules))"
    )
    assert not subprocess.check_output([sys.executable, "-c", program]).strip()


def test_another_kind_runs_beside_hog_detectors():
    class Corner(dkt.Detector):
        thresholds, kind, min_size, training, fingerprint = {"corner": 0.5}, "rule", 8, {}, ""
        lowest_score, of_class, from_height, _datasets = 0.01, None, None, None

        @classmethod
        def _find(cls, several, picture, *, threshold, **options):
            box = np.array([[0, 0, 8, 8]])
            return [Detections(box, np.array([threshold]), np.array(["corner"])) for _ in several]

    frame, fox = clutter(np.random.default_rng(0)), detector_of("fox")
    first, corner, last = detect_all([fox, Corner(()), detector_of("a", "b")], frame)
    np.testing.assert_array_equal(first.scores, fox.detect(frame, threshold=-1.1).scores)
    assert (corner.scores.tolist(), set(last.labels)) == ([0.01], {"a", "b"})
    assert Corner(()).detect(frame, region=(5, 6, 50, 60)).boxes.tolist() == [[5, 6, 13, 14]]


def test_classes_are_saved_into_a_users_folder_which_stays_the_users(tmp_path):
    detector_of("fox", seed=9).save(tmp_path / "mentor")
    (notes := tmp_path / "notes.txt").write_text("mine")
    file = notes.stat().st_ino
    for labels in ["a", "b"], ["b"]:
        detector_of(*labels).save(tmp_path, overwrite=True)
        assert {p.name for p in tmp_path.iterdir()} == {*labels, "mentor", "notes.txt"}
    assert notes.stat().st_ino == file
    with pytest.raises(dkt.InputError, match="did not write it"):
        detector_of("b", "notes.txt").save(tmp_path)


@pytest.mark.parametrize("labels", ["a", "ab"])
def test_a_hidden_file_does_not_fill_a_folder(tmp_path, labels):
    (out := tmp_path / "model").mkdir()
    (out / ".gitkeep").touch()
    detector_of(*labels).save(out)
    assert dkt.load(out).labels == tuple(labels)
    assert (out / ".gitkeep").exists()
    assert not (tmp_path / "model.work").exists()


def test_a_kind_that_a_later_dkt_added_is_named(tmp_path):
    detector_of("a").save(tmp_path)
    root = tmp_path / "zarr.json"
    root.write_text(root.read_text().replace('"template"', '"lattice"'))
    with pytest.raises(dkt.InputError, match=r"lattice\. Upgrade dkt"):
        dkt.load(tmp_path)
