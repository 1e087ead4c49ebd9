"""Figure 3 of the knowledge-transfer paper: error against epochs, features and training images."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from dkt.classify.encoders.extract import extract_features
from dkt.classify.encoders.sets import AnySet
from dkt.classify.features import Features, labelled_sets
from dkt.classify.knowledge.sources import Knowledge
from dkt.classify.methods.base import Tuning
from dkt.classify.model import Classifier
from dkt.classify.options import ClassifyOptions
from dkt.classify.predict import evaluate_classifier
from dkt.classify.relatives import without_copies
from dkt.classify.splits import few_of_each, subset
from dkt.classify.svm.columns import Training
from dkt.classify.train import Train
from dkt.core.errors import counting_left_out
from dkt.io.output import claim
from dkt.learning.relatives import SplitRecord
from dkt.runtime.plan import check_resources
from dkt.runtime.workers import cluster_resources
from dkt.store.features import FeatureStore

_METHODS = ("one-vs-all", "inner-nodes", "attributes:all")


@counting_left_out()
def sweep_epochs(
    source: Any,
    out: str | Path,
    *,
    epochs: int = 20,
    label_column: str | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """Figure 3a: the held-out top-1 error after each epoch, of MeanSGD and of plain SGD.

    `source` and `label_column` are as for `train_classifier`. The folder `out` keeps the work.

    Examples
    --------
    >>> import dkt, numpy as np
    >>> rows = np.random.default_rng(0).normal(np.eye(2).repeat(20, axis=0), 0.1)
    >>> dkt.sweep_epochs((rows, np.repeat(["cat", "dog"], 20)), "sweeps", epochs=3).shape
    (3, 2)
    """
    options = ClassifyOptions(training=Training(epochs=epochs), transfer=False, seed=seed)
    found = labelled_sets(source, label_column)["train"]
    model = _train(found, Path(out, "train.zarr"), Path(out, f"{epochs}-epochs"), options)
    return model.validation_error.set_axis(["MeanSGD", "SGD"], axis=1)


@counting_left_out()
def sweep_features(
    source: Any,
    test: Any,
    out: str | Path,
    *,
    kinds: Sequence[str] = ("bow", "bow-spm", "llc", "fisher", "fisher+llc"),
    label_column: str | None = None,
    knowledge: Knowledge | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """Figure 3b and Table 2: the results of each of the `kinds` of features, and its dimension.

    Examples
    --------
    >>> import dkt, numpy as np, pandas as pd, PIL.Image
    >>> table = pd.DataFrame({"path": [f"{n}.png" for n in range(6)], "label": ["x1", "x2"] * 3})
    >>> for path, grey in zip(table["path"], np.random.default_rng(0).random((6, 24, 24))):
    ...     PIL.Image.fromarray(grey > 0.5).save(path)
    >>> results = dkt.sweep_features(table[:4], table[4:], "sweeps", kinds=["bow"])
    >>> set(zip(results["variant"], results["dimension"]))
    {('bow', 1000)}
    """
    sets, tables = labelled_sets(source, label_column, test=test), []
    for kind in kinds:
        store, checks = _stores(sets, Path(out, kind), seed, kind)
        options = ClassifyOptions(knowledge=knowledge, transfer=True, seed=seed)
        model = _train(store, Path(store.source), Path(out, kind), options)
        results = _results(model, checks)
        tables.append(results.assign(variant=kind, dimension=model.linear.weights.shape[1]))
    return pd.concat(tables, ignore_index=True)


@counting_left_out()
def sweep_images(
    source: Any,
    test: Any,
    out: str | Path,
    *,
    counts: Sequence[int] = (10, 25, 100),
    label_column: str | None = None,
    knowledge: Knowledge | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """Figure 3c: the results with each of the `counts` of images a class, held-out ones too.

    Examples
    --------
    >>> import dkt, numpy as np
    >>> rows = np.random.default_rng(0).normal(np.eye(2).repeat(20, axis=0), 0.1)
    >>> train, test = (rows, np.repeat(["x1", "x2"], 20)), (np.eye(2), ["x1", "x2"])
    >>> results = dkt.sweep_images(train, test, "sweeps", counts=[10])
    >>> results.query("metric == 'top1-error'")[["method", "images", "value"]]
           method  images  value
    0  one-vs-all      10    0.0
    """
    sets, tables = labelled_sets(source, label_column, test=test), []
    store, checks = _stores(sets, Path(out), seed)
    for count in counts:
        place = Path(out, f"{count}-images", "train.zarr")
        few = subset(store, few_of_each(store, count, seed), place)
        model = _train(
            few, place, place.parent, ClassifyOptions(knowledge=knowledge, transfer=True, seed=seed)
        )
        tables.append(_results(model, checks).assign(images=count))
    return pd.concat(tables, ignore_index=True)


def _stores(
    sets: Mapping[str, Any], out: Path, seed: int, kind: str | None = None
) -> tuple[FeatureStore, FeatureStore]:
    """Return the training features, less copies of test pictures, and the test features."""
    train = extract_features(sets["train"], out / "train.zarr", kind=kind, seed=seed)
    test = extract_features(sets["test"], out / "test.zarr", codebook=train.path)
    return without_copies(train, test, out / "splits", SplitRecord()), test


def _train(found: AnySet, place: Path, folder: Path, options: ClassifyOptions) -> Classifier:
    """Train in `folder` on features at `place`. No class is unseen, so nothing needs tuning."""
    folder = folder.absolute()
    features = Features({"train": found}, {"train": place}, folder.parent, options)
    step = Train(features, folder / "model", folder / "work", options)
    available = cluster_resources()
    check_resources(folder, step.plan(available), available)
    with claim(place), claim(step.out):
        return step.publish(step.fit(Tuning()))


def _results(model: Classifier, test: AnySet) -> pd.DataFrame:
    results = evaluate_classifier(model, test, model.path.with_name("results.csv"))
    return results[results["method"].isin(_METHODS) & (results["variant"] == "default")]
