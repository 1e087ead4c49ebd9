from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import xarray as xr

from dkt.io.annotations.box_set import BoxSet
from dkt.io.pictures import Picture
from dkt.store.detections import read_detections, read_thresholds, write_detections

PICTURES = (
    Picture("/data/é.jpg", None, "é.jpg"),
    Picture("/data/clip.mp4", 0, "clip.mp4", SimpleNamespace(seconds=0.0)),
    Picture("/data/clip.mp4", 5, "clip.mp4", SimpleNamespace(seconds=0.2)),
)
BOXES = pd.DataFrame(
    [(0, "car", 1.5, 2, 30, 40, -0.25, False), (2, "bus", 0, 0, 8, 9, np.nan, True)],
    columns=["picture", "label", "x1", "y1", "x2", "y2", "score", "ignore"],
)
FOUND = BoxSet(PICTURES, BOXES, ("bus", "car", "van"))


def write(path):
    write_detections(FOUND, path, thresholds={"car": -0.5}, settings={"scan": {"fast": True}})


def check(path):
    found = read_detections(path)
    assert (found.pictures, found.declared) == (PICTURES, FOUND.declared)
    pd.testing.assert_frame_equal(found.boxes, FOUND.boxes)
    assert read_thresholds(path) == {"car": -0.5}
    dataset = xr.open_zarr(path, consolidated=False)
    np.testing.assert_array_equal(dataset["seconds"], [np.nan, 0, 0.2])
    assert dataset.attrs["settings"] == {"scan": {"fast": True}}


def test_a_store_gives_back_what_was_written(tmp_path):
    write(tmp_path / "found")
    check(tmp_path / "found")


def test_version_1_stays_readable():
    check(Path(__file__).parents[1] / "fixtures" / "detections-v1.zarr")


def test_pictures_without_any_box_are_kept(tmp_path):
    write_detections(BoxSet(PICTURES, BOXES[:0]), tmp_path / "none", thresholds={}, settings={})
    found = read_detections(tmp_path / "none")
    assert (found.pictures, len(found.boxes)) == (PICTURES, 0)
