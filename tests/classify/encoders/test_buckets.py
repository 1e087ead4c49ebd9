"""Feature stores at s3:// and gs:// addresses."""

import logging
import shutil

import numpy as np
import pytest
import xarray as xr

from dkt.classify.encoders.extract import Extraction, extract_features
from dkt.classify.predict import evaluate_classifier, predict_classes
from dkt.classify.train import train_classifier
from dkt.core.errors import InputError, ObjectStoreError
from dkt.io.output import cache_folder
from dkt.runtime.workers import Resources
from dkt.store import buckets, chunks
from dkt.store.features import FeatureStore, chunk_file
from dkt.store.places import for_zarr, write_file
from tests.buckets import KEY, SECRET
from tests.classify.encoders.test_reruns import extract, photos, reads, small, to_do  # noqa: F401
from tests.io.photos import save, stripes

LABELS = np.repeat(["a", "b"], 10)
ROWS = np.random.default_rng(0).normal((LABELS == "a")[:, None] * np.tile([3, -3], 8))


def objects(bucket):
    return bucket.fs.cat(bucket.fs.find(bucket.url))


@pytest.mark.parametrize(("scheme", "bits"), [("s3", 4), ("gs", 16)])
def test_a_store_resumes_and_grows_from_any_machine(photos, reads, tmp_path, request, scheme, bits):  # noqa: F811
    bucket, reads.fatal = request.getfixturevalue(scheme), 8
    bucket.fs.pipe_file(other := f"{bucket.url}/a b.zarr/name/c/0", b"other")
    with pytest.raises(KeyboardInterrupt):
        extract(photos, out := f"{bucket.url}/a *.zarr", bits=bits)
    with pytest.raises(InputError, match="unfinished"):
        FeatureStore.open(out)
    bucket.fs.rm_file(f"{out}/features/c/0/0")
    shutil.rmtree(cache_folder() / "buckets")
    assert to_do(photos, out) == {"features": 5}
    extract(photos, out)
    assert len(reads) == 8 + 5

    bucket.fs.pipe_file(f"{out}/notes.txt", b"mine")
    save(photos / "level" / "new.png", stripes(1, 7))
    shutil.rmtree(cache_folder() / "buckets")
    store = extract(photos, out)
    assert reads[13:] == ["new.png"]
    assert store.fingerprint == extract(photos, tmp_path / "near", bits=bits).fingerprint
    assert [*map(bucket.fs.cat_file, (f"{out}/notes.txt", other))] == [b"mine", b"other"]
    assert not bucket.fs.find(f"{out}.work")


def test_models_are_the_same_from_a_bucket_and_hold_no_credential(s3, tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "dkt")
    near = extract_features((ROWS, LABELS), tmp_path / "near", bits=4)
    far = extract_features(near.path, f"{s3.url}/train")
    assert far.fingerprint == near.fingerprint
    assert extract_features(str(far.path), tmp_path / "back").fingerprint == near.fingerprint
    opened = xr.open_zarr(for_zarr(far.path), consolidated=False, chunks=None)
    assert np.array_equal(opened.features, near.read_chunk(0))

    model, twin = (train_classifier(str(s.path), tmp_path / (s.path.name * 2)) for s in (far, near))
    assert np.array_equal(model.linear.weights, twin.linear.weights)
    test = str(extract_features((ROWS + 0.1, LABELS), f"{s3.url}/test", codebook=far.source).path)
    answers = predict_classes(model, test, tmp_path / "answers.csv")
    assert answers["class"].tolist() == LABELS.tolist()
    np.testing.assert_allclose(answers["score"], model.predict(ROWS + 0.1)["score"], rtol=1e-3)
    results = evaluate_classifier(model, test, tmp_path / "results.csv")
    assert results.query("metric == 'top1-error'")["value"].iloc[0] == 0

    files = [f for top in (tmp_path, cache_folder()) for f in top.rglob("*") if f.is_file()]
    written = b"".join([*(f.read_bytes() for f in files), *objects(s3).values()])
    for secret in KEY, SECRET:
        assert secret.encode() not in written + caplog.text.encode()
    assert not list(tmp_path.glob("*.work/*.zarr"))


def test_an_interrupted_replacement_loses_neither_store(s3, monkeypatch):
    first = extract_features((ROWS, LABELS), out := f"{s3.url}/a")
    rows, copy_file = first.read_chunk(0), buckets.copy_file

    def interrupted(source, file):
        if file == chunk_file(first.path, 0):
            raise KeyboardInterrupt
        copy_file(source, file)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(buckets, "copy_file", interrupted)
        extract_features(ROWS[:7], out)
    with pytest.raises(InputError, match="changed or deleted while in use"):
        first.read_chunk(0)
    monkeypatch.delattr(chunks.Layout, "write")
    assert extract_features(ROWS[:7], out).shape == (7, 16)
    assert np.array_equal(FeatureStore.open(f"{out}.work/replaced/1/a").read_chunk(0), rows)


def test_scattered_rows_are_read_and_damage_is_found_and_mended(s3, monkeypatch):
    store = extract_features(ROWS, out := f"{s3.url}/a", bits=2)
    rows, wanted, file = (
        np.array([19, 3, 4, 4, 0, 6]),
        store.read_stored(0),
        chunk_file(store.path, 0),
    )
    for gap in 0, 2**20:
        monkeypatch.setattr(chunks, "_GAP_BYTES", gap)
        assert np.array_equal(store.read_packed(rows), wanted[rows])
    for content in b"", b"\xff" + file.read_bytes()[1:]:
        write_file(file, content)
        with pytest.raises(InputError, match="features/c/0/0 is damaged"):
            store.read_packed(rows)
    assert np.array_equal(extract_features(ROWS, out).read_stored(0), wanted)
    step = Extraction(ROWS, f"{out}2")
    assert [(p.disk, p.count) for p in step.plan(Resources(1, 1, 2**32))] == [(0, 20)]

    # A refusal is not taken for damage, or for a missing chunk.
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "a-wrong-secret")
    s3.fs.clear_instance_cache()
    for read in lambda: store.read_chunk(0), lambda: xr.open_zarr(for_zarr(store.path)):
        with pytest.raises(ObjectStoreError, match="access was refused") as refusal:
            read()
        assert "a-wrong-secret" not in str(refusal.value)


def test_bad_addresses_are_refused_and_nothing_is_written(s3, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    s3.fs.pipe(f"{s3.url}/photos/a.jpg", b"mine")
    secret = s3.url.replace("//", f"//{KEY}:{SECRET}@") + "/a"
    for out, message in {
        f"{s3.url}/photos": "is not a dkt-features store",
        f"{s3.url}/photos/a.jpg": "is not a dkt-features store",
        s3.url: "whole bucket",
        f"{s3.url}x/a": "NoSuchBucket",
        "ftp://127.0.0.1/a": "Give a path, s3:// or gs://",
        secret: "holds credentials",
    }.items():
        with pytest.raises((InputError, ObjectStoreError), match=message) as refusal:
            extract_features(ROWS, out)
        assert KEY not in str(refusal.value)
        assert SECRET not in str(refusal.value)
    with pytest.raises(InputError, match="does not exist"):
        extract_features(f"{s3.url}/a.zarr", "out")
    assert [*objects(s3).values()] == [b"mine"]
    assert not any(tmp_path.iterdir())
