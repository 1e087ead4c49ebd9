import shutil

import pytest

import dkt.networks  # noqa: F401 (it turns off the libraries' telemetry before a test imports one)
from dkt.io.output import cache_folder
from tests.buckets import confine


def pytest_configure():
    confine()


@pytest.fixture(scope="session", autouse=True)
def _a_cache_of_their_own(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DKT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _no_features_of_earlier_tests():
    shutil.rmtree(cache_folder() / "stores", ignore_errors=True)


@pytest.fixture(autouse=True)
def _examples_run_in_a_folder_of_their_own(request):
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
