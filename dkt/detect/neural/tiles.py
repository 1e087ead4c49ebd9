"""The training set as workers read it: pictures near the network's scale, cut into JPEG tiles.

A crop then costs the same from a frame deep in a clip or from a 100-megapixel survey, and nothing
is held in memory.
"""

import math
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple, Self

import cv2
import numpy as np
import pandas as pd

from dkt.core.boxes import CORNERS, areas, clip
from dkt.core.errors import InputError
from dkt.core.keys import fingerprint
from dkt.detect.neural.graph import MULTIPLE, TILE, WHOLE, Scale
from dkt.detect.units import noun_for, picture_key, picture_units
from dkt.io.annotations.box_set import BoxSet
from dkt.io.late import patiently
from dkt.io.output import atomic_write
from dkt.io.pictures import Picture, decode, picture_size
from dkt.runtime.checkpoint import Arrays, lost
from dkt.runtime.stage import Stage

_SMALL, _SMALL_SIDE = 10, 32  # this percentile of the objects is brought to this many pixels
_LEAST_INPUT, _MOST_INPUT = 256, 896  # sides of a square; a 16:9 picture of the latter fits a tile
_MOST_ZOOM = 2.0
_ALIKE = 0.25  # the standard deviation of a class's log sizes, as seen from above
_IN_A_CHIP = 1 / 3  # of its side, which the median object takes at most
_CROP_SIDES = 256, 384
_SAMPLE = 500  # pictures whose size is read
_DETAIL = 1.3  # tiles keep this much more than the network's scale, for crops that enlarge
_SHOWN, _HINTED = 0.35, 0.1  # the shares of an object from which it is sure, or doubtful


class Objects(NamedTuple):
    """``float32[n, 4]`` boxes, their class numbers, and whether each is sure or only doubtful."""

    boxes: np.ndarray
    classes: np.ndarray
    sure: np.ndarray

    def within(self, zoom: np.ndarray, corner: np.ndarray, size: np.ndarray) -> Self:
        """Return what a window shows, whose `corner` and `size` are x, y in the zoomed picture."""
        whole = self.boxes * np.tile(zoom, 2) - np.tile(corner, 2)
        boxes = clip(whole, *size).astype(np.float32)
        shares = areas(boxes) / np.maximum(np.minimum(areas(whole), math.prod(size)), 1e-6)
        kept = (shares >= _HINTED) | (~self.sure & (shares > 0))
        return type(self)(boxes[kept], self.classes[kept], (self.sure & (shares >= _SHOWN))[kept])


class Tile(NamedTuple):
    """Part of a picture, or all of it. `zoom` takes its pixels to the network's scale."""

    picture: int
    pack: str
    start: int
    length: int
    zoom: float
    objects: Objects
    checksum: int = 0

    def read(self) -> np.ndarray:
        """Return its RGB pixels."""
        try:
            content = self._content()
        except InputError:  # perhaps another host has only just written it
            content = patiently(Path(self.pack), self._content)
        return np.asarray(cv2.imdecode(content, cv2.IMREAD_COLOR_RGB))

    def _content(self) -> np.ndarray:
        with suppress(OSError, ValueError):
            content = np.fromfile(self.pack, np.uint8, self.length, offset=self.start)
            if zlib.crc32(content.data) == self.checksum:
                return content
        raise lost(Path(self.pack))


class Sizes(NamedTuple):
    """How pictures are scaled, the side of a crop, and the median picture's area in pixels."""

    scale: Scale
    crop: int
    area: float

    @classmethod
    def for_objects(cls, examples: BoxSet) -> Self:
        """Choose the least scale at which the small objects are still large enough to learn.

        Pictures are scaled to one area, whatever the camera. Those that need more than a tile are
        surveys, in which objects keep their size in pixels however far a picture extends. There the
        small objects give up to half their size, so that tiles do not split the large ones. Chips
        beside whole pictures are a survey too. Of chips alone that cannot be known: pictures of one
        size pass for them if their objects are small, and those alike or the pictures square.
        """
        sure = examples.boxes[~examples.boxes["ignore"]]
        places, known = sure["picture"].unique(), {}
        for place in places[:: math.ceil(len(places) / _SAMPLE)]:
            try:
                known[place] = picture_size(examples.pictures[place])
            except InputError as error:  # the picture is left out when it is cut
                unreadable = error
        if not known:
            raise unreadable
        sure = sure[sure["picture"].isin(known)]
        boxes, shapes = sure[CORNERS].to_numpy(), np.array([*map(known.get, sure["picture"])])
        sides = np.sqrt(shapes.prod(axis=1))
        typical, roots = np.median(sides), np.sqrt(areas(boxes))
        lengths = (boxes[:, 2:] - boxes[:, :2]).max(axis=1)

        def small(sizes: np.ndarray) -> float:
            medians = pd.Series(sizes).groupby(sure["label"].to_numpy()).median()
            return min(np.percentile(sizes, _SMALL), medians.min())

        def spread(sizes: np.ndarray) -> float:
            logs = pd.Series(np.log(sizes))
            return np.std(logs - logs.groupby(sure["label"].to_numpy()).transform("mean"))

        side = min(_SMALL_SIDE / small(roots / sides), _MOST_ZOOM * typical)
        scale = Scale(int(np.clip(round(side / 16) * 16, _LEAST_INPUT, _MOST_INPUT)), relative=True)
        wanted = _SMALL_SIDE / small(roots)
        zoom = min(np.clip(WHOLE / np.percentile(lengths, 98), wanted / 2, wanted), _MOST_ZOOM)
        keep_pixels = spread(roots / sides) > max(_ALIKE, 1.5 * spread(roots))
        if keep_pixels or min(side, zoom * typical) > _MOST_INPUT:
            scale = Scale(float(zoom), relative=False)
        elif np.mean(sides == typical) > 0.5 and np.median(lengths) <= _IN_A_CHIP * typical:
            is_square = np.mean(shapes[:, 0] == shapes[:, 1]) > 0.5
            scale = scale._replace(chip=float(typical**2 * (is_square or spread(roots) < _ALIKE)))
        lengths = lengths * scale.zoom(sides**2)
        crop = MULTIPLE * math.ceil(np.percentile(lengths, 90) / MULTIPLE)
        return cls(scale, int(np.clip(crop, *_CROP_SIDES)), float(typical**2))

    @property
    def side(self) -> float:
        """The side of a square as large as the median picture, once that is scaled."""
        return math.sqrt(self.area) * self.scale.zoom(self.area)

    @property
    def tiles_a_picture(self) -> int:
        """About how many tiles the median picture makes."""
        return len(_starts(self.side, TILE, WHOLE)) ** 2


def cut_tiles(examples: BoxSet, scale: Scale, folder: Path) -> list[Tile]:
    """Write the tiles of all pictures that can be read into `folder`, and list them in order."""
    pictures, folder = examples.pictures, folder.absolute()
    units = picture_units(pictures)
    units = [replace(unit, files=[folder / f"{fingerprint(unit.identity)}.jpgs"]) for unit in units]
    packs = {picture_key(picture): unit.files[0] for unit in units for picture in unit.items}
    with Stage("cut tiles", folder, scale, noun=noun_for(pictures)) as stage:
        parts = stage.map(partial(_cut, scale, packs), units)
    table = examples.boxes
    labels = table["label"].map({name: n for n, name in enumerate(examples.declared)}).to_numpy()
    every = Objects(table[CORNERS].to_numpy(), labels, ~table["ignore"].to_numpy())
    places = {picture_key(picture): place for place, picture in enumerate(pictures)}
    rows, tiles = table.groupby("picture").indices, []
    for part in parts:
        starts = np.cumsum(part["length"]) - part["length"]
        for n, key in enumerate(part["key"]):
            own = Objects(*(column[rows.get(places[key], [])] for column in every))
            own = own.within(part["kept"][n], part["corner"][n], part["size"][n])
            where = str(packs[key]), int(starts[n]), int(part["length"][n])
            zoom, checksum = float(part["zoom"][n]), int(part["checksum"][n])
            tiles.append(Tile(places[key], *where, zoom, own, checksum))
    return tiles


def _cut(scale: Scale, packs: Mapping[str, Path], batch: Sequence[Picture]) -> Arrays:
    names = "key", "kept", "corner", "size", "zoom", "length", "checksum"
    columns: dict[str, list] = {name: [] for name in names}
    with atomic_write(packs[picture_key(batch[0])]) as draft, draft.open("wb") as pack:
        for picture, rgb, _ in decode(batch):
            sides = np.array(rgb.shape[1::-1])
            zoom = scale.zoom(sides.prod())
            kept = min(1.0, _DETAIL * zoom)
            size = np.maximum(np.round(sides * kept), 1).astype(int)
            pixels = cv2.resize(rgb, size.tolist(), interpolation=cv2.INTER_AREA)
            side, overlap = (round(n * kept / zoom) for n in (TILE, WHOLE))
            for x, y in product(*(_starts(length, side, overlap) for length in size)):
                tile = cv2.cvtColor(pixels[y : y + side, x : x + side], cv2.COLOR_RGB2BGR)
                _, content = cv2.imencode(".jpg", tile, [cv2.IMWRITE_JPEG_QUALITY, 94])
                written = pack.write(content.tobytes()), zlib.crc32(content.tobytes())
                row = picture_key(picture), size / sides, (x, y), tile.shape[1::-1], zoom / kept
                for column, value in zip(columns.values(), (*row, *written), strict=True):
                    column.append(value)
    return {name: np.array(column) for name, column in columns.items()}


def _starts(length: float, side: int, overlap: int) -> list[int]:
    count = max(1, math.ceil((length - overlap) / (side - overlap)))
    return np.linspace(0, max(0, length - side), count).round().astype(int).tolist()
