"""Keeping a second run away from an output, whatever the file system can do.

`flock` refuses it at once, but a shared file system may lack that, or honour it within one host
only. So each run also makes an empty file that names it, looks for the files of others, and touches
its own for as long as it lasts. Of two runs, the later always sees the earlier. A file that stays
untouched is a dead run's. Only change is watched for, so the hosts' clocks need not agree.
"""

import logging
import os
import re
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

import filelock
import psutil

from dkt.core.errors import InputError
from dkt.core.keys import fingerprint
from dkt.io import late

logger = logging.getLogger(__name__)

BEAT_SECONDS = 2.0

_NAME = re.compile(r"\.(?P<lock>\w+)\.\w+\.(?P<run>\w+\.(?P<pid>[0-9]{1,9})@(?P<host>.*))\.holder")
_TOKEN = uuid.uuid4().hex[:8]  # since the numbers of processes come again
_holders: list["_Holder"] = []
_dead: set[str] = set()  # a run that was waited for once is not waited for at its other locks


class _Holder:
    """The file that says that this thread has, or wants, a lock."""

    def __init__(self, lock: Path, output: Path) -> None:
        self.output, self.thread, self.touched = output, threading.get_ident(), time.time()
        self.lock = fingerprint(lock.name.casefold())[:12]  # another mount may ignore case
        # No name comes twice, so removing one that has ended cannot hit a later attempt.
        name = f".{self.lock}.{uuid.uuid4().hex[:8]}.{_TOKEN}.{os.getpid()}@{_host()}.holder"
        self.file = lock.absolute().with_name(name)

    def touch(self) -> None:
        os.utime(self.file)
        self.touched = time.time()

    def beat(self, stop: threading.Event) -> None:
        while not stop.wait(BEAT_SECONDS):
            with suppress(OSError):
                self.touch()

    def everyone(self) -> list[re.Match[str]]:
        names = (_NAME.fullmatch(file.name) for file in self.file.parent.iterdir())
        return [name for name in names if name and name["lock"] == self.lock]

    def refusal(self, other: re.Match[str] | None) -> InputError:
        who = f"process {other['pid']} on {other['host']}" if other else "just started"
        return InputError(
            f"Another run ({who}) is writing {self.output}. "
            "Wait for it to end, or choose another output."
        )


@contextmanager
def holding(lock: Path, output: Path) -> Iterator[None]:
    """Hold the file `lock` on behalf of `output`, or refuse if another run does."""
    holder, stop = _Holder(lock, output), threading.Event()
    with ExitStack() as stack, ExitStack() as opened:
        flags = os.O_RDWR | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0)
        opened.callback(os.close, descriptor := os.open(lock, flags, 0o666))
        if (is_flocked := _flock(descriptor)) is False:
            raise holder.refusal(next(iter(holder.everyone()), None))
        holder.file.touch(exist_ok=False)
        stack.callback(_remove, holder.file)
        threading.Thread(target=holder.beat, args=[stop], name="dkt-lock", daemon=True).start()
        stack.callback(stop.set)
        seconds = 5 * BEAT_SECONDS if is_flocked and not late.is_shared(lock) else late.LATE_SECONDS
        for other in holder.everyone():
            if (file := holder.file.with_name(other.string)) != holder.file:
                # Of two that start together, one holds out for longer and sees the other leave.
                if _is_alive(file, other, seconds, beats=1 if file < holder.file else 3):
                    raise holder.refusal(other)
                _remove(file)
        os.close(os.open(lock, flags, 0o666))  # workers look for it, and the last run took its own
        stack.callback(lambda: _remove(lock) if holder.file.exists() else None)
        _holders.append(holder)
        stack.callback(_holders.remove, holder)
        yield


def check_locks() -> None:
    """Stop a run that was taken for dead, as a suspended one may be, before it writes again."""
    for holder in _holders.copy():
        if holder.thread == threading.get_ident() and time.time() > holder.touched + BEAT_SECONDS:
            try:
                holder.touch()
            except FileNotFoundError:
                raise InputError(
                    f"The lock on {holder.output} was deleted, or taken by another run while this "
                    "one stood still. Run the command again; finished work is kept."
                ) from None


def _flock(descriptor: int) -> bool | None:
    """Return whether the system grants its lock, or None if it has none here."""
    with suppress(OSError):  # ENOSYS on Lustre, ENOLCK on NFS, and others elsewhere
        return filelock.lock_descriptor(descriptor, blocking=False)
    return None


def _is_alive(file: Path, run: re.Match[str], seconds: float, beats: int) -> bool:
    """Whether a run touches its `file` within `seconds`. So many `beats` end the wait."""
    if run["run"] in _dead or (run["host"] == _host() and not _is_running(int(run["pid"]))):
        return False
    start, times, is_announced = time.monotonic(), set(), False
    while (waited := time.monotonic() - start) < seconds:
        try:
            with file.open("rb") as stream:  # opening it makes this host ask the server
                times.add(os.fstat(stream.fileno()).st_mtime_ns)
        except PermissionError:
            with suppress(OSError):
                times.add(file.stat().st_mtime_ns)
        except OSError:
            if file not in file.parent.iterdir():
                return False
        if len(times) > beats:
            return True
        if waited > 2 * BEAT_SECONDS and len(times) < 2 and not is_announced:
            message = "Process %s on %s has left a lock. Waiting %d s to be sure that it has ended."
            logger.warning(message, run["pid"], run["host"], seconds)
            is_announced = True
        time.sleep(BEAT_SECONDS / 10)
    if len(times) < 2:
        _dead.add(run["run"])
    return len(times) > 1


def _is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error as error:
        return isinstance(error, psutil.AccessDenied)


def _host() -> str:
    return quote(socket.gethostname(), safe="")[:100]


def _remove(file: Path) -> None:
    with suppress(OSError):
        file.unlink()
