"""Running tasks in the threads of this process. Kernels, decoders and networks release the GIL."""

import ctypes
import os
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any

import cv2
import numpy as np
from threadpoolctl import threadpool_limits

_MOST_THREADS = 8  # more would mostly wait for the GIL
_WARMING_SECONDS = 10.0  # that a thread's first task may spend on compiling and loading
_PARTING_SECONDS = 5.0


def in_threads(
    function: Callable[[Any], Any],
    arguments: Sequence[Any],
    cores: int,
    is_long: Callable[[float, float], bool],
) -> Generator[tuple[int, Any], None, None]:
    """Yield each argument's index and ``function(argument)``, in the order of finishing.

    The last arguments are left undone once they are judged `is_long`, by their seconds on the clock
    and of processor time.
    """
    waiting: SimpleQueue[int | None] = SimpleQueue()
    finished: SimpleQueue[tuple[int, Any, np.ndarray] | BaseException] = SimpleQueue()

    def work() -> None:
        allowance = _WARMING_SECONDS
        try:
            while (index := waiting.get()) is not None:
                start, result = _clocks(), function(arguments[index])
                seconds = _clocks() - start
                finished.put((index, result, seconds * max(0, 1 - allowance / (seconds[0] + 1e-6))))
                allowance = 0
        except BaseException as error:
            finished.put(error)

    count, end, begun = min(cores, _MOST_THREADS, len(arguments)), len(arguments), 0
    threads = [threading.Thread(target=work, daemon=True) for _ in range(count)]
    times: list[np.ndarray] = []
    # A few tasks of unequal size would leave cores idle, so a network then has them all.
    with limited_libraries(cores if end <= 2 * cores else cores // count):
        try:
            for thread in threads:
                thread.start()
            while len(times) < end:
                while begun < min(end, len(times) + count + 1):
                    waiting.put(begun)
                    begun += 1
                if isinstance(outcome := finished.get(), BaseException):
                    raise outcome
                times.append(outcome[2])
                yield outcome[:2]
                clock, processor = np.median(times[-count - 1 :], axis=0) * (end - begun)
                if is_long(clock / count, processor):
                    end = begun
        finally:
            _stop(threads, waiting, interrupt=len(times) < begun)


def _clocks() -> np.ndarray:
    return np.array([time.monotonic(), time.thread_time()])


def _stop(
    threads: Sequence[threading.Thread], waiting: SimpleQueue[int | None], *, interrupt: bool
) -> None:
    """An `interrupt` reaches each task as Ctrl-C would, when its present call of C returns."""
    alive = [thread for thread in threads if thread.is_alive()]
    for thread in alive:
        waiting.put(None)
        if interrupt:
            target = ctypes.c_ulong(thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(target, ctypes.py_object(SystemExit))
    deadline = time.monotonic() + _PARTING_SECONDS
    for thread in alive:
        thread.join(deadline - time.monotonic())


@contextmanager
def limited_libraries(network_threads: int = 1) -> Iterator[None]:
    """Keep BLAS and OpenCV to one thread a task, so that no bit depends on where a task ran."""
    # Libraries and networks that are yet to be loaded read the environment. Numba's kernels are
    # serial, and it raises if its variable changes.
    wanted = {"OMP_NUM_THREADS": network_threads, "MKL_NUM_THREADS": 1, "OPENBLAS_NUM_THREADS": 1}
    before, opencv = {name: os.environ.get(name) for name in wanted}, cv2.getNumThreads()
    os.environ.update({name: str(count) for name, count in wanted.items()})
    cv2.setNumThreads(1)
    try:
        with threadpool_limits(1):
            yield
    finally:
        cv2.setNumThreads(opencv)
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
