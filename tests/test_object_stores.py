"""Both jobs on pictures in a bucket give what they give on a disk, and store no credential."""

import base64
import gzip
import io
import json
import logging
import os
import re
import tarfile
import zipfile
from contextlib import suppress
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
import pytest
import zarr
from typer.testing import CliRunner

import dkt
from dkt.cli.app import app
from dkt.core.boxes import CORNERS
from dkt.core.errors import collecting_left_out
from dkt.io import objects
from dkt.io.images import image_size, read_image
from dkt.io.paths import list_files, open_binary, read_bytes, stamp, stamps
from dkt.io.pictures import are_other_files, decode, list_pictures
from dkt.report.answers import thumbnails
from dkt.runtime import connect
from dkt.runtime.cluster_file import read_cluster_file
from dkt.store.detections import without_replaced
from tests.buckets import KEY, SECRET
from tests.detect.signs import find_plates, signs_in, write_clip
from tests.photos import scene
from tests.review.piles import Tab

MENTOR = "tests.detect.signs:find_plates"
CODEBOOK = Path(__file__).parent / "fixtures/features-v2.zarr"


@pytest.fixture(autouse=True)
def work(tmp_path, monkeypatch, caplog):
    """The current folder. Nothing that a test leaves in it, or logs, may hold a credential."""
    (folder := tmp_path / "work").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("DKT_CACHE", str(folder / "cache"))
    monkeypatch.setattr(logging.getLogger("dkt"), "propagate", True)
    caplog.set_level(logging.INFO)
    yield folder
    assert not [path for path in tmp_path.rglob("*") if path.name in ("s3:", "gs:")]
    logged = " ".join(record.getMessage() for record in caplog.get_records("call"))
    assert not [name for name, data in [("log", logged.encode()), *contents(folder)] if leaks(data)]


def leaks(data):
    return any(
        word.encode(code) in data for word in (KEY, SECRET) for code in ("ascii", "utf-32le")
    )


def contents(folder):
    """Yield each file as it is, and whatever is compressed in it."""
    for file in filter(Path.is_file, folder.rglob("*")):
        yield file, (data := file.read_bytes())
        if zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as archive:
                yield from ((file, archive.read(name)) for name in archive.namelist())
        elif file.name == "zarr.json" and json.loads(data)["node_type"] == "array":
            yield file, repr(zarr.open_array(file.parent, mode="r")[...].tolist()).encode()
        elif file.suffix == ".html":
            for packed in re.findall(rb"H4sI[\w+/=]+", data):
                with suppress(ValueError, OSError, EOFError):
                    yield file, gzip.decompress(base64.b64decode(packed))


@pytest.fixture(params=["s3", "gs"])
def bucket(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def photos(tmp_path):
    for number in range(12):
        file = tmp_path / "photos" / ("cat", "dog")[number % 2] / f"{number} é+[a]#&@2x.png"
        file.parent.mkdir(parents=True, exist_ok=True)
        scene(number, (64, 48)).save(file)
    return tmp_path / "photos"


@pytest.fixture
def fetched(monkeypatch):
    """The address and the bytes of each read in this process."""
    reads, read = [], objects.read_range

    def counted(address, *limits):
        reads.append((address, len(data := read(address, *limits))))
        return data

    monkeypatch.setattr(objects, "read_range", counted)
    return reads


def command(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).output


def labelled(found):
    pairs = zip(found.refs, found.rows.labels, strict=True)
    return sorted((found.classes[label], read_bytes(ref)) for ref, label in pairs)


def boxes(found):
    return [(p.name, p.frame, rows[CORNERS].to_numpy().tolist()) for p, rows in found.by_picture()]


def test_the_scan_finds_a_credential_in_a_store(tmp_path):
    zarr.create_array(tmp_path / "names", shape=1, dtype=str)[:] = [SECRET + "a" * 999]
    assert any(leaks(data) for _, data in contents(tmp_path))


def test_each_kind_of_set_reads_as_on_a_disk(bucket, photos):
    expected, url = labelled(local := dkt.read_set(photos)), bucket.upload(photos, "photos")
    rows = pd.DataFrame({"path": local.rows.names})
    rows["label"] = rows["path"].str[:3]
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        archive.add(photos, "photos")
    files = {
        "photos/.DS_Store": b"",
        "photos/notes.txt": b"none",
        "photos-2/cow/1.png": b"beside the folder",
        "photos.tar": packed.getvalue(),
        "tables/up.csv": rows.assign(path="../photos/" + rows["path"]).to_csv(index=False).encode(),
    }
    bucket.fs.pipe({f"{bucket.url}/{name}": data for name, data in files.items()})
    rows.assign(path=f"{url}/" + rows["path"]).to_csv("addresses.csv", index=False)
    table = f"{bucket.url}/tables/up.csv"
    for source in url, f"{url}/", f"{url}.tar", table, "addresses.csv":
        assert labelled(dkt.read_set(source)) == expected
    assert labelled(dkt.read_set(url, labels=table)) == expected
    with pytest.raises(dkt.InputError, match="typo does not exist"):
        dkt.read_set(f"{bucket.url}/typo")


@pytest.mark.parametrize("name", ["own.zarr", "own.npz"])
def test_features_made_elsewhere_are_read(s3, tmp_path, name, monkeypatch):
    arrays = {"features": np.eye(3), "labels": np.array([0, 1, 0])}
    zarr.save_group(tmp_path / "own/own.zarr", **arrays)
    np.savez(tmp_path / "own/own.npz", **arrays)
    url = f"{s3.upload(tmp_path / 'own', 'own')}/{name}"
    ((rows, values),) = dkt.read_set(url).slabs()
    assert np.array_equal(values, np.eye(3)[rows])
    monkeypatch.setitem(fsspec.config.conf, "s3", {"anon": True})
    with pytest.raises(dkt.ObjectStoreError, match="access was refused"):
        dkt.read_set(url)


def test_folders_that_a_console_made_are_no_files(s3, photos):
    url = s3.upload(photos, "photos")
    for key in "photos/", "photos/cat/":
        s3.fs.call_s3("put_object", Bucket=s3.url[5:], Key=key)
    assert len(list(list_files(url))) == len(dkt.read_set(url).rows) == 12
    with pytest.raises(dkt.ObjectStoreError, match="NoSuchBucket"):
        read_image("s3://no-such-bucket/1.png")


def test_leave_to_read_one_folder_is_enough(s3, photos, monkeypatch):
    url, arn = s3.upload(photos, "photos"), f"arn:aws:s3:::{s3.url[5:]}"
    allow = {"Effect": "Allow", "Principal": "*"}
    within = {"Condition": {"StringLike": {"s3:prefix": "photos/*"}}}
    rules = [
        allow | {"Action": "s3:GetObject", "Resource": f"{arn}/photos/*"},
        allow | {"Action": "s3:ListBucket", "Resource": arn} | within,
    ]
    policy = json.dumps({"Version": "2012-10-17", "Statement": rules})
    s3.fs.call_s3("put_bucket_policy", Bucket=s3.url[5:], Policy=policy)
    monkeypatch.setitem(fsspec.config.conf, "s3", {"anon": True})
    assert labelled(dkt.read_set(url)) == labelled(dkt.read_set(photos))
    with pytest.raises(dkt.ObjectStoreError, match="access was refused"):
        dkt.read_set(s3.url)


def test_stamps_agree_however_they_are_asked_for(bucket, monkeypatch):
    addresses = [f"{bucket.url}/a/{n}" for n in range(5)]
    bucket.fs.pipe({address: address.encode() for address in addresses[:4]})
    before = list(map(stamp, addresses))
    assert len(set(before)) == 5 and before[4] == () and stamps(addresses) == before
    bucket.fs.pipe(addresses[0], addresses[0].upper().encode())
    monkeypatch.setattr(objects, "_WORTH_A_LISTING", 5)
    monkeypatch.setattr(objects, "details", None)
    after = stamps(addresses)
    assert after[0] != before[0] and after[1:] == before[1:]


@pytest.mark.parametrize("size", [0, 64, 1000])
def test_an_object_reads_like_a_file(bucket, size, monkeypatch):
    monkeypatch.setattr(objects, "_FIRST_BLOCK", 64)
    twin = io.BytesIO((rng := np.random.default_rng(size)).bytes(size))
    bucket.fs.pipe(address := f"{bucket.url}/a", twin.getvalue())
    assert read_bytes(address) == twin.getvalue()
    with open_binary(address) as file:
        for place, count in [(0, 70), *rng.integers(0, size + 9, (5, 2)).tolist(), (size // 2, -1)]:
            assert (file.seek(place), file.read(count)) == (twin.seek(place), twin.read(count))
        assert file.seek(0, os.SEEK_END) == size


def test_a_header_costs_one_small_request(s3, photos, fetched):
    s3.fs.pipe(address := f"{s3.url}/1.png", min(photos.rglob("*.png")).read_bytes() + bytes(10**6))
    assert image_size(address) == (64, 48)
    assert fetched == [(address, 2**17)]


def test_features_are_the_same_and_only_changed_photos_are_read_again(s3, photos, fetched):
    url = s3.upload(photos, "photos")
    (photos / "cat/empty.png").touch()
    s3.fs.pipe(f"{url}/cat/empty.png", b"")
    local = dkt.extract_features(photos, "local", codebook=CODEBOOK)
    with collecting_left_out() as left_out:
        remote = dkt.extract_features(url, "remote", codebook=CODEBOOK)
    assert [entry.name for entry in left_out] == [f"{url}/cat/empty.png"]
    assert remote.fingerprint == local.fingerprint
    changed, other = (f"{url}/{name}" for name in remote.names[remote.good][:2])
    s3.fs.pipe(changed, read_bytes(other))
    fetched.clear()
    assert dkt.extract_features(url, "remote", codebook=CODEBOOK).fingerprint != local.fingerprint
    assert {address for address, _ in fetched} == {changed}
    assert thumbnails([changed, f"{url}/gone.png"]).keys() == {changed}


@pytest.mark.parametrize("fault", ["outage", "refusal"])
def test_a_fault_midway_stops_the_run_and_the_rerun_resumes(
    s3, minio, tmp_path, fault, fetched, monkeypatch
):
    signs_in(tmp_path / "pool", 10, 0)
    monkeypatch.setattr("dkt.detect.units._PHOTOS_A_BATCH", 2)
    url, reads, read = s3.upload(tmp_path / "pool", "pool"), [], objects.read_range

    def failing(address, *limits):
        reads.append(address)
        if len(set(reads)) == 9 and fault == "outage":
            with minio.outage():
                return read(address, *limits)
        if len(set(reads)) == 9:
            monkeypatch.setitem(fsspec.config.conf, "s3", {"key": KEY, "secret": SECRET + "0"})
        return read(address, *limits)

    monkeypatch.setattr(objects, "read_range", failing)
    with pytest.raises(dkt.ObjectStoreError, match="finished work is kept") as stopped:
        dkt.predict_boxes(find_plates, url, "found", classes="sign")
    assert not leaks(str(stopped.value).encode())
    monkeypatch.delitem(fsspec.config.conf, "s3", raising=False)
    monkeypatch.setattr(objects, "read_range", read)
    fetched.clear()
    with collecting_left_out() as left_out:
        dkt.predict_boxes(find_plates, url, "found", classes="sign")
    assert not left_out and len(dict(fetched)) < 10
    assert len(dkt.read_boxes("found").pictures) == 10


@pytest.mark.parametrize("suffix", ["mp4", "h264"])
def test_a_clip_gives_the_same_frames_or_stops(s3, tmp_path, suffix, monkeypatch):
    clip = write_clip(tmp_path / f"clip.{suffix}", 20)
    s3.fs.put_file(clip, address := f"{s3.url}/{clip.name}")
    monkeypatch.setattr(objects, "_FIRST_BLOCK", 4096)
    monkeypatch.setattr(objects, "_LARGEST_BLOCK", 8192)
    ours, theirs = list_pictures(address, slice(9, None, 5)), list_pictures(clip, slice(9, None, 5))
    assert np.array_equal(*([rgb for _, rgb, _ in decode(each)] for each in (ours, theirs)))
    read, reads = objects.read_range, []

    def failing(*arguments):
        reads.append(arguments)
        if len(reads) > allowed:
            raise dkt.ObjectStoreError("down")
        return read(*arguments)

    monkeypatch.setattr(objects, "read_range", failing)
    allowed = 1000
    assert len(list(decode(ours))) == 3
    for allowed in {1, len(reads) // 2, len(reads) - 1}:  # noqa: B007
        reads.clear()
        with collecting_left_out() as left_out, pytest.raises(dkt.ObjectStoreError):
            list(decode(ours))
        assert not left_out


@pytest.mark.parametrize("format", ["coco", "voc", "yolo"])
def test_boxes_are_read_from_a_bucket(s3, tmp_path, format):
    truth = signs_in(tmp_path / "set" / "images", 3, 0)
    name = "labels.json" if format == "coco" else "export"
    dkt.write_boxes(truth, tmp_path / "set" / name, format)
    local = boxes(dkt.read_boxes(tmp_path / "set" / name))
    url = s3.upload(tmp_path / "set", "set")
    (tmp_path / "set").rename(tmp_path / "gone")
    found = dkt.read_boxes(f"{url}/{name}")
    assert boxes(found) == local and all(p.source.startswith(url) for p in found.pictures)


def test_namesakes_are_told_from_copies(s3, photos):
    copy, other = list_pictures(s3.upload(photos, "photos"))[:2]
    local = list_pictures(photos)[0]
    assert not are_other_files(copy, local) and are_other_files(other, local)


def test_workers_predict_and_replaced_photos_do_not_teach(s3, tmp_path, two_workers):
    signs_in(tmp_path / "pool", 3, 0)
    write_clip(tmp_path / "pool" / "clip.mp4", 4)
    url = s3.upload(tmp_path / "pool", "pool")
    there = "--scheduler", two_workers.scheduler_address, "--draw", "drawn"
    printed = command("detect", "predict", MENTOR, url, "--class", "sign", "--out", "found", *there)
    assert "7 boxes on 7 pictures" in printed and not leaks(printed.encode())
    dkt.predict_boxes(MENTOR, tmp_path / "pool", "local", classes="sign")
    found = dkt.read_boxes("found")
    assert boxes(found) == boxes(dkt.read_boxes("local"))
    s3.fs.pipe(next(p.source for p in found.pictures if p.frame is None), b"another photo")
    assert len(without_replaced(found).pictures) == 6


def test_reviewed_boxes_lead_back_to_the_bucket(s3, tmp_path):
    signs_in(tmp_path / "pool", 2, 0)
    write_clip(tmp_path / "pool" / "clip.mp4", 1)
    url = s3.upload(tmp_path / "pool", "pool")
    page = dkt.review_boxes(url, "labels.json", classes="sign")
    try:
        tab, box = Tab(page.url), {"id": "new", "label": "sign", "corners": [1, 2, 30, 40]}
        for number in range(3):
            tab.edit(tab("frame", number=number)["frame"], [box], status="reviewed")
    finally:
        page.close()
    found = dkt.read_boxes("labels.json")
    sources = {picture.source for picture in found.pictures}  # a frame is saved beside the file
    assert sources > {f"{url}/000.png", f"{url}/001.png"} and len(found.boxes) == 3


def test_labelled_photos_lead_back_to_the_bucket(s3, photos, monkeypatch):
    url = s3.upload(photos, "photos")
    dkt.extract_features(url, "features", codebook=CODEBOOK)
    dkt.suggest_labels("features", "suggested.csv", count=3)
    assert set(pd.read_csv("suggested.csv")["path"]) < set(list_files(url))
    page = dkt.review_labels("features", "labels.csv")
    try:
        tab = Tab(page.url)
        tab.answer(tab("batch")["cards"][:2], "cat")
        assert tab.get("pictures/small/0").ok
        monkeypatch.setitem(fsspec.config.conf, "s3", {"anon": True})
        assert "access was refused" in tab.get("pictures/small/1").text
        monkeypatch.delitem(fsspec.config.conf, "s3")
    finally:
        page.close()
    assert set(labelled(dkt.read_set("labels.csv"))) < {
        ("cat", d) for _, d in labelled(dkt.read_set(url))
    }


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("classify run {photos} --out {url}", "--out cannot be in an object store"),
        ("classify suggest {photos} --count 2 --out {login}.csv", "--out cannot be"),
        ("classify review {photos} --out {url}.csv", "--out cannot be"),
        ("classify predict {url} {photos} --out out", "model cannot be"),
        ("classify train {login} --out out", "holds credentials"),
        ("classify train {photos} --labels {login}.csv --out out", "holds credentials"),
        ("classify train login.csv --out out", "holds credentials"),
        ("detect predict {mentor} {photos} --out {url}", "--out cannot be"),
        ("detect predict {mentor} {photos} --out out --draw {url}", "--draw cannot be"),
        ("detect run {photos} --class a --mentor {login} --out out", "holds credentials"),
        ("demo --out {url}", "--out cannot be"),
    ],
)
def test_misplaced_addresses_are_refused_before_any_work(photos, words, message, monkeypatch, work):
    monkeypatch.setattr(connect, "_connect", lambda *_: pytest.fail("a cluster was started"))
    monkeypatch.chdir(photos)
    login = f"s3://{KEY}:{SECRET}@bucket/a"
    Path("login.csv").write_text(f"path,label\n{login}.png,cat\n")
    with pytest.raises(dkt.InputError, match=message) as refusal:
        command(*words.format(photos=photos, url="s3://b/a", login=login, mentor=MENTOR).split())
    assert not leaks(str(refusal.value).encode())


@pytest.mark.parametrize(
    "call",
    [
        lambda photos, out: dkt.run_classify_study(photos, out),
        lambda photos, out: dkt.train_classifier(photos, out),
        lambda photos, out: dkt.suggest_labels(photos, f"{out}.csv", count=2),
        lambda photos, out: dkt.review_labels(photos, f"{out}.csv"),
        lambda photos, out: dkt.review_boxes(photos, f"{out}.json", classes="a"),
        lambda photos, out: dkt.predict_boxes(MENTOR, photos, out),
        lambda photos, out: dkt.predict_boxes(MENTOR, photos, "out", draw=out),
        lambda photos, out: dkt.run_detect_study(photos, out, classes="a", mentors=MENTOR),
        lambda photos, out: dkt.write_boxes(signs_in(photos / "signs", 1, 0), out, "coco"),
        lambda photos, out: dkt.load(out),
    ],
)
def test_functions_refuse_an_address_for_what_lies_on_a_disk(photos, call):
    with pytest.raises(dkt.InputError, match="cannot be in an object store"):
        call(photos, "s3://bucket/out")


def test_job_scripts_hold_no_credential():
    files = sorted(Path(__file__).parents[1].glob("deploy/*.yaml"))
    jobs = [read_cluster_file(file).job("a", "tls://127.0.0.1:1", Path("/a")) for file in files]
    assert jobs and not any(leaks(job.job_script().encode()) for job in jobs)
