"""Finding the items that crash a worker, by trying each one in a process that may die."""

import os
import pickle
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import cloudpickle
import psutil

from dkt.core.errors import InputError

MOST_CRASHES = 10  # in one unit; beyond that the fault is hardly the items'

_BOOTSTRAP = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    "from dkt.runtime.isolation import _try_each; _try_each()"
)


def find_crashes(work: Callable[[list[Any]], Any], memory: int, items: Sequence[Any]) -> list[int]:
    """Return the indices of the `items` on which `work` dies or outgrows `memory` bytes.

    An item is blamed only if it kills a fresh process, so that it never pays for earlier ones.
    """
    crashes: list[int] = []
    index = 0
    while index < len(items) and len(crashes) <= MOST_CRASHES:
        survivors = _count_survivors(work, items[index:], memory)
        if not survivors:
            crashes.append(index)
        index += survivors or 1
    return crashes


def _count_survivors(work: Callable[[list[Any]], Any], items: Sequence[Any], memory: int) -> int:
    """Return how many `items` a child process gets through. It writes a byte after each."""
    with tempfile.TemporaryFile() as job, tempfile.TemporaryFile() as marks:
        pickle.dump(sys.path, job)
        cloudpickle.dump((work, items), job)
        job.seek(0)
        with psutil.Popen([sys.executable, "-c", _BOOTSTRAP], stdin=job, stdout=marks) as child:
            while child.poll() is None:
                with suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
                    if child.memory_info().rss > memory:
                        child.kill()
                    child.wait(timeout=0.05)
        written = os.fstat(marks.fileno()).st_size
    if not written:
        raise InputError(
            "Workers die before they reach any input, perhaps in loading a model. Give them more "
            "memory, and run the command again."
        )
    return written - 1


def _try_each() -> None:
    with suppress(ImportError):  # Windows, which dumps no core
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    marks = os.dup(1)
    os.dup2(2, 1)
    work, items = pickle.load(sys.stdin.buffer)
    os.write(marks, b".")
    for item in items:
        with suppress(Exception):  # not a crash: it will be raised when the whole unit runs
            work([item])
        os.write(marks, b".")
