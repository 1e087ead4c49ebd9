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
    return isinstance(address, tuple) and address[0] not in ("127.0.0.1", "::1", "localhost")


def audit(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith(".part"):
        committed(str(arguments[1]))
    elif event == "open" and not IS_DRIVER:
        path = str(arguments[0])
        if path.startswith(tuple(WATCH["data"])) and not path.endswith(".partial"):
            opened_by_worker(path)
    elif event in ("socket.connect", "socket.bind") and is_outside(arguments[1]):
        note("strays", f"{event} {arguments[1]}")
        raise OSError(f"{arguments[1]} is not on loopback")


sys.addaudithook(audit)
if IS_DRIVER:  # a shell's background jobs, such as these tests may be, ignore Ctrl-C
    signal.signal(signal.SIGINT, signal.default_int_handler)
