"""Training a table of classifiers: passes of columns, in rounds from checkpoint to checkpoint."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from dkt.classify.svm.blocks import Layout, Recycler, Stretch, Validation, Weights
from dkt.classify.svm.columns import Columns, Linear, Training
from dkt.classify.svm.kernels import BATCH
from dkt.classify.svm.rows import (
    ArrayRows,
    Labelled,
    Rows,
    Selection,
    Split,
    epoch_draws,
    epoch_order,
    split_rows,
)
from dkt.classify.svm.wavefront import ROUND_SECONDS, Budget, Round, round_rows, sweep, sweep_here
from dkt.core.errors import InputError
from dkt.core.keys import fingerprint
from dkt.runtime.stage import Stage
from dkt.runtime.workers import Resources, client_for, cluster_resources, current_client

CHECKPOINTS_KEPT = 2


@dataclass(frozen=True, eq=False)
class Pass:
    """Columns that train together, on the same rows in the same order."""

    training: Selection
    layout: Layout
    columns: Columns
    validation: Validation
    epochs: int
    replicas: int
    seed: int

    @cached_property
    def fingerprint(self) -> str:
        """Stands for all that the result depends on."""
        rows = self.training.fingerprint, self.validation.rows.fingerprint
        return fingerprint(rows, self.layout, self.columns, self.epochs, self.replicas, self.seed)

    @cached_property
    def block_batches(self) -> int:
        """The most batches in a block, by the memory that the workers had at the start."""
        sizes = len(self.columns), len(self.training)
        return Budget.of(self.layout, *sizes, cluster_resources()).block_batches

    @cached_property
    def recycler(self) -> Recycler:
        """The memory for the blocks of rounds that run in this process."""
        return Recycler(self.block_batches * self.layout.batch_bytes)

    @property
    def steps(self) -> int:
        """The rows that a replica takes in an epoch."""
        return math.ceil(len(self.training) / self.replicas)

    def stretches(self, epoch: int) -> list[Stretch]:
        """Return each replica's steps in an epoch."""
        count = len(self.training)
        order = epoch_order(count, self.seed, epoch)
        rows, labels = self.training.index[order], self.training.labels[order]
        draws = epoch_draws(count, self.seed, epoch)[order]
        positive = self.columns.targets > 0
        has_company = positive[positive.sum(axis=1) > 1].any(axis=0)
        busy = has_company[labels] | (draws < self.columns.rates.max())
        shares, seen = np.array_split(np.arange(count), self.replicas), epoch * self.steps
        return [Stretch(rows[each], labels[each], draws[each], busy[each], seen) for each in shares]


@dataclass(eq=False)
class State:
    """All that a pass needs to go on.

    Attributes
    ----------
    v, bias
        The weights of each replica, and after them the sum of the weights at each epoch's end.
    scores
        That sum's scores on the held-out rows.
    history
        (epochs done, 2, ...): the validation's verdict on the mean weights and on the last.
    step
        The rows that each replica has taken in the present epoch.
    """

    v: np.ndarray
    bias: np.ndarray
    scores: np.ndarray
    history: np.ndarray
    step: int = 0

    @property
    def epoch(self) -> int:
        """The number of epochs done."""
        return len(self.history)


def train_columns(
    rows: Rows,
    targets: np.ndarray,
    *,
    held_out: np.ndarray,
    validation: Labelled | None = None,
    settings: Training,
    folder: Path | None = None,
) -> Linear:
    """Train a linear SVM for each column of `targets`, by MeanSGD.

    Parameters
    ----------
    rows
        A store trains on the current Dask cluster, if there is one; rows in memory train here.
    targets
        (classes, columns): +1 for a positive class, -1 for a negative, 0 to leave it out. The rows
        of a class that every column leaves out have no effect at all.
    held_out
        bool (rows,): rows that only validate.
    validation
        For a store: other rows to validate on, in place of the held-out ones. Their labels index
        the classes of `targets`, or are -1.
    settings
        With none left open: see `choose_settings`.
    folder
        Where checkpoints go, so that the same call resumes. The last ones stay there.
    """
    assert settings.complete, "choose_settings fills in those that are open"
    used = np.count_nonzero(targets, axis=1) > 0
    split = split_rows(rows, used, held_out, validation, settings.seed)
    if not len(split.training):
        raise InputError("No readable, labelled row is left to train on. Give more rows.")
    layout = Layout.of(rows.blocks, joined=bool(settings.joined))
    distinct, source = np.unique(targets, axis=1, return_inverse=True)
    passes = _passes(split, layout, distinct, settings)

    weights = np.empty((targets.shape[1], layout.spans.max()), np.float32)
    bias = np.empty((len(weights), len(rows.blocks)), np.float32)
    errors = np.empty((0, 2))
    total = sum(work.epochs for work, _ in passes) * len(split.training)
    stage = Stage("train", folder, rows.fingerprint, noun="rows", total=total) if folder else None
    with stage or nullcontext():
        while passes:
            work, members = passes.pop(0)
            state = run_pass(work, stage)
            if work.validation.models:
                errors = state.history[:, :, 0, 0]
            v, offsets = final_weights(work, state, mean=settings.mean)
            v *= split.scale / layout.parts
            wanted, places = np.nonzero(source[:, None] == members)
            layout.unpack(v, places, weights, wanted)
            bias[wanted] = offsets[places] / len(rows.blocks)
            del state, v
    return Linear(weights, bias, dict(rows.blocks), errors)


def run_pass(
    work: Pass, stage: Stage | None, settled: Callable[[np.ndarray], bool] | None = None
) -> State:
    """Train for the pass's epochs, or until `settled` says so of the history.

    With a `stage`, start from the last sound checkpoint, and leave the final one in its folder.
    """
    number, state = _resume(work, stage) if stage else (0, _start(work))
    while state.epoch < work.epochs and not (settled and settled(state.history)):
        number += 1
        if stage:
            _advance_and_save(work, _next_round(work, state), state, stage, number)
        else:
            _advance(work, _next_round(work, state), state)
    if stage:
        drop_checkpoints(work, stage, before=number)
    return state


def final_weights(work: Pass, state: State, *, mean: bool) -> Weights:
    """Equation 8, the mean of the epochs' weights, or equation 7, the last. Uses up `state`."""
    if mean:
        state.v[-1] /= state.epoch
        return Weights(state.v[-1], state.bias[-1] / state.epoch)
    state.v[0] *= work.columns.shrinkage(state.epoch * work.steps)[:, None]
    return Weights(state.v[0], state.bias[0])


def drop_checkpoints(work: Pass, stage: Stage, *, before: float = math.inf) -> None:
    """Delete the checkpoints of the rounds `before` a given one."""
    for number in _checkpoints(work, stage):
        if number < before:
            stage.drop((work.fingerprint, number))
            _file(work, stage, number).unlink()


def _passes(
    split: Split, layout: Layout, targets: np.ndarray, settings: Training
) -> list[tuple[Pass, np.ndarray]]:
    """Share the columns among passes that fit in memory. Return each with its columns' indices.

    One-vs-all columns go first, to be validated together. The rest go by their rate of negatives,
    so that the columns of a tile want the same rows.
    """
    assert settings.epochs
    counts = np.bincount(split.training.labels, minlength=len(targets))
    columns = Columns.of(targets, counts, settings)
    is_leaf = ((targets > 0).sum(axis=0) == 1) & targets[targets.any(axis=1)].all(axis=0)
    order = np.lexsort((columns.rates, ~is_leaf))
    size = Budget.of(layout, len(order), len(split.training), cluster_resources()).columns
    passes = []
    for start in range(0, len(order), size):
        members = order[start : start + size]
        leaves = members[is_leaf[members] & (start == 0)]
        validation = Validation.of(split.held_out, layout, targets[:, leaves].argmax(axis=0), 1)
        together = Columns.join([columns.take(members)])
        schedule = settings.epochs, settings.replicas, settings.seed
        passes.append((Pass(split.training, layout, together, validation, *schedule), members))
    return passes


def _start(work: Pass) -> State:
    layout, copies, columns = work.layout, work.replicas + 1, len(work.columns)
    v = np.zeros((copies, len(layout.spans), columns, layout.width), np.float32)
    scores = np.zeros(work.validation.shape, np.float32)
    history = np.empty((0, 2, work.validation.models, 2))
    return State(v, np.zeros((copies, columns, layout.parts)), scores, history)


def _next_round(work: Pass, state: State) -> Round:
    """Cut the rest of the epoch into equal rounds of a few minutes at most, and take the first."""
    labels = work.training.labels
    pairs = work.columns.pairs(np.bincount(labels, minlength=work.columns.targets.shape[1] - 1))
    if not isinstance(work.training.rows, ArrayRows):
        alone = round_rows(work.layout, pairs, work.replicas, Resources(1, 1, 0))
        client_for(ROUND_SECONDS * (work.epochs - state.epoch) * work.steps / alone)
    left = work.steps - state.step
    rounds = math.ceil(left / round_rows(work.layout, pairs, work.replicas, cluster_resources()))
    stop = state.step + BATCH * math.ceil(left / rounds / BATCH)
    stretches = [stretch.cut(state.step, stop) for stretch in work.stretches(state.epoch)]
    return Round(work.training.rows, work.layout, work.columns, stretches, work.block_batches)


def _advance(work: Pass, this: Round, state: State) -> None:
    """Do a round on the workers that are there now. If one is lost, `state` stays as it was."""
    replicas = [Weights(state.v[i], state.bias[i]) for i in range(work.replicas)]
    if not isinstance(this.rows, ArrayRows) and (client := current_client()):
        sweep(client, this, replicas)
    else:
        sweep_here(this, replicas, work.recycler)
    state.step += len(this.stretches[0].rows)
    if state.step == work.steps:
        _end_epoch(work, state)


def _end_epoch(work: Pass, state: State) -> None:
    """Average the replicas, add their weights to the sum, and judge both on held-out rows."""
    if work.replicas > 1:
        state.v[:-1] = state.v[:-1].mean(axis=0)
        state.bias[:-1] = state.bias[:-1].mean(axis=0)
    epochs = state.epoch + 1
    shrinkage = work.columns.shrinkage(epochs * work.steps)
    for total, panel in zip(state.v[-1], state.v[0], strict=True):
        total += panel * shrinkage[:, None]
    state.bias[-1] += state.bias[0]
    last = work.validation.scores(Weights(state.v[0], state.bias[0]), shrinkage)
    state.scores += last
    verdicts = [work.validation.judge(state.scores), work.validation.judge(last)]
    state.history = np.concatenate([state.history, [verdicts]])
    state.step = 0


def _advance_and_save(work: Pass, this: Round, state: State, stage: Stage, number: int) -> None:
    file = _file(work, stage, number)

    def compute() -> dict[str, np.ndarray | int]:
        _advance(work, this, state)
        file.write_bytes(state.v.data)  # a part would hold several copies of it in memory
        return {name: value for name, value in vars(state).items() if name != "v"}

    rows = sum(len(stretch.rows) for stretch in this.stretches)
    stage.step((work.fingerprint, number), compute, count=rows, files=[file])
    drop_checkpoints(work, stage, before=number - CHECKPOINTS_KEPT + 1)
    if state.step == 0 and work.validation.models:
        stage.report(epoch=state.epoch, validation_error=state.history[-1, 0, :, 0].min())


def _resume(work: Pass, stage: Stage) -> tuple[int, State]:
    state = _start(work)
    for number in reversed(_checkpoints(work, stage)):
        file = _file(work, stage, number)
        if saved := stage.saved((work.fingerprint, number), files=[file]):
            v = np.fromfile(file, np.float32).reshape(state.v.shape)
            state = State(v, saved["bias"], saved["scores"], saved["history"], int(saved["step"]))
            stage.skip(state.epoch * len(work.training) + state.step * work.replicas)
            return number, state
        stage.drop((work.fingerprint, number))
        file.unlink()
    return 0, state


def _checkpoints(work: Pass, stage: Stage) -> list[int]:
    files = stage.folder.glob(f"{work.fingerprint}-*.weights")
    return sorted(int(file.stem.rpartition("-")[2]) for file in files)


def _file(work: Pass, stage: Stage, number: int) -> Path:
    return stage.folder / f"{work.fingerprint}-{number}.weights"
