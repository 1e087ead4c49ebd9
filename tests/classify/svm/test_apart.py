from dataclasses import replace

import numpy as np
import pytest

from dkt.classify.svm import apart, search
from dkt.classify.svm.columns import Training
from dkt.classify.svm.layouts import Panels, layout_of
from dkt.classify.svm.rows import FileCache
from dkt.classify.svm.search import choose_settings
from dkt.classify.svm.train import train_columns
from dkt.core.errors import InputError
from dkt.runtime.workers import Resources
from dkt.store.bits import Packing
from dkt.store.chunks import chunk_file
from tests.classify.svm.twins import blobs, one_vs_all, store_of

FAST = Training(regularization=1e-4, step=1.0, balance=3.0, epochs=2, joined=False, fast=True)
HELD_OUT = np.arange(1500) % 10 == 0
TARGETS = np.hstack([np.random.default_rng(0).integers(-1, 2, (22, 9)), one_vs_all(22)])


def make_store(path, bits=4):
    blocks = {"a": slice(0, 100), "b": slice(100, 130)}
    return store_of(path, *blobs(1500, 130, 22, spread=3), blocks=blocks, bits=bits)


def train(store, folder=None, settings=FAST):
    model = train_columns(store, TARGETS, held_out=HELD_OUT, settings=settings, folder=folder)
    return np.concatenate([model.weights, model.bias, model.errors], axis=None).tolist()


@pytest.fixture
def groups(monkeypatch):
    """Make groups of one tile, and list those that train. The one at `fatal` fails once."""

    class Groups(list):
        fatal = None

    done, train_group = Groups(), apart._train_group

    def counted(*arguments):
        if len(done) == done.fatal:
            done.fatal = None
            raise KeyboardInterrupt
        done.append(arguments[-1])
        return train_group(*arguments)

    monkeypatch.setattr(apart, "GROUP_SECONDS", 1e-9)
    monkeypatch.setattr(apart, "_train_group", counted)
    return done


@pytest.mark.parametrize(("bits", "mean"), [(4, True), (1, False), (16, True)])
def test_every_layout_gives_the_same_model(tmp_path, request, monkeypatch, bits, mean):
    store, settings = make_store(tmp_path / "rows", bits), replace(FAST, mean=mean)
    alone = train(store, settings=settings)
    request.getfixturevalue("client")
    monkeypatch.setattr(Panels, "fewest_apart", 1)
    assert train(store, tmp_path / "apart", settings) == alone
    monkeypatch.setattr(apart, "count_groups", lambda *_: 0)
    assert train(store, tmp_path / "wavefront", settings) == alone
    assert [file.parent.name for file in tmp_path.glob("*/*.weights")] == ["wavefront"]


def test_a_rerun_keeps_its_groups_and_trains_none_twice(tmp_path, groups, monkeypatch):
    store, groups.fatal = make_store(tmp_path / "rows"), 3
    with pytest.raises(KeyboardInterrupt):
        train(store, tmp_path / "work")
    monkeypatch.setattr(apart, "GROUP_SECONDS", 300)
    assert train(store, tmp_path / "work") == train(store)
    assert sum(len(group.columns) for (group,) in groups) == 33


def test_the_file_cache_has_the_rows_that_were_wanted_before(tmp_path):
    cache = FileCache(store := make_store(tmp_path / "rows"))
    before, now = (np.random.default_rng(seed).permutation(1500)[:600] for seed in range(2))
    assert not cache.find(before)
    pieces = cache.find(now)
    assert {row for piece in pieces for row in now[piece.slots]} == set(before) & set(now)
    for packed, places, slots in pieces:
        assert np.array_equal(packed[places], store.read_packed(now[slots]))


def test_rows_that_lie_in_many_chunks_are_not_mapped(tmp_path, monkeypatch):
    cache = FileCache(store := make_store(tmp_path / "rows"))
    monkeypatch.setattr("dkt.classify.svm.rows.MOST_MAPPED", store.n_chunks - 1)
    assert not any(cache.find(np.arange(1500)) for _ in range(2))


@pytest.mark.parametrize("harm", ["is missing", "is damaged"])
def test_a_chunk_that_is_harmed_between_epochs_is_refused(tmp_path, monkeypatch, harm):
    store, sweep = make_store(tmp_path / "rows"), apart.sweep_here
    file = chunk_file(store.path, 1)

    def sweep_and_harm(*arguments):
        sweep(*arguments)
        if harm == "is missing":
            file.unlink()
        else:
            file.write_bytes(file.read_bytes()[::-1])

    monkeypatch.setattr(apart, "sweep_here", sweep_and_harm)
    with pytest.raises(InputError, match=f"c/1/0 {harm}"):
        train_columns(
            store,
            one_vs_all(22),
            held_out=np.zeros(1500, bool),
            settings=replace(FAST, balance=np.inf),
            folder=tmp_path / "work",
        )


def test_the_search_chooses_the_same_apart(tmp_path, groups, monkeypatch):
    monkeypatch.setattr(search, "PROBE_CLASSES", 6)
    given = make_store(tmp_path / "rows"), np.ones(22, bool)
    alone = choose_settings(*given, held_out=HELD_OUT, settings=Training())
    folder = tmp_path / "work"
    assert choose_settings(*given, held_out=HELD_OUT, settings=Training(), folder=folder) == alone
    assert groups
    assert list(folder.glob("*.rows"))


@pytest.mark.parametrize(("together", "expected"), [(32, 256), (8, 0)])
def test_columns_train_apart_where_each_host_can_hold_the_rows(together, expected):
    blocks = {"fisher": slice(0, 32768), "llc": slice(32768, 53768)}
    layout, cluster = layout_of(blocks, Packing(4, blocks), FAST), Resources(256, 1, 4 * 10**9)
    shares = np.full(2000, 0.02)
    assert apart.count_groups(layout, shares, 1_200_000, 8, cluster, together) == expected


def test_groups_are_dealt_to_take_equally_long():
    layout, shares = Panels.of({"all": slice(0, 64)}, joined=True), np.repeat([1, 0.1], [3, 90])
    assert np.bincount(apart.deal(layout, shares, 4), shares) == pytest.approx([3] * 4)
