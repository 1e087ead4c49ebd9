import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

from dkt.classify.encoders.extract import extract_features
from dkt.core.errors import InputError
from dkt.store.chunks import stated_checksum
from dkt.store.features import FeatureStore, await_chunks, chunk_file, copy_rows, publish_store
from tests.faults.hooks.late_files import Host
from tests.store.stores import write_features

FIXTURE = Path(__file__).parents[1] / "fixtures" / "features-v1.zarr"
X = np.random.default_rng(0).normal(size=(10, 6)).astype(np.float16)
LABELS = np.arange(10) % 3 - 1


@pytest.fixture
def store(tmp_path):
    return write_features(tmp_path / "a.zarr", X, LABELS, ["=1+1", "ü"], chunk_rows=4)


def test_round_trip(store):
    assert (store.shape, store.n_chunks, store.classes) == ((10, 6), 3, ("=1+1", "ü"))
    assert np.array_equal(store.labels, LABELS)
    assert np.array_equal(store.read_chunk(2), X[8:])
    assert np.array_equal(store.to_dask().compute(scheduler="sync"), X)


@pytest.mark.filterwarnings("error")
def test_xarray_opens_it(store):
    dataset = xr.open_zarr(store.path, consolidated=False, chunks=None)
    assert dataset["features"].dims == ("row", "feature")
    assert np.array_equal(dataset["features"], X)


def test_it_travels_without_its_lists(store):
    size = len(pickle.dumps(store))
    assert len(store.names) == 10
    assert len(pickle.dumps(store)) == size
    assert pickle.loads(pickle.dumps(store)) == store


def test_the_fingerprint_follows_the_content(store, tmp_path):
    def fingerprint(x, labels):
        return write_features(tmp_path / "b", x, labels, store.classes, chunk_rows=4).fingerprint

    assert fingerprint(X, LABELS) == store.fingerprint
    assert fingerprint(-X, LABELS) != store.fingerprint
    assert fingerprint(X, LABELS[::-1]) != store.fingerprint


def test_lost_and_damaged_chunks_are_never_taken_for_data(store):
    chunk_file(store.path, 0).unlink()
    content = bytearray(chunk_file(store.path, 1).read_bytes())
    content[5] ^= 1
    chunk_file(store.path, 1).write_bytes(content)
    (store.path / "label" / "c" / "0").unlink()
    with pytest.raises(InputError, match="features/c/0/0 is missing"):
        store.read_chunk(0)
    with pytest.raises(InputError, match="features/c/1/0 is damaged"):
        store.read_chunk(1)
    with pytest.raises(InputError, match="label/c/0 is missing"):
        _ = store.labels


@pytest.mark.parametrize("made_by", ["0.1.0", "this version"])
def test_a_partial_copy_is_refused_as_damaged(tmp_path, made_by):
    copy = shutil.copytree(FIXTURE, tmp_path / "copy")
    if made_by == "this version":
        copy = copy_rows(FeatureStore.open(copy), np.arange(3), copy).path
    parts = [path for path in copy.rglob("*") if "progress" not in path.parts]
    arrays = [path for path in parts if path.relative_to(copy).parts[0] != "encoder"]
    assert copy / "group" in arrays
    for lost in [*arrays, copy / "encoder", copy / "encoder/zarr.json", copy / "encoder/words"]:
        lost.rename(tmp_path / "aside")
        with pytest.raises(InputError, match="damaged"):
            extract_features(copy, tmp_path / "unused")
        (tmp_path / "aside").rename(lost)


def test_a_copy_that_mixes_two_stores_is_refused(store, tmp_path):
    other = write_features(tmp_path / "b", -X, LABELS, store.classes, chunk_rows=4)
    shutil.copyfile(chunk_file(other.path, 1), chunk_file(store.path, 1))
    with pytest.raises(InputError, match="from another store"):
        FeatureStore.open(store.path)


def test_some_rows_replace_a_store_and_leave_the_users_files(store, tmp_path):
    copy_rows(store, np.arange(9), tmp_path / "part")
    (tmp_path / "part" / "notes.txt").write_text("mine")
    part = copy_rows(store, np.array([7, 2]), tmp_path / "part")
    assert (part.names.tolist(), part.labels.tolist()) == (["7", "2"], [0, 1])
    assert np.array_equal(part.read_chunk(0), X[[7, 2]])
    assert (part.path / "notes.txt").read_text() == "mine"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.zarr", "part"]


@pytest.fixture(params=[4, 2, 1])
def packed(tmp_path, request):
    options = {"blocks": {"a": slice(0, 2), "b": slice(2, 6)}, "chunk_rows": 4}
    return write_features(tmp_path / "packed", X, LABELS, "ab", bits=request.param, **options)


@pytest.mark.filterwarnings("error")
def test_packed_rows_read_as_numbers(packed):
    wanted = packed.packing.unpack(packed.packing.pack(X))
    assert np.array_equal(packed.to_dask().compute(scheduler="sync"), wanted)
    assert np.array_equal(packed.read_rows(np.array([9, 0])), wanted[[9, 0]])
    assert np.array_equal(
        xr.open_zarr(packed.path, consolidated=False, chunks=None).features, wanted
    )
    assert pickle.loads(pickle.dumps(packed)).packing == packed.packing


@pytest.mark.parametrize("rows", [[], range(10), [9, 3, 4, 5, 0, 1, 1, 2, 8], range(9, -1, -1)])
def test_any_packed_rows_are_read_as_stored(packed, rows):
    rows, wanted = np.array(rows, int), packed.packing.pack(X)
    assert np.array_equal(packed.read_packed(rows), wanted[rows])
    packed.read_packed(rows, out := np.zeros_like(wanted))
    assert np.array_equal(out[: len(rows)], wanted[rows])


def test_a_damaged_packed_row_is_refused_and_no_other_is_read(packed):
    content = bytearray((file := chunk_file(packed.path, 1)).read_bytes())
    content[packed.packing.row_bytes] ^= 1
    file.write_bytes(content[: -packed.packing.row_bytes])
    assert packed.packing.sound(packed.read_packed(np.array([4, 6]))).all()
    for row in 5, 7:
        with pytest.raises(InputError, match="features/c/1/0 is damaged"):
            packed.read_packed(np.array([0, row]))


def test_packed_chunks_are_told_apart_by_their_checksums(packed):
    shutil.copyfile(chunk_file(packed.path, 0), chunk_file(packed.path, 1))
    with pytest.raises(InputError, match="from another store"):
        FeatureStore.open(packed.path)


def test_packed_rows_are_copied_as_they_are(packed, tmp_path):
    part = copy_rows(packed, rows := np.array([7, 2]), tmp_path / "part")
    assert np.array_equal(part.read_packed(np.arange(2)), packed.read_packed(rows))


@pytest.mark.parametrize("nocto", [False, True])
@pytest.mark.parametrize("bits", [16, 4])
def test_another_host_reads_a_store_as_it_now_is(tmp_path, nocto, bits):
    host, path = Host(tmp_path, 0.3 if nocto else 600, nocto), tmp_path / "a"
    with host, pytest.raises(InputError, match="does not exist"):
        FeatureStore.open(path)
    first = write_features(path, X, LABELS, "ab", chunk_rows=4, bits=bits)
    rows = first.read_rows(every := np.arange(10))
    with host:
        assert np.array_equal(first.read_rows(every), rows)
    other = write_features(tmp_path / "b", X[::-1], LABELS[::-1], "ab", chunk_rows=4, bits=bits)
    second = pickle.loads(pickle.dumps(publish_store(other.path, path, keep_earlier=True)))
    with host:
        assert np.array_equal(second.read_rows(every), rows[::-1])
        assert np.array_equal(second.labels, LABELS[::-1])
    with pytest.raises(InputError, match="changed or deleted while in use"):
        first.read_chunk(0)


def test_a_chunk_that_a_worker_replaced_is_waited_for(store, tmp_path):
    host, file = Host(tmp_path, 600), chunk_file(store.path, 0)
    with host:
        earlier = stated_checksum(file)
    checksum = store.layout.write(file, store.read_stored(1))
    with host:
        assert stated_checksum(file) == earlier
        await_chunks(store.path, {0: checksum})
        assert stated_checksum(file) == checksum


def test_an_unfinished_store_is_refused(tmp_path):
    with pytest.raises(ValueError, match="could not convert"):
        write_features(tmp_path / "a", np.array([["x"]]), np.zeros(1), ["a"])
    with pytest.raises(InputError, match="is unfinished"):
        FeatureStore.open(tmp_path / "a")
