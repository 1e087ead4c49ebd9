import av
import numpy as np
import pandas as pd
import pytest
from PIL import ExifTags, Image

from dkt.core.errors import InputError
from dkt.detect.predict import predict_boxes
from tests.detect.signs import find_plates, signs_in, write_clip
from tests.web import serve


def counted(model, inputs, **options):
    file = inputs.with_name("counts.csv")
    predict_boxes(model, inputs, inputs.with_name("found"), counts=file, **options)
    return pd.read_csv(file, dtype=str, keep_default_na=False)


def test_every_picture_has_a_row_and_only_one_that_was_seen_is_empty(tmp_path):
    signs_in(pool := tmp_path / "pool", 1, 0)
    Image.new("RGB", (64, 48)).save(pool / "night.jpg")
    for name in "broken.jpg", "broken.mp4":
        (pool / name).write_text("nothing")
    for _ in range(2):  # the second time from finished work
        table = counted(find_plates, pool, classes="sign")
        assert table[["image", "status", "sign"]].to_numpy().tolist() == [
            ["000.png", "found", "1"],
            ["broken.jpg", "unreadable", ""],
            ["night.jpg", "empty", "0"],
            ["broken.mp4", "unreadable", ""],
        ]
    table = counted(find_plates, pool, classes="sign", threshold=0.05)
    assert table["sign"].tolist() == ["2", "", "1", ""]


def test_pictures_that_the_model_did_not_see_have_no_count(tmp_path):
    signs = signs_in(pool := tmp_path / "pool", 3, 0)
    assert counted(signs.take([1]), pool)["status"].tolist() == ["not seen", "found", "not seen"]
    table = counted(find_plates, pool, classes="sign", mentor_images=2)
    assert sorted(table["sign"]) == ["", "1", "1"]


@pytest.mark.parametrize(
    ("tags", "time", "hours"),
    [
        ({"DateTimeOriginal": "2023:06:01 22:15:07"}, "2023-06-01 22:15:07", ""),
        (
            {"DateTimeOriginal": "2023:06:01 00:00:00", "OffsetTimeOriginal": "-03:30"},
            "2023-06-01 00:00:00",
            "-3.5",
        ),
        ({"DateTimeOriginal": "0000:00:00 00:00:00"}, "", ""),
        ({"DateTime": "2024:01:01 09:00:00", "Software": "An editor"}, "", ""),
    ],
)
def test_a_photos_time_is_when_it_was_taken(tmp_path, tags, time, hours):
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif).update({ExifTags.Base[key]: tags[key] for key in tags})
    Image.new("RGB", (64, 48)).save(photo := tmp_path / "a.jpg", exif=exif)
    row = counted(find_plates, photo).iloc[0]
    assert row[["frame", "seconds", "time", "utc_offset"]].tolist() == ["", "", time, hours]


def test_a_frames_time_runs_from_the_start_that_its_clip_states(tmp_path):
    plain, dated = write_clip(tmp_path / "plain.mp4", 12), tmp_path / "dated.mp4"
    with av.open(str(plain)) as source, av.open(str(dated), "w") as clip:
        clip.metadata["creation_time"] = "2023-12-31T23:59:59Z"
        stream = clip.add_stream_from_template(source.streams.video[0])
        for packet in (packet for packet in source.demux() if packet.size):
            packet.stream = stream
            clip.mux(packet)
    columns, frames = ["frame", "seconds", "time", "utc_offset"], slice(1, None, 10)
    assert counted(find_plates, dated, frames=frames)[columns].to_numpy().tolist() == [
        ["1", "0.1", "2023-12-31 23:59:59.100", "0.0"],
        ["11", "1.1", "2024-01-01 00:00:00.100", "0.0"],
    ]
    assert counted(find_plates, plain, frames=frames)["time"].tolist() == ["", ""]


def awkward(frame):
    labels = ["Time", "Time count", "Time count", "=1+1", "path"]
    return np.tile([0, 0, 9, 9], (5, 1)), [0.9] * 5, labels


def test_awkward_names_keep_their_own_column_and_stay_text(tmp_path):
    Image.new("RGB", (64, 48)).save(photo := tmp_path / "=a.jpg")
    row = counted(awkward, photo).iloc[0]
    assert row["status":].to_dict() == {
        "status": "found",
        "'=1+1": "1",
        "Time count count": "1",
        "Time count": "2",
        "path count": "1",
        "path": str(photo),
    }
    assert row["image"] == "'=a.jpg"


@pytest.mark.parametrize(
    ("name", "message"),
    [("a.csv", "--counts and --out"), ("a.xlsx", "ends in .csv"), ("mine.csv", "did not write")],
)
def test_the_table_takes_the_place_of_nothing(tmp_path, name, message):
    signs_in(pool := tmp_path / "pool", 1, 0)
    (tmp_path / "mine.csv").write_text("notes")
    with pytest.raises(InputError, match=message):
        predict_boxes(find_plates, pool, tmp_path / "a.csv", counts=tmp_path / name)


def test_a_url_that_failed_has_a_row_and_is_not_asked_for_again(tmp_path):
    with serve() as site:
        (urls := tmp_path / "urls.csv").write_text(f"{site.url}/photo/1\n{site.url}/missing\n")
        table = counted(find_plates, urls, classes="sign")
    assert table.iloc[1][["image", "time", "status"]].tolist() == ["missing", "", "unreadable"]
    assert len(site.requests) == 2
