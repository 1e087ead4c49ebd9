"""Reading what another host has just written.

A client of a network file system remembers what each name in a folder led to, even that it led to
nothing, for up to a minute. A new file may therefore seem to be missing, and a replaced one may be
stale or have its old content. Opening the folder makes most clients ask again, and the others have
to be waited for. A disk of this machine's own is never waited for.
"""

import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import TypeVar

import psutil

from dkt.core.errors import InputError

logger = logging.getLogger(__name__)

T = TypeVar("T")

LATE_SECONDS = 70.0  # NFS keeps attributes for 60 by default

_OWN_DISKS = frozenset(
    "ext2 ext3 ext4 xfs btrfs bcachefs zfs f2fs jfs ecryptfs tmpfs ramfs rootfs overlay squashfs "  # noqa: SIM905
    "apfs hfs ntfs ntfs3 refs fuseblk vfat msdos fat fat32 exfat iso9660 udf "
    "9p drvfs virtiofs fakeowner".split()  # a laptop's folders, as a virtual machine sees them
)


def patiently(path: Path, read: Callable[[], T]) -> T:
    """Return ``read()``, which reads the file or folder at `path` that should be there by now.

    `read` raises an OSError, ValueError, KeyError, RuntimeError or InputError if what it finds is
    missing, damaged or not the version that it expects. On a shared file system it is then called
    again for up to `LATE_SECONDS`, and elsewhere just once more. Its last error is raised.
    """
    shared, start, pause = is_shared(path), time.monotonic(), 0.0
    if shared:
        refresh(path)
    while True:
        try:
            return read()
        except PermissionError:
            raise
        except (OSError, ValueError, KeyError, RuntimeError, InputError):
            if pause and not (shared and time.monotonic() - start < LATE_SECONDS):
                raise
        if pause == 1.6:
            logger.info("Waiting for the shared file system to show %s.", path)
        time.sleep(pause)
        pause = min(2 * pause or 0.05, 2.0)
        refresh(path)


def arrives(path: Path) -> bool:
    """Wait for a file or folder that should be there by now. Return whether it is."""
    try:
        patiently(path, path.stat)
    except OSError:
        return False
    return True


def refresh(path: Path) -> None:
    """Have this host ask anew about `path`, the folders above it, and the names directly in it."""
    path = path.absolute()
    for folder in (*reversed(path.parents), path):
        with suppress(OSError):
            os.scandir(folder).close()


def is_shared(path: Path) -> bool:
    """Whether other hosts may write to the file system that holds `path`."""
    mounts, path = _mounts(int(time.monotonic())), Path(os.path.realpath(path))
    # Windows lists drives, but not the shares that are named by their server.
    unlisted = path.drive.startswith("\\\\")
    return next((mounts[each] for each in (path, *path.parents) if each in mounts), unlisted)


@lru_cache(1)
def _mounts(second: int) -> dict[Path, bool]:
    """Say of each mount whether it is shared. They are listed anew, since some come on demand."""
    return {
        Path(mount.mountpoint): mount.fstype.lower() not in _OWN_DISKS
        or "remote" in mount.opts.split(",")
        for mount in psutil.disk_partitions(all=True)
    }
