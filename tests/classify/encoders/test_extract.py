import shutil
from pathlib import Path

import numpy as np
import pytest

from dkt.classify.encoders import writing
from dkt.classify.encoders.base import load_encoder
from dkt.classify.encoders.codebook import Codebook
from dkt.classify.encoders.extract import Extraction, extract_features
from dkt.classify.relatives import relatives_of
from dkt.core.errors import InputError
from dkt.io.images import read_image
from dkt.learning.signatures import SKETCH, sketch
from dkt.runtime.workers import cluster_resources
from dkt.store.features import FeatureStore, chunk_file
from tests.io.photos import ANGLES, make_classes, save, stripes

FIXTURE = Path(__file__).parents[2] / "fixtures" / "features-v1.zarr"
"""A store whose codebook is very small, which also makes it quick to encode with."""


def rows_by_name(store):
    return dict(zip(store.names, store.to_dask().compute(scheduler="sync"), strict=True))


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return make_classes(tmp_path_factory.mktemp("photos"), 4)


@pytest.fixture(scope="module")
def train(photos, tmp_path_factory):
    return extract_features(photos, tmp_path_factory.mktemp("train"), withhold=["level"])


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    return make_classes(tmp_path_factory.mktemp("many"), 90)


def test_the_stored_format_keeps_its_meaning():
    store = FeatureStore.open(FIXTURE)
    assert store.classes == tuple(ANGLES)
    assert store.blocks == {"fisher": slice(0, 128), "llc": slice(128, 296)}
    assert (store.labels.tolist(), store.good.tolist()) == ([0, 1, 2], [True] * 3)
    assert (store.groups.tolist(), len(set(store.digests))) == (["a", "a", "b"], 3)
    encoder = load_encoder(FIXTURE)
    assert encoder.fingerprint == store.encoder_fingerprint
    images = [read_image(FIXTURE.with_suffix("") / name) for name in store.names]
    np.testing.assert_allclose(encoder.encode(images), [*rows_by_name(store).values()], atol=2e-3)


def test_the_packed_format_keeps_its_meaning():
    store, whole = map(FeatureStore.open, (FIXTURE.with_name("features-v2.zarr"), FIXTURE))
    assert (store.bits, store.blocks, store.classes) == (4, whole.blocks, whole.classes)
    assert store.encoder_fingerprint == whole.encoder_fingerprint
    wanted = whole.read_rows(every := np.arange(3))
    sketches = store.sketches.view(SKETCH)[:, 0]
    np.testing.assert_allclose(sketches["values"], sketch(wanted)["values"], atol=1e-6)
    for rows in store.to_dask().compute(scheduler="sync"), store.read_rows(every):
        assert np.linalg.norm(rows - wanted, axis=1).max() < 0.3  # of 1.41


def test_relatives_among_packed_rows_are_found_as_before(tmp_path):
    rows = np.random.default_rng(0).normal(size=(60, 64))
    rows[1] = rows[0] + 0.05 * rows[2]
    whole, packed = (extract_features(rows, tmp_path / str(n), bits=n) for n in (16, 1))
    wanted = relatives_of(whole, tmp_path / "a").links
    assert len(wanted)
    assert np.array_equal(relatives_of(packed, tmp_path / "b").links, wanted)
    assert np.array_equal(
        packed.read_packed(np.arange(60)), packed.packing.pack(whole.read_chunk(0))
    )


def test_the_default_features_tell_new_photos_apart(tmp_path):
    train = extract_features(make_classes(tmp_path / "photos", 15), tmp_path / "train")
    assert train.blocks == {"fisher": slice(0, 32_768), "llc": slice(32_768, 53_768)}
    test = extract_features(make_classes(tmp_path / "a", 3, 1), tmp_path / "b", codebook=train.path)
    assert test.encoder_fingerprint == train.encoder_fingerprint
    ours, theirs = test.read_chunk(0).astype(float), train.read_chunk(0).astype(float)
    for block in train.blocks.values():
        np.testing.assert_allclose(np.linalg.norm(ours[:, block], axis=1), 1, atol=1e-3)
    scores = ours @ np.linalg.lstsq(theirs, np.eye(3)[train.labels])[0]
    assert np.array_equal(scores.argmax(axis=1), test.labels)


@pytest.mark.parametrize(("kind", "width"), [("bow", 1000), ("BoW-SPM", 8000)])
def test_the_other_rows_of_table_2(photos, tmp_path, kind, width):
    store = extract_features(photos, tmp_path, kind=kind)
    assert store.blocks == {kind.lower(): slice(0, width)}
    np.testing.assert_allclose(np.linalg.norm(store.read_chunk(0), axis=1), 1, atol=2e-3)


def test_nothing_of_a_withheld_class_reaches_the_codebook(photos, train, tmp_path, client):
    """Nor does it matter where the work runs: `train` was made without workers."""
    other = shutil.copytree(photos, tmp_path / "photos")
    for index in range(30):
        save(other / "level" / f"{index}.png", stripes(1, index, (90, 70)))
    save(other / "unlabelled.png")
    store = extract_features(other, tmp_path / "out", withhold=["Level"])
    assert store.encoder_fingerprint == train.encoder_fingerprint
    assert load_encoder(store.path).classes == ("diagonal", "upright")
    rows = rows_by_name(store)
    for name, row in rows_by_name(train).items():
        assert np.array_equal(rows[name], row) != name.startswith("level")


def test_a_codebook_that_saw_withheld_classes_is_reported(train, tmp_path, caplog):
    assert extract_features(train.path, tmp_path, withhold=["level"]) == train
    assert not caplog.text
    extract_features(train.path, tmp_path, withhold=["upright"])
    assert "fitted on withheld classes (upright)" in caplog.text


def test_features_that_cannot_be_compared_are_refused(train, photos, tmp_path):
    with pytest.raises(InputError, match="made with another codebook"):
        extract_features(train.path, tmp_path, codebook=FIXTURE)
    with pytest.raises(InputError, match=r"holds features, but .* was made from images"):
        extract_features(np.ones((2, 296)), tmp_path, codebook=FIXTURE)
    with pytest.raises(InputError, match="has other features than bow"):
        extract_features(photos, tmp_path, codebook=FIXTURE, kind="bow")


def test_one_black_pixel_is_enough_for_finite_features(tmp_path):
    save(tmp_path / "in" / "a.png", np.zeros((1, 1), np.uint8))
    assert np.isfinite(extract_features(tmp_path / "in", tmp_path / "out").read_chunk(0)).all()


def test_unreadable_images_are_named_and_left_out(tmp_path, caplog):
    photos = make_classes(tmp_path / "photos", 1)
    (photos / "level" / "0.png").write_bytes(b"")
    store = extract_features(photos, tmp_path / "out", codebook=FIXTURE)
    assert store.names[~store.good].tolist() == ["level/0.png"]
    assert store.read_chunk(0).any(axis=1).tolist() == store.good.tolist()
    assert "level/0.png: is not an image" in caplog.text
    assert "no usable row is left of the classes level" in caplog.text
    with pytest.raises(InputError, match=r"its images cannot be read.*0\.png"):
        extract_features(photos / "level", tmp_path / "other")


def test_rows_are_mixed_and_only_what_is_lost_is_done_again(many, tmp_path):
    store = extract_features(many, tmp_path, codebook=FIXTURE)
    assert np.count_nonzero(np.diff(store.labels)) > 150
    written = chunk_file(tmp_path, 0).stat().st_mtime_ns
    chunk_file(tmp_path, 1).write_bytes(b"damaged")
    assert extract_features(many, tmp_path, codebook=FIXTURE) == store
    assert chunk_file(tmp_path, 0).stat().st_mtime_ns == written

    changed = save(many / store.names[-1], stripes(2, 0))
    again = extract_features(many, tmp_path, codebook=FIXTURE)
    expected = load_encoder(FIXTURE).encode([read_image(changed)])[0]
    np.testing.assert_allclose(again.read_chunk(1)[-1], expected, atol=1e-3)
    assert again.fingerprint != store.fingerprint
    assert chunk_file(tmp_path, 0).stat().st_mtime_ns == written


def test_digests_go_by_pixels(photos, train, tmp_path):
    test = make_classes(tmp_path / "test", 1, seed=1)
    save(test / "level" / "copy.bmp", read_image(photos / "upright" / "2.png"), format="BMP")
    store = extract_features(test, tmp_path / "out", codebook=train.path)
    assert store.names[np.isin(store.digests, train.digests)].tolist() == ["level/copy.bmp"]


def test_workers_write_to_a_bucket_what_they_write_to_a_disk(photos, tmp_path, client, s3):
    far = extract_features(photos, f"{s3.url}/a", codebook=FIXTURE, bits=4)
    near = extract_features(photos, tmp_path, codebook=FIXTURE, bits=4)
    assert np.array_equal(client.submit(far.read_chunk, 0).result(), near.read_chunk(0))


def planned(source, out, **options):
    return Extraction(source, out, **options).plan(cluster_resources())


@pytest.mark.parametrize("bits", [16, 4])
def test_the_plan_is_true_and_writes_nothing(many, tmp_path, bits):
    (plan,) = planned(many, tmp_path, codebook=FIXTURE, bits=bits)
    assert (plan.count, plan.noun) == (270, "images")
    assert not any(tmp_path.iterdir())
    store = extract_features(many, tmp_path, codebook=FIXTURE, bits=bits)
    disk = sum(chunk_file(tmp_path, index).stat().st_size for index in range(store.n_chunks))
    assert (plan.tasks, plan.disk) == (2, pytest.approx(disk, rel=0.01))
    assert planned(many, tmp_path, codebook=FIXTURE)[0].count == 0


def test_the_estimate_is_the_cost_of_an_image_times_their_number(many, tmp_path, monkeypatch):
    def one_second_an_image(function):
        encoded = []
        monkeypatch.setattr(Codebook, "encode", lambda _, batch: encoded.extend(batch) or batch)
        function()
        return len(encoded)

    monkeypatch.setattr(writing, "seconds_of", one_second_an_image)
    (plan,) = planned(many, tmp_path, codebook=FIXTURE)
    assert plan.estimate() == 270
