"""What a training will need, before there is a store to train on."""

import math
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from dkt.classify.svm.apart import count_groups, group_memory
from dkt.classify.svm.blocks import Recycler, Stretch
from dkt.classify.svm.columns import Columns, Training
from dkt.classify.svm.kernels import BATCH
from dkt.classify.svm.layouts import Layout, layout_of
from dkt.classify.svm.rounds import CHECKPOINTS_KEPT
from dkt.classify.svm.search import PROBE_CLASSES, starting_point
from dkt.classify.svm.wavefront import Budget, count_blocks, deal_groups
from dkt.runtime.plan import Plan, seconds_of
from dkt.runtime.workers import Resources
from dkt.store.chunks import stored_rows
from dkt.store.features import packing_of, row_bytes

POSITIVE_SHARE = 0.03  # of the classes, assumed for a column that is not one-vs-all
READ_BYTES_A_SECOND = 1.5e9  # assumed, checksum included
SAMPLE_COLUMNS = 90
SEARCH_EPOCHS, SEARCH_CANDIDATES = 25, 4  # a usual search, as if it were one pass


def plan_training(
    rows: int,
    blocks: dict[str, slice],
    *,
    bits: int = 16,
    classes: int,
    columns: int,
    settings: Training,
    available: Resources,
) -> list[Plan]:
    """Plan the search and the training of a table whose `columns` include one for each class.

    Settings that are still open are taken as the search's starting point.
    """
    start = starting_point(settings, packed=bits < 16)
    plan = partial(_plan, blocks, bits, available)
    plans = [plan("train", rows, classes, min(1, classes / columns), columns, start)]
    if not settings.complete:
        probed = min(classes, PROBE_CLASSES)
        rows, trials = math.ceil(rows * probed / classes), replace(start, epochs=SEARCH_EPOCHS)
        search = plan("search", rows, probed, 1, SEARCH_CANDIDATES * probed, trials)
        plans.insert(0, replace(search, disk=search.disk + rows * row_bytes(bits, blocks)))
    return plans


def _plan(
    blocks: dict[str, slice],
    bits: int,
    available: Resources,
    name: str,
    rows: int,
    classes: int,
    leaf_share: float,
    columns: int,
    settings: Training,
) -> Plan:
    assert settings.epochs and settings.balance
    layout, visits = layout_of(blocks, packing_of(bits, blocks), settings), rows * settings.epochs
    sample = _sample_columns(classes, leaf_share, settings)
    shares = np.resize(sample.shares(np.ones(classes)), columns)
    if tasks := count_groups(layout, shares, rows, settings.epochs, available, available.workers):
        passes, memory = 1, group_memory(layout, columns, rows)
        readings = tasks * min(1, shares.max() + shares.sum() / tasks / (1 + settings.balance))
        disk = columns * layout.column_bytes
    else:
        budget = Budget.of(layout, columns, rows, available)
        passes = readings = math.ceil(columns / budget.columns)
        team = max(1, available.workers // settings.replicas)
        count = count_blocks(
            math.ceil(rows / settings.replicas / BATCH), budget.block_batches, team
        )
        groups = len(deal_groups(layout, budget.columns, count, team, available.threads))
        tasks = passes * settings.epochs * settings.replicas * count * (groups + 1)
        checkpoint = budget.columns * (settings.replicas * layout.column_bytes + 4 * layout.size)
        memory, disk = budget.memory // available.threads, (passes + CHECKPOINTS_KEPT) * checkpoint

    def estimate() -> float:
        a_row, a_pair = _measure(layout, blocks, bits, sample)
        return visits * (readings * a_row + columns * a_pair)

    return Plan(name, passes * visits, "rows", tasks, memory, disk, estimate)


def _sample_columns(classes: int, leaf_share: float, settings: Training) -> Columns:
    is_leaf = np.arange(SAMPLE_COLUMNS) < leaf_share * SAMPLE_COLUMNS
    positives = np.where(is_leaf, 1, math.ceil(POSITIVE_SHARE * classes))
    ranks = np.random.default_rng(0).random((classes, SAMPLE_COLUMNS)).argsort(axis=0)
    return Columns.of(np.where(ranks < positives, 1, -1), np.ones(classes), settings)


def _measure(
    layout: Layout, blocks: dict[str, slice], bits: int, columns: Columns
) -> tuple[float, float]:
    """Time a batch of made-up rows. Return the seconds to load a row, and to meet a column."""
    random, packing = np.random.default_rng(0), packing_of(bits, blocks)
    faint = random.normal(scale=1e-4, size=(1, max(block.stop for block in blocks.values())))
    stored = stored_rows(faint, packing).repeat(BATCH, axis=0)
    rows: Any = SimpleNamespace(
        packing=packing,
        chunk_rows=BATCH,
        read_chunk=lambda _: stored.view(np.float16),
        read_packed=lambda index, out=None: stored.take(index, axis=0, out=out),
    )
    positive, draws = columns.targets > 0, np.linspace(0, 1, BATCH, endpoint=False)
    labels = random.integers(positive.shape[1] - 1, size=BATCH)
    busy = (draws < columns.rates.max()) | layout.busy_classes(positive)[labels]
    stretch = Stretch(np.arange(BATCH), labels, draws, busy, seen=0)
    load = partial(layout.load, rows, stretch, Recycler(layout.batch_bytes))
    loading = seconds_of(load) / BATCH

    # Few of a leaf's negatives violate its margin: a low bias mimics that.
    weights, block = layout.zeros(SAMPLE_COLUMNS), load()
    weights.bias[positive.sum(axis=1) == 1] = -100
    descending = seconds_of(lambda: layout.descend(columns, weights, block))
    return loading + stored.shape[1] / READ_BYTES_A_SECOND, descending / BATCH / SAMPLE_COLUMNS
