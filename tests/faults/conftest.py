import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
import yaml

from tests.conftest import require
from tests.faults.harness import REPOSITORY, wait_until
from tests.faults.jobs import STAGES, Job, write_inputs


class Slurm:
    """The one-machine Slurm of deploy/local-slurm.sh."""

    def __init__(self, folder):
        self.folder = folder

    def file(self, **options):
        """Write deploy/local-slurm.yaml with some `options` changed, and return its path."""
        content = yaml.safe_load((REPOSITORY / "deploy" / "local-slurm.yaml").read_text())
        content["jobqueue"]["slurm"].update(options)
        path = self.folder / "cluster.yaml"
        path.write_text(yaml.safe_dump(content))
        return path

    def call(self, *command):
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    def jobs(self, states="PENDING,RUNNING"):
        return self.call("squeue", "-h", "-o", "%i", "-t", states).split()

    def job_of(self, process):
        return process.environ()["SLURM_JOB_ID"]

    def drain(self):
        self.call("scancel", "--partition=debug")
        wait_until(lambda: not self.jobs("PENDING,RUNNING,COMPLETING"), "an empty queue")


def free_port_pair():
    while True:
        with socket.socket() as first, socket.socket() as second, suppress(OSError):
            first.bind(("127.0.0.1", 0))
            port = first.getsockname()[1]
            second.bind(("127.0.0.1", port + 1))
            return port


@pytest.fixture(scope="session")
def slurm_daemons():
    path = f"{os.environ['PATH']}:/usr/sbin"
    require(shutil.which("slurmctld", path=path), "needs Debian's slurm-wlm and munge")
    script = REPOSITORY / "deploy" / "local-slurm.sh"
    # Not under pytest's folders: the path of a Unix socket has to be short.
    with tempfile.TemporaryDirectory(prefix="slurm-") as folder:
        subprocess.run([script, "start", folder, str(free_port_pair())], check=True)
        yield Path(folder)
        subprocess.run([script, "stop", folder], check=True)


@pytest.fixture
def slurm(slurm_daemons, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", str(slurm_daemons / "slurm.conf"))
    slurm = Slurm(tmp_path)
    yield slurm
    slurm.drain()
    slurm.call("scontrol", "update", "PartitionName=debug", "State=UP")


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


@pytest.fixture(scope="session")
def jobs(inputs):
    return {name: Job(name, inputs) for name in STAGES}
