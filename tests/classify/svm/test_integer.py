import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dkt.classify.svm import wavefront
from dkt.classify.svm.columns import Training
from dkt.classify.svm.train import train_columns
from tests.classify.svm.twins import blobs, one_vs_all, slow_integer_sgd, slow_mean_sgd, store_of

FAST = Training(regularization=1e-3, step=0.7, balance=3.0, epochs=3, joined=True, fast=True)


def train(store, targets, settings=FAST, held_out=None):
    held_out = np.zeros(len(store.labels), bool) if held_out is None else held_out
    return train_columns(store, targets, held_out=held_out, settings=settings)


def assert_equals_the_twin(store, targets, settings):
    packed = store.read_packed(np.arange(store.shape[0]))
    steps = store.packing.scales(packed)[..., 0] / (1 if store.bits == 4 else 2)
    x, blocks = store.packing.unpack(packed, np.float32), list(store.blocks.values())
    levels = [
        np.rint(x[:, block] / np.where(step, step, 1)[:, None]).astype(np.int64)
        for block, step in zip(blocks, steps.T, strict=True)
    ]
    model, numbers = train(store, targets, settings), range(len(blocks))
    parts = [list(numbers)] if settings.joined else [[n] for n in numbers]
    for column, target in enumerate(targets.T):
        own = [([levels[n] for n in part], steps[:, part]) for part in parts]
        twins = [slow_integer_sgd(*rows, store.labels, target, settings) for rows in own]
        weights = np.hstack([twin[0] for twin in twins]) / len(parts)
        for block in blocks:
            half_a_level = np.abs(weights[block]).max() / 253
            np.testing.assert_allclose(
                model.weights[column, block], weights[block], 0, half_a_level
            )
        assert model.bias[column].sum() == pytest.approx(np.mean([b for _, b in twins]), abs=1e-6)


@settings(max_examples=25)
@given(
    count=st.sampled_from([7, 193]),
    features=st.sampled_from([6, 129, 700]),
    bits=st.sampled_from([4, 4, 2, 1]),
    seed=st.integers(0, 1000),
    balance=st.sampled_from([0.5, 3.0, np.inf]),
    mean=st.booleans(),
    joined=st.booleans(),
    spread=st.sampled_from([1, 1000]),
)
def test_the_kernel_equals_integer_sgd_one_row_at_a_time(
    tmp_path_factory, count, features, bits, seed, balance, mean, joined, spread
):
    (x, labels), random = blobs(count, features, 7, seed, spread=3), np.random.default_rng(seed)
    cut = features // 3
    x[:, cut:] = np.maximum(x[:, cut:], 0)
    x = x * spread ** random.uniform(-0.5, 0.5, (count, 1))  # long rows make the sums halve
    x[3, :cut] = 0
    blocks = {"signed": slice(0, cut), "sparse": slice(cut, features)}
    store = store_of(tmp_path_factory.mktemp("rows") / "s", x, labels, blocks=blocks, bits=bits)
    targets = np.hstack([one_vs_all(7)[:, :4], random.integers(-1, 2, (7, 3))])
    chosen = replace(FAST, balance=balance, mean=mean, joined=joined, seed=seed)
    assert_equals_the_twin(store, targets, chosen)


def test_no_sum_overflows_on_the_widest_and_most_alike_rows(tmp_path):
    store = store_of(tmp_path / "s", np.full((80, 300_001), 1e-5), np.arange(80) % 2, bits=4)
    assert_equals_the_twin(store, np.array([[1], [1]]), replace(FAST, epochs=1))


def test_integers_learn_what_floats_would(tmp_path):
    x, labels = blobs(900, 500, 6, spread=5)
    store = store_of(tmp_path / "s", x, labels, bits=4)
    model, rows = train(store, one_vs_all(6)), store.read_rows(np.arange(900))
    for weights, target in zip(model.weights, one_vs_all(6).T, strict=True):
        assert np.corrcoef(weights, slow_mean_sgd(rows, labels, target, FAST)[0])[0, 1] > 0.99


def test_a_column_is_the_same_to_the_bit_in_any_company_and_any_blocks(tmp_path, monkeypatch):
    store = store_of(tmp_path / "s", *blobs(600, 900, 12, spread=6), bits=4)
    random = np.random.default_rng(0)
    targets = np.hstack([one_vs_all(12), random.integers(-1, 2, (12, 50))])
    whole = train(store, targets)
    monkeypatch.setattr(wavefront, "LARGEST_BLOCK", 1)
    for size in (1, 3, 40):
        chosen = np.append(size, random.choice(62, size))
        part = train(store, targets[:, chosen])
        assert np.array_equal(part.weights, whole.weights[chosen])
        assert np.array_equal(part.bias, whole.bias[chosen])


@pytest.mark.parametrize("fast", [False, True])
def test_validation_errors_are_those_of_the_model(tmp_path, fast):
    x, labels = blobs(900, 300, 6, spread=12)
    store, held_out = store_of(tmp_path / "s", x, labels, bits=4), np.arange(900) % 3 == 0
    model = train(store, one_vs_all(6), replace(FAST, fast=fast), held_out)
    guesses = model.scores(store.read_rows(np.flatnonzero(held_out))).argmax(axis=1)
    error = 100 * np.mean(guesses != labels[held_out])
    assert 10 < error < 70
    assert model.errors[-1, 0] == pytest.approx(error, abs=1.1 * fast + 1e-6)  # weights are rounded


def test_the_exact_mode_takes_packed_rows_as_their_numbers(tmp_path):
    x, labels = blobs(300, 90, 4)
    packed = store_of(tmp_path / "packed", x, labels, bits=2)
    plain = store_of(tmp_path / "plain", packed.read_rows(np.arange(300)), labels)
    first, second = (train(s, one_vs_all(4), replace(FAST, fast=False)) for s in (packed, plain))
    assert np.array_equal(first.weights, second.weights)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("cpu", "features"), [("haswell", "+avx2,+f16c"), ("generic", "")])
def test_narrower_processors_agree_with_the_twin(cpu, features):
    if cpu == "haswell" and os.uname().machine != "x86_64":
        pytest.skip("needs an x86 processor")
    command = [sys.executable, "-m", "pytest", __file__, "-k", "one_row_at_a_time or overflows"]
    narrow = {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    subprocess.run(command, env=os.environ | narrow, check=True)
