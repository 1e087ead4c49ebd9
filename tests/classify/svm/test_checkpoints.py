import errno
from pathlib import Path

import numpy as np
import pytest

from dkt.classify.svm import rounds, wavefront
from dkt.classify.svm.columns import Training
from dkt.classify.svm.search import choose_settings
from dkt.classify.svm.train import train_columns
from dkt.core.errors import InputError
from dkt.store.features import chunk_file
from tests.classify.svm.twins import blobs, one_vs_all, store_of

FIXED = Training(
    regularization=1e-4, step=1.0, balance=3.0, epochs=2, joined=True, fast=True, replicas=2
)


@pytest.fixture
def store(tmp_path):
    return store_of(tmp_path / "rows", *blobs(1200, 40, 9, spread=3))


@pytest.fixture
def sweeps(monkeypatch):
    """Make three rounds an epoch and list them. A round whose number is in `fatal` fails."""

    class Sweeps(list):
        fatal = ()

    done, sweep_here = Sweeps(), rounds.sweep_here

    def counted(work, *rest):
        if len(done) in done.fatal:
            done.fatal = ()
            raise KeyboardInterrupt
        done.append(work.stretches[0].seen)
        sweep_here(work, *rest)

    monkeypatch.setattr(wavefront, "ROUND_SECONDS", 1e-9)
    monkeypatch.setattr(rounds, "sweep_here", counted)
    return done


def train(store, folder=None, settings=FIXED, targets=None):
    held_out = np.arange(len(store.labels)) % 10 == 0
    targets = one_vs_all(9) if targets is None else targets
    common = {"held_out": held_out, "folder": folder}
    settings = choose_settings(store, np.ones(9, bool), settings=settings, **common)
    model = train_columns(store, targets, settings=settings, **common)
    return np.concatenate([model.weights, model.bias, model.errors], axis=None).tolist()


@pytest.mark.parametrize(
    ("settings", "fatal"), [(FIXED, 1), (FIXED, 3), (FIXED, 5), (Training(epochs=1), 9)]
)
def test_a_rerun_does_no_round_twice(store, tmp_path, request, settings, fatal):
    expected = train(store, settings=settings)
    sweeps = request.getfixturevalue("sweeps")
    assert train(store, settings=settings) == expected
    undisturbed = sweeps.copy()
    sweeps.clear()

    sweeps.fatal = [fatal]
    with pytest.raises(KeyboardInterrupt):
        train(store, tmp_path / "work", settings)

    assert train(store, tmp_path / "work", settings) == expected
    assert train(store, tmp_path / "work", settings) == expected
    assert sweeps == undisturbed
    assert len(list((tmp_path / "work").rglob("*.weights"))) == 1


@pytest.mark.parametrize("deleted", [False, True])
def test_a_damaged_checkpoint_costs_one_round(store, tmp_path, sweeps, deleted):
    sweeps.fatal = [4]
    with pytest.raises(KeyboardInterrupt):
        train(store, tmp_path / "work")
    _, newest = sorted((tmp_path / "work").glob("*.weights"))
    newest.unlink() if deleted else newest.write_bytes(newest.read_bytes()[::-1])

    result = train(store, tmp_path / "work")

    assert len(sweeps) == 6 + 1
    assert result == train(store)


def test_a_full_disk_is_named_and_a_rerun_goes_on(store, tmp_path, monkeypatch):
    open_file = Path.open

    def fill(path, *mode, **options):
        if path.name.endswith("-2.weights") and mode == ("wb",):
            with open_file(path, "wb") as stream:
                stream.write(b"torn")
            raise OSError(errno.ENOSPC, "No space left on device")
        return open_file(path, *mode, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", fill)
        with pytest.raises(InputError, match="no room"):
            train(store, tmp_path / "work")
    assert train(store, tmp_path / "work") == train(store)


def test_a_missing_chunk_is_refused_by_name(store, client):
    chunk_file(store.path, 7).unlink()
    with pytest.raises(InputError, match="features/c/7/0 is missing"):
        train_columns(store, one_vs_all(9), held_out=np.zeros(1200, bool), settings=FIXED)


def test_a_changed_table_is_not_taken_from_the_checkpoints(store, tmp_path):
    train(store, tmp_path / "work")
    assert train(store, tmp_path / "work", targets=-one_vs_all(9)) == train(
        store, targets=-one_vs_all(9)
    )


def test_checkpoints_do_not_outlive_the_code(store, tmp_path, sweeps, monkeypatch):
    train(store, tmp_path / "work")
    monkeypatch.setattr("dkt.runtime.stage.code_version", lambda: "a corrected kernel")
    train(store, tmp_path / "work")
    assert len(sweeps) == 2 * 6


def test_columns_that_do_not_fit_one_pass_take_several(store, tmp_path, monkeypatch):
    targets = np.hstack([np.random.default_rng(0).integers(-1, 2, (9, 250)), one_vs_all(9)])
    expected = train(store, targets=targets)
    monkeypatch.setattr(wavefront, "LARGEST_PASS", 1)
    assert train(store, tmp_path / "work", targets=targets) == expected
    assert len(list((tmp_path / "work").glob("*.weights"))) == 3
