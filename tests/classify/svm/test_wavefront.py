from dataclasses import replace

import numpy as np
import pytest

from dkt.classify.svm import budget
from dkt.classify.svm.settings import Training
from dkt.classify.svm.train import train_columns
from tests.classify.svm.twins import blobs, one_vs_all, store_of

FIXED = Training(regularization=1e-4, step=1.0, balance=3.0, epochs=2, joined=False, fast=True)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    blocks = {"a": slice(0, 100), "b": slice(100, 130)}
    x, labels = blobs(2500, 130, 60, spread=3)
    return store_of(tmp_path_factory.mktemp("wavefront") / "rows", x, labels, blocks=blocks)


def train(store, settings=FIXED, folder=None):
    held_out = np.arange(len(store.labels)) % 10 == 0
    model = train_columns(
        store, one_vs_all(60), held_out=held_out, settings=settings, folder=folder
    )
    return np.concatenate([model.weights, model.bias, model.errors], axis=None)


@pytest.mark.parametrize("replicas", [1, 2, 3])
def test_the_model_is_the_same_on_any_cluster(store, request, monkeypatch, tmp_path, replicas):
    settings = replace(FIXED, replicas=replicas)
    alone = train(store, settings)
    request.getfixturevalue("client")
    assert np.array_equal(train(store, settings), alone)
    monkeypatch.setattr(budget, "LARGEST_BLOCK", 1)
    assert np.array_equal(train(store, settings, tmp_path), alone)
