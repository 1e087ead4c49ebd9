"""Surviving an input that crashes its decoder, in a command that has no workers to lose.

The command forks before it has loaded any library, and the child does the work. If that dies in the
middle of a task, the parent runs the command again on workers, which find the input.
"""

import logging
import math
import mmap
import os
import select
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

logger = logging.getLogger(__name__)

ENDING_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_ECHO_SECONDS = 1.0
_LOOK_SECONDS = 0.25

needs_workers = False
"""Whether no task may run in this process."""

_shared: mmap.mmap | None = None  # its byte is 1 while the child runs tasks
_most_bytes = 0


def fork() -> None:
    """Return in the child. The parent ends as the child does, or returns if a task killed it."""
    global needs_workers, _shared
    if not hasattr(os, "fork"):
        needs_workers = True
        return
    shared, (reader, writer) = mmap.mmap(-1, 1), os.pipe()
    usual = {number: signal.getsignal(number) for number in (signal.SIGINT, *ENDING_SIGNALS)}
    heard = [number for number, handler in usual.items() if handler != signal.SIG_IGN]
    if not (child := os.fork()):
        _shared = shared
        os.close(writer)
        handler = without_echo(leave)
        for number in heard:
            signal.signal(number, handler)
        threading.Thread(target=_watch, args=[reader], daemon=True).start()
        return

    def pass_on(number: int, frame: object) -> None:
        with suppress(ProcessLookupError):
            os.kill(child, number)

    for number in heard:
        signal.signal(number, pass_on)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if not shared[0]:
        if status < 0 and -status not in heard:
            signal.raise_signal(-status)  # so that the shell tells of it
        os._exit(status if status >= 0 else 128 - status)
    for number in heard:
        signal.signal(number, usual[number])
    logger.warning("An input crashed the command, so it goes on with worker processes.")
    needs_workers = True


@contextmanager
def running_tasks(memory: int) -> Iterator[None]:
    """Blame a task if the process dies in the body, as it does if it outgrows `memory` bytes."""
    global _most_bytes
    if _shared is None or _shared[0]:
        yield
        return
    _most_bytes, _shared[0] = memory, 1
    try:
        yield
    finally:
        _most_bytes = _shared[0] = 0


def without_echo(handler: Callable[[int, Any], object]) -> Callable[[int, Any], None]:
    """A signal to the process group reaches the child twice. Return a handler of the first."""
    last = -math.inf

    def handle(number: int, frame: Any) -> None:
        nonlocal last
        if time.monotonic() - last >= _ECHO_SECONDS:
            last = time.monotonic()
            handler(number, frame)

    return handle


def leave(number: int, frame: Any) -> None:
    """Unwind on a signal, so that jobs are cancelled and locks released."""
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


def _watch(parent: int) -> None:
    """End this process once the pipe from the `parent` closes, or once tasks hold too much."""
    while not select.select([parent], [], [], _LOOK_SECONDS)[0]:
        if most := _most_bytes:
            import psutil

            if psutil.Process().memory_info().rss > most:
                break
    os._exit(1)
