"""The stores that the training benchmarks run on, all made from Tiny ImageNet's real features."""

import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import xarray as xr

from benchmarks.timing import data_folder, race
from dkt.classify.encoders.copying import Copy
from dkt.classify.encoders.extract import extract_features
from dkt.classify.svm.columns import Linear, Training
from dkt.classify.svm.train import train_columns
from dkt.io.labels import RowList
from dkt.store import features as stores
from dkt.store.chunks import chunk_file
from dkt.store.features import FeatureStore

CLASSES, PRODUCT_ROWS = 1000, 1024

# One unweighted epoch in which every row meets every classifier.
EXACT = Training(regularization=1e-5, step=1, balance=np.inf, epochs=1, joined=True, fast=False)


def tiny_imagenet(split: str = "train", bits: int = 4) -> FeatureStore:
    """Return the features of a split, kept in the folder DKT_BENCHMARK_STORES between runs."""
    default = Path(tempfile.gettempdir(), "dkt-benchmark-stores")
    path = Path(os.environ.get("DKT_BENCHMARK_STORES", default), f"{split}-{bits}.zarr")
    if (path / "good").exists():
        return FeatureStore.open(path)
    if bits < 16:
        return Copy(tiny_imagenet(split, 16), path, bits).write(overwrite=True)
    images = data_folder() / "tiny-imagenet" / split
    codebook = None if split == "train" else tiny_imagenet(bits=16).path
    return extract_features(images, path, codebook=codebook, bits=16)


def thousand_classes(path: Path, rows: int, bits: int = 4) -> FeatureStore:
    """Copy whole chunks of real rows, round and round, with each class cut into five.

    Each round moves the labels on, so that no row is learnt before it is met.
    """
    real = tiny_imagenet(bits=bits)
    size, whole = real.chunk_rows, real.shape[0] // real.chunk_rows
    rounds, source = np.divmod(np.arange(-(-rows // size) * size), whole * size)
    labels = (5 * (real.labels[source] + rounds) + source % 5) % CLASSES
    names = np.arange(len(source)).astype(str)
    listed = RowList(tuple(f"{i:04}" for i in range(CLASSES)), labels, names)
    stores.begin_store(path, listed, real.blocks, size, xr.Dataset(), bits)
    for index in range(len(source) // size):
        chunk_file(path, index).parent.mkdir(parents=True)
        shutil.copyfile(chunk_file(real.path, index % whole), chunk_file(path, index))
    return stores.finish_store(path, real.good[source], real.digests[source], {})


def bare_product(store: FeatureStore, columns: int) -> Callable[[], float]:
    """Return what times NumPy's float32 product of a store's rows and so many columns."""
    x = store.read_rows(np.arange(PRODUCT_ROWS)).astype(np.float32)
    weights = np.ones((columns, x.shape[1]), np.float32)
    return lambda: min(race({"": lambda: x @ weights.T}, repeats=2)[""]) * store.shape[0] / len(x)


def attributes(classes: int, count: int) -> np.ndarray:
    """Return the targets of attributes that 3% of the classes have, drawn at random."""
    ranks = np.random.default_rng(0).random((classes, count)).argsort(axis=0)
    return np.where(ranks < 0.03 * classes, 1, -1).astype(np.int8)


def one_vs_all(classes: int) -> np.ndarray:
    """Return the targets of the leaf classifiers."""
    return 2 * np.eye(classes, dtype=np.int8) - 1


def train(
    store: FeatureStore,
    settings: Training,
    targets: np.ndarray | None = None,
    folder: Path | None = None,
) -> Linear:
    """Train on every row; one-vs-all, unless `targets` are given."""
    targets = one_vs_all(len(store.classes)) if targets is None else targets
    held_out = np.zeros(store.shape[0], bool)
    return train_columns(store, targets, held_out=held_out, settings=settings, folder=folder)
