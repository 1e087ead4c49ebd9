"""The step that chooses which photos of a pool to label."""

import logging
import os
from collections.abc import Iterable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dkt.classify.answers import Predictor
from dkt.classify.encoders.extract import Extraction
from dkt.classify.encoders.network import Network
from dkt.classify.encoders.sets import AnySet, read_set
from dkt.classify.features import labelled_sets, read_pool
from dkt.classify.model import Classifier, load_classifier
from dkt.classify.options import ClassifyOptions
from dkt.core.errors import InputError, counting_left_out
from dkt.io.feature_files import FeatureSet
from dkt.io.image_sets import ImageSet
from dkt.io.output import check_output, staged, work_folder, written_files
from dkt.io.paths import FileRef, TarMember, is_at_hand, is_url
from dkt.io.tables import TABLE_SUFFIXES, write_table
from dkt.learning.rows import Rows
from dkt.learning.suggest import MOST, suggest
from dkt.networks.specs import SHORT_NAMES
from dkt.runtime.plan import Plan, run_step
from dkt.runtime.workers import Resources
from dkt.store.features import CHUNK_ROWS, FeatureStore

logger = logging.getLogger(__name__)


@counting_left_out()
def suggest_labels(
    pool: Any,
    out: str | Path,
    *,
    count: int,
    model: Classifier | str | Path | None = None,
    labelled: Any = None,
    multi_label: bool = False,
    kind: str | None = None,
    encoder: str | None = None,
    image_size: int | None = None,
    seed: int = 0,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Write the `count` photos of a pool that are most worth labelling to `out`, and return them.

    The table is ``path,label,guess,probability,reason``, best first. With `label` filled in, it is
    a set to train on; rows may be left empty. Once it is edited, only `overwrite` replaces it.

    Parameters
    ----------
    model
        Guesses each photo's class, and steers the choice to those that it would learn most from.
        The photos that it was trained on are not offered.
    labelled
        A set that is labelled already. Its photos are not offered either, but are listed below
        the others with their labels, so that the table is the whole training set.
    multi_label
        Whether `labelled` may give a photo several labels.
    kind, encoder, image_size
        Which features to go by, with no `model`: see `extract_features`.

    Examples
    --------
    >>> import dkt, numpy as np
    >>> pool = np.random.default_rng(0).normal(np.eye(3).repeat(20, axis=0), 0.05)
    >>> chosen = dkt.suggest_labels(pool, "labels.csv", count=3)
    >>> sorted(int(row) // 20 for row in chosen["path"])  # one from each cloud
    [0, 1, 2]
    """
    options = ClassifyOptions(
        kind=kind, encoder=encoder, image_size=image_size, seed=seed, overwrite=overwrite
    )
    earlier = {"model": model, "labelled": labelled, "multi_label": multi_label}
    return run_step(Suggest(pool, out, count, options, **earlier))


class Suggest:
    """The step behind `suggest_labels`."""

    def __init__(
        self,
        pool: Any,
        out: str | Path,
        count: int,
        options: ClassifyOptions,
        *,
        model: Classifier | str | Path | None = None,
        labelled: Any = None,
        multi_label: bool = False,
    ) -> None:
        self.out, self.count, self.options = Path(out), count, options
        if not 1 <= count <= MOST:
            raise InputError(f"--count is {count:,}. Ask for 1 to {MOST:,} photos at a time.")
        if self.out.is_dir() or self.out.suffix.lower() in (".xlsx", ".xls", ".ods", ".json"):
            raise InputError(f"The suggestions are a CSV file. Give --out such a name, not {out}.")
        self.model, self.pool = load_classifier(model) if model else None, read_pool(pool)
        self.multi_label = several = multi_label or bool(self.model and self.model.multi_label)
        inputs: list[object] = [self.pool.source, labelled]
        is_table = isinstance(labelled, str | Path) and Path(labelled).suffix in TABLE_SUFFIXES
        if is_table and not self.is_set and isinstance(pool, str | Path | np.ndarray):
            labelled = read_set(pool, labels=labelled, multi_label=several)
        self.labelled = labelled_sets(labelled, multi_label=several).get("train")
        inputs.append(self.labelled and self.labelled.source)
        check_output(out, overwrite=options.overwrite, inputs=inputs)
        if self.out.is_file() and not (options.overwrite or written_files(self.out.resolve())):
            raise InputError(f"{out} may hold labels. Choose another output, or pass --overwrite.")
        self.features = pool_features(self.pool, self.out, options, self.model)
        self.known = self.labelled and labelled_features(self.labelled, self.features)

    @property
    def is_set(self) -> bool:
        """Whether the table names files. If not, it goes with the pool as its ``--labels``."""
        return names_files(self.pool)

    def plan(self, available: Resources) -> list[Plan]:
        """Return what the features and the choice need."""
        plans = [p for step in (self.features, self.known) if step for p in step.plan(available)]
        width = max(block.stop for block in self.features.blocks.values())
        memory = 16 * CHUNK_ROWS * (width + self.count)
        return [*plans, Plan("suggest", len(self.pool.rows), "rows", 1, memory)]

    def run(self) -> pd.DataFrame:
        """Write the table."""
        store, model = self.features.run(), self.model
        done = np.isin(store.digests, model.matrices.labelled) if model else ~store.good
        labelled = Rows(store, np.flatnonzero(done & store.good))
        if self.known:
            known = self.known.run()
            labelled = Rows(known, np.flatnonzero(known.good & (known.labels >= 0)))
            done |= np.isin(store.digests, known.digests[labelled.index])
        pool = Rows(store, np.flatnonzero(store.good & ~done), spread=True)
        if not len(pool):
            raise InputError(f"Every photo of {self.pool.source} is labelled already.")
        guide: dict[str, Any] = {"labelled": labelled} if len(labelled) else {}
        if model:
            predictor, own = model.predictor(), model.matrices
            probabilities = partial(model_probabilities, model, predictor)
            has_head = own.head and own.form == "features"
            guide |= {"head": own.head} if has_head else {"probabilities": probabilities}
        count = min(self.count, len(pool))
        places, reasons = suggest(pool, count, seed=self.options.settings.seed, **guide)
        if len(places) < self.count:
            logger.warning("The pool has only %d unlabelled photos that differ.", len(places))

        paths = table_paths(self.pool, store.names[pool.index[places]], self.out)
        table = pd.DataFrame({"path": pd.Series(paths, dtype=str), "label": "", "guess": ""})
        table["probability"] = np.nan
        if model and len(places):
            shares = probabilities(pool.take(places))
            table["guess"] = np.array(predictor.classes, object)[shares.argmax(axis=1)]
            table["probability"] = shares.max(axis=1).astype(float).round(3)
        table["reason"] = reasons
        if self.labelled:
            rows = self.labelled.rows.take(np.flatnonzero(self.labelled.rows.labels >= 0))
            old = {
                "path": table_paths(self.labelled, rows.names, self.out),
                "guess": "",
                "reason": "labelled",
            }
            old["label"] = np.array(rows.classes, object)[rows.labels]
            table = pd.concat([table, pd.DataFrame(old)], ignore_index=True)
        with staged(self.out, overwrite=self.options.overwrite) as draft:
            write_table(table, draft)
        return table


def pool_features(
    pool: AnySet, table: Path, options: ClassifyOptions, model: Classifier | None
) -> Extraction:
    """Return the step that makes the features by which photos are chosen for a `table`."""
    return Extraction(
        pool,
        work_folder(table) / "pool.zarr",
        codebook=model.path if model else None,
        kind=options.kind,
        encoder=options.encoder,
        image_size=options.image_size,
        seed=options.settings.seed,
        overwrite=True,
    )


def labelled_features(labelled: AnySet, pool: Extraction) -> Extraction:
    """Return the step that makes features like the `pool`'s."""
    return Extraction(labelled, pool.out.with_name("labelled.zarr"), codebook=pool, overwrite=True)


def feature_options(options: ClassifyOptions, model: Classifier | None) -> list[str]:
    """Return the options with which ``train`` makes the same features."""
    given: dict[str, object] = {"--kind": options.kind, "--encoder": options.encoder}
    given |= {"--image-size": options.image_size}
    if model and isinstance(model.encoder, Network):
        short = {spec: name for name, spec in SHORT_NAMES.items()}.get(spec := model.encoder.spec)
        given = {"--encoder": short or spec, "--image-size": not short and spec.size}
    return [str(word) for pair in given.items() if pair[1] for word in pair]


def model_probabilities(model: Classifier, predictor: Predictor, rows: np.ndarray) -> np.ndarray:
    """Return (rows, the predictor's classes)."""
    return predictor.probabilities(predictor.method(model.scores(rows)))


def files_of(found: AnySet, names: np.ndarray) -> list[FileRef] | None:
    """Return where the photos of some rows of a set are, if it has photos."""
    if isinstance(found, ImageSet):
        return list(found.refs[pd.Index(found.rows.names).get_indexer(names)])
    home = found.settings.get("source") if isinstance(found, FeatureStore) else None
    if home and len(names) and is_at_hand(f"{home}/{names[0]}"):
        return [f"{home}/{name}" for name in names]
    return None


def names_files(found: AnySet) -> bool:
    """Whether each of a set's rows can have a path: those in arrays and tar files cannot."""
    is_tarred = isinstance(found, ImageSet) and any(isinstance(r, TarMember) for r in found.refs)
    return not (is_tarred or isinstance(found, FeatureSet))


def table_paths(found: AnySet, names: np.ndarray, table: Path) -> list[str]:
    """Return the paths of a set's files from a table's folder, or else its rows' names."""
    files = names_files(found) and files_of(found, names)
    return relative_paths(map(str, files), table) if files else names.tolist()


def relative_paths(files: Iterable[str], table: Path) -> list[str]:
    """Return the way to each file from a table's folder. A file that is a link keeps its name."""
    home = table.absolute().parent.resolve()
    way = cache(lambda folder: os.path.relpath(Path(folder).resolve(), home))
    parts = ((file, *os.path.split(file)) for file in files)
    return [f if is_url(f) else f"{way(top)}/{name}".removeprefix("./") for f, top, name in parts]
