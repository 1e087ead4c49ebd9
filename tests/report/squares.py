"""Quick studies of coloured squares, with a stand-in for the trainers of every kind."""

import shutil
from dataclasses import dataclass, replace
from types import SimpleNamespace

import av
import cv2
import numpy as np
import pandas as pd
import pytest
import xarray as xr

from dkt.detect.model import Detections, Detector
from dkt.detect.options import DetectOptions
from dkt.detect.study import Study
from dkt.io.annotations.box_set import BoxSet
from dkt.io.pictures import list_pictures
from dkt.io.tables import write_table
from dkt.store.detections import read_detections, write_detections

COLOURS = ["red", "green"]
CURVE = [{"epoch": n, "loss": 3 / n, "held_out_ap": None if n % 2 else 20 * n} for n in range(1, 5)]


def film(path, count):
    """Write a clip at 10 frames a second, and return its labels: a square of each colour."""
    rng, rows = np.random.default_rng(count), []
    with av.open(str(path), "w") as clip:
        stream = clip.add_stream("libx264", rate=10, options={"g": "8", "crf": "4"})
        stream.height, stream.width = 120, 160
        for frame in range(count):
            rgb = cv2.resize(rng.integers(0, 90, (6, 8, 3), np.uint8), (160, 120))
            for channel, label in enumerate(COLOURS):
                x, y, side = 80 * channel + rng.integers(40), rng.integers(80), 16 + frame % 4 * 6
                rgb[y : y + side, x : x + side, channel] = 250
                rows.append((frame, label, x, y, x + side, y + side))
            clip.mux(stream.encode(av.VideoFrame.from_ndarray(rgb, "rgb24")))
        clip.mux(stream.encode(None))
    columns = ["picture", "label", "x1", "y1", "x2", "y2"]
    return BoxSet(list_pictures(path), pd.DataFrame(rows, columns=columns))


def find_squares(frame):
    bright = cv2.morphologyEx((frame > 170).astype(np.uint8), cv2.MORPH_OPEN, np.ones((5, 5)))
    boxes = [cv2.boundingRect(bright[..., n].copy()) for n in range(2)]
    boxes = np.array([[x, y, x + w, y + h] for x, y, w, h in boxes], np.float32)
    return boxes, 0.6 + (boxes[:, 2] - boxes[:, 0]) / 100, np.array(COLOURS)


@dataclass(frozen=True, repr=False)
class StandIn(Detector):
    """Puts its box beside any square whose side is under `least`."""

    least: int
    sort: str

    lowest_score = 0.0
    passes = []  # noqa: RUF012
    thresholds = property(lambda self: dict.fromkeys(self.models, 0.5))
    kind = property(lambda self: self.sort)
    min_size = 16
    fingerprint = property(lambda self: f"{self.models}{self.least}")

    @property
    def training(self):
        learnt = (
            {"curve": CURVE, "held_out": 4, "held_out_ap": 80.0} if self.sort == "neural" else {}
        )
        return {"boxes_given": 9, "boxes_used": 8} | learnt

    def of_class(self, *names):
        return replace(self, models=names)

    def from_height(self, height):
        return self

    @classmethod
    def _find(cls, several, picture, **options):
        cls.passes.append([name for each in several for name in each.models])
        boxes, scores, labels = find_squares(picture)
        found = []
        for each in several:
            own = np.isin(labels, each.models)
            astray = boxes[:, 2:3] - boxes[:, :1] < each.least
            found.append(Detections((boxes + 14 * astray)[own], scores[own], labels[own]))
        return found

    def _datasets(self):
        return {name: xr.Dataset(attrs={"label": name, "kind": self.sort}) for name in self.models}


def stand_in(patch, apprentice=19, baseline=31):
    """Make every kind train at once. The numbers are each model's least side."""

    def fit(examples, kind, **options):
        is_taught = any(boxes.boxes["score"].notna().any() for boxes in examples.values())
        return StandIn(tuple(examples), apprentice if is_taught else baseline, kind)

    trainer = SimpleNamespace(fit=fit, plan=lambda *arguments, **options: [])
    patch.setattr("dkt.detect.apprenticeship.trainer_of", lambda kind: trainer)


def study(folder, classes=COLOURS, *, labels=True, kind="template", arguments=(), **least):
    """Run a study on a pool of 40 frames, in ``folder/run``."""
    film(folder / "pool.mp4", 40)
    sets = (
        {"labelled": film(folder / "a.mp4", 8), "test": film(folder / "b.mp4", 64)}
        if labels
        else {}
    )
    with pytest.MonkeyPatch.context() as patch:
        stand_in(patch, **least)
        options = DetectOptions(kinds=(kind,), curve_points=0, self_training=not labels)
        inputs = {"classes": classes, "mentors": find_squares, "arguments": arguments} | sets
        Study(folder / "pool.mp4", folder / "run", options, **inputs).run()
    return folder / "run"


def with_classes(run, out, names):
    """Copy a run's class red under each of some names, as dkt 0.1 would have stored it."""
    out.mkdir()
    shutil.copy(run / "settings.json", out)
    for file in [run / "results.csv", *(run / "tables").iterdir()]:
        if file.stem != "scores" and "class" in (table := pd.read_csv(file)):
            red = table[table["class"] == "red"].drop(columns="classes", errors="ignore")
            rows = red.loc[np.tile(red.index, len(names))].assign(
                **{"class": np.repeat(names, len(red))}
            )
            write_table(rows, out / file.relative_to(run))
    for store in (run / "detections").glob("*.zarr"):
        found = read_detections(store)
        red = found.of_class("red").boxes
        boxes = red.loc[np.tile(red.index, len(names))].assign(label=np.repeat(names, len(red)))
        thresholds = dict.fromkeys(names, found.thresholds.get("red", np.nan))
        copy = BoxSet(found.pictures, boxes)
        write_detections(copy, out / store.relative_to(run), settings={}, thresholds=thresholds)
    return out
