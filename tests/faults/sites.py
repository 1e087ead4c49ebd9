"""The clusters on one machine that the scripts in deploy/ start."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import yaml

from tests.conftest import require
from tests.faults.harness import REPOSITORY, Run, wait_until

DEPLOY = REPOSITORY / "deploy"


class Site:
    """A login host and two nodes. Each has files of its own under the one path `scratch`."""

    kind = daemon = None

    def __init__(self, folder):
        self.folder, self.scratch = folder, folder / "scratch"
        self.script = DEPLOY / f"local-{self.kind}.sh"

    @classmethod
    @contextmanager
    def started(cls, *arguments):
        found = shutil.which(cls.daemon, path=f"{os.environ['PATH']}:/usr/sbin")
        require(found, f"needs the packages that deploy/local-{cls.kind}.sh names")
        # Not under pytest's folders: the path of a Unix socket has to be short.
        with tempfile.TemporaryDirectory(prefix=f"{cls.kind}-") as folder:
            site = cls(Path(folder))
            site.do("start", *arguments)
            try:
                yield site
            finally:
                site.do("stop")

    @property
    def has_hosts(self):
        return not (self.folder / "on-loopback").exists()

    def do(self, action, *arguments):
        subprocess.run([self.script, action, self.folder, *arguments], check=True)

    def on_login(self, *command):
        return [self.script, "run", self.folder, *command]

    def call(self, *command):
        return subprocess.check_output(self.on_login(*command), text=True, cwd=self.folder)

    def file(self, **options):
        """Write deploy/local-slurm.yaml with some `options` changed, and return its path."""
        usual = yaml.safe_load((DEPLOY / "local-slurm.yaml").read_text())["jobqueue"]["slurm"]
        (path := self.folder / "cluster.yaml").write_text(yaml.dump({self.kind: usual | options}))
        return path

    def start(self, command, root, cluster=None, **watch):
        """Start a command in batch jobs, with the options `cluster` in its file."""
        return Run([*command, "--cluster", self.file(**cluster or {})], root, site=self, **watch)

    def complete(self, command, root, cluster=None, status=0, **watch):
        with self.start(command, root, cluster, **watch) as run:
            return run.finish(status)


class Slurm(Site):
    kind, daemon = "slurm", "slurmctld"

    def jobs(self, states="PENDING,RUNNING"):
        return self.call("squeue", "-h", "-o", "%i", "-t", states).split()

    def job_of(self, process):
        return process.environ()["SLURM_JOB_ID"]

    def node_of(self, process):
        return process.environ()["SLURMD_NODENAME"]

    def reset(self):
        if self.has_hosts and len([*self.folder.glob("node?/pid")]) < 2:
            self.do("stop")  # Slurm would take minutes to clear a crashed node's jobs
            self.do("start")
        self.call("scancel", "--partition=debug")
        wait_until(lambda: not self.jobs("PENDING,RUNNING,COMPLETING"), "an empty queue")
        self.call("scontrol", "update", "PartitionName=debug", "State=UP")


class GridEngine(Site):
    kind, daemon = "sge", "sge_qmaster"

    def jobs(self):
        return [line.split()[0] for line in self.call("qstat").splitlines()[2:]]


def free_ports(count):
    """Return the first of so many in a row."""
    while True:
        with ExitStack() as stack, suppress(OSError):
            first, *others = (stack.enter_context(socket.socket()) for _ in range(count))
            first.bind(("127.0.0.1", 0))
            for port, other in enumerate(others, first.getsockname()[1] + 1):
                other.bind(("127.0.0.1", port))
            return first.getsockname()[1]
