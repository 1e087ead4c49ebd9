"""Training apart: each task takes a group of columns through all epochs, and waits for no other.

A task reads only the rows that its columns meet. That is cheap where each host keeps the rows in
its file cache, of which all its workers share one copy.
"""

import heapq
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from dkt.classify.svm.blocks import Recycler
from dkt.classify.svm.columns import Columns
from dkt.classify.svm.kernels import BATCH
from dkt.classify.svm.layouts import Integers, Layout
from dkt.classify.svm.passes import MOST_ROWS, Descent, Pass
from dkt.classify.svm.rows import MOST_MAPPED, ArrayRows, FileCache, Selection
from dkt.classify.svm.wavefront import Round, row_seconds, sweep_here
from dkt.runtime.checkpoint import Parts, require_part, write_part
from dkt.runtime.plan import task_memory
from dkt.runtime.stage import Stage, Unit
from dkt.runtime.workers import (
    WORKER_BYTES,
    Resources,
    cluster_resources,
    current_client,
    live_workers,
    planned_workers,
)
from dkt.store.features import CHUNK_ROWS
from dkt.store.places import Address

LARGEST_GROUP = 48 * 2**20  # bytes of float32 weights
GROUP_SECONDS = 300  # what a lost worker may cost; more groups would read more
BLOCK_BYTES = 40 * 2**20
_COPIES = 5  # of a group's weights, while its part is written
_EPOCH_BYTES = 100  # for each row: its place, class and draw, and their copies


@dataclass(frozen=True, eq=False)
class Group:
    """Some `columns` of a pass, of which the first so many are `judged`."""

    columns: Columns
    judged: int

    def __str__(self) -> str:
        return f"A group of {len(self.columns)} classifiers"


def group_memory(layout: Layout, columns: int, rows: int) -> int:
    """Return the most bytes that a task holds."""
    weights = _COPIES * min(LARGEST_GROUP, 4 * layout.size * columns)
    held = min(2 * rows, MOST_ROWS + BATCH * block_batches(layout))
    held += min(rows, MOST_MAPPED * CHUNK_ROWS) if isinstance(layout, Integers) else 0
    others = layout.reading_bytes(rows) + _EPOCH_BYTES * rows
    return weights + held * layout.batch_bytes // BATCH + others


def count_groups(
    layout: Layout, shares: np.ndarray, rows: int, epochs: int, available: Resources, together: int
) -> int:
    """Return how many groups train apart, or 0 if the wavefront will be quicker.

    `shares` is `Pass.shares`, and each host has at least so many workers `together`.
    """
    memory, cores = group_memory(layout, len(shares), rows), available.workers * available.threads
    cache = together * (available.memory - WORKER_BYTES - available.threads * memory)
    if memory > task_memory(available) or rows * layout.batch_bytes / BATCH > cache:
        return 0
    seconds = epochs * rows * row_seconds(layout, shares.sum())
    fewest = max(seconds / GROUP_SECONDS, len(shares) * 4 * layout.size / LARGEST_GROUP)
    count = min(cores * math.ceil(fewest / cores), math.ceil(len(shares) / layout.tile))
    return count if len(shares) >= count * layout.fewest_apart else 0


def deal(layout: Layout, shares: np.ndarray, count: int) -> np.ndarray:
    """Return each column's group. The heaviest tile that is left goes to the lightest group."""
    tiles = np.arange(len(shares)) // layout.tile
    costs, groups = np.bincount(tiles, shares), np.empty(tiles[-1] + 1, int)
    loads = [(0.0, 0, group) for group in range(count)]
    most = max(len(costs) / count, LARGEST_GROUP // (4 * layout.size * layout.tile))
    for tile in np.argsort(-costs, kind="stable"):
        load, held, groups[tile] = heapq.heappop(loads)
        if held + 1 < most:
            heapq.heappush(loads, (load + costs[tile], held + 1, int(groups[tile])))
    return groups[tiles]


def choose_groups(work: Pass, stage: Stage | None) -> list[np.ndarray]:
    """Return the columns of each group, or none for the wavefront. A rerun keeps the choice."""
    rows = work.training.rows
    in_bucket = isinstance(getattr(rows, "path", None), Address)
    if stage is None or isinstance(rows, ArrayRows) or in_bucket:
        return []  # the rows are in no file cache

    def choose() -> dict[str, np.ndarray]:
        available, client = cluster_resources(), current_client()
        hosts = Counter(each["host"] for each in live_workers(client).values()) if client else {}
        together = min(hosts.values(), default=available.workers)
        available = replace(available, workers=planned_workers())  # jobs may yet be in the queue
        sizes = len(work.training), work.epochs * work.replicas
        count = count_groups(work.layout, work.shares, *sizes, available, together)
        return {"groups": deal(work.layout, work.shares, count) if count else np.empty(0, int)}

    groups = stage.step((work.fingerprint, "groups"), choose, count=0)["groups"]
    return [np.flatnonzero(groups == group) for group in np.unique(groups)]


def train_apart(work: Pass, groups: list[np.ndarray], stage: Stage, *, mean: bool | None) -> Parts:
    """Return each group's held-out ``scores`` and, unless `mean` is None, what `finish` gives."""
    file = stage.folder / f"{work.training.fingerprint}.part"  # too long to send to each worker
    write_part(file, {"index": work.training.index, "labels": work.training.labels})
    nothing = np.arange(0)
    bare = replace(work, training=work.training.take(nothing), columns=work.columns.take(nothing))
    visits = np.diff(np.linspace(0, work.epochs * len(work.training), len(groups) + 1, dtype=int))
    units = []
    for members, count in zip(groups, visits.tolist(), strict=True):
        group = Group(work.columns.take(members), int((members < work.validation.columns).sum()))
        units.append(Unit(str(group), [group], (work.fingerprint, members, mean), count=count))
    return stage.map(partial(_train_group, bare, file, mean), units)


def history_of(work: Pass, groups: list[np.ndarray], parts: Parts) -> np.ndarray:
    """Return (epochs, 2, ...): the verdicts on the mean weights and the last, by groups' scores."""
    judged = [members[members < work.validation.columns] for members in groups]
    scores = [parts[n]["scores"] for n, members in enumerate(judged) if len(members) or not n]
    order, total, history = np.argsort(np.concatenate(judged)), np.float32(0), []
    for epoch in zip(*scores, strict=True):
        last = np.hstack(epoch)[:, order]
        history.append([work.validation.judge(total := total + last), work.validation.judge(last)])
    return np.array(history)


def block_batches(layout: Layout) -> int:
    """Return the most batches that a task reads at once."""
    return max(1, BLOCK_BYTES // layout.batch_bytes)


def _train_group(
    work: Pass, file: Path, mean: bool | None, items: Sequence[Group]
) -> dict[str, np.ndarray]:
    (group,), rows = items, Selection(work.training.rows, **require_part(file).arrays)
    work, batches = replace(work, training=rows, columns=group.columns), block_batches(work.layout)
    descent, recycler, scores = Descent.start(work), Recycler(batches * work.layout.batch_bytes), []
    assert not isinstance(rows.rows, ArrayRows)
    cache = FileCache(rows.rows)
    for epoch in range(work.epochs):
        this = Round(rows.rows, work.layout, work.columns, work.stretches(epoch), batches)
        sweep_here(this, descent.replicas, recycler, cache)
        descent.end_epoch(work, epoch + 1)
        scores.append(work.scores(descent.replicas[0], epoch + 1, group.judged))
    return {"scores": np.array(scores)} | ({} if mean is None else descent.finish(work, mean=mean))
