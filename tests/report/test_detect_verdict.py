"""The intervals of AP, and what the commands of detect say at their end."""

import json
import shlex
import shutil

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.main import get_command
from typer.testing import CliRunner

from dkt.cli.app import app
from dkt.cli.detect_summary import print_study, print_trained
from dkt.core.metrics import FALSE, IGNORED, TRUE, Curve, voc2007_ap
from dkt.detect.options import DetectOptions
from dkt.detect.pool import Pool
from dkt.detect.train import Train
from dkt.io.annotations.box_set import BoxSet
from dkt.io.pictures import Picture
from dkt.report.detect_run import DetectRun
from dkt.report.detect_scores import Bootstrap, blocks_of, weighted_ap
from dkt.report.detect_verdict import review_command
from dkt.store.detections import write_detections
from tests.detect.signs import box_set, photos
from tests.report import squares


def frames(clip, count):
    return [Picture(f"/{clip}.mp4", number, f"{clip}.mp4") for number in range(count)]


def next_command(printed):
    """Return the words of the one command that is advised, after the command line has parsed it."""
    (line,) = (line for line in printed.splitlines() if line.startswith("  dkt "))
    words = shlex.split(line)[1:]
    if words[1] != "run":  # whose arguments these tests make up
        get_command(app).commands["detect"].commands[words[1]].make_context("", words[2:])
    return words


@given(st.integers(0, 2**16))
def test_weighted_ap_equals_repeating_the_pictures(seed):
    rng = np.random.default_rng(seed)
    count = rng.integers(30)
    judged, places = rng.choice([TRUE, FALSE, IGNORED], count), rng.integers(0, 5, count)
    wanted = np.append(places[judged == TRUE], rng.integers(0, 5, rng.integers(4)))
    weights, expected = rng.integers(0, 3, (5, 6)), []
    for draw in weights.T:
        hits = np.cumsum(np.repeat(judged, draw[places] * (judged != IGNORED)))
        expected.append(voc2007_ap(Curve(hits, hits, draw[wanted].sum())))
    np.testing.assert_allclose(weighted_ap(judged, places, wanted, 1.0 * weights), expected)


def test_frames_are_drawn_in_stretches_and_bursts_and_many_clips_whole():
    def blocks(pictures, **fields):
        return blocks_of(BoxSet(pictures, pd.DataFrame(), **fields)).tolist()

    assert blocks(frames("a", 9)[::-1]) == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    assert blocks([p for n in range(8) for p in frames(n, 2)]) == np.repeat(range(8), 2).tolist()
    assert blocks(photos(*"abc"), bursts={"/photos/a": "x", "/photos/c": "x"}) == [0, 1, 0]


def test_intervals_hold_the_true_ap_although_neighbouring_frames_are_alike():
    def ap(pictures, rng):
        """Each object stays for 5 frames. It is found on all, or has a false box beside it."""
        objects, places = len(pictures) // 5, np.arange(len(pictures))
        is_found = rng.random(objects) < 0.7
        x, score = np.repeat([50 * ~is_found, rng.normal(is_found)], 5, axis=1)
        truth = box_set(pictures, [(n, 0, 0, 9, 9, np.nan) for n in places])
        found = box_set(pictures, zip(places, x, 0 * x, x + 9, 0 * x + 9, score, strict=True))
        return Bootstrap(truth).score(found.boxes, truth.boxes, 0).ap

    rng, clip = np.random.default_rng(0), frames("a", 150)
    estimates = [ap(clip, rng) for _ in range(60)]
    centre = np.mean([each.value for each in estimates])
    assert np.mean([abs(each.value - centre) <= each.margin for each in estimates]) >= 0.88
    assert np.mean([each.margin for each in estimates]) < 3.5 * np.std([e.value for e in estimates])


def test_a_run_ends_with_its_verdict_and_one_command(labelled_squares, capsys):
    print_study(labelled_squares)
    printed = capsys.readouterr().out
    ap = pd.read_csv(labelled_squares / "results.csv").query("metric == 'ap50'")
    mean = ap.groupby("method")["value"].mean()
    assert printed.startswith(
        f"The apprentice reaches {mean['apprentice']:.1f} AP, as the mean of 2"
    )
    assert f"{mean['apprentice'] - mean['baseline']:.1f} above the labels alone" in printed
    assert "32 missed (25%), and 32 false alarms" in printed
    assert "conditions" not in printed
    expected = "detect run --kind neural --kind template pool.mp4 --out 'my run'"
    assert next_command(printed) == shlex.split(expected)
    print_study(labelled_squares, tables=True)
    lines = capsys.readouterr().out.splitlines()
    assert "red: the three conditions" in lines
    assert "--kind neural" in lines[-1]


def test_a_run_without_scores_gets_the_same_from_its_stores(labelled_squares, tmp_path):
    run = shutil.copytree(labelled_squares, tmp_path / "run", ignore=shutil.ignore_patterns("work"))
    (run / "tables/scores.csv").unlink()
    expected = DetectRun(labelled_squares).scores
    pd.testing.assert_frame_equal(DetectRun(run).scores, expected, check_dtype=False)


def test_a_mentor_with_a_budget_is_shown_more_if_it_knows_more(labelled_squares, tmp_path, capsys):
    run = shutil.copytree(labelled_squares, tmp_path / "run", ignore=shutil.ignore_patterns("work"))
    record = json.loads((run / "settings.json").read_text())
    record["settings"] |= {"kinds": ["neural"], "mentor images": 10}
    (run / "settings.json").write_text(json.dumps(record))
    print_study(run)
    assert next_command(capsys.readouterr().out)[-2:] == ["--mentor-images", "20"]


@pytest.mark.parametrize(
    ("sides", "against", "command"),
    [
        ((31, 0), "below the labels alone", "predict run/models/baseline pool.mp4"),
        ((0, 0), "within the noise of the labels", "predict run/models/apprentice pool.mp4"),
        ((19, 19), "within the noise of the labels", "review pool.mp4 --class"),
    ],
)
def test_the_advice_follows_what_is_clear(tmp_path, monkeypatch, capsys, sides, against, command):
    monkeypatch.chdir(tmp_path)
    squares.StandIn.passes.clear()
    print_study(squares.study(tmp_path, apprentice=sides[0], baseline=sides[1]))
    printed = capsys.readouterr().out
    assert against in printed
    assert command in " ".join(next_command(printed))
    assert "--kind neural" in printed.splitlines()[-1]
    assert squares.StandIn.passes[-1] == squares.COLOURS, "the classes were not timed together"


def test_a_runs_frames_are_no_part_of_a_pool_that_holds_it(unlabelled_squares):
    assert any((unlabelled_squares / "report-files").glob("*.jpg"))
    pool = Pool(unlabelled_squares.parent, unlabelled_squares / "downloads")
    assert {picture.name for picture in pool.present()} == {"pool.mp4"}


@pytest.mark.parametrize("kind", ["template", "neural"])
def test_train_says_what_is_known_of_its_model(tmp_path, monkeypatch, capsys, kind):
    monkeypatch.chdir(tmp_path)
    squares.stand_in(monkeypatch)
    labels = squares.film(tmp_path / "a.mp4", 8)
    step = Train("all", "my model", DetectOptions(kinds=(kind,)), labelled=labels)
    print_trained(step.run(), step)
    printed = capsys.readouterr().out
    figure = "about 80 AP on 4 held-out pictures" if kind == "neural" else "not measured"
    assert figure in printed.splitlines()[0]
    assert "frames a second on one core, at 160 x 120" in printed
    assert next_command(printed)[1:4] == ["predict", "my model", "a.mp4"]
    assert ("--kind neural" in printed) == (kind != "neural")


def test_evaluate_counts_mistakes_and_its_next_command_runs(tmp_path, monkeypatch, two_workers):
    monkeypatch.chdir(tmp_path)
    truth = squares.film(tmp_path / "a.mp4", 16).of_class("red")
    found = BoxSet(truth.pictures, truth.boxes.assign(score=[0.2] * 4 + [0.9] * 12))
    write_detections(truth, tmp_path / "truth", settings={})
    write_detections(found, tmp_path / "found", settings={}, thresholds={"red": 0.3})

    def dkt(*words):
        return CliRunner().invoke(app, words, catch_exceptions=False).stdout

    printed = dkt("detect", "evaluate", "found", "truth", "--out", "ap.csv")
    assert printed.startswith("The detections reach 100.0 AP on red (95% interval: 81 to 100).")
    assert "4 missed (25%), and 0 false alarms (0 a picture), from a score of 0.3 up" in printed
    assert "AP at 0.5" not in printed
    assert "AP at 0.5" in dkt("detect", "evaluate", "found", "truth", "--out", "ap.csv", "--tables")
    dkt(*next_command(printed), "--scheduler", two_workers.scheduler_address)
    assert (tmp_path / "ap-drawn/a.mp4").exists()


def test_the_advised_review_leaves_no_class_out():
    assert review_command([], "abcde", "model", "out")[3:6] == ["--class", "all", "--model"]
