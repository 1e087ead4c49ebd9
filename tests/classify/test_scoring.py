import tracemalloc
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import xarray as xr

from dkt.classify import products_avx2
from dkt.classify.answers import Predictor
from dkt.classify.methods.base import mean_of
from dkt.classify.methods.scores import Statistics
from dkt.classify.products import Levels
from dkt.classify.scoring import block_scores, gather, rank
from dkt.classify.svm.search import START
from dkt.classify.svm.train import train_columns
from dkt.core.simd import FEATURES
from dkt.store.format import write_store
from dkt.store.models import FORMAT, StoredWeights
from tests.classify.svm.twins import blobs, one_vs_all, store_of
from tests.store.stores import write_features


def test_150000_rows_against_5000_classifiers_never_hold_the_score_matrix(tmp_path):
    rows, columns, random = 150_000, 5_000, np.random.default_rng(0)
    features = random.normal(size=(rows, 4)).astype("f2")
    store = write_features(tmp_path / "x", features, np.zeros(rows, int), ["a"], chunk_rows=8192)
    weights, ones = random.normal(size=(columns, 4)).astype("f4"), np.ones(columns, "f4")
    root = xr.Dataset({"weights": (("column", "feature"), weights)}, attrs={"fingerprint": "f"})
    write_store(tmp_path / "model", FORMAT, {"": root})
    stored = StoredWeights(tmp_path / "model", "f", np.zeros((columns, 1), "f4"))
    method_set = SimpleNamespace(
        statistics=Statistics(0 * ones, ones, ones, ones), table=SimpleNamespace(leaves=2)
    )
    links = random.random((20, columns)) < 0.001
    links[:, 0] = True

    tracemalloc.start()
    try:
        predictor = Predictor(range(20), mean_of(links), 1)
        best = gather(rank(store, np.arange(rows), stored, method_set, [predictor]))["class"]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    assert peak < 4 * rows * columns / 10
    expected = features @ (links @ weights / links.sum(axis=1, keepdims=True)).T
    assert np.mean(best[:, 0, 0] == expected.argmax(axis=1)) > 0.9999


@pytest.mark.parametrize("classes", [7, 70])
@pytest.mark.parametrize(("bits", "fast"), [(4, True), (2, True), (1, True), (4, False)])
def test_packed_rows_get_the_scores_of_their_numbers(tmp_path, bits, fast, classes):
    x, labels = blobs(900, 333, classes)
    x[:, 200:], blocks = np.maximum(x[:, 200:], 0), {"a": slice(0, 200), "b": slice(200, 333)}
    store, rows = store_of(tmp_path / "x", x, labels, blocks=blocks, bits=bits), np.arange(1, 900)
    settings = replace(START, epochs=1, fast=fast)
    linear = train_columns(store, one_vs_all(classes), held_out=labels < 0, settings=settings)
    root = xr.Dataset({"weights": (("column", "feature"), linear.weights)})
    write_store(tmp_path / "model", FORMAT, {"": root.assign_attrs(fingerprint="f")})
    stored = StoredWeights(tmp_path / "model", "f", linear.bias)

    assert (Levels.of(stored, store.packing) is not None) == fast
    expected = linear.block_scores(store.packing.unpack(store.read_packed(rows), np.float32))
    np.testing.assert_allclose(gather(block_scores(store, rows, stored)), expected, atol=1e-5)


@pytest.mark.skipif("+avx2" not in FEATURES, reason="needs AVX2")
@pytest.mark.parametrize("bits", [4, 2, 1])
@pytest.mark.parametrize(("rows", "size", "columns"), [(1, 64, 1), (13, 576, 37), (10, 256, 16)])
def test_the_avx2_product_is_exact_at_the_largest_values(bits, rows, size, columns):
    random = np.random.default_rng(0)
    packed = random.integers(0, 256, (rows, 64 + size + 64), np.uint8)
    levels = random.integers(-127, 128, (size * 8 // bits, columns), np.int8)
    packed[0], levels[:, -1], levels[:, 0] = 255, 127, -127
    codes = np.hstack([packed[:, 64:-64] >> shift & 2**bits - 1 for shift in range(0, 8, bits)])

    found = products_avx2.multiply(
        packed, np.array([64, 64 + size]), bits, products_avx2.tiled(levels)
    )
    np.testing.assert_array_equal(found[:, :columns], codes.astype(int) @ levels)
