"""A projection, not a measurement, of the paper's training on a cluster.

The model adds up what each group of columns costs, for the groups that dkt would choose, and hands
them to the cores in turn. Its costs are measured here, on real rows in their first epoch, when the
most margins are violated. It is checked against real runs on one and two workers, which needs an
idle machine. The speeds of the network and the shared disk are assumed, and so is that a host's
memory serves all its cores as well as it serves two.
"""

import heapq
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy.io import loadmat

from benchmarks.svm_stores import CLASSES, attributes, one_vs_all, thousand_classes, train
from benchmarks.timing import data_folder
from dkt.classify.knowledge.hierarchy import Hierarchy, read_hierarchy
from dkt.classify.svm.apart import block_batches, count_groups, deal
from dkt.classify.svm.blocks import Recycler
from dkt.classify.svm.columns import Columns
from dkt.classify.svm.layouts import Layout, layout_of
from dkt.classify.svm.passes import MOST_ROWS, Descent, Pass, Validation
from dkt.classify.svm.rows import FileCache, Selection
from dkt.classify.svm.search import MOST_EPOCHS, PACKED_START, PROBE_CLASSES, TRIAL_EPOCHS
from dkt.runtime.plan import seconds_of
from dkt.runtime.workers import Resources, local_cluster
from dkt.store.features import FeatureStore

ROWS, ATTRIBUTES = 1_200_000, 3630  # with the leaves and the inner nodes, 5,000 classifiers
HOST_CORES, WORKER_MEMORY = 32, 4 * 10**9
LINK = 1.25e9  # bytes a second to a host: 10 Gbit/s
DISK = 10e9  # bytes a second from the shared file system, to all hosts together
TASK_SECONDS = 0.01  # of the driver
ONE_EPOCH = replace(PACKED_START, epochs=1)


@dataclass(frozen=True)
class Costs:
    """Seconds of one core.

    Attributes
    ----------
    order
        To put a row in its place in an epoch.
    met, first, later
        For groups that meet some shares of the rows: what reading adds to a row of their first
        epoch, and of a later one.
    leaf, other
        For each row that a one-vs-all column meets, or another column.
    epoch, finish, collect
        For a column: to end an epoch, to write its result, and for the driver to take that.
    """

    order: float
    met: np.ndarray
    first: np.ndarray
    later: np.ndarray
    leaf: float
    other: float
    epoch: float
    finish: float
    collect: float


def met_by(columns: Columns) -> float:
    """Return the share of the rows that any of the `columns` meets, among classes of one size."""
    positive = (columns.targets[:, :-1] > 0).any(axis=0).mean()
    return positive + (1 - positive) * columns.rates.max()


def measure(store: FeatureStore, layout: Layout, folder: Path) -> Costs:
    """Time the pieces of a group's task."""
    rows = Selection(store, np.arange(store.shape[0]), store.labels)
    nothing = Validation.of(rows.take(np.arange(0)), np.arange(0), 0)
    recycler, counts = Recycler(block_batches(layout) * layout.batch_bytes), np.ones(CLASSES)

    def pass_of(targets: np.ndarray) -> Pass:
        return Pass(rows, layout, Columns.of(targets, counts, ONE_EPOCH), nothing, 1, 1, 0)

    def epochs_of(work: Pass) -> np.ndarray:
        """Return the seconds a row of a first epoch and a second, and of the second's steps."""
        cache, seconds = FileCache(store), np.zeros((2, 3))
        for epoch in range(2):
            (stretch,), weights = work.stretches(epoch), layout.zeros(len(work.columns))
            for piece in stretch.divide(-(-stretch.batches // block_batches(layout))):
                start = time.process_time()
                block = layout.load(store, piece, recycler, cache)
                loaded = time.process_time()
                layout.descend(work.columns, weights, block)
                done = time.process_time()
                del block
                seconds[epoch] += np.diff([start, loaded, done, time.process_time()])
        return np.append(seconds.sum(axis=1), seconds[1, 1]) / len(rows)

    groups = [pass_of(attributes(CLASSES, count)) for count in (1, 15, 100)]
    leaves, others = pass_of(one_vs_all(CLASSES)[:, :100]), groups[-1]
    times = np.median([list(map(epochs_of, [*groups, leaves])) for _ in range(3)], axis=0)
    other, leaf = times[-2:, 2] / [others.shares.sum(), leaves.shares.sum()]
    met = np.array([met_by(group.columns) for group in groups])
    first, later = times[:-1, :2].T - other * np.array([group.shares.sum() for group in groups])
    many = Selection(store, np.arange(ROWS), np.resize(store.labels, ROWS))
    order = seconds_of(lambda: replace(others, training=many).stretches(0)) / ROWS
    descent = Descent.start(others)
    epoch = seconds_of(lambda: descent.end_epoch(others, 1)) / len(others.columns)

    few, wide = thousand_classes(folder / "few", 1), attributes(CLASSES, 1600)
    one_row = np.arange(few.shape[0]) > 0
    with local_cluster(1, memory=WORKER_MEMORY) as client:
        for turn in range(2):
            before = np.array([*client.run(time.process_time).values(), time.process_time()])
            train(few.without(np.flatnonzero(one_row)), ONE_EPOCH, wide, folder / f"few {turn}")
            after = [*client.run(time.process_time).values(), time.process_time()]
    finish, collect = (after - before) / wide.shape[1]
    return Costs(order, met, first, later, leaf, other, epoch, finish - epoch, collect)


def project(
    costs: Costs,
    layout: Layout,
    targets: np.ndarray,
    rows: int,
    epochs: int,
    cores: int,
    *,
    fetched: float = 0,
    judged: int = 0,
) -> float:
    """Return the seconds of a training whose first epoch waits `fetched` for its last row."""
    columns = Columns.of(targets, np.ones(len(targets)), PACKED_START)
    is_leaf = (targets > 0).sum(axis=0) == 1
    order = np.lexsort((columns.rates, ~is_leaf))
    columns, is_leaf = columns.take(order), is_leaf[order]
    shares, cluster = columns.shares(np.ones(len(targets))), Resources(cores, 1, WORKER_MEMORY)
    count = count_groups(layout, shares, rows, epochs, cluster, min(cores, HOST_CORES))
    groups, free = deal(layout, shares, count), [0.0] * cores
    for members in (np.flatnonzero(groups == group) for group in range(count)):
        own, leaves = columns.take(members), is_leaf[members]
        first, later = (np.interp(met_by(own), costs.met, c) for c in (costs.first, costs.later))
        steps = shares[members] @ np.where(leaves, costs.leaf, costs.other)
        epoch = rows * (costs.order + steps)
        epoch += len(own) * costs.epoch + judged * leaves.sum() * costs.leaf
        end = max(heapq.heappop(free) + epoch + rows * first, fetched)
        end += (epochs - 1) * (epoch + rows * later)
        heapq.heappush(free, end + len(own) * costs.finish)
    return max(free) + count * TASK_SECONDS + len(columns) * costs.collect


def check(costs: Costs, layout: Layout, store: FeatureStore, folder: Path) -> None:
    """Print the model's times beside real ones, for groups as on 32 cores and as on 256."""
    few = FeatureStore.open(folder / "few")
    for workers in (1, 2):
        with local_cluster(workers, memory=WORKER_MEMORY):
            train(few, ONE_EPOCH, attributes(CLASSES, 30), folder / f"warm {workers}")
            for count, epochs in (1600, 2), (20 * workers, PACKED_START.epochs):
                leaves = one_vs_all(CLASSES)[:, : count // 5]
                targets = np.hstack([leaves, attributes(CLASSES, count - count // 5)])
                settings, start = replace(PACKED_START, epochs=epochs), time.perf_counter()
                train(store, settings, targets, folder / f"check {workers} {count}")
                real = time.perf_counter() - start
                model = project(costs, layout, targets, store.shape[0], epochs, workers)
                print(
                    f"{count} classifiers on {workers} worker(s): {real:.1f} s; "
                    f"model {model:.1f} s ({model / real - 1:+.0%})"
                )


def the_papers_table() -> np.ndarray:
    """Return ILSVRC2010's leaves and inner nodes, and attributes."""
    kit = data_folder() / "ilsvrc2010" / "meta.mat"
    names = [synset["WNID"] for synset in loadmat(kit, simplify_cells=True)["synsets"][:CLASSES]]
    hierarchy = read_hierarchy(kit, names, Hierarchy())
    nodes = 2 * hierarchy.membership(names, hierarchy.inner_nodes(names)).astype(np.int8) - 1
    table = np.hstack([one_vs_all(CLASSES), nodes, attributes(CLASSES, ATTRIBUTES)])
    return np.unique(table, axis=1)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        store = thousand_classes(folder / "rows", 60_000)
        layout = layout_of(store.blocks, store.packing, PACKED_START)
        costs = measure(store, layout, folder)
        for name, cost in vars(costs).items():
            print(name, np.round(cost, 2) if name == "met" else f"{np.round(1e6 * cost, 2)} µs")
        check(costs, layout, store, folder)
    table, probe = the_papers_table(), one_vs_all(PROBE_CLASSES)
    print(f"PROJECTION: {ROWS:,} rows, {table.shape[1]:,} classifiers, {PACKED_START}")
    for cores in (32, 256):
        a_row = store.packing.row_bytes / min(LINK, DISK * HOST_CORES / cores)
        job = costs, layout, table, ROWS, PACKED_START.epochs, cores
        cold, warm = project(*job, fetched=ROWS * a_row, judged=MOST_ROWS), project(*job)
        rows = ROWS * PROBE_CLASSES // CLASSES
        trials = (7, TRIAL_EPOCHS), (7, TRIAL_EPOCHS), (2, TRIAL_EPOCHS), (1, MOST_EPOCHS // 2)
        search = 3 * rows * a_row + sum(  # a copy of its rows is read, written and read
            project(costs, layout, np.tile(probe, count), rows, epochs, cores, judged=MOST_ROWS)
            for count, epochs in trials
        )
        print(f"{cores} cores: {cold:.0f} s from the shared disk, {warm:.0f} s from the cache;")
        print(f"  a search with one move takes {search:.0f} s")


if __name__ == "__main__":
    main()
