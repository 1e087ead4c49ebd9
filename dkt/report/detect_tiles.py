"""A detection run's boxes as small pictures: templates, mined boxes and judged test pictures."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import cv2
import numpy as np
import pandas as pd

from dkt.core.boxes import CORNERS
from dkt.core.errors import collecting_left_out
from dkt.core.text import safe_name
from dkt.io.annotations.box_set import BoxSet
from dkt.io.pictures import Picture, decode
from dkt.report.detect_run import DetectRun
from dkt.report.runs import Run
from dkt.report.tiles import Tile, resized, spread
from dkt.store.format import read_group, reading

COLOURS = {
    "right": (0, 200, 255),
    "false": (255, 60, 20),
    "missed": (255, 220, 0),
    "mined": (255, 255, 255),
}
"""For each ``outcome`` of a box. They stay distinct to colour-blind readers."""

_MINED, _COMPARED = 24, 4
_CROP_SIDE, _SCENE_WIDTH, _CELL_SIDE = 160, 520, 24  # pixels
_CONTEXT = 1.3  # A crop's side over the longer side of its box.


def templates(run: Run, label: str) -> list[Tile]:
    """Draw the root filters of the baseline and the apprentice, without their mirror images."""
    tiles = []
    for method in "baseline", "apprentice":
        if (path := Path(run, "models", method, safe_name(label))).joinpath("root").exists():
            with reading(path):
                stored = read_group(path, "")
                shapes, count = stored["root_shape"].values, stored.sizes["component"]
                roots = [
                    stored["root"].values[n, : shapes[n, 0], : shapes[n, 1]] for n in range(count)
                ]
                anchors, side = stored["anchors"].values, stored.sizes["part_row"]
            for n, root in enumerate(roots):
                if not any(_are_mirrored(root, other) for other in roots[:n]):
                    caption = f"{method}, {root.shape[1]} \u00d7 {root.shape[0]} cells"
                    tiles.append(Tile(_glyphs(root, anchors[n], side), caption))
    return tiles


def mined_boxes(run: DetectRun, label: str) -> dict[int, Tile]:
    """Cut out added boxes at even steps of rank, which counts from 0 in the keys."""
    ranked = run.mined(label)
    sample, tiles = ranked.iloc[spread(len(ranked), _MINED)], {}
    for place, rgb in _decoded(run.store("added"), sample["picture"]):
        for box in sample[sample["picture"] == place].itertuples():
            score = "" if np.isnan(box.score) else f": {box.score:.2f}"
            crop = _crop(rgb, np.array([box.x1, box.y1, box.x2, box.y2]))
            tiles[box.Index] = Tile(crop, f"no. {box.Index + 1:,}{score}")
    return dict(sorted(tiles.items()))


def worst_pictures(run: DetectRun, label: str) -> dict[int, Tile]:
    """Draw the test pictures with most of the apprentice's mistakes. The keys are their places."""
    judged = run.judged("apprentice", label)
    counts = judged["picture"][judged["outcome"] != "right"].value_counts(sort=False)
    worst = counts.sort_values(ascending=False, kind="stable").index[:_COMPARED].tolist()
    pixels = dict(_decoded(run.store("truth"), worst))
    return {n: _scene(run, pixels[n], judged[judged["picture"] == n]) for n in worst if n in pixels}


def before_and_after(run: DetectRun, label: str) -> dict[str, list[Tile]]:
    """Draw two models' boxes, from their thresholds up, on an even sample of the test pictures."""
    truth = run.boxes("truth", label).query("not ignore")
    wanted = np.unique(truth["picture"])
    pixels = dict(_decoded(run.store("truth"), wanted[spread(len(wanted), _COMPARED)]))
    first = next((m for m in ("baseline", "mentor") if label in run.store(m).thresholds), None)
    rows = {} if first else {"mentor": truth.assign(outcome="mined")}
    rows |= {method: run.judged(method, label) for method in (first, "apprentice") if method}
    return {
        method: [_scene(run, pixels[n], boxes[boxes["picture"] == n]) for n in sorted(pixels)]
        for method, boxes in rows.items()
    }


def _decoded(found: BoxSet, places: Iterable[int]) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the pictures at some places that can still be read, each clip's in one pass."""
    wanted: dict[Picture, int] = {found.pictures[place]: place for place in places}
    decoded = decode(sorted(wanted, key=lambda picture: picture.source))
    while True:
        with collecting_left_out():  # which a figure lacks, and not the run
            if (item := next(decoded, None)) is None:
                return
        yield wanted[item[0]], item[1]


def _outline(rgb: np.ndarray, box: np.ndarray, colour: tuple[int, ...], width: int) -> None:
    x1, y1, x2, y2 = box.round().astype(int).tolist()
    cv2.rectangle(rgb, (x1, y1), (x2 - 1, y2 - 1), colour, width)


def _crop(rgb: np.ndarray, box: np.ndarray) -> np.ndarray:
    """Return a square around a box, with the box marked."""
    centre, side = (box[:2] + box[2:]) / 2, _CONTEXT * max(*(box[2:] - box[:2]), 4)
    corner = np.round(centre - side / 2)
    shift = np.hstack([np.eye(2), -corner[:, None]])
    square = cv2.warpAffine(rgb, shift, (round(side),) * 2, borderValue=(128, 128, 128))
    tile = resized(square, _CROP_SIDE / len(square))
    _outline(tile, (box - np.tile(corner, 2)) * _CROP_SIDE / len(square), COLOURS["mined"], 2)
    return tile


def _scene(run: DetectRun, rgb: np.ndarray, boxes: pd.DataFrame) -> Tile:
    """Draw each box in the colour of its outcome, and count those."""
    scale = _SCENE_WIDTH / max(rgb.shape[1], 4 / 3 * rgb.shape[0])
    tile, counts = resized(rgb, scale), boxes["outcome"].value_counts()
    for box, outcome in zip(boxes[CORNERS].to_numpy(), boxes["outcome"], strict=True):
        _outline(tile, scale * box, COLOURS[outcome], 2)
    caption = " \N{MIDDLE DOT} ".join(
        f"{words}: {counts[outcome]}" for outcome, words in run.words.items() if outcome in counts
    )
    return Tile(tile, caption or "no box")


def _are_mirrored(root: np.ndarray, other: np.ndarray) -> bool:
    """Mirroring reverses the columns, and only reorders each cell's channels."""
    return np.array_equal(np.sort(root[:, ::-1]), np.sort(other))


def _glyphs(root: np.ndarray, anchors: np.ndarray, part_side: int) -> np.ndarray:
    """Draw each cell's positive weights as strokes along the edges that they favour."""
    orientations = root[..., :27].reshape(*root.shape[:2], 3, 9)  # signed twice, then unsigned
    weights = np.maximum(orientations.sum(axis=2), 0)
    offsets = np.arange(_CELL_SIDE) - (_CELL_SIDE - 1) / 2
    ys, xs = offsets[:, None, None], offsets[None, :, None]
    gradients = np.linspace(0, np.pi, weights.shape[2], endpoint=False)
    strokes = np.clip(1.4 - np.abs(xs * np.cos(gradients) + ys * np.sin(gradients)), 0, 1)
    strokes *= np.hypot(xs, ys) < _CELL_SIDE / 2
    cells = (weights[:, None, :, None] * strokes[None, :, None]).max(axis=4)
    grey = cells.reshape(len(weights) * _CELL_SIDE, -1) / max(np.percentile(weights, 99.5), 1e-12)
    rgb = cv2.cvtColor((255 * np.minimum(grey, 1)).astype(np.uint8), cv2.COLOR_GRAY2RGB)
    for row, column in anchors:
        part = np.array([column, row, column + part_side, row + part_side])
        _outline(rgb, part * _CELL_SIDE / 2, COLOURS["missed"], 1)
    return rgb
