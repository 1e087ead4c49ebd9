"""Whole commands where the system has no fcntl, resource, SIGHUP or fork, and the CPU no F16C."""

import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from PIL import Image

# Other packages keep the two modules, since they ask which system this is, and are told the truth.
SITE = """
import builtins, os, signal

def without_posix(name, globals=None, *rest, real=builtins.__import__, **options):
    asker = (globals or {}).get("__name__", "").partition(".")[0]
    if name in ("fcntl", "resource") and asker in ("dkt", "filelock"):
        raise ModuleNotFoundError(name)
    return real(name, globals, *rest, **options)

builtins.__import__ = without_posix
del signal.SIGHUP, signal.pthread_sigmask, os.fork
"""


@pytest.fixture
def python(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sitecustomize.py").write_text(SITE)
    path = os.pathsep.join([str(tmp_path), *sys.path])
    env = os.environ | {"PYTHONPATH": path, "NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    env.setdefault("NUMBA_CACHE_DIR", str(tmp_path.parent / "bare-kernels"))
    return lambda *words: subprocess.run([sys.executable, *words], env=env, check=True)


def test_every_public_name_imports_and_a_mentor_runs(python, tmp_path):
    Image.new("RGB", (64, 48)).save("a.png")
    (tmp_path / "mentor.py").write_text("def find(_): return [[8, 8, 40, 40]], [0.9], ['car']")
    code = """
import dkt, dkt.cli, signal
assert not hasattr(signal, "SIGHUP") and [getattr(dkt, name) for name in dkt.__all__]
dkt.cli.main()
"""
    python("-c", code, *"detect predict mentor.py:find a.png --out found.csv --workers 1".split())  # noqa: SIM905
    assert pd.read_csv("found.csv")["label"].tolist() == ["car"]


@pytest.mark.exhaustive  # every kernel is compiled anew
@pytest.mark.parametrize("bits", [16, 4])
def test_a_classifier_learns_stripes(python, tmp_path, bits):
    rng = np.random.default_rng(0)
    for number in range(60):
        stripes = 128 + 80 * np.sin(np.arange(48) / rng.uniform(1, 2)) + rng.normal(0, 9, (48, 48))
        name, pixels = ("upright", stripes) if number % 2 else ("level", stripes.T)
        (folder := tmp_path / ("test" if number < 10 else "train") / name).mkdir(0o777, True, True)
        Image.fromarray(pixels.clip(0, 255).astype("u1")).save(folder / f"{number}.png")
    train = f"classify train train --out model --kind fisher --bits {bits} --epochs 5 --workers 1"
    python("-m", "dkt", *train.split())
    python(
        "-m", "dkt", "classify", "predict", "model", "test", "--out", "answers.csv", "--top", "1"
    )
    answers = pd.read_csv("answers.csv")
    assert answers["class"].tolist() == ["level"] * 5 + ["upright"] * 5
