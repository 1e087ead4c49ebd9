import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import fsspec
import pytest

from dkt import InputError, ObjectStoreError
from dkt.io.paths import read_bytes
from dkt.io.remote import is_remote, locate, reaching, require_local, safe_address
from tests.buckets import KEY, SECRET


def fetch(address):
    filesystem, inner = locate(address)
    with reaching(address):
        return filesystem.cat_file(inner)


@pytest.fixture
def credentials(monkeypatch):
    """Sets the variables that are given, and unsets those that are None."""

    def change(**variables):
        for name, value in variables.items():
            monkeypatch.delenv(name) if value is None else monkeypatch.setenv(name, value)
        fsspec.get_filesystem_class("s3").clear_instance_cache()

    yield change
    change()


def test_addresses_are_told_from_paths_and_other_urls():
    assert all(map(is_remote, ["s3://b/k", "gs://b", "S3://b", "gcs://b/k"]))
    assert not any(map(is_remote, ["s3", "a/s3://b", "https://b/k", Path("s3://b/k"), None]))
    assert safe_address("S3://b/a@2x/cat&author=me.jpg/") == "s3://b/a@2x/cat&author=me.jpg"
    with pytest.raises(InputError, match="names no bucket"):
        safe_address("s3://")


@pytest.mark.parametrize(
    "address",
    [
        f"s3://{KEY}:{SECRET}@bucket/a",
        f"s3://{KEY}:12/{SECRET}@bucket/a",
        f"gs://{KEY}@bucket/a",
        f"s3://bucket/a?AWSAccessKeyId={KEY}&Signature={SECRET}",
    ],
)
def test_credentials_in_an_address_are_refused_unseen(address):
    with pytest.raises(InputError, match="holds credentials") as typed:
        locate(address)
    with pytest.raises(InputError, match="--out cannot be in an object store") as as_path:
        require_local(Path(address), "--out")
    assert not any(word in f"{typed.value} {as_path.value}" for word in (KEY, SECRET))


@pytest.mark.parametrize(("scheme", "extra"), [("s3", "s3"), ("gs", "gcs")])
def test_a_missing_extra_gives_the_install_step(scheme, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, f"{extra}fs", None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, extra, raising=False)
    with pytest.raises(ObjectStoreError, match=rf"pip install '\.\[{extra}\]'"):
        locate(f"{scheme}://bucket/a")


@pytest.mark.parametrize("kind", ["s3", "gs"])
def test_an_object_is_read_or_missing(kind, request):
    bucket = request.getfixturevalue(kind)
    bucket.fs.pipe(f"{bucket.url}/a", b"content")
    assert fetch(f"{bucket.url}/a") == b"content"
    with pytest.raises(FileNotFoundError):
        fetch(f"{bucket.url}/b")


@pytest.mark.parametrize(
    "variables",
    [
        {"AWS_SECRET_ACCESS_KEY": "wrong"},
        {"AWS_ACCESS_KEY_ID": "unknown"},
        {"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None},
    ],
)
def test_refused_credentials_are_explained_and_can_be_mended(
    s3, credentials, variables, monkeypatch
):
    s3.fs.pipe(f"{s3.url}/a", b"content")
    credentials(**variables)
    with pytest.raises(ObjectStoreError, match=r"access was refused.*AWS_ACCESS_KEY_ID"):
        fetch(f"{s3.url}/a")
    monkeypatch.undo()
    assert fetch(f"{s3.url}/a") == b"content"


@pytest.mark.parametrize("status", [401, 403, 416])
def test_googles_refusals_are_explained_without_its_words(status, monkeypatch, caplog):
    class Refusing(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps({"error": {"code": status, "message": KEY}}).encode())

    with HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setitem(fsspec.config.conf["gcs"], "endpoint_url", url)
        try:
            said = read_bytes("gs://bucket/a").decode()
        except ObjectStoreError as error:
            said = str(error)
        server.shutdown()
    assert said == "" if status == 416 else "access was refused" in said
    assert KEY not in said + caplog.text


def test_an_outage_is_explained(s3, minio):
    s3.fs.pipe(f"{s3.url}/a", b"content")
    with minio.outage(), pytest.raises(ObjectStoreError, match="did not answer"):
        fetch(f"{s3.url}/a")
    assert fetch(f"{s3.url}/a") == b"content"
