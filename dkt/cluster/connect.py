"""Running a command where the user asked: here, in batch jobs, or on a running cluster."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from dask.utils import parse_bytes

from dkt.cluster.local import local_cluster, local_resources
from dkt.cluster.outputs import claim
from dkt.cluster.plans import dry_run


@dataclass(frozen=True)
class Placement:
    """Where work runs. The fields are the command-line options of the same names."""

    workers: int | None = None
    worker_memory: str | None = None
    cluster: Path | None = None
    scheduler: str | None = None
    dry_run: bool = False


@contextmanager
def connect(placement: Placement, inputs: Sequence[Path], output: Path | None) -> Iterator[None]:
    """Lock `output`, and make a client current whose workers see it and the `inputs`."""
    memory = parse_bytes(placement.worker_memory) if placement.worker_memory else None
    with ExitStack() as stack:
        if placement.dry_run:
            stack.enter_context(dry_run(local_resources(placement.workers, memory)))
        else:
            if output:
                stack.enter_context(claim(output))
            client = stack.enter_context(local_cluster(placement.workers, memory=memory))
            print(f"Dashboard: {client.dashboard_link}", file=sys.stderr)
        yield
