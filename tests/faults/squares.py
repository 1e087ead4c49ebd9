"""The smallest command that uses a cluster: it squares numbers, and tells how its workers ran."""

import json
import logging
import os
import socket
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import typer
from distributed import get_worker
from threadpoolctl import threadpool_info

from dkt.cli.options import Out, placed
from dkt.core.errors import InputError
from dkt.runtime.stage import Stage, Unit


def square(numbers):
    worker = get_worker()
    facts = {
        "address": worker.address,
        "job": os.environ.get("SLURM_JOB_ID"),
        "host": socket.gethostname(),
        "scratch": sorted(path.name for path in Path(tempfile.gettempdir()).glob("*.mark")),
        "lifetime": worker.lifetime,
        "threads": max(pool["num_threads"] for pool in threadpool_info()),
        "trim": os.environ.get("MALLOC_TRIM_THRESHOLD_"),
    }
    return {"squares": [number**2 for number in numbers], "facts": json.dumps(facts)}


@dataclass
class Squares:
    numbers: list[int]
    out: Path

    def plan(self, available):
        return []

    def run(self):
        with Stage("squares", self.out, {}, noun="numbers") as stage:
            parts = stage.map(square, [Unit(str(n), [n], n) for n in self.numbers])
            total = sum(int(part["squares"].sum()) for part in parts)
            return json.dumps({"sum": total, "units": [json.loads(str(p["facts"])) for p in parts]})


@placed
def main(source: Path, out: Out, placement):
    placement.run(Squares(list(map(int, source.read_text().split())), out), print)


if __name__ == "__main__":
    logging.getLogger("dkt").addHandler(logging.StreamHandler())
    logging.getLogger("dkt").setLevel(logging.INFO)
    try:
        typer.run(main)
    except InputError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
