import shutil
from datetime import datetime, timedelta
from pathlib import Path

import dask.array as da
import numpy as np
import pandas as pd
import pytest

import dkt
from dkt.classify import estimator
from dkt.classify.encoders.sets import read_set
from dkt.classify.methods.stacking import assign_folds
from dkt.classify.relatives import relatives_of, without_copies
from dkt.classify.splits import hold_out, rows_to_test, rows_to_validate
from dkt.learning import heads
from dkt.learning.relatives import SplitRecord
from tests.photos import ALTERATIONS, exif, noisy, scene, with_animal

QUICK = {"transfer": False, "training": dkt.Training(regularization=1e-4, step=0.5, epochs=2)}


def save(folder, name, image, seconds=None):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    tags = b"" if seconds is None else exif(datetime(2024, 5, 1) + timedelta(seconds=seconds))
    image.save(folder / name, quality=90, exif=tags)


def near_copies(seed=0):
    """Rows of 40 origins with arbitrary classes, three of each, in no order."""
    random = np.random.default_rng(seed)
    origins = random.permutation(120) // 3
    rows = random.normal(size=(40, 48))[origins] + random.normal(0, 0.03, (120, 48))
    return rows, origins % 2, origins


def parts(source, folder, record=None):
    found = read_set(source)
    return found.rows, *rows_to_test(found, 0, relatives_of(found, folder / "work"), record)


@pytest.fixture(scope="module")
def bursts(tmp_path_factory):
    """Ten triggers a class, whose three photos share nothing but their time; and their store."""
    folder = tmp_path_factory.mktemp("bursts")
    for n in range(60):
        image, trigger = scene(n, (32, 32)), n % 20
        save(folder, f"photos/{'ab'[n % 2]}/{n}.jpg", image, 3600 * trigger + n // 20)
    dkt.extract_features(folder / "photos", folder / "store", kind="bow")
    return folder


@pytest.mark.parametrize("source", ["photos", "store"])
def test_bursts_stay_whole_in_the_test_part(bursts, tmp_path, source):
    rows, train, test = parts(bursts / source, tmp_path)
    triggers = np.array([int(Path(name).stem) % 20 for name in rows.names])
    assert (train.sum(), test.sum()) == (48, 12)
    assert not set(triggers[train]) & set(triggers[test])


def test_bursts_stay_whole_in_validation_and_in_folds(bursts, tmp_path):
    store = read_set(bursts / "store")
    held, kin = rows_to_validate(store, store.classes, 0, relatives_of(store, tmp_path))
    triggers = np.array([int(Path(name).stem) % 20 for name in store.names])
    assert (held.sum(), len(set(triggers[held]))) == (6, 2)
    folds = assign_folds(store.labels, kin)
    assert len(set(zip(triggers, folds, strict=True))) == 20
    assert sorted(np.bincount(folds)) == [18, 21, 21]


def test_a_tables_sequences_stay_whole(tmp_path):
    for n in range(40):
        save(tmp_path, f"{n}.jpg", scene(n, (32, 32)))
    lines = [f"{n}.jpg,{'ab'[n % 2]},s{n % 10}" for n in range(40)]
    (tmp_path / "set.csv").write_text("\n".join(["path,label,sequence_id", *lines]))
    rows, _, test = parts(tmp_path / "set.csv", tmp_path)
    assert (test.sum(), len(set(rows.events[test]))) == (8, 2)


def test_relatives_change_the_split_of_their_own_class_alone():
    labels, names, kin = np.arange(90) % 3, np.arange(90).astype(str).astype(object), np.arange(90)
    options = {"share": 0.2, "most": 1000, "seed": 0}
    by_name = hold_out(labels, names, None, **options)
    assert (hold_out(labels, names, None, kin=kin, **options) == by_name).all()
    kin[labels == 0] = np.arange(30) // 3 * 9
    held = hold_out(labels, names, None, kin=kin, **options)
    assert (held == by_name)[labels > 0].all()
    assert not set(kin[held]) & set(kin[~held])
    backward = hold_out(labels[::-1], names[::-1], None, kin=kin[::-1], **options)
    assert (backward[::-1] == held).all()


def test_a_class_that_is_one_clip_is_cut_and_one_burst_is_not_tested(tmp_path):
    for n in range(50):
        save(tmp_path, f"set/clip/{n:02}.jpg", with_animal(scene(0), 2 * n, 40))
    for n in range(5):
        save(tmp_path, f"set/burst/{n}.jpg", noisy(scene(1), n))
        save(tmp_path, f"set/other/{n}.jpg", scene(2 + n))
    rows, train, test = parts(tmp_path / "set", tmp_path, record := SplitRecord())
    assert train[rows.labels == 0].all()
    assert 5 <= test[rows.labels == 1].sum() <= 20
    frames = np.flatnonzero(rows.labels == 1)
    assert np.abs(frames[test[frames]][:, None] - frames[train[frames]]).min() > 1
    assert "Most pictures of clip are one run" in record.sentences[0]
    assert "pictures of burst are too closely related" in record.sentences[1]


def test_a_set_of_one_burst_a_class_is_refused(tmp_path):
    for n in range(8):
        save(tmp_path, f"set/{'ab'[n % 2]}/{n}.jpg", noisy(scene(n % 2), n))
    with pytest.raises(dkt.InputError, match="none is left to test on"):
        parts(tmp_path / "set", tmp_path)


def test_altered_copies_of_test_images_do_not_train(bursts, tmp_path):
    for n, (name, alter) in enumerate(ALTERATIONS.items()):
        save(tmp_path, f"test/a/{n}.jpg", scene(n))
        save(tmp_path, f"train/a/{name}.jpg", alter(scene(n)))
    save(tmp_path, "train/a/new.jpg", scene(99))
    train, test = (
        dkt.extract_features(tmp_path / name, tmp_path / f"{name}.zarr", codebook=bursts / "store")
        for name in ("train", "test")
    )
    rest = without_copies(train, test, tmp_path / "work", SplitRecord())
    assert rest.names[rest.good].tolist() == ["a/new.jpg"]
    with pytest.raises(dkt.InputError, match="every training image of a is a copy of a test"):
        without_copies(test, test, tmp_path / "work", SplitRecord())


def test_a_store_without_signatures_goes_by_its_features(bursts, tmp_path):
    shutil.copytree(bursts / "photos", tmp_path / "photos")
    shutil.copy(tmp_path / "photos/a/0.jpg", tmp_path / "photos/a/copy.jpg")
    store = dkt.extract_features(tmp_path / "photos", tmp_path / "s", codebook=bursts / "store")
    shutil.rmtree(store.path / "signature")
    attributes = (store.path / "zarr.json").read_text()
    (store.path / "zarr.json").write_text(attributes.replace('"signature"', '"good"'))
    related = relatives_of(read_set(store.path), tmp_path / "work").related
    assert sorted(store.names[related]) == ["a/0.jpg", "a/copy.jpg"]


def test_a_study_of_near_copies_is_at_chance_and_says_how_many(tmp_path):
    rows, labels, _ = near_copies()
    results = dkt.run_classify_study((rows, labels), tmp_path / "run", **QUICK)
    assert results.query("metric == 'top1-error'")["value"].min() > 20
    assert set(pd.read_csv(tmp_path / "run/results.csv")["related"]) == {120}
    assert "120 of 120 images, in 40 groups" in (tmp_path / "run/report.html").read_text()


def test_a_study_leaves_out_copies_of_its_test_rows(tmp_path, caplog):
    rows, labels, origins = near_copies()
    test = np.unique(origins, return_index=True)[1][:10]
    train = np.setdiff1d(np.arange(120), test)
    sets = {"source": (rows[train], labels[train]), "test": (rows[test], labels[test])}
    results = dkt.run_classify_study(out=tmp_path / "run", **sets, **QUICK)
    assert results.query("metric == 'top1-error'")["value"].min() > 20
    assert set(results["left-out"]) == {20}
    assert "Left out 20 pictures (a copy of a test picture)" in caplog.text


@pytest.mark.parametrize("as_array", [np.asarray, da.from_array])
def test_the_estimator_judges_its_settings_on_unrelated_rows(monkeypatch, as_array):
    rows, labels, origins = near_copies()
    seen, choose = [], estimator.choose_settings

    def spy(rows, used, *, held_out, settings):
        places = rows.names.astype(int) if hasattr(rows, "names") else np.arange(120)
        seen.extend(origins[places[held_out]])
        return choose(rows, used, held_out=held_out, settings=settings)

    monkeypatch.setattr(estimator, "choose_settings", spy)
    dkt.MeanSGDClassifier(regularization=1e-4, step=0.5, epochs=1).fit(as_array(rows), labels)
    assert (len(seen), len(set(seen))) == (24, 8)


def test_examples_join_svms_by_folds_that_keep_relatives_whole(tmp_path, monkeypatch):
    rows, labels, _ = near_copies()
    monkeypatch.setattr("dkt.classify.train.HEAD_VALUES", 0)
    dkt.train_classifier((rows, labels), tmp_path / "model", **QUICK)
    seen, folds = [], heads.folds
    monkeypatch.setattr(heads, "folds", lambda *a, **k: seen.append(a[1]) or folds(*a, **k))
    dkt.load(tmp_path / "model").with_new_classes({"new": rows[:2] + 1})
    assert set(pd.Series(seen[0]).value_counts()) == {3}


@pytest.mark.parametrize("told_by", ["exif", "table"])
def test_a_pool_loses_the_bursts_of_test_photos(bursts, tmp_path, told_by):
    stores = {}
    for role, numbers in {"test": [0, 1], "pool": range(2, 12)}.items():
        for n in numbers:
            seconds = 3600 * (n % 4) + 8 * (n // 4) if told_by == "exif" else None
            save(tmp_path, f"{n}.jpg", scene(n, (32, 32)), seconds)
        lines = [f"{n}.jpg,a,{f's{n % 4}' * (told_by == 'table')}" for n in numbers]
        (table := tmp_path / f"{role}.csv").write_text("\n".join(["path,label,seq_id", *lines]))
        stores[role] = dkt.extract_features(table, tmp_path / role, codebook=bursts / "store")
    record, roles = SplitRecord(), ("pool", "test")
    rest = without_copies(stores["pool"], stores["test"], tmp_path / "work", record, roles)
    assert {int(Path(name).stem) for name in rest.names[rest.good]} == {2, 3, 6, 7, 10, 11}
    assert record.left_out == 4


def test_a_pool_keeps_rows_that_merely_share_a_test_rows_class(tmp_path):
    random = np.random.default_rng(0)
    labels, centres = np.arange(400) // 20, random.normal(size=(20, 48))
    source, pool = random.normal(centres[labels], 0.2, (2, 400, 48))
    results = dkt.run_classify_study((source, labels), tmp_path, pool=pool)
    assert "left-out" not in results
