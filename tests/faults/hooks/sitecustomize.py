"""Watches every process of a command under test, through Python's audit events.

`harness.Run` puts this folder on PYTHONPATH. The two sides talk by making empty files in a control
folder, which still works when a process can write no bytes.
"""

import json
import os
import re
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

CONTROL = Path(os.environ["FAULTS_CONTROL"])
WATCH = json.loads(os.environ["FAULTS_WATCH"])
IS_DRIVER = os.environ.setdefault("FAULTS_DRIVER", str(os.getpid())) == str(os.getpid())


def note(kind, text):
    name = f"{time.time_ns()} {os.getpid()} {quote(text[-150:], safe='')}"
    (CONTROL / kind / name).touch()


def committed(path):
    note("commits", os.path.relpath(path, WATCH["root"]))
    if WATCH["stage"] and re.search(WATCH["stage"], path):
        note("staged", "")
        if len([*(CONTROL / "staged").iterdir()]) >= WATCH["after"]:
            (CONTROL / "armed").touch()


def opened_by_worker(path):
    if WATCH["poison"] and path.endswith(WATCH["poison"]):
        os.kill(os.getpid(), 9)
    in_task = threading.current_thread() is not threading.main_thread()
    if in_task and (CONTROL / "armed").exists() and not (CONTROL / "released").exists():
        note("held", "")
        while CONTROL.exists() and not (CONTROL / "released").exists():
            time.sleep(0.02)


def is_outside(address):
    return isinstance(address, tuple) and not re.fullmatch(WATCH["hosts"], address[0])


def audit(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith(".part"):
        committed(str(arguments[1]))
    elif event == "open" and not IS_DRIVER:
        path = str(arguments[0])
        if path.startswith(tuple(WATCH["data"])) and not path.endswith(".partial"):
            opened_by_worker(path)
    elif event in ("socket.connect", "socket.bind") and is_outside(arguments[1]):
        note("strays", f"{event} {arguments[1]}")
        raise OSError(f"{arguments[1]} is outside the cluster")


sys.addaudithook(audit)
with suppress(OSError):  # a job may start after its test has ended
    note("started", "")
if WATCH["late"]:
    from late_files import Host

    class Watched(Host):
        def open(self, file, *args, **options):
            audit("open", [file])  # a name that is remembered as missing is never really opened
            return super().open(file, *args, **options)

    Watched(WATCH["root"], seconds=60).mount()
if not (IS_DRIVER or WATCH["torch"]):
    sys.modules |= dict.fromkeys(["torch", "torchvision", "timm", "transformers"])
if IS_DRIVER:  # a shell's background jobs, such as these tests may be, ignore Ctrl-C
    signal.signal(signal.SIGINT, signal.default_int_handler)
