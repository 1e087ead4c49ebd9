import pandas as pd
import pytest
from onnxruntime import InferenceSession
from typer.testing import CliRunner

from dkt.cli.detect import app
from dkt.cli.detect_options import frame_range, prompts, renames, score
from dkt.core.errors import InputError
from dkt.detect.hog.detector import HogDetector
from dkt.io.annotations.formats import write_boxes
from tests.detect.neural.cells import GREEN, cell_detector, painted
from tests.detect.pictures import random_component
from tests.detect.signs import signs_in

MENTOR = "tests.detect.signs:find_plates"


def detect(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def test_the_three_steps_follow_each_other(tmp_path, two_workers):
    pool, found, model = tmp_path / "pool", tmp_path / "found", tmp_path / "model"
    write_boxes(signs_in(pool, 6, 0), tmp_path / "truth.csv", "csv")
    there = "--scheduler", two_workers.scheduler_address
    printed = detect("predict", MENTOR, pool, "--class", "sign", "--out", found, *there)
    assert printed == f"6 boxes on 6 pictures are in {found}, with 6 more below the threshold\n"
    detect("train", "--class", "sign", "--extend", found, "--out", model, *there)
    detect("predict", model, pool, "--out", tmp_path / "own.json", *there)
    out = tmp_path / "results.csv"
    printed = detect("evaluate", tmp_path / "own.json", tmp_path / "truth.csv", "--out", out)
    assert "6 labelled boxes on 6 test pictures" in printed
    assert pd.read_csv(out)["value"][0] == 100


def test_a_dry_run_plans_every_stage_and_writes_nothing(tmp_path):
    signs_in(tmp_path / "pool", 3, 1)
    write_boxes(signs_in(tmp_path / "labelled", 5, 0), tmp_path / "labels.csv", "csv")
    before = sorted(tmp_path.rglob("*"))
    printed = detect(
        *("run", tmp_path / "pool", "--labelled", tmp_path / "labels.csv", "--class", "sign"),
        *("--mentor", MENTOR, "--out", tmp_path / "run", "--dry-run"),
    )
    assert all(stage in printed for stage in ("predict pool", "train sign", "Nothing was written"))
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    "arguments",
    [
        f"predict {MENTOR} typo",
        "predict typo.mat pool",
        f"predict {MENTOR} pool --draw typo.avi",
        "train --class sign --labelled typo",
        "train --class typo --labelled labels.csv",
        "train --class sign --labelled labels.csv --kind typo",
        "run pool --class sign --labelled labels.csv --groups typo.csv",
        "train --class sign --labelled labels.csv --backbone typo",
        "run pool --class sign --labelled labels.csv --mentor-images typo",
        "suggest pool --count 2 --labelled typo",
        "run pool --class sign --mentor typo:detect",
        "run typo.txt --class sign --labelled labels.csv",
    ],
)
def test_a_mistake_is_found_before_any_worker_starts(tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("dkt.runtime.connect.Placement.run", None)
    write_boxes(signs_in(tmp_path / "pool", 5, 0), "labels.csv", "csv")
    with pytest.raises(InputError, match="typo"):
        detect(*arguments.split(), "--out", "out")


def test_columns_are_named_for_each_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "truth.csv").write_text("image,a,b,x1,y1,x2,y2\n1.png,fox,red,0,0,9,9\n")
    (tmp_path / "found.csv").write_text("image,c,d,p,x1,y1,x2,y2\n1.png,owl,fox,0.5,0,0,9,9\n")
    columns = "--columns", "label=a", "--detections-columns", "label=d,score=p"
    printed = detect("evaluate", "found.csv", "truth.csv", "--out", "ap.csv", *columns)
    assert printed.startswith("The detections reach 100.0 AP")


def test_options_are_parsed():
    assert frame_range("--frames", "0:400:8") == slice(0, 400, 8)
    assert frame_range("--frames", "-50:") == slice(-50, None)
    assert frame_range("--frames", None) == slice(None)
    assert (score("Auto"), score("-0.5")) == (None, -0.5)
    assert renames(["truck=car", "a=b=c"]) == {"truck": "car", "a": "b=c"}
    assert prompts(["fox=a fox", "fox = a cub"]) == {"fox": ["a fox", "a cub"]}


@pytest.mark.parametrize(
    ("parse", "message"),
    [
        (lambda: frame_range("--pool-frames", "0-400"), "--pool-frames is '0-400'"),
        (lambda: frame_range("--frames", "400"), "START:STOP:STEP"),
        (lambda: score("high"), "--threshold is 'high'"),
        (lambda: renames(["truck"]), "--rename is 'truck'"),
        (lambda: prompts(["a fox"]), "--prompt is 'a fox'"),
    ],
)
def test_misspelt_options_are_named(parse, message):
    with pytest.raises(InputError, match=message):
        parse()


def test_pictures_are_suggested_and_counted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("dkt.runtime.connect.Placement.run", lambda _, step, show: show(step.run()))
    signs_in(tmp_path / "pool", 3, 0)
    printed = detect("suggest", "pool", "--count", 2, "--model", MENTOR, "--out", "to box")
    assert printed.startswith("2 pictures, with 2 guessed boxes, are in to box.")
    assert "Next: dkt detect train --class all '--labelled=to box'" in printed
    options = "--out", "boxes.csv", "--counts", "counts.csv", "--mentor-images", 2
    assert detect("predict", MENTOR, "pool", *options).endswith("counts.csv: 2 found, 1 not seen\n")


def test_a_network_is_exported_and_a_template_is_not(tmp_path):
    cell_detector().save(tmp_path / "network")
    detect("export", tmp_path / "network", "--out", file := tmp_path / "cells.onnx")
    image = painted((64, 64), (1, 0, GREEN))
    boxes, labels = InferenceSession(file).run(["boxes", "labels"], {"image": image})
    assert (boxes.tolist(), labels.tolist()) == ([[0, 32, 32, 64]], [1])

    HogDetector.of("sign", (random_component(0),)).save(tmp_path / "model")
    with pytest.raises(InputError, match="--kind neural"):
        detect("export", tmp_path / "model", "--out", tmp_path / "model.onnx")
    assert not (tmp_path / "model.onnx").exists()
