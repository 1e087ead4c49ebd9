"""Training a table of classifiers, apart or in passes of the wavefront."""

from collections.abc import Iterator
from contextlib import nullcontext
from itertools import cycle
from pathlib import Path

import numpy as np

from dkt.classify.svm.apart import choose_groups, history_of, train_apart
from dkt.classify.svm.columns import Columns, Linear, Training
from dkt.classify.svm.layouts import layout_of
from dkt.classify.svm.passes import Pass, Validation
from dkt.classify.svm.rounds import report, run_pass
from dkt.classify.svm.rows import Labelled, Rows, Split, split_rows
from dkt.classify.svm.wavefront import Budget
from dkt.core.errors import InputError
from dkt.runtime.stage import Stage
from dkt.runtime.workers import cluster_resources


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
    distinct, source = np.unique(targets, axis=1, return_inverse=True)
    width = max(block.stop for block in rows.blocks.values())
    weights = np.empty((targets.shape[1], width), np.float32)
    bias, errors = np.empty((len(weights), len(rows.blocks)), np.float32), np.empty((0, 2))
    stage = Stage("train", folder, rows.fingerprint, noun="rows") if folder else None
    with stage or nullcontext():
        for members, trained, history in _train(split, distinct, settings, stage):
            errors = history[:, :, 0, 0] if history.size else errors
            factors = (trained["steps"] * split.scale / trained["bias"].shape[1]).astype("f4")
            for column, place in zip(*np.nonzero(source[:, None] == members), strict=True):
                for block, factor in zip(rows.blocks.values(), cycle(factors[place])):
                    weights[column, block] = trained["levels"][place, block] * factor
                bias[column] = trained["bias"][place] / len(rows.blocks)
            del trained
    return Linear(weights, bias, dict(rows.blocks), errors)


def _train(
    split: Split, targets: np.ndarray, settings: Training, stage: Stage | None
) -> Iterator[tuple[np.ndarray, dict[str, np.ndarray], np.ndarray]]:
    """Yield the indices of some columns, what `Descent.finish` gives for them, and a history.

    One-vs-all columns go first, to be validated together. The rest go by their rate of negatives,
    so that the columns of a tile want the same rows.
    """
    rows, epochs = split.training, settings.epochs or 0
    layout = layout_of(rows.rows.blocks, rows.rows.packing, settings)
    columns = Columns.of(targets, np.bincount(rows.labels, minlength=len(targets)), settings)
    is_leaf = ((targets > 0).sum(axis=0) == 1) & targets[targets.any(axis=1)].all(axis=0)
    order = np.lexsort((columns.rates, ~is_leaf))

    def pass_of(members: np.ndarray) -> Pass:
        leaves = members[is_leaf[members] & (members[0] == order[0])]
        validation = Validation.of(split.held_out, targets[:, leaves].argmax(axis=0), 1)
        together = Columns.join([columns.take(members)])
        return Pass(rows, layout, together, validation, epochs, settings.replicas, settings.seed)

    if stage and (groups := choose_groups(whole := pass_of(order), stage)):
        parts = train_apart(whole, groups, stage, mean=settings.mean)
        history = history_of(whole, groups, parts)
        for epoch in range(epochs):
            report(stage, history[: epoch + 1])
        for group, part in zip(groups, parts, strict=True):
            yield order[group[group < len(order)]], part, history
        return
    size = Budget.of(layout, len(order), len(rows), cluster_resources()).columns
    passes = np.split(order, range(size, len(order), size))
    if stage:
        stage.expect(len(passes) * epochs * len(rows))
    for members in passes:
        state = run_pass(work := pass_of(members), stage)
        yield members, state.descent.finish(work, mean=settings.mean), state.history
        del state
