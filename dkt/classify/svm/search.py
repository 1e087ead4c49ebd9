"""Choosing the settings of a training on held-out rows, cheaply.

Settings are tried on a probe: a one-vs-all problem among a few of the classes. A column meets as
many positives and as heavy negatives there as in the whole problem, so settings carry over. Only
its clock runs over fewer rows, which a larger lambda makes up for.
"""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from dkt.classify.svm.apart import choose_groups, history_of, train_apart
from dkt.classify.svm.columns import Columns, Training
from dkt.classify.svm.layouts import Layout, layout_of
from dkt.classify.svm.passes import MOST_ROWS, Pass, Validation
from dkt.classify.svm.rounds import drop_checkpoints, run_pass
from dkt.classify.svm.rows import CopiedRows, Labelled, Rows, Selection, Split, split_rows
from dkt.classify.svm.wavefront import Budget
from dkt.io.output import atomic_write
from dkt.runtime.stage import Stage, Unit
from dkt.runtime.workers import cluster_resources
from dkt.store.features import FeatureStore

logger = logging.getLogger(__name__)

USUAL_EPOCHS = 8
START = Training(
    regularization=1e-5, step=1.0, balance=8.0, epochs=USUAL_EPOCHS, joined=False, fast=True
)
PACKED_START = replace(START, step=0.5, balance=32.0, joined=True)  # its negatives cost less
FACTORS = {"step": 3, "balance": 3, "regularization": 10}  # from a value to its neighbours
MOST_MOVES = 4
TRIAL_EPOCHS = 5
MOST_EPOCHS = 20
FEWEST_STEPS = 20_000  # a small set gets more epochs, which cost it little
PATIENCE = 2  # epochs go on while so many more lower the loss
WORTHWHILE_GAIN = 0.015  # by this share

PROBE_CLASSES = 63


def choose_settings(
    rows: Rows,
    used: np.ndarray,
    *,
    held_out: np.ndarray,
    validation: Labelled | None = None,
    settings: Training,
    folder: Path | None = None,
) -> Training:
    """Fill in the open `settings` by one-vs-all trials among the `used` classes (bool).

    A setting leaves its starting point only for a gain that chance does not explain. The other
    arguments are those of `train_columns`.
    """
    if rows.packing and settings.fast is None:  # exact epochs would unpack every row
        settings = replace(settings, fast=True)
    if settings.complete:
        return settings
    best = starting_point(settings, packed=bool(rows.packing))
    split = split_rows(rows, used, held_out, validation, settings.seed)
    stage = Stage("search", folder, rows.fingerprint, noun="rows") if folder else None
    with stage or nullcontext():
        if not (probe := Probe.draw(split, settings.seed, stage)):
            logger.warning("Too few rows are held out to choose settings: using the usual ones.")
            return best
        fewest = min(MOST_EPOCHS, max(3, math.ceil(FEWEST_STEPS / len(split.training))))
        # The probe gets through its negatives sooner, so it cannot show that fewer would do.
        thin = best.fast and used.sum() > PROBE_CLASSES
        fewest, least = (max(fewest, USUAL_EPOCHS), best.balance or 0) if thin else (fewest, 0)
        epochs = min(TRIAL_EPOCHS, settings.epochs or TRIAL_EPOCHS)
        trials = Trials(probe, epochs)
        names = [name for name in FACTORS if getattr(settings, name) is None]
        best = _climb(trials, best, names, least)
        if settings.joined is None and len(rows.blocks) > 1:
            best = trials.best(best, *_otherwise_joined(best, len(rows.blocks), settings))
        if settings.epochs and settings.fast is not None:
            return best
        chosen, loss = _with_epochs(probe, best, settings.epochs, fewest)
        # Exact epochs cost several sampled ones, so sampling has lost only if a few beat them all.
        exact = replace(best, fast=False)
        if settings.fast is None and trials.loss(exact) < loss - 2 * probe.margin(loss):
            chosen, _ = _with_epochs(probe, exact, settings.epochs, fewest)
    return chosen


def starting_point(settings: Training, *, packed: bool) -> Training:
    """Fill in the open `settings` with values that suit most rows of unit length."""
    given = {name: value for name, value in asdict(settings).items() if value is not None}
    return replace(PACKED_START if packed else START, **given)


@dataclass(frozen=True, eq=False)
class Probe:
    """The rows of a few classes, numbered from 0, which hold a `share` of all training rows."""

    training: Selection
    held_out: Selection
    share: float
    stage: Stage | None

    @classmethod
    def draw(cls, split: Split, seed: int, stage: Stage | None) -> Self | None:
        """Draw classes that have both kinds of row; None if there are not two."""
        classes = np.intersect1d(split.training.labels, split.held_out.labels)
        if len(classes) < 2:
            return None
        classes = np.sort(np.random.default_rng([seed, 3]).permutation(classes)[:PROBE_CLASSES])

        def narrow(rows: Selection, most: int | None) -> Selection:
            rows = rows.take(np.flatnonzero(np.isin(rows.labels, classes))[:most])
            rows = replace(rows, labels=np.searchsorted(classes, rows.labels))
            return _copy_if_sparse(rows, stage) if stage else rows

        training = narrow(split.training, None)
        share = len(training) / len(split.training)
        return cls(training, narrow(split.held_out, MOST_ROWS), share, stage)

    def losses(
        self,
        candidates: Sequence[Training],
        epochs: int,
        settled: Callable[[np.ndarray], bool] = lambda _: False,
    ) -> np.ndarray:
        """Return the held-out loss (epochs, candidates), stopping early if it has `settled`.

        The candidates are just more columns, so they must agree in `joined`, `mean` and `replicas`.
        """
        layout = layout_of(self.training.rows.blocks, self.training.rows.packing, candidates[0])
        classes = self.training.labels.max() + 1
        sizes = classes * len(candidates), len(self.training)
        fit = Budget.of(layout, *sizes, cluster_resources()).columns // classes
        passes = [candidates[i : i + fit] for i in range(0, len(candidates), fit)]
        return np.hstack([self._try(layout, some, epochs, settled) for some in passes])

    def margin(self, loss: float) -> float:
        """Return the gain in loss that chance alone often gives one training over its like."""
        return 0.25 * math.sqrt(loss / len(self.held_out))

    def _try(
        self,
        layout: Layout,
        candidates: Sequence[Training],
        epochs: int,
        settled: Callable[[np.ndarray], bool],
    ) -> np.ndarray:
        first, counts = candidates[0], np.bincount(self.training.labels)
        targets = 2 * np.eye(len(counts), dtype=np.int8) - 1
        stronger = [
            replace(each, regularization=each.regularization and each.regularization / self.share)
            for each in candidates
        ]
        columns = Columns.join([Columns.of(targets, counts, each) for each in stronger])
        validation = Validation.of(self.held_out, np.arange(len(counts)), len(candidates))
        work = Pass(self.training, layout, columns, validation, epochs, first.replicas, first.seed)

        def losses_of(history: np.ndarray) -> np.ndarray:
            return history[:, 0 if first.mean else 1, :, 1]

        def trial() -> dict[str, np.ndarray]:
            state = run_pass(work, self.stage, lambda history: settled(losses_of(history)))
            return {"losses": losses_of(state.history)}

        if not self.stage:
            return trial()["losses"]
        if groups := choose_groups(work, self.stage):
            # Groups cannot stop each other, so a long trial is first tried at half its length.
            for horizon in [epochs] if epochs < MOST_EPOCHS else [epochs // 2, epochs]:
                shorter = replace(work, epochs=horizon)
                parts = train_apart(shorter, groups, self.stage, mean=None)
                losses = losses_of(history_of(shorter, groups, parts))
                if ends := [n for n in range(1, horizon + 1) if settled(losses[:n])]:
                    return losses[: ends[0]]
            return losses
        losses = self.stage.step((work.fingerprint, first.mean), trial, count=0)["losses"]
        drop_checkpoints(work, self.stage)
        return losses


class Trials:
    """The held-out loss of each candidate after some `epochs`. None is trained twice."""

    def __init__(self, probe: Probe, epochs: int) -> None:
        self._probe, self._epochs = probe, epochs
        self._losses: dict[Training, float] = {}

    def run(self, candidates: list[Training]) -> None:
        """Train those of the `candidates` that are new, side by side."""
        untried = [each for each in candidates if each not in self._losses]
        for joined in (False, True):
            if alike := [each for each in untried if each.joined == joined]:
                losses = self._probe.losses(alike, self._epochs)[-1]
                self._losses.update(zip(alike, losses, strict=True))

    def loss(self, candidate: Training) -> float:
        """Return one candidate's loss."""
        self.run([candidate])
        return self._losses[candidate]

    def best(self, holder: Training, *rivals: Training) -> Training:
        """Return the best of the `rivals` if it beats the `holder` by a margin."""
        self.run([holder, *rivals])
        rival, loss = min(rivals, key=self.loss), self.loss(holder)
        return rival if self.loss(rival) < loss - self._probe.margin(loss) else holder


def _climb(trials: Trials, best: Training, names: list[str], least: float) -> Training:
    """Move to the best neighbour in a named setting, while one is better. See `_neighbours`."""
    for _ in range(MOST_MOVES):
        if not names:  # no setting had a better neighbour
            break
        neighbours = {name: _neighbours(best, name, least) for name in names}
        everyone = [each for pair in neighbours.values() for each in pair]
        holder, best = best, trials.best(best, *everyone)
        names = [name for name in names if trials.best(holder, *neighbours[name]) != holder]
    return best


def _neighbours(settings: Training, name: str, least: float) -> list[Training]:
    """Return the settings next to these in one of them, but none under the `least` balance."""
    value, factor = getattr(settings, name), FACTORS[name]
    rounded: list[Any] = [float(f"{each:.6g}") for each in (value / factor, value * factor)]
    return [
        replace(settings, **{name: each}) for each in rounded if name != "balance" or each >= least
    ]


def _otherwise_joined(holder: Training, blocks: int, given: Training) -> list[Training]:
    """Joined blocks make a longer row, which takes a shorter step."""
    assert holder.step
    step = holder.step * blocks if holder.joined else holder.step / blocks
    steps = [given.step] if given.step else [step, step / 2]
    return [replace(holder, joined=not holder.joined, step=step) for step in steps]


def _with_epochs(
    probe: Probe, settings: Training, given: int | None, fewest: int
) -> tuple[Training, float]:
    """Take the first epoch from `fewest` on that a few more do not improve on, and its loss."""

    def settled(losses: np.ndarray) -> bool:
        if given or len(losses) < fewest + PATIENCE:
            return False
        return losses[-PATIENCE:].min() >= (1 - WORTHWHILE_GAIN) * losses[-PATIENCE - 1, 0]

    losses = probe.losses([settings], given or MOST_EPOCHS, settled)
    epochs = len(losses) - PATIENCE if settled(losses) else len(losses)
    return replace(settings, epochs=epochs), float(losses[epochs - 1, 0])


def _copy_if_sparse(selection: Selection, stage: Stage) -> Selection:
    """Gather rows that lie thinly in a store, so that each trial need not read it all."""
    store, size = selection.rows, selection.rows.chunk_rows
    if not isinstance(store, FeatureStore) or 2 * len(selection) > store.shape[0]:
        return selection
    copy = CopiedRows(stage.folder, selection.fingerprint, store.blocks, size, store.packing)
    units = []
    for chunk, start in enumerate(range(0, len(selection), size)):
        file = copy.file(chunk)
        item = file, selection.index[start : start + size]
        units.append(Unit(file.name, [item], file.name, [file]))
    stage.map(partial(_copy_rows, store), units)
    return Selection(copy, np.arange(len(selection)), selection.labels)


def _copy_rows(store: FeatureStore, items: Sequence[tuple[Path, np.ndarray]]) -> dict:
    for file, index in items:
        with atomic_write(file) as draft:
            draft.write_bytes((store.read_packed if store.packing else store.read_rows)(index).data)
    return {}
