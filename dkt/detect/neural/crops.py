"""Training crops: random windows on tiles, one to a crop or four in a mosaic."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from dkt.detect.neural.schedule import Leg
from dkt.detect.neural.tiles import Objects, Tile

TILES_A_CROP = 4  # at most
_ZOOMS, _STRETCH = (0.6, 1.5), 1.2
_AIMED = 0.7  # the share of windows that hold a chosen object, since a large tile is mostly empty
_FITS, _MOST_SHRUNK = (0.8, 1.4), 0.45  # a large object is shrunk to about its window's size
_MOST_EMPTY = 0.3  # the share of tiles drawn that have no object
_RARE = 0.2  # a class on fewer of the tiles than this is drawn more often
_GREY = 0.05  # the share of windows without colour, as at night
_BORDER = (116, 116, 116)


class Share(NamedTuple):
    """One worker's part of a `leg`: crops of `side` pixels from `tiles`, after `steps` steps.

    The scheduler unpacks it, so nothing in it may need torch.
    """

    leg: Leg
    side: int
    steps: int
    tiles: Sequence[Tile]
    rng: np.random.Generator


def worth(tiles: int, with_objects: int) -> int:
    """Return as how many tiles a set counts, since empty ones are drawn only so often."""
    return min(tiles, math.ceil(with_objects / (1 - _MOST_EMPTY)))


def chances(tiles: Sequence[Tile]) -> np.ndarray:
    """Return how likely each tile is to be drawn."""
    shown = [np.unique(tile.objects.classes[tile.objects.sure]) for tile in tiles]
    is_empty = np.array([not len(classes) for classes in shown])
    shares = np.bincount(np.concatenate(shown)) / np.sum(~is_empty)
    weights = np.array([np.sqrt(_RARE / shares[own].min(initial=_RARE)) for own in shown])
    if is_empty.any():
        allowed = weights[~is_empty].sum() * _MOST_EMPTY / (1 - _MOST_EMPTY)
        weights[is_empty] = min(1, allowed / is_empty.sum())
    return weights / weights.sum()


def crop(
    tiles: Iterator[Tile], side: int, mosaic: bool, rng: np.random.Generator
) -> tuple[np.ndarray, Objects]:
    """Return ``uint8[side, side, 3]`` from the next of `tiles`, and the objects in it."""
    windows = [(0, 0, side, side)]
    if mosaic:
        x, y = rng.integers(side // 4, side - side // 4, 2).tolist()
        windows = [(0, 0, x, y), (x, 0, side, y), (0, y, x, side), (x, y, side, side)]
    pixels, found = np.empty((side, side, 3), np.uint8), []
    for x1, y1, x2, y2 in windows:
        pixels[y1:y2, x1:x2], objects = _window(next(tiles), np.array([x2 - x1, y2 - y1]), rng)
        found.append(objects._replace(boxes=objects.boxes + np.array([x1, y1] * 2, np.float32)))
    return pixels, Objects(*map(np.concatenate, zip(*found, strict=True)))


def _window(tile: Tile, size: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, Objects]:
    pixels, objects = tile.read(), tile.objects
    if rng.random() < 0.5:
        mirrored = objects.boxes[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [pixels.shape[1], 0] * 2
        pixels, objects = cv2.flip(pixels, 1), objects._replace(boxes=mirrored)
    stretch = _between(1 / _STRETCH, _STRETCH, rng) ** np.array([0.5, -0.5])
    zoom = tile.zoom * _between(*_ZOOMS, rng) * stretch
    box = None
    if objects.sure.any() and rng.random() < _AIMED:
        box = rng.choice(objects.boxes[objects.sure]).reshape(2, 2)
        fitting = np.min(size / ((box[1] - box[0]) * zoom)) * _between(*_FITS, rng)
        zoom *= np.clip(fitting, _MOST_SHRUNK, 1)
    slack = pixels.shape[1::-1] * zoom - size
    low, high = np.minimum(slack, 0), np.maximum(slack, 0)
    if box is not None:
        low, high = np.sort([box[0] * zoom, box[1] * zoom - size], axis=0).clip(low, high)
    corner = rng.uniform(low, high)
    shift = (zoom - 1) / 2 - corner  # OpenCV counts from the middle of the first pixel
    matrix = np.column_stack([np.diag(zoom), shift])
    pixels = cv2.warpAffine(pixels, matrix, size.tolist(), borderValue=_BORDER)
    return cv2.transform(pixels, _colours(rng)), objects.within(zoom, corner, size)


def _colours(rng: np.random.Generator) -> np.ndarray:
    """Return a random change of saturation, tint, brightness and contrast, as a 3 x 4 matrix."""
    saturation = 0 if rng.random() < _GREY else rng.uniform(0.5, 1.5)
    mix = saturation * np.eye(3) + (1 - saturation) * np.array([0.299, 0.587, 0.114])
    contrast, gains = _between(0.75, 1.3, rng), _between(0.7, 1.3, rng) * rng.normal(1, 0.04, 3)
    return gains[:, None] * np.column_stack([contrast * mix, [128 * (1 - contrast)] * 3])


def _between(low: float, high: float, rng: np.random.Generator) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))
