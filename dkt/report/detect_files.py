"""The folder beside a detection report, from which the page loads boxes and frames on demand."""

import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from dkt.core.boxes import CORNERS
from dkt.core.errors import collecting_left_out
from dkt.core.text import hide_secrets
from dkt.io.output import atomic_write
from dkt.io.pictures import Picture, batches, decode
from dkt.report.detect_run import DetectRun
from dkt.report.tiles import resized
from dkt.runtime.checkpoint import Arrays
from dkt.runtime.stage import Stage, Unit

FOLDER = "report-files"
_SIDES = 480, 1280  # pixels: the limits of a frame's longer side
_ALL_FRAMES = 2000 * 960**2  # Between those, the squares of the sides add up to this.


def write_files(run: DetectRun) -> None:
    """Write ``N.jpg`` for each frame with a mistake or a mined box, and ``class-N.js`` of boxes.

    Frames are numbered through the test pictures, and then through the pool.
    """
    tested, classes = run.store("truth").pictures, []
    pictures = [*tested, *run.store("added").pictures]
    for label in run.classes:
        judged, mined = run.judged("apprentice", label), run.mined(label)
        shown = judged["picture"].isin(judged["picture"][judged["outcome"] != "right"])
        lists = dict(iter(judged[shown].groupby("outcome")))
        classes.append(lists | {"mined": mined.assign(picture=mined["picture"] + len(tested))})
    used = [{n for boxes in lists.values() for n in boxes["picture"].tolist()} for lists in classes]
    with atomic_write(run.folder / FOLDER) as folder:
        folder.mkdir()
        frames = _write_frames({n: pictures[n] for n in set().union(*used)}, folder)
        for number, (label, lists) in enumerate(zip(run.classes, classes, strict=True)):
            data = {
                "label": label,
                "frames": {place: frames[place] for place in sorted(used[number])},
                "lists": {name: _rows(boxes) for name, boxes in lists.items()},
            }
            text = json.dumps(data, separators=(",", ":"))
            (folder / f"class-{number}.js").write_text(f"loaded({number},{text})\n")


def _rows(boxes: pd.DataFrame) -> list[list[float | None]]:
    corners, scores = boxes[CORNERS].to_numpy().round(1).tolist(), boxes["score"].round(3).tolist()
    rows = zip(boxes["picture"].tolist(), corners, scores, strict=True)
    return [[place, *box, score if math.isfinite(score) else None] for place, box, score in rows]


def _write_frames(pictures: Mapping[int, Picture], folder: Path) -> dict[int, dict[str, object]]:
    """Save the frames on the workers, and return each one's name, and its size if it was read."""
    side = float(np.clip(math.sqrt(_ALL_FRAMES / max(len(pictures), 1)), *_SIDES))
    numbers = defaultdict(list)
    for number, picture in pictures.items():
        numbers[picture].append(number)
    ordered = sorted(numbers, key=lambda picture: (picture.source, picture.frame or 0))
    with collecting_left_out():  # which the report lacks, and not the run
        units = [
            Unit(str(batch[0]), [(picture, numbers[picture]) for picture in batch], place)
            for place, batch in enumerate(batches(ordered))
        ]
        with Stage("report", folder / "parts", None, noun="pictures") as stage:
            parts = stage.map(partial(_save, folder.absolute(), side), units)
            saved = {int(row[0]): row[1:] for part in parts for row in part["frames"].tolist()}
            stage.clear()
    frames: dict[int, dict[str, object]] = {}
    for number, picture in pictures.items():
        width, height, seconds = saved.get(number, (0, 0, math.nan))
        name = Path(picture.name).name if Path(picture.name).is_absolute() else picture.name
        name = hide_secrets(name) + ("" if picture.frame is None else f", frame {picture.frame:,}")
        frames[number] = {"name": name + _clock(seconds), "size": [int(width), int(height)]}
    return frames


def _save(folder: Path, side: float, batch: Sequence[tuple[Picture, list[int]]]) -> Arrays:
    numbers, rows = dict(batch), []
    for picture, rgb, seconds in decode(numbers):
        small = Image.fromarray(resized(rgb, min(1, side / max(rgb.shape[:2]))))
        for number in numbers[picture]:
            small.save(folder / f"{number}.jpg", quality=75)
            rows.append((number, rgb.shape[1], rgb.shape[0], seconds))
    return {"frames": np.array(rows, float)}


def _clock(seconds: float) -> str:
    if math.isnan(seconds):
        return ""
    minutes, tenths = divmod(round(10 * seconds), 600)
    hours = f"{minutes // 60}:{minutes % 60:02}" if minutes >= 60 else minutes
    return f", at {hours}:{tenths / 10:04.1f}"
