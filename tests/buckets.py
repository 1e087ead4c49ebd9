"""Object stores on loopback: MinIO for s3://, and an emulator for gs://."""

import os
import socket
import subprocess
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import fsspec
import requests

KEY, SECRET = "MADEUPACCESSKEY00001", "made/up+secret0of0the0tests0000000000001"
_held = []


def confine():
    """Point the cloud libraries of this process and its children at ports that it holds."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "GOOGLE_", "FSSPEC_S3", "FSSPEC_GS", "FSSPEC_GCS")):
            del os.environ[name]
    os.environ.update(
        AWS_ENDPOINT_URL=_hold_port(),
        AWS_ACCESS_KEY_ID=KEY,
        AWS_SECRET_ACCESS_KEY=SECRET,
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        AWS_MAX_ATTEMPTS="1",
        BOTO_CONFIG=os.devnull,
        STORAGE_EMULATOR_HOST=_hold_port(),
        FSSPEC_GCS_TOKEN="anon",
        NO_GCE_CHECK="true",
        GCSFS_NO_TELEMETRY="1",
        GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",  # gRPC, which the emulator lacks
        no_proxy=f"127.0.0.1,{os.environ.get('no_proxy', '')}",
    )
    for protocol in "s3", "s3a", "gs", "gcs":
        fsspec.config.conf.pop(protocol, None)
    fsspec.config.set_conf_env(fsspec.config.conf)


def _hold_port():
    """The port refuses connections until a server listens on it too."""
    _held.append(held := socket.socket())
    held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    held.bind(("127.0.0.1", 0))
    return f"http://127.0.0.1:{held.getsockname()[1]}"


class Minio:
    def __init__(self, folder):
        self.folder, self.url = folder, os.environ["AWS_ENDPOINT_URL"]

    def start(self):
        quiet = dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off")
        login = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET}
        self.process = subprocess.Popen(
            ["minio", "server", "--quiet", "--address", urlsplit(self.url).netloc, "data"],
            cwd=self.folder,
            env={"PATH": os.environ["PATH"], "HOME": str(self.folder), **quiet, **login},
        )
        for _ in range(1200):
            assert self.process.poll() is None, "MinIO has ended"
            try:
                if requests.get(f"{self.url}/minio/health/cluster", timeout=30).ok:
                    return
            except requests.ConnectionError:
                pass
            time.sleep(0.05)
        self.stop()
        raise TimeoutError("MinIO has not started")

    def stop(self):
        self.process.kill()
        self.process.wait()

    @contextmanager
    def outage(self):
        self.stop()
        try:
            yield
        finally:
            self.start()


@dataclass(frozen=True)
class Bucket:
    """`url` is ``s3://NAME`` or ``gs://NAME``, and `fs` is its fsspec file system."""

    url: str
    fs: fsspec.AbstractFileSystem

    def upload(self, folder, name):
        """Copy a local folder into the bucket, and return its address."""
        files = (file for file in Path(folder).rglob("*") if file.is_file())
        for file in files:
            self.fs.pipe_file(f"{self.url}/{name}/{file.relative_to(folder)}", file.read_bytes())
        return f"{self.url}/{name}"
