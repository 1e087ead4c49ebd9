import os
import shutil
import uuid
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import settings

from dkt.io.remote import locate
from tests.buckets import Bucket, Minio

settings.register_profile("dkt", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("dkt")


def require(condition, reason):
    """Skip a test whose needs are absent, except in CI, which has to provide them."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def data():
    """The folder of public data sets, which cannot be redistributed with the project."""
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("DKT_TEST_DATA", default))
    require(folder.is_dir(), "needs the public data sets: set DKT_TEST_DATA")
    return folder


@pytest.fixture(scope="session")
def hf():
    """The module transformers."""
    require(find_spec("torch") and find_spec("transformers"), "needs the hf extra: make hf")
    import transformers

    return transformers


@pytest.fixture(scope="session")
def backbone(hf):
    """Skips where the hub refuses the neural detector's default backbone."""
    from huggingface_hub import hf_hub_download

    from dkt.detect.neural.trainer import BACKBONE

    try:
        hf_hub_download(BACKBONE, "config.json")
    except OSError:
        pytest.skip(f"the hub refuses {BACKBONE}")


@pytest.fixture(scope="session")
def tiny_network(hf, tmp_path_factory):
    """The name of a small ViT with random weights, which gives 32 features."""
    from tests.networks.models import save_encoder

    return save_encoder(tmp_path_factory.mktemp("vit"))


@pytest.fixture(scope="session")
def two_workers():
    from distributed import LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "memory_limit": "4GB"}
    options["scheduler_kwargs"] = {"dashboard": False}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster:
        yield cluster


@pytest.fixture
def client(two_workers):
    """A client of two worker processes, current during the test alone."""
    from distributed import Client

    with Client(two_workers) as client:
        yield client


@pytest.fixture(scope="session")
def chromium():
    require(shutil.which("chromedriver"), "needs Debian's chromium and chromium-driver")
    from tests.browser import Browser

    with Browser() as browser:
        yield browser


@pytest.fixture
def browser(chromium):
    """A `Browser` at 1440 pixels in the light theme, on a blank page with an empty console."""
    chromium.view()
    chromium.errors()
    yield chromium
    chromium.get("about:blank")


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    """A real S3 server. It is down within ``with minio.outage()``."""
    require(shutil.which("minio"), "needs MinIO: conda-forge's minio-server")
    server = Minio(tmp_path_factory.mktemp("minio"))
    server.start()
    yield server
    server.stop()


@pytest.fixture(scope="session")
def gcs_emulator():
    from gcp_storage_emulator.server import create_server

    port = int(os.environ["STORAGE_EMULATOR_HOST"].rpartition(":")[2])
    with create_server("127.0.0.1", port, in_memory=True):
        yield


def _new_bucket(scheme):
    filesystem, name = locate(f"{scheme}://b{uuid.uuid4().hex}")
    filesystem.mkdir(name)
    return Bucket(f"{scheme}://{name}", filesystem)


@pytest.fixture
def s3(minio):
    """An empty `Bucket`, which workers and commands that the tests start can reach too."""
    return _new_bucket("s3")


@pytest.fixture
def gs(gcs_emulator):
    """As `s3`."""
    return _new_bucket("gs")
