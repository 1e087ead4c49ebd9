"""Imitates the caches of an NFS client, as nfs(5) describes them, under one folder.

A `Host` remembers what each name led to until the attributes of the name's folder expire. Until
then a name that was missing stays missing, a file keeps its size and times, a replaced file keeps
its old content, and a replaced folder is stale. The host learns the truth about a folder sooner by
changing it and, unless it is mounted `nocto`, by opening it. Only what Python opens is affected.

In a test, code runs on a host within ``with host:``, and on the server otherwise. A whole process
becomes a host of its own with ``Host(root).mount()``, as from a sitecustomize.
"""

import builtins
import errno
import io
import os
import sys
import threading
import time
from contextlib import ExitStack, suppress
from types import SimpleNamespace
from unittest.mock import patch

import psutil

real = SimpleNamespace(open=io.open, stat=os.stat, scandir=os.scandir, listdir=os.listdir)
real.partitions = psutil.disk_partitions
mounted = []


class Host:
    def __init__(self, root, seconds=3.0, nocto=False, misled=lambda path: None):
        """`misled` is called with each path about which the host is told what is not so."""
        self.root, self.seconds, self.nocto, self.misled = str(root), seconds, nocto, misled
        self.folders = {}  # each with its time of expiry, and {name: [status, descriptor]}
        self.inodes = {}
        self.lock = threading.RLock()

    def mount(self):
        self.patches = ExitStack()
        for module, name, stand_in in [
            (builtins, "open", self.open),
            (io, "open", self.open),
            (os, "stat", self.stat),
            (os, "scandir", self.scandir),
            (os, "listdir", self.listdir),
            (psutil, "disk_partitions", self.partitions),
        ]:
            self.patches.enter_context(patch.object(module, name, stand_in))
        mounted.append(self)
        self.patches.callback(mounted.pop)
        forget_mounts()
        return self

    __enter__ = mount

    def __exit__(self, *failure):
        self.patches.close()
        forget_mounts()

    def partitions(self, all=False):
        ours = SimpleNamespace(mountpoint=self.root, fstype="nfs4", opts="rw", device="server:/")
        return [*real.partitions(all), ours]

    def stat(self, path, **options):
        if (inside := self.inside(path)) and options.get("dir_fd") is None:
            with self.lock:
                status = self.look_up(inside)[0]
                if options.get("follow_symlinks", True):
                    return status
        return real.stat(path, **options)

    def open(self, file, mode="r", *args, **options):
        if (path := self.inside(file)) and not set(mode) & set("wax+"):
            with self.lock:
                entry, now = self.look_up(path), status_of(path)
                if now and now.st_ino == entry[0].st_ino:
                    entry[0] = now  # opening a file fetches its attributes
                    if entry[1] is None and self.held() < 200:
                        entry[1] = os.open(path, os.O_PATH)
                elif entry[1] is None:
                    raise self.error(errno.ESTALE, path)
                else:
                    self.misled(path)
                    return real.open(f"/proc/self/fd/{entry[1]}", mode, *args, **options)
        return real.open(file, mode, *args, **options)

    def scandir(self, path="."):
        self.open_folder(path)
        return real.scandir(path)

    def listdir(self, path="."):
        self.open_folder(path)
        return real.listdir(path)

    def open_folder(self, folder):
        if path := self.inside(folder):
            with self.lock:
                self.look_up(path)
                if not self.nocto:
                    self.forget(path)

    def look_up(self, path):
        """Return a name's entry, having walked to it through what is remembered."""
        if path == self.root:
            return [real.stat(path), None]
        folder, name = os.path.split(path)
        known, now = self.look_up(folder)[0], status_of(folder)
        if now is None or now.st_ino != known.st_ino:
            raise self.error(errno.ESTALE, path)
        if self.inodes.get(folder) != now.st_ino:  # nothing is known about a new folder
            self.inodes[folder] = now.st_ino
            self.forget(folder)
        for each in [each for each, (end, _) in self.folders.items() if end < time.monotonic()]:
            self.forget(each)
        names = self.folders.setdefault(folder, (time.monotonic() + self.seconds, {}))[1]
        if (entry := names.setdefault(name, [status_of(path), None]))[0] is None:
            raise self.error(errno.ENOENT, path)
        return entry

    def error(self, number, path):
        if status_of(path):
            self.misled(path)
        return OSError(number, os.strerror(number), path)

    def held(self):
        return sum(e[1] is not None for _, names in self.folders.values() for e in names.values())

    def forget(self, folder):
        for _, descriptor in self.folders.pop(folder, (0, {}))[1].values():
            if descriptor is not None:
                os.close(descriptor)

    def changes(self, name, tree=False):
        """What a host does itself, it knows."""
        if path := self.inside(name):
            with self.lock:
                for folder in list(self.folders):
                    below = tree and f"{folder}/".startswith(f"{path}/")
                    if below or folder == os.path.split(path)[0]:
                        self.forget(folder)

    def inside(self, name):
        if isinstance(name, str | os.PathLike):
            path = os.path.abspath(name)  # noqa: PTH100
            return path if f"{path}/".startswith(f"{self.root}/") else None
        return None


def status_of(path):
    with suppress(FileNotFoundError, NotADirectoryError):
        return real.stat(path)


def forget_mounts():
    if hasattr(late := sys.modules.get("dkt.io.late"), "_mounts"):
        late._mounts.cache_clear()


def audit(event, arguments):
    if not mounted:
        return
    if event in ("os.rename", "os.link", "os.symlink"):
        for name in arguments[:2]:
            mounted[-1].changes(name, tree=True)
    elif event in ("os.remove", "os.mkdir", "os.rmdir", "os.utime", "shutil.rmtree"):
        mounted[-1].changes(arguments[0], tree=event != "os.mkdir")
    elif event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT):
        mounted[-1].changes(arguments[0])


sys.addaudithook(audit)
