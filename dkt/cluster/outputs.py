"""Guards on an output: one writer at a time, and a plain message when its disk fills."""

import errno
import fcntl
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dkt.errors import InputError


@contextmanager
def claim(output: Path) -> Iterator[Path]:
    """Keep other runs from writing `output`, which need not exist yet. Yields the lock file."""
    output = output.resolve()
    if output.is_dir() and not os.access(output.parent, os.W_OK):
        lock = output / ".dkt.lock"
    else:
        lock = output.parent / f".{output.name}.lock"
    with locked(lock, output):
        yield lock


@contextmanager
def locked(lock: Path, output: Path) -> Iterator[None]:
    """Hold the file `lock` on behalf of `output`.

    The lock is the kernel's, so it ends with its process however that dies, and is never stale.
    """
    with _explained(output):
        descriptor = _acquire(lock, output)
        try:
            os.ftruncate(descriptor, 0)
            os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())
            yield
        finally:
            lock.unlink(missing_ok=True)
            os.close(descriptor)


def _acquire(lock: Path, output: Path) -> int:
    while True:
        try:
            lock.parent.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(lock, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise InputError(
                f"Cannot write {output}: {error.strerror} ({error.filename}). "
                "Choose another place for the output."
            ) from error
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            owner = os.read(descriptor, 200).decode(errors="replace") or "just started"
            os.close(descriptor)
            raise InputError(
                f"Another run ({owner}) is writing {output}. "
                "Wait for it to end, or choose another output."
            ) from None
        # The last holder may have deleted the file between our opening and locking it.
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptor), lock.stat()):
                return descriptor
        os.close(descriptor)


@contextmanager
def _explained(output: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise InputError(
            f"The disk has no room for {output}: {error.strerror}. "
            "Free some space and run the command again; finished work is kept."
        ) from error
