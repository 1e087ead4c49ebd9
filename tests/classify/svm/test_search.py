from dataclasses import replace

import numpy as np
import pytest

from dkt.classify.svm import search
from dkt.classify.svm.columns import PAPER, Training
from dkt.classify.svm.rows import ArrayRows
from dkt.classify.svm.search import START, choose_settings
from dkt.classify.svm.train import train_columns
from tests.classify.svm.twins import blobs, one_vs_all, store_of

HELD_OUT = np.arange(3000) % 5 == 0


def choose(rows, settings=None, held_out=HELD_OUT, folder=None):
    used, settings = np.ones(rows.labels.max() + 1, bool), settings or Training()
    return choose_settings(rows, used, held_out=held_out, settings=settings, folder=folder)


@pytest.mark.parametrize("length", [1 / 30, 30])
def test_the_step_follows_rows_that_are_far_from_unit_length(tmp_path, length):
    x, labels = blobs(4000, 60, 20, spread=2.5)
    x = x + np.float16(0.1)
    store = store_of(tmp_path / "rows", length * x[:3000], labels[:3000], chunk_rows=3000)

    def error(settings):
        model = train_columns(store, one_vs_all(20), held_out=HELD_OUT, settings=settings)
        return np.mean(model.scores(length * x[3000:]).argmax(axis=1) != labels[3000:])

    chosen = choose(store)
    assert chosen.complete
    assert (chosen.step > START.step) == (length < 1)
    assert error(chosen) < error(START)


def test_blocks_that_only_make_sense_together_are_joined():
    x, labels = blobs(3000, 20, 10)
    noise = np.random.default_rng(1).normal(scale=0.5, size=x.shape)
    blocks = {"noisy": slice(0, 20), "noise": slice(20, 40)}
    assert choose(ArrayRows(np.hstack([x + noise, noise]), labels, blocks)).joined


def test_given_settings_are_kept():
    rows = ArrayRows(*blobs(3000, 20, 10))
    assert choose(rows, PAPER) == PAPER
    assert replace(choose(rows, replace(PAPER, step=None)), step=PAPER.step) == PAPER


def test_without_held_out_rows_the_usual_settings_are_used_and_said_to_be(caplog):
    assert choose(ArrayRows(*blobs(3000, 20, 10)), held_out=np.zeros(3000, bool)) == START
    assert "Too few rows are held out" in caplog.text


def test_trials_on_a_copy_of_a_few_classes_choose_as_those_on_the_store(
    tmp_path, monkeypatch, client
):
    monkeypatch.setattr(search, "PROBE_CLASSES", 6)
    store = store_of(tmp_path / "rows", *blobs(3000, 30, 20, spread=4), chunk_rows=500)
    settings = replace(START, step=None, epochs=2)
    assert choose(store, settings, folder=tmp_path / "work") == choose(store, settings)
    assert list((tmp_path / "work").glob("*.rows"))


def test_a_probe_of_few_classes_cannot_cut_the_negatives_that_are_met(tmp_path, monkeypatch):
    def fewer_is_better(_, candidates, epochs, settled=None):
        return np.tile([each.balance for each in candidates], (epochs, 1))

    monkeypatch.setattr(search.Probe, "losses", fewer_is_better)
    store = store_of(tmp_path / "rows", *blobs(3000, 30, 20), chunk_rows=3000, bits=4)
    assert choose(store).balance < search.PACKED_START.balance
    monkeypatch.setattr(search, "PROBE_CLASSES", 6)
    assert choose(store).balance == search.PACKED_START.balance
