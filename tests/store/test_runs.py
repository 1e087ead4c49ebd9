"""Run folders of each version. The examples lack their photos, work and some stores."""

import json
import shutil
from pathlib import Path

import pytest
from matplotlib.figure import Figure

import dkt
from dkt.report import classify, detect
from dkt.store.runs import check_run

FIXTURES = Path(__file__).parents[1] / "fixtures" / "runs-v1"


@pytest.fixture
def runs(tmp_path):
    return shutil.copytree(FIXTURES, tmp_path / "runs")


def test_a_classify_run_of_version_1_opens(runs):
    run = runs / "classify"
    check_run(run, "classify", overwrite=False)
    ax = dkt.plot_class_accuracy(run, "zero-shot", ax=Figure().subplots())
    assert sorted(label.get_text() for label in ax.get_yticklabels()) == ["a3", "b2", "c1", "d0"]
    assert len(dkt.plot_learning_curves(run, ax=Figure().subplots()).lines) == 4
    assert "trait 0" in classify.write_report(run).read_text()


def test_a_detect_run_of_version_1_opens(runs):
    run = runs / "detect"
    check_run(run, "detect", overwrite=False)
    ax = dkt.plot_precision_recall(run, ax=Figure().subplots())
    assert [line.get_label() for line in ax.lines] == ["mentor", "baseline", "apprentice"]
    assert dkt.load(run / "models/apprentice/sign").label == "sign"
    assert len(dkt.read_boxes(run / "detections/truth.zarr", need_images=False).boxes) == 2
    assert "find_plates" in detect.write_report(run).read_text()


def test_a_run_of_a_later_version_is_neither_read_nor_resumed(runs):
    run = runs / "classify"
    record = json.loads((run / "settings.json").read_text())
    (run / "settings.json").write_text(json.dumps(record | {"format_version": 2}))
    with pytest.raises(dkt.InputError, match=r"version 2 .* Upgrade dkt"):
        check_run(run, "classify", overwrite=False)
    with pytest.raises(dkt.InputError, match="Upgrade dkt"):
        dkt.plot_class_accuracy(run)
