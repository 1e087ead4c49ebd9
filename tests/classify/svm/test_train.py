from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dkt.classify.svm import kernels
from dkt.classify.svm.columns import PAPER, Training
from dkt.classify.svm.rows import ArrayRows, epoch_order
from dkt.classify.svm.search import choose_settings
from dkt.classify.svm.train import train_columns
from dkt.core.errors import InputError
from tests.classify.svm.twins import blobs, one_vs_all, slow_mean_sgd, store_of

FIXED = Training(regularization=1e-3, step=0.7, balance=2.0, epochs=3, joined=True, fast=False)


def train(rows, targets, settings=FIXED, held_out=None):
    held_out = np.zeros(len(rows.labels), bool) if held_out is None else held_out
    return train_columns(rows, targets, held_out=held_out, settings=settings)


def same(a, b):
    return np.array_equal(a.weights, b.weights) and np.array_equal(a.bias, b.bias)


@given(
    count=st.sampled_from([7, 192, 193, 500]),
    features=st.sampled_from([5, 32, 70, 800]),
    seed=st.integers(0, 1000),
    balance=st.sampled_from([0.5, 2.0, 9.0, np.inf]),
    fast=st.booleans(),
    mean=st.booleans(),
    replicas=st.sampled_from([1, 1, 3]),
    mixed=st.booleans(),
)
def test_the_block_kernel_equals_sgd_one_row_at_a_time(
    tmp_path_factory, count, features, seed, balance, fast, mean, replicas, mixed
):
    x, labels = blobs(count, features, 7, seed, spread=3)
    others = np.random.default_rng(seed).integers(-1, 2, (7, 4 * mixed))
    targets = np.hstack([one_vs_all(7)[:, :4], others])
    settings = replace(FIXED, balance=balance, fast=fast, mean=mean, replicas=replicas, seed=seed)

    model = train(store_of(tmp_path_factory.mktemp("rows") / "s", x, labels), targets, settings)

    for column, target in enumerate(targets.T):
        weights, bias = slow_mean_sgd(x, labels, target, settings)
        np.testing.assert_allclose(model.weights[column], weights, atol=2e-5)
        np.testing.assert_allclose(model.bias[column].sum(), bias, atol=1e-6)


def test_equal_columns_are_trained_once(monkeypatch):
    widths, descend = set(), kernels.descend
    monkeypatch.setattr(
        kernels, "descend", lambda v, *rest: widths.add(v.shape[1]) or descend(v, *rest)
    )
    model = train(ArrayRows(*blobs(60, 5, 3)), np.tile(one_vs_all(3), 4))
    assert widths == {3}
    assert np.array_equal(model.weights, np.tile(model.weights[:3], (4, 1)))


def test_the_paper_averages_a_classifier_on_each_block(tmp_path):
    x, labels = blobs(300, 90, 4)
    blocks = {"a": slice(0, 50), "b": slice(50, 90)}
    settings = replace(PAPER, epochs=2)

    model = train(store_of(tmp_path / "s", x, labels, blocks=blocks), one_vs_all(4), settings)

    for i, block in enumerate(blocks.values()):
        weights, bias = slow_mean_sgd(x[:, block], labels, one_vs_all(4)[:, 1], settings)
        expected = (x[:, block] @ weights + bias) / 2
        np.testing.assert_allclose(model.block_scores(x)[:, 1, i], expected, atol=1e-4)
    np.testing.assert_allclose(model.block_scores(x).sum(axis=2), model.scores(x), atol=1e-4)


@pytest.mark.parametrize("fast", [False, True])
def test_a_column_is_the_same_to_the_bit_in_any_company(fast):
    rows, random = ArrayRows(*blobs(600, 900, 12, spread=6)), np.random.default_rng(0)
    targets = np.hstack([one_vs_all(12), random.integers(-1, 2, (12, 290)), one_vs_all(12)])
    settings = replace(FIXED, fast=fast)
    whole = train(rows, targets, settings)
    for size in (0, 1, 3, 40):
        chosen = np.append(size, random.choice(314, size))
        part = train(rows, targets[:, chosen] if size else targets[:, :1], settings)
        assert np.array_equal(part.weights, whole.weights[chosen])
        assert np.array_equal(part.bias, whole.bias[chosen])


@pytest.mark.parametrize("stored", [False, True])
def test_rows_of_left_out_classes_reach_neither_the_search_nor_the_model(tmp_path, stored):
    x, labels = blobs(500, 40, 5, spread=4)
    held_out, known = np.arange(500) % 7 == 0, labels != 2
    targets = np.delete(one_vs_all(5), 2, axis=1)
    targets[2] = 0

    def model(name, x, keep):
        rows = (
            store_of(tmp_path / name, x[keep], labels[keep])
            if stored
            else ArrayRows(x[keep], labels[keep])
        )
        used = targets.any(axis=1)
        settings = choose_settings(rows, used, held_out=held_out[keep], settings=Training())
        return train(rows, targets, settings, held_out[keep])

    original = model("original", x, slice(None))
    assert same(original, model("changed", np.where(known[:, None], x, 9), slice(None)))
    assert same(original, model("removed", x, known))


def test_held_out_unlabelled_and_unreadable_rows_do_not_train(tmp_path):
    x, labels = blobs(300, 20, 3)
    kind = np.arange(300) % 10
    labels[kind == 1] = -1
    store = store_of(tmp_path / "all", x, labels, good=kind != 2)
    clean = store_of(tmp_path / "clean", x[kind > 2], labels[kind > 2])
    assert same(train(store, one_vs_all(3), held_out=kind == 0), train(clean, one_vs_all(3)))


def test_validation_errors_are_those_of_the_mean_and_the_last_weights(tmp_path):
    x, labels = blobs(900, 30, 6, spread=4)
    rows, held_out = store_of(tmp_path / "s", x, labels), np.arange(900) % 3 == 0
    targets = np.hstack([np.array([[1, 1, -1, -1, 0, 0]]).T, one_vs_all(6)])
    errors = train(rows, targets, held_out=held_out).errors
    assert errors.shape == (3, 2)
    for epoch, plain in np.ndindex(3, 2):
        model = train(rows, targets, replace(FIXED, epochs=epoch + 1, mean=not plain), held_out)
        wrong = model.scores(x[held_out])[:, 1:].argmax(axis=1) != labels[held_out]
        assert errors[epoch, plain] == pytest.approx(100 * wrong.mean())
    assert not len(train(rows, targets[:, :1], held_out=held_out).errors)


def test_rows_in_memory_may_have_any_scale():
    x, labels = blobs(300, 20, 3)
    x = x.astype(np.float32)
    scores = train(ArrayRows(x, labels), one_vs_all(3)).scores(x)
    for scale in (2.0**-30, 2.0**30):
        model = train(ArrayRows(x * scale, labels), one_vs_all(3))
        np.testing.assert_allclose(model.scores(x * scale), scores, atol=1e-5)


def test_each_epoch_takes_every_row_in_a_new_order():
    first, second = epoch_order(5000, 0, 0), epoch_order(5000, 0, 1)
    assert sorted(first) == sorted(second) == list(range(5000))
    assert (first == second).mean() < 0.01


@pytest.mark.parametrize(
    "wrong",
    [{"epochs": 0}, {"step": -1}, {"regularization": np.nan}, {"balance": 0}, {"replicas": 1.5}],
)
def test_impossible_settings_are_refused_by_name(wrong):
    with pytest.raises(InputError, match=next(iter(wrong))):
        Training(**wrong)


def test_another_store_may_validate(tmp_path):
    x, labels = blobs(900, 30, 6, spread=4)
    held_out = np.arange(900) >= 600
    expected = train(store_of(tmp_path / "all", x, labels), one_vs_all(6), held_out=held_out)
    other = store_of(tmp_path / "other", x[500:], 5 - labels[500:])

    model = train_columns(
        store_of(tmp_path / "training", x[:600], labels[:600]),
        one_vs_all(6),
        held_out=held_out[:600],
        validation=(other, np.where(held_out, labels, -1)[500:]),
        settings=FIXED,
    )

    assert np.array_equal(model.errors, expected.errors)


def test_replicas_may_outnumber_the_rows(tmp_path):
    x, labels = blobs(3, 8, 3)
    settings = replace(FIXED, replicas=5)
    model = train(store_of(tmp_path / "s", x, labels), one_vs_all(3), settings)
    weights, _ = slow_mean_sgd(x, labels, one_vs_all(3)[:, 0], settings)
    np.testing.assert_allclose(model.weights[0], weights, atol=1e-6)


def test_a_training_with_no_rows_is_refused():
    with pytest.raises(InputError, match="left to train on"):
        train(ArrayRows(*blobs(9, 8, 3)), one_vs_all(3), held_out=np.ones(9, bool))
