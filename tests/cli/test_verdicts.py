"""The last lines of each command of dkt classify, and the next command that they name."""

import logging
import re
import shlex
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest

import dkt
from dkt.cli.app import app
from dkt.cli.options import placed
from dkt.core.errors import leave_out
from dkt.runtime import connect
from tests.classify import zoo

QUICK = "--epochs 2 --regularization 1e-4 --step 0.3 --balance 4 --joined --exact"


@pytest.fixture
def say(tmp_path, monkeypatch, capsys):
    """Run a line as a shell would, but with no cluster, and return the lines that it prints."""

    def say(line):
        app(shlex.split(line)[1:], standalone_mode=False)
        return capsys.readouterr().out.splitlines()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(connect, "_connect", lambda *_: nullcontext())
    return say


def save(name, count, seed, noise=0.8):
    rows, labels = zoo.sample(count, seed, zoo.CLASSES[:4])
    np.savez(name, features=np.random.default_rng(seed).normal(rows, noise), labels=labels)


def figures(line):
    return [float(number) for number in re.findall(r"\d+\.\d", line)]


def test_each_next_command_runs_as_printed_and_tables_come_on_request(say):
    save("my rows", 30, 0)
    lines = say(f"dkt classify run 'my rows.npz' --out 'a run' {QUICK}")
    error = pd.read_csv("a run/results.csv")["value"][0]
    accuracy, low, high = figures(lines[0])
    assert low < accuracy == round(100 - error, 1) < high
    assert {"Against", "Speed", "Model", "Report"} <= {line.split(":")[0].strip() for line in lines}
    assert len(lines) < 12
    assert lines[-1].startswith("  dkt classify train 'my rows.npz' --epochs 2 ")
    lines = say(lines[-1])
    assert "held out (95% interval" in lines[0]
    assert dkt.load("model").training.epochs == 2
    assert lines[-1].endswith("--out run")
    lines = say(lines[-1] + " --tables")
    assert "top 1" in "".join(lines)
    assert "--out model-2" in "".join(lines)

    save("test", 20, 1)
    lines = say("dkt classify evaluate model test.npz --out results.csv")
    right = pd.read_csv("results-answers.csv")["right"]
    assert figures(lines[0])[0] == round(100 * right.mean(), 1)
    lines = say(lines[-1])
    expected = 100 * pd.read_csv("answers.csv")["probability"].mean()
    assert f"80 photos, and expects to be right on {expected:.0f}%" in lines[0]


@pytest.mark.parametrize("more", ["", QUICK, "--pool test.npz"])
def test_the_figure_of_a_training_is_not_that_of_the_photos_that_it_learnt(say, more):
    rng = np.random.default_rng(0)
    for name in "train", "test":
        np.savez(name, features=rng.normal(size=(120, 200)), labels=["a", "b"] * 60)
    _, low, high = figures(say(f"dkt classify train train.npz --out model {more}")[0])
    assert low < 50 < high


def test_a_model_with_one_label_a_class_claims_no_accuracy(say):
    save("train", 1, 0)
    lines = say("dkt classify train train.npz --out model")
    assert "not been measured" in lines[0]
    assert "answered for 4 photos" in say(lines[-1])[0]


@pytest.mark.parametrize("nuisance", [0, 8])
def test_only_a_clearly_better_method_is_advised(say, nuisance):
    """A head cancels a nuisance that all features share. SVMs that hardly move do not."""
    for seed, name in enumerate(["train", "test"]):
        rows, labels = zoo.sample(50, seed, zoo.CLASSES[:4])
        rows += np.random.default_rng(9 + seed).normal(0, nuisance, (len(rows), 1))
        np.savez(name, features=rows, labels=labels)
    say("dkt classify train train.npz --out model " + QUICK.replace("0.3", "1e-3"))
    line = say("dkt classify evaluate model test.npz --out a.csv")[-1]
    assert ("--method head" in line) == bool(nuisance)
    assert "answered for 200 photos" in say(line)[0]


def test_photos_lead_to_a_network_and_then_to_more_labels(say, tiny_network):
    for seed, name in enumerate(["photos", "pile"]):
        zoo.save_as_images(Path(name), *zoo.sample(5, seed, ["a0", "a1"]))
    line = say("dkt classify train photos --pool pile --kind bow --out model")[-1]
    assert line == "  dkt classify train photos --pool pile --encoder dinov2 --out model-dinov2"
    line = say(line.replace(" dinov2", f" {tiny_network}"))[-1]
    expected = "dkt classify review pile --model model-dinov2 --labelled photos --out labels.csv"
    assert line.strip() == expected
    assert "photos a second" in "".join(say("dkt classify predict model pile --out a.csv"))


def test_pictures_that_were_left_out_are_counted_once_and_before_the_verdict(say, caplog):
    @placed
    def command(placement):
        leave_out(["a.png"], "unreadable")
        step = Mock(out=Path("out"), plan=lambda _: [], run=lambda: leave_out("b", "unreadable"))
        placement.run(step, lambda _: logging.getLogger("dkt").warning("The verdict."))

    command(workers=1, worker_memory=None, cluster=None, scheduler=None, dry_run=False)
    assert caplog.messages == ["Left out 2 pictures (unreadable): a.png, b.", "The verdict."]
