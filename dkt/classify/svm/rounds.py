"""A pass in rounds of the wavefront, from checkpoint to checkpoint."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from dkt.classify.svm.blocks import Recycler
from dkt.classify.svm.kernels import BATCH
from dkt.classify.svm.passes import Descent, Pass
from dkt.classify.svm.rows import ArrayRows
from dkt.classify.svm.wavefront import Budget, Round, round_rows, row_seconds, sweep, sweep_here
from dkt.runtime.stage import Stage
from dkt.runtime.workers import client_for, cluster_resources, current_client

CHECKPOINTS_KEPT = 2


@dataclass(eq=False)
class State:
    """All that a pass needs to go on.

    Attributes
    ----------
    scores
        The sum of the held-out scores at each epoch's end.
    history
        (epochs done, 2, ...): the validation's verdict on the mean weights and on the last.
    step
        The rows that each replica has taken in the present epoch.
    """

    descent: Descent
    scores: np.ndarray
    history: np.ndarray
    step: int = 0

    @property
    def epoch(self) -> int:
        """The number of epochs done."""
        return len(self.history)


def run_pass(
    work: Pass, stage: Stage | None, settled: Callable[[np.ndarray], bool] | None = None
) -> State:
    """Train for the pass's epochs, or until `settled` says so of the history.

    With a `stage`, start from the last sound checkpoint, and leave the final one in its folder.
    """
    number, state = _resume(work, stage) if stage else (0, _start(work))
    sizes = len(work.columns), len(work.training)
    batches = Budget.of(work.layout, *sizes, cluster_resources()).block_batches
    recycler = Recycler(batches * work.layout.batch_bytes)
    while state.epoch < work.epochs and not (settled and settled(state.history)):
        number, this = number + 1, _next_round(work, state, batches)
        advance = partial(_advance, work, this, state, recycler)
        if stage:
            _save(work, this, state, advance, stage, number)
        else:
            advance()
    if stage:
        drop_checkpoints(work, stage, before=number)
    return state


def drop_checkpoints(work: Pass, stage: Stage, *, before: float = math.inf) -> None:
    """Delete the checkpoints of the rounds `before` a given one."""
    for number in _checkpoints(work, stage):
        if number < before:
            stage.drop((work.fingerprint, number))
            _file(work, stage, number).unlink()


def report(stage: Stage, history: np.ndarray) -> None:
    """Show the held-out error after the last epoch of a `history`."""
    if history.size:
        stage.report(epoch=len(history), validation_error=history[-1, 0, :, 0].min())


def _start(work: Pass) -> State:
    scores = np.zeros((len(work.validation.rows), work.validation.columns), np.float32)
    return State(Descent.start(work), scores, np.empty((0, 2, work.validation.models, 2)))


def _next_round(work: Pass, state: State, batches: int) -> Round:
    """Cut the rest of the epoch into equal rounds of a few minutes at most, and take the first."""
    if not isinstance(work.training.rows, ArrayRows):
        visits = (work.epochs - state.epoch) * len(work.training)
        client_for(visits * row_seconds(work.layout, work.shares.sum()))
    left = work.steps - state.step
    most = round_rows(work.layout, work.shares.sum(), work.replicas, cluster_resources())
    stop = state.step + BATCH * math.ceil(left / math.ceil(left / most) / BATCH)
    stretches = [stretch.cut(state.step, stop) for stretch in work.stretches(state.epoch)]
    return Round(work.training.rows, work.layout, work.columns, stretches, batches)


def _advance(work: Pass, this: Round, state: State, recycler: Recycler) -> None:
    """Do a round on the workers that are there now. If one is lost, `state` stays as it was."""
    if not isinstance(this.rows, ArrayRows) and (client := current_client()):
        sweep(client, this, state.descent.replicas)
    else:
        sweep_here(this, state.descent.replicas, recycler)
    state.step += len(this.stretches[0].rows)
    if state.step == work.steps:
        state.descent.end_epoch(work, state.epoch + 1)
        last = work.scores(state.descent.replicas[0], state.epoch + 1, work.validation.columns)
        state.scores += last
        verdicts = [work.validation.judge(state.scores), work.validation.judge(last)]
        state.history, state.step = np.concatenate([state.history, [verdicts]]), 0


def _save(
    work: Pass, this: Round, state: State, advance: Callable[[], None], stage: Stage, number: int
) -> None:
    """Do a round, and leave a checkpoint."""
    file = _file(work, stage, number)

    def compute() -> dict[str, np.ndarray | int]:
        advance()
        with file.open("wb") as stream:  # a part would hold several copies of them in memory
            stream.writelines(array.data for array in state.descent.arrays if array.size)
        return {"scores": state.scores, "history": state.history, "step": state.step}

    rows = sum(len(stretch.rows) for stretch in this.stretches)
    stage.step((work.fingerprint, number), compute, count=rows, files=[file])
    drop_checkpoints(work, stage, before=number - CHECKPOINTS_KEPT + 1)
    if state.step == 0:
        report(stage, state.history)


def _resume(work: Pass, stage: Stage) -> tuple[int, State]:
    state = _start(work)
    for number in reversed(_checkpoints(work, stage)):
        file = _file(work, stage, number)
        if saved := stage.saved((work.fingerprint, number), files=[file]):
            with file.open("rb") as stream:
                for array in state.descent.arrays:
                    stream.readinto(array.reshape(-1).view(np.uint8).data)
            state = State(state.descent, saved["scores"], saved["history"], int(saved["step"]))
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
