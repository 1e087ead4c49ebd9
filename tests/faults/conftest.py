import sys
from pathlib import Path

import pytest

from dkt.core import jit
from tests.faults.jobs import write_inputs
from tests.faults.sites import Slurm


@pytest.fixture(scope="session")
def slurm_daemons():
    with Slurm.started() as slurm:
        yield slurm


@pytest.fixture
def slurm(slurm_daemons, monkeypatch):
    # Or else each host would compile the kernels anew, as they do in one test.
    monkeypatch.setenv("NUMBA_CACHE_DIR", jit._private_folder())
    yield slurm_daemons
    slurm_daemons.reset()


@pytest.fixture
def root(tmp_path):
    """The folder that a command runs in."""
    (tmp_path / "root").mkdir()
    return tmp_path / "root"


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults") / "inputs"
    write_inputs(folder)
    return folder


@pytest.fixture
def squares(root):
    """The smallest command that uses a cluster."""
    (root / "numbers.txt").write_text(" ".join(map(str, range(20))))
    return [sys.executable, Path(__file__).with_name("squares.py"), "numbers.txt", "--out", "out"]
