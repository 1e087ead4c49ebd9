"""Choosing the settings of a training on held-out rows, cheaply."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from dkt.classify.svm.blocks import Layout
from dkt.classify.svm.columns import Columns
from dkt.classify.svm.rounds import Pass, drop_checkpoints, run_pass
from dkt.classify.svm.rows import Labelled, Rows, Split, split_rows
from dkt.classify.svm.settings import Training
from dkt.classify.svm.validation import Validation
from dkt.cluster.stage import Stage

START = Training(regularization=1e-5, step=1.0, balance=11.0, epochs=8, joined=False, fast=True)
PROBE_CLASSES = 48
TRIAL_EPOCHS = 4
SEARCH_COLUMNS, SEARCH_EPOCHS = 200, 20


def choose_settings(
    rows: Rows,
    used: np.ndarray,
    *,
    held_out: np.ndarray,
    validation: Labelled | None = None,
    settings: Training = Training(),  # noqa: B008 (frozen)
    folder: Path | None = None,
) -> Training:
    """Fill in the open `settings` by one-vs-all trials among the `used` classes (bool)."""
    if settings.complete:
        return settings
    best = starting_point(settings)
    split = split_rows(rows, used, held_out, validation, settings.seed)
    classes = probe_classes(split, settings.seed)
    if len(classes) < 2:
        return best
    stage = folder and Stage("search", folder, rows.fingerprint, noun="rows")
    with stage or nullcontext():
        probe = Probe(split, used, classes, stage)
        if settings.step is None:
            candidates = [replace(best, step=step) for step in (1.0, 0.3, 3.0)]
            best = candidates[probe.losses(candidates, TRIAL_EPOCHS)[-1].argmin()]
    return best


def starting_point(settings: Training) -> Training:
    """Fill in the open `settings` with values that suit most rows of unit length."""
    return replace(START, **{name: v for name, v in asdict(settings).items() if v is not None})


def probe_classes(split: Split, seed: int) -> np.ndarray:
    """Draw the classes whose one-vs-all columns the trials train."""
    classes = np.intersect1d(split.training.labels, split.held_out.labels)
    return np.random.default_rng([seed, 3]).permutation(classes)[:PROBE_CLASSES]


@dataclass(frozen=True, eq=False)
class Probe:
    """One-vs-all columns of a few `classes`, each against all the `used` ones."""

    split: Split
    used: np.ndarray
    classes: np.ndarray
    stage: Stage | None

    def losses(
        self,
        candidates: Sequence[Training],
        epochs: int,
        settled: Callable[[np.ndarray], bool] | None = None,
    ) -> np.ndarray:
        """Train `candidates` side by side, and return their held-out loss: (epochs, candidates)."""
        first, split = candidates[0], self.split
        layout = Layout.of(split.training.rows.blocks, joined=bool(first.joined))
        own = np.arange(len(self.used))[:, None] == self.classes
        targets = np.where(own, 1, -1) * self.used[:, None]
        counts = np.bincount(split.training.labels, minlength=len(self.used))
        columns = Columns.join([Columns.of(targets, counts, each) for each in candidates])
        validation = Validation.of(split.held_out, layout, self.classes, len(candidates))
        work = Pass(split.training, layout, columns, validation, epochs, first.replicas, first.seed)

        def trial() -> dict[str, np.ndarray]:
            history = run_pass(work, self.stage, settled).history
            return {"losses": history[:, 0 if first.mean else 1, :, 1]}

        if not self.stage:
            return trial()["losses"]
        losses = self.stage.step((work.fingerprint, first.mean), trial, count=0)["losses"]
        drop_checkpoints(work, self.stage)
        return losses
