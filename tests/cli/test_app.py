import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from tests.classify import zoo


def dkt(*arguments):
    command = [sys.executable, "-m", "dkt", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def succeed(*arguments):
    done = dkt(*arguments, "--workers", 1)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["train", "test"]):
        features, labels = zoo.sample(30, seed)
        np.savez(name, features=features, labels=labels)
    zoo.LINKS.to_csv("links.csv", index=False)
    zoo.TRAITS.to_csv("traits.csv")
    (tmp_path / "unseen.txt").write_text("\n".join(zoo.UNSEEN))
    return tmp_path


def test_help_imports_no_heavy_library():
    code = "import sys, dkt.cli.app; print({'numpy', 'dask', 'pandas'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_training_a_head_and_predicting_import_no_library_that_they_do_not_use():
    code = (
        "import sys, dkt.runtime.connect, dkt.classify.verdicts, dkt.classify.predict\n"
        "import dkt.classify.encoders.network\n"
        "print({'numba', 'bokeh', 'matplotlib', 'sklearn', 'onnx', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_the_steps_give_the_results_of_the_run(files):
    options = ["--hierarchy", "links.csv", "--attributes", "traits.csv", "--wordnet", zoo.WORDNET]
    options += ["--withhold", "unseen.txt", "--epochs", 2]
    printed = succeed(
        "classify", "run", "train.npz", "--test", "test.npz", "--out", "run", "--tables", *options
    )
    assert all(words in printed for words in ("Zero-shot", "all-nodes", "Skipped", "run/models"))

    succeed("classify", "features", "train.npz", "--withhold", "unseen.txt", "--out", "store")
    succeed("classify", "train", "store", "--out", "model", *options)
    succeed("classify", "evaluate", "model", "test.npz", "--out", "results.csv")
    steps, run = (
        pd.read_csv(path).query("setting != 'sharing'").reset_index(drop=True)
        for path in ("results.csv", "run/results.csv")
    )
    pd.testing.assert_frame_equal(steps, run)

    options = ["--new-classes", "unseen.txt", "--only-classes", "unseen.txt", "--top", 2]
    succeed("classify", "predict", "model", "test.npz", "--out", "answers.csv", *options)
    answers = pd.read_csv("answers.csv")
    assert (len(answers), set(answers["class"])) == (2 * 480, set(zoo.UNSEEN))


def test_a_mistake_is_one_message_and_status_2(files):
    done = dkt("classify", "run", "train.npz", "--withhold", 15, "--out", "run", "--dry-run")
    assert (done.returncode, done.stdout) == (2, "")
    read, error = done.stderr.splitlines()
    assert read.startswith("Read train.npz")
    assert error.startswith("error: --withhold takes 15 of the 16 classes")
