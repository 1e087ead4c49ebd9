"""Running an extraction again, after something has changed or gone wrong."""

import errno
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from dkt.classify.encoders import codebook, writing
from dkt.classify.encoders.extract import Extraction, extract_features
from dkt.classify.encoders.sets import read_set
from dkt.core.errors import InputError
from dkt.io import paths
from dkt.io.output import cache_folder
from dkt.runtime.workers import Resources
from dkt.store.features import FeatureStore, chunk_file
from tests.io.photos import make_classes, save, stripes

FIXTURE = Path(__file__).parents[2] / "fixtures" / "features-v1.zarr"


@pytest.fixture(autouse=True)
def small(monkeypatch):
    """Make chunks of 4 images, and codebooks that are quick to fit."""
    monkeypatch.setattr(writing, "CHUNK_ROWS", 4)
    monkeypatch.setattr(writing.Writer, "chunk_rows", 4)
    for name, size in {"WORDS": 8, "GAUSSIANS": 8}.items():
        monkeypatch.setattr(codebook, name, size)


@pytest.fixture
def photos(tmp_path):
    return make_classes(tmp_path / "photos", 3)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def reads(monkeypatch):
    """List the images that are encoded. The read whose number is `fatal` is interrupted."""

    class Reads(list):
        fatal = None

    done, read_image = Reads(), writing.read_image

    def counted(ref, **options):
        if len(done) == done.fatal:
            done.fatal = None
            raise KeyboardInterrupt
        done.append(Path(ref).name)
        return read_image(ref, **options)

    monkeypatch.setattr(writing, "read_image", counted)
    return done


def extract(source, out, **options):
    return extract_features(source, out, **{"codebook": FIXTURE} | options)


def afresh(source, out, **options):
    shutil.rmtree(cache_folder() / "stores")
    return extract(source, out, **options)


def to_do(source, out, **options):
    plans = Extraction(source, out, **{"codebook": FIXTURE} | options).plan(Resources(1, 1, 2**32))
    return {plan.name: plan.count for plan in plans}


def contents(store):
    files = (file for file in store.path.rglob("*") if "progress" not in file.parts)
    return {file.relative_to(store.path): file.read_bytes() for file in files if file.is_file()}


@pytest.mark.parametrize("bits", [16, 4])
def test_a_store_grows_into_what_a_fresh_extraction_gives(photos, out, tmp_path, reads, bits):
    extract(photos, out, bits=bits)
    save(photos / "level" / "new.png", stripes(1, 7))
    save(photos / "upright" / "1.png", stripes(0, 8))
    (photos / "diagonal" / "0.png").unlink()
    reads.clear()
    assert to_do(photos, out) == {"features": 2}
    grown = extract(photos, out)
    assert sorted(reads) == ["1.png", "new.png"]
    assert contents(grown) == contents(afresh(photos, tmp_path / "fresh", bits=bits))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["fresh", "out", "photos"]


@pytest.mark.parametrize("place", ["out", "borrower"])
@pytest.mark.parametrize(("old", "new", "encoded"), [(16, 4, 0), (2, 2, 0), (4, 2, 9), (4, 16, 9)])
def test_no_row_is_rounded_twice(photos, out, tmp_path, reads, place, old, new, encoded):
    extract(photos, out, bits=old)
    reads.clear()
    assert to_do(photos, tmp_path / place, bits=new) == {"features": encoded}
    store = extract(photos, tmp_path / place, bits=new)
    assert (store.bits, len(reads)) == (new, encoded)
    assert contents(store) == contents(afresh(photos, tmp_path / "fresh", bits=new))


def test_bits_are_those_of_the_earlier_store_or_the_codebook_or_the_kind(photos, out, reads):
    store = extract(photos, out, codebook=None, bits=16)
    assert (extract(photos, out, codebook=None), len(reads)) == (store, 9)
    assert extract(photos, out, codebook=None, kind="llc").bits == 4
    assert extract(photos, out.with_name("test"), codebook=out).bits == 4
    assert extract(photos, out, codebook=None, kind="bow").bits == 16


@pytest.mark.parametrize(("bits", "encoded"), [(None, 5), (16, 5), (4, 9)])
def test_an_unfinished_store_resumes_only_in_its_own_bits(photos, out, reads, bits, encoded):
    reads.fatal = 6
    with pytest.raises(KeyboardInterrupt):
        extract(photos, out, bits=16)
    store = extract(photos, out, bits=bits)
    assert len(reads) == 6 + encoded
    assert contents(store) == contents(afresh(photos, out.with_name("fresh"), bits=bits))


def test_a_store_is_packed_with_no_extraction_and_never_widened(photos, out, reads):
    whole, small = extract(photos, out), out.with_name("small")
    assert to_do(out, small, bits=4) == {"copy": 9}
    store = extract(out, small, bits=4)
    assert (len(reads), to_do(out, small, bits=4)) == (9, {"copy": 0})
    assert store.fingerprint == afresh(photos, out.with_name("fresh"), bits=4).fingerprint
    assert np.array_equal(store.signatures, whole.signatures)
    assert extract(small, out.with_name("unused"), codebook=out) == store
    for source, bits, message in (
        (small, 16, "cannot be had"),
        (small, 1, "rounded twice"),
        (out, 4, "holds the input"),
        (out, 8, "not 8"),
    ):
        with pytest.raises(InputError, match=message):
            extract(source, out, bits=bits)


def test_a_store_grows_under_its_own_codebook(photos, out, reads):
    first = extract(photos, out, codebook=None)
    save(photos / "level" / "new.png")
    reads.clear()
    assert extract(photos, out, codebook=out).encoder_fingerprint == first.encoder_fingerprint
    assert reads == ["new.png"]


def test_a_small_set_keeps_its_codebook_until_it_outgrows_or_loses_its_images(photos, out, reads):
    def codebook_now():
        reads.clear()
        return extract(photos, out, codebook=None, kind="bow").encoder_fingerprint

    first = codebook_now()
    save(photos / "new class" / "new.png")
    assert to_do(photos, out, codebook=None, kind="bow") == {"features": 1}
    assert (codebook_now(), reads) == (first, ["new.png"])
    (photos / "level" / "0.png").unlink()
    assert (second := codebook_now()) != first
    for number in range(28):
        save(photos / "level" / f"more{number}.png", stripes(1, number))
    assert codebook_now() != second


def test_stores_of_one_pile_lend_each_other_rows(photos, out, tmp_path, reads):
    (tmp_path / "link").symlink_to(photos)
    (tmp_path / "a.csv").write_text("path,label\nlink/level/0.png,cat\nlink/upright/1.png,dog\n")
    extract(tmp_path / "a.csv", tmp_path / "labelled")
    extract(photos / "diagonal", tmp_path / "some")
    save(photos / "upright" / "1.png", stripes(0, 8))
    reads.clear()
    assert to_do(photos, out) == {"features": 5}
    store = extract(photos, out)
    assert len(reads) == 5
    assert contents(store) == contents(afresh(photos, tmp_path / "fresh"))
    assert all(link.is_symlink() for link in (cache_folder() / "stores").iterdir())


@pytest.mark.parametrize("fate", ["deleted", "damaged", "out of the workers' reach"])
def test_rows_that_cannot_be_borrowed_are_made(photos, out, tmp_path, reads, monkeypatch, fate):
    wanted = contents(lender := extract(photos, tmp_path / "lender"))
    file = chunk_file(lender.path, 0)
    if fate == "deleted":
        shutil.rmtree(lender.path)
    elif fate == "damaged":
        file.write_bytes(b"flaw" + file.read_bytes()[4:])
    else:
        write = writing._write_images
        monkeypatch.setattr(writing, "_write_images", lambda *a: file.unlink(True) or write(*a))
    reads.clear()
    assert contents(extract(photos, out)) == wanted
    assert len(reads) == (9 if fate == "deleted" else 4)


def test_another_seed_other_labels_and_another_folder_encode_nothing(photos, out, tmp_path, reads):
    extract(photos, out)
    photos = photos.rename(tmp_path / "moved")
    names = [file.relative_to(photos).as_posix() for file in photos.rglob("*.png")]
    lines = ["path,label", *(f"{name},{'ab'[i % 2]}" for i, name in enumerate(names))]
    (photos / "labels.csv").write_text("\n".join(lines))
    reads.clear()
    extract(photos, out, seed=1)
    store = extract(photos / "labels.csv", out, seed=1)
    assert (store.classes, reads) == (("a", "b"), [])
    assert contents(store) == contents(afresh(photos / "labels.csv", tmp_path / "fresh", seed=1))


def test_a_store_keeps_what_a_table_says_of_its_rows(photos, out):
    found = read_set(photos)
    times = np.where(np.arange(9) % 2, np.nan, 1.7e9 + np.arange(9))
    known = {"events": found.rows.names, "cameras": np.full(9, "", object), "times": times}
    first = extract(found, out)
    store = extract(replace(found, rows=replace(found.rows, **known)), out)
    assert first.fingerprint != store.fingerprint
    rows = store.rows.take(np.argsort(store.names))
    for name, values in known.items():
        np.testing.assert_array_equal(getattr(rows, name), values)
    assert extract(found, out).rows.events is None


def test_the_label_column_reaches_the_reader(photos, out):
    (photos / "a.csv").write_text("path,site,animal\nlevel/0.png,x,cat\nlevel/1.png,y,dog\n")
    assert extract(photos / "a.csv", out, label_column="animal").classes == ("cat", "dog")
    assert read_set(out, label_column="none").classes == ("cat", "dog")
    with pytest.raises(InputError, match="has its own labels"):
        read_set(out, label_column="site")


def test_an_unchanged_rerun_touches_nothing(photos, out):
    def stamps():
        return {file: paths.stamp(file) for file in out.rglob("*") if file.is_file()}

    store, before = extract(photos, out, codebook=None), stamps()
    assert to_do(photos, out, codebook=None) == {"features": 0}
    assert extract(photos, out, codebook=None) == store
    assert stamps() == before


def test_an_interrupted_rerun_leaves_the_finished_store_and_then_resumes(photos, out, reads):
    store = extract(photos, out)
    before = contents(store)
    reads.clear()
    reads.fatal = 6
    with pytest.raises(KeyboardInterrupt):
        extract(photos, out, codebook=None, kind="bow")
    assert contents(FeatureStore.open(out)) == before
    assert to_do(photos, out, codebook=None, kind="bow") == {"features": 5}
    assert list(extract(photos, out, codebook=None, kind="bow").blocks) == ["bow"]
    assert len(reads) == 6 + 5


def test_chunks_of_another_kind_do_not_count_as_done(photos, out):
    extract(photos, out, codebook=None, kind="llc")
    assert to_do(photos, out, codebook=None, kind="bow-spm") == {"features": 9}
    assert to_do(photos, out, codebook=None, kind="bow") == {"codebook": 9, "features": 9}


def test_features_do_not_outlive_the_code_but_stay_usable(photos, out, reads, monkeypatch):
    store = extract(photos, out, codebook=None)
    for module in "dkt.runtime.stage", "dkt.classify.encoders.writing":
        monkeypatch.setattr(f"{module}.code_version", lambda: "a corrected kernel")
    assert extract(out, out.with_name("unused"), codebook=out) == store
    assert to_do(photos, out, codebook=None) == {"codebook": 9, "features": 9}
    extract(photos, out, codebook=None)
    assert len(reads) == 2 * 9


@pytest.mark.parametrize("given", [FIXTURE, None])
def test_a_passing_read_error_is_tried_again(photos, out, tmp_path, monkeypatch, given):
    open_binary = paths.open_binary

    def unreliable(ref):
        if str(ref).endswith("level/1.png"):
            raise PermissionError(errno.EACCES, "Permission denied")
        return open_binary(ref)

    with monkeypatch.context() as patch:
        patch.setattr(paths, "open_binary", unreliable)
        first = extract(photos, out, codebook=given)
        assert first.names[~first.good].tolist() == ["level/1.png"]
        assert to_do(photos, out, codebook=given) == {"features": 0}
    mended = extract(photos, out, codebook=given)
    assert contents(mended) == contents(afresh(photos, tmp_path / "fresh", codebook=given))


def test_every_run_ends_by_counting_what_is_left_out(photos, out, reads, caplog):
    (photos / "level" / "1.png").write_bytes(b"no image")
    for run in "first", "again", "grown", "again", "from the store":
        if run == "grown":
            save(photos / "level" / "new.png")
        caplog.clear()
        extract(out if run == "from the store" else photos, out)
        assert caplog.messages[-1] == f"Left out 1 picture (unreadable): {photos}/level/1.png."
    assert len(reads) == 10


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_store_of_another_set_is_set_aside_unless_overwritten(photos, out, tmp_path, overwrite):
    before = contents(extract(photos, out))
    (out / "notes.txt").write_text("mine")
    (out / "encoder" / "about.txt").write_text("mine too")
    save(tmp_path / "inbox" / "today.png")
    assert extract(tmp_path / "inbox", out, overwrite=overwrite).names.tolist() == ["today.png"]
    assert (out / "notes.txt").read_text() == "mine"
    assert (out / "encoder" / "about.txt").exists()
    assert not chunk_file(out, 1).exists()
    aside = [contents(FeatureStore.open(path)) for path in tmp_path.glob("out.work/replaced/*/*")]
    assert [before.items() <= each.items() for each in aside] == ([] if overwrite else [True])


def test_what_dkt_did_not_write_is_never_replaced(photos, tmp_path):
    with pytest.raises(InputError, match="is or holds the input"):
        extract(photos, tmp_path, overwrite=True)
    with pytest.raises(InputError, match="dkt did not write it"):
        extract(photos / "level", photos / "upright", overwrite=True)


@pytest.mark.parametrize("lost", ["features/c/1", "label", "digest/c/0", "encoder/words"])
def test_a_rerun_mends_a_partial_copy(photos, out, reads, lost):
    before = contents(extract(photos, out))
    shutil.move(out / lost, out.with_name("lost"))
    reads.clear()
    assert contents(extract(photos, out)) == before
    assert len(reads) == (4 if lost.startswith("features") else 0)


def test_a_test_set_is_checked_and_planned_before_its_codebook_exists(photos, out, tmp_path):
    train = Extraction(photos, out, kind="bow")
    test = Extraction(photos / "level", tmp_path / "test", codebook=train)
    assert test.blocks == train.blocks == {"bow": slice(0, 8)}
    assert to_do(photos / "level", tmp_path / "test", codebook=train) == {"features": 3}
    with pytest.raises(InputError, match="was made from images"):
        Extraction(np.ones((2, 8)), tmp_path / "test", codebook=train)
    assert list(tmp_path.iterdir()) == [photos]
    assert train.run().encoder_fingerprint == test.run().encoder_fingerprint
    assert to_do(photos / "level", tmp_path / "test", codebook=train) == {"features": 0}


def test_encoders_and_trained_weights_need_no_cluster_library():
    script = f"""
import pkgutil, sys
import dkt.classify.svm.columns
from dkt.classify.encoders.base import ENCODERS, load_encoder
list(map(pkgutil.resolve_name, ENCODERS.values()))
load_encoder({str(FIXTURE)!r})
assert not {{"dask", "distributed", "sklearn", "matplotlib"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
