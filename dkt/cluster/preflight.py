"""Making sure that workers which run elsewhere can do the job, and limiting their threads."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path

import cv2
from distributed import Client, Worker, WorkerPlugin
from threadpoolctl import threadpool_limits

from dkt.cluster.local import WORKER_ENVIRONMENT
from dkt.cluster.workers import live_workers
from dkt.errors import InputError


def check_workers(client: Client, inputs: Sequence[Path], lock: Path | None) -> None:
    """Refuse workers that have another dkt, or do not see the `inputs` or the output's `lock`."""
    live_workers(client)
    for address, fault in client.run(_inspector(inputs, lock), on_error="ignore").items():
        if fault:
            raise InputError(f"The worker at {address} {fault}")


def check_newcomers(client: Client, inputs: Sequence[Path], lock: Path | None) -> None:
    """Make later workers with such a fault stop, and say why in their log, before taking tasks."""
    client.register_plugin(_Check(_inspector(inputs, lock)), name="dkt-check")


@contextmanager
def single_threaded(client: Client) -> Iterator[None]:
    """Keep the numerical libraries of present and later workers to one thread a task."""
    name = f"dkt-threads-{client.id}"
    client.register_plugin(_SingleThreaded(), name=name)
    try:
        yield
    finally:
        if client.status == "running":
            with suppress(OSError, KeyError):
                client.unregister_worker_plugin(name)


def _inspector(inputs: Sequence[Path], lock: Path | None) -> Callable[[], str | None]:
    """Return a function that names a worker's fault. As a closure, it runs there without dkt."""
    version = metadata.version("dkt")
    paths = [path.absolute() for path in inputs if path.exists()]

    def inspect() -> str | None:
        try:
            theirs = f"dkt {metadata.version('dkt')}"
        except metadata.PackageNotFoundError:
            theirs = "no dkt"
        if theirs != f"dkt {version}":
            return f"has {theirs}, but this is dkt {version}. Install the same version on both."
        remedy = "Put it on a file system that all machines share, under the same path."
        for path in paths:
            if not os.access(path, os.R_OK):
                return f"cannot read {path}. {remedy}"
        if lock and not (lock.exists() and os.access(lock.parent, os.W_OK)):
            return f"cannot write to the output's folder, {lock.parent}. {remedy}"
        return None

    return inspect


class _Check(WorkerPlugin):
    def __init__(self, inspect: Callable[[], str | None]) -> None:
        self.inspect = inspect

    def setup(self, worker: Worker) -> None:
        if fault := self.inspect():
            raise InputError(f"The worker at {worker.address} {fault}")


class _SingleThreaded(WorkerPlugin):
    def setup(self, worker: Worker) -> None:
        # Libraries that are yet to be loaded read the environment. Numba's kernels are serial, and
        # it raises if its variable changes.
        names = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
        self.environment = {name: os.environ.get(name) for name in names}
        os.environ.update({name: WORKER_ENVIRONMENT[name] for name in names})
        self.limits = threadpool_limits(1)
        self.opencv_threads = cv2.getNumThreads()
        cv2.setNumThreads(1)

    def teardown(self, worker: Worker) -> None:
        cv2.setNumThreads(self.opencv_threads)
        self.limits.restore_original_limits()
        for name, value in self.environment.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
