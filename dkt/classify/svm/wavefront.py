"""A round of training as a wavefront: rows stay put, and weights travel.

A round's rows are cut into blocks and its columns into groups. The task of group g and block j
needs block j, on the worker that read it, and the weights that g had after block j - 1. Each column
so meets the same rows in the same order on any cluster.

How much a pass, a block and a round hold follows the workers, and has no effect on the model.
"""

import math
import uuid
from collections.abc import Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from distributed import Client, Future

from dkt.classify.svm.blocks import Recycler, Stretch, Weights
from dkt.classify.svm.columns import Columns
from dkt.classify.svm.kernels import BATCH, TILE
from dkt.classify.svm.layouts import Layout
from dkt.classify.svm.rows import Chunked, FileCache
from dkt.runtime.plan import task_memory
from dkt.runtime.workers import Resources, WorkerLost, gather_pinned, live_workers

BLOCKS_IN_FLIGHT = 2  # on each worker
MOST_TASKS = 24_000  # in a round: the scheduler takes about a millisecond for each
GROUP_OVERHEAD = 8  # streaming a block past one more group costs as much as so many columns

LARGEST_PASS = 240 * 2**20  # bytes of weights
SMALLEST_PASS = 96  # columns
LARGEST_BLOCK = 224 * 2**20  # bytes: larger ones fill the pipeline late, smaller send more weights
LONGEST_BLOCK = 512  # batches: the list of a block's rows goes through the scheduler
WEIGHT_COPIES = 4  # on a worker: every group before a block and after it, each also in transit
ROUND_SECONDS = 120


@dataclass(frozen=True, eq=False)
class Round:
    """The work between two checkpoints.

    Attributes
    ----------
    stretches
        The steps that each replica has to make.
    block_batches
        The most batches that a block may hold.
    """

    rows: Chunked
    layout: Layout
    columns: Columns
    stretches: list[Stretch]
    block_batches: int


@dataclass(frozen=True)
class Budget:
    """The sizes that fit a worker's memory, or the smallest ones if none does.

    Attributes
    ----------
    columns
        The most columns in a pass over the rows.
    block_batches
        The most batches in a block.
    memory
        The bytes of data that a worker then holds at its peak.
    """

    columns: int
    block_batches: int
    memory: int

    @classmethod
    def of(cls, layout: Layout, columns: int, rows: int, available: Resources) -> Self:
        """Share a worker's memory between `columns` columns and blocks out of `rows` rows."""
        total = math.ceil(rows / BATCH)
        reading, column_bytes = layout.reading_bytes(rows), layout.column_bytes
        free = task_memory(available) * available.threads - reading
        fit = int(min(LARGEST_PASS, free / 2 / WEIGHT_COPIES) / column_bytes)
        passes = math.ceil(columns / max(SMALLEST_PASS, fit // TILE * TILE))
        columns = TILE * math.ceil(columns / passes / TILE)
        weights = WEIGHT_COPIES * columns * column_bytes
        block_bytes = min(LARGEST_BLOCK, (free - weights) // BLOCKS_IN_FLIGHT)
        batches = max(1, min(block_bytes // layout.batch_bytes, LONGEST_BLOCK, total))
        held = min(BLOCKS_IN_FLIGHT * batches, math.ceil(total / available.workers))
        return cls(columns, batches, reading + weights + held * layout.batch_bytes)


def row_seconds(layout: Layout, pairs: float) -> float:
    """Return about how long a core takes for a row that meets `pairs` columns."""
    return (pairs + layout.loading) * (layout.size + 100) / layout.speed  # 100: for the walk


def round_rows(layout: Layout, pairs: float, replicas: int, available: Resources) -> int:
    """Return the rows, in whole batches, that a replica gets through in about two minutes."""
    cores = available.workers * available.threads / replicas
    return BATCH * math.ceil(ROUND_SECONDS * cores / row_seconds(layout, pairs) / BATCH)


def count_blocks(batches: int, block_batches: int, workers: int) -> int:
    """Return the fewest blocks that fit and give each worker as many."""
    return min(batches, workers * math.ceil(batches / block_batches / workers))


def deal_groups(
    layout: Layout, columns: int, blocks: int, workers: int, threads: int
) -> list[np.ndarray]:
    """Return the columns of each group. More groups fill the pipeline sooner, but cost more.

    Tiles are dealt in turn, so that the groups take equally long.
    """

    def duration(groups: int) -> float:
        busiest = math.ceil(blocks / workers) * math.ceil(groups / threads) + workers - 1
        longest_chain = blocks + math.ceil(groups / threads) - 1
        return max(busiest, longest_chain) * (columns / groups + GROUP_OVERHEAD)

    tiles, fewest = np.arange(columns) // layout.tile, math.ceil(columns / layout.largest_group)
    most = min(tiles[-1] + 1, MOST_TASKS // max(blocks, 1))
    groups = min(range(fewest, max(fewest, most) + 1), key=duration)
    return [np.flatnonzero(tiles % groups == group) for group in range(groups)]


def sweep_here(
    work: Round, replicas: Sequence[Weights], recycler: Recycler, cache: FileCache | None = None
) -> None:
    """Do a round in this process, changing the `replicas` in place."""
    groups = deal_groups(work.layout, len(work.columns), 1, 1, 1)
    columns = [work.columns.take(group) for group in groups]
    for stretch, weights in zip(work.stretches, replicas, strict=True):
        parts = [weights.take(group) for group in groups] if len(groups) > 1 else [weights]
        for piece in stretch.divide(count_blocks(stretch.batches, work.block_batches, 1)):
            block = work.layout.load(work.rows, piece, recycler, cache)
            for some, part in zip(columns, parts, strict=True):
                work.layout.descend(some, part, block)
            del block
        for group, part in zip(groups, parts, strict=True):
            if part is not weights:
                weights.put(group, part)


def sweep(client: Client, work: Round, replicas: Sequence[Weights]) -> None:
    """Do a round on the workers. The `replicas` change in place, unless `WorkerLost` is raised."""
    present = live_workers(client)
    workers, threads = list(present), min(worker["nthreads"] for worker in present.values())
    places, futures = [], []
    try:
        for replica, (stretch, weights) in enumerate(zip(work.stretches, replicas, strict=True)):
            if not stretch.batches:
                continue
            team = workers[replica % len(workers) :: len(replicas)]
            blocks = stretch.divide(count_blocks(stretch.batches, work.block_batches, len(team)))
            groups = deal_groups(work.layout, len(work.columns), len(blocks), len(team), threads)
            places += [(weights, group) for group in groups]
            futures += _submit(client, team, work, blocks, groups, weights, replica)
        results = gather_pinned(client, futures, workers)
    except CancelledError as error:  # the weights that were sent went with their worker
        raise WorkerLost from error
    finally:
        client.cancel(futures)
    for (weights, group), part in zip(places, results, strict=True):
        weights.put(group, part)


def _submit(
    client: Client,
    team: list[str],
    work: Round,
    stretches: list[Stretch],
    groups: list[np.ndarray],
    weights: Weights,
    replica: int,
) -> list[Future]:
    """Pin each block's tasks to one worker, and return the groups' last weights."""
    token = uuid.uuid4().hex
    ahead = BLOCKS_IN_FLIGHT * len(team)

    def place(block: int) -> dict[str, Any]:
        turn = replica * len(stretches) + block  # a worker finishes a block before the next
        return {"workers": [team[block % len(team)]], "priority": -turn}

    def read(block: int, gate: Future | None = None) -> Future:
        arguments = work.rows, work.layout, stretches[block], recyclers[block % len(team)], gate
        return client.submit(_read, *arguments, key=(f"read_rows-{token}", block), **place(block))

    size = work.block_batches * work.layout.batch_bytes
    recyclers = [client.submit(Recycler, size, pure=False, workers=[worker]) for worker in team]
    blocks = {block: read(block) for block in range(min(ahead, len(stretches)))}
    columns = [work.columns.take(group) for group in groups]
    current = [_send(client, weights.take(group), team[0]) for group in groups]
    for block in range(len(stretches)):
        keys = [(f"train_columns-{token}", block, group) for group in range(len(groups))]
        given: dict[str, Any] = {"layout": work.layout, "block": blocks.pop(block)}
        current = client.map(_advance, columns, current, key=keys, **given, **place(block))
        if block + ahead < len(stretches):
            blocks[block + ahead] = read(block + ahead, gate=current[-1])
    return current


def _send(client: Client, weights: Weights, worker: str) -> Future:
    try:
        (future,) = client.scatter([tuple(weights)], workers=[worker], hash=False, direct=True)
    except (OSError, KeyError) as error:
        raise WorkerLost(worker) from error
    return future


def _read(
    rows: Chunked, layout: Layout, stretch: Stretch, recycler: Recycler, _gate: object
) -> tuple:
    """Load a block. The gate is there to make it wait until an earlier one is used up."""
    return layout.load(rows, stretch, recycler)


def _advance(columns: Columns, weights: tuple, layout: Layout, block: tuple) -> tuple:
    """Take a group through a block. A task may run twice, so it works on a copy."""
    copy = Weights(*weights).take(np.arange(len(columns)))
    layout.descend(columns, copy, block)
    return tuple(copy)  # Dask sends a plain tuple's arrays without pickling them
