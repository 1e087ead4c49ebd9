import matplotlib
import pytest
from matplotlib import pyplot

from tests import layouts
from tests.report import squares


@pytest.fixture
def classify_run(tmp_path_factory, two_workers):
    return layouts.ilsvrc_run(tmp_path_factory.getbasetemp(), two_workers)


@pytest.fixture
def detect_run(tmp_path_factory, two_workers):
    return layouts.voc_run(tmp_path_factory.getbasetemp(), two_workers)


@pytest.fixture(scope="session")
def labelled_squares(tmp_path_factory):
    typed = ["detect", "run", "pool.mp4", "--out", "my run", "--overwrite"]
    return squares.study(tmp_path_factory.mktemp("labelled"), arguments=typed)


@pytest.fixture(scope="session")
def unlabelled_squares(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unlabelled")
    return squares.study(folder, ["red"], labels=False, kind="neural")


@pytest.fixture(autouse=True)
def no_windows():
    matplotlib.use("agg")
    yield
    pyplot.close("all")
