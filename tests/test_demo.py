"""The demo, and the notebooks on its data."""

import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pandas as pd
import pytest
from nbclient import NotebookClient

from dkt.demo.beside import beside

pytestmark = pytest.mark.timeout(1800)  # the first test waits for the whole demo

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    command = [sys.executable, "-m", "dkt", "demo"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return folder / "dkt-demo", done.stdout


def test_both_halves_learn(demo):
    out, printed = demo
    errors = pd.read_csv(out / "classify/run/results.csv").query("metric == 'top1-error'")
    errors = errors.query("variant == 'default'").set_index(["setting", "method"])["value"]
    assert errors["sharing", "one-vs-all"] < 25
    assert errors["zero-shot", "combined"] < 50  # chance is 67
    agreement = pd.read_csv(out / "detect/run/results.csv").query("metric == 'agreement50'")
    assert agreement.set_index("method")["value"]["apprentice"] > 60
    assert (out / "detect/apprentice.mp4").stat().st_size
    assert all(
        words in printed for words in ("Unseen:", "agrees with its mentor", "frames a second")
    )


def test_a_command_beside_another_prints_after_it_and_passes_on_its_failure(capsys):
    with beside("--version"):
        print("first")
    assert capsys.readouterr().out.startswith("first\ndkt ")
    with pytest.raises(SystemExit, match="2"), beside("nonsense"):
        pass
    assert "nonsense" in capsys.readouterr().err


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_shows_a_figure(demo, path, request):
    if path.stem == "neural":
        request.getfixturevalue("backbone")
    notebook = nbformat.read(path, as_version=4)
    place = {"metadata": {"path": demo[0].parent}}
    NotebookClient(notebook, resources=place, coalesce_streams=True).execute()  # as Jupyter shows
    nbformat.write(notebook, demo[0].parent / path.name)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    printed = "".join(output.get("text", "") for output in outputs)
    assert not re.search(r":\d\d left", printed), "a stage's last line did not replace the others"
