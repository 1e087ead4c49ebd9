"""Small pictures in grids."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from matplotlib.axes import Axes

from dkt.report.page import GREEN, RED, literal, new_axes

_CAPTION_HEIGHT = 0.3  # of a tile's


class Tile(NamedTuple):
    """A small RGB picture with a caption. `right` says whether it shows a success or a mistake."""

    rgb: np.ndarray
    caption: str
    right: bool | None = None


def show_tiles(ax: Axes | None, title: str, tiles: Sequence[Tile], columns: int) -> Axes:
    """Lay pictures out in rows on one pair of axes, each above its caption."""
    columns = max(1, min(columns, len(tiles)))
    rows = max(1, -(-len(tiles) // columns))
    width = 0.06 + max((tile.rgb.shape[1] / tile.rgb.shape[0] for tile in tiles), default=1)
    height = 1 + _CAPTION_HEIGHT
    inches = min(10 / (columns * width), 2.5)
    ax = ax or new_axes((max(inches * columns * width, 4), inches * rows * height + 0.5))
    for place, tile in enumerate(tiles):
        row, column = divmod(place, columns)
        x, y, half = (column + 0.5) * width, row * height, tile.rgb.shape[1] / tile.rgb.shape[0] / 2
        ax.imshow(tile.rgb, extent=(x - half, x + half, y + 1, y))
        colour = {True: GREEN, False: RED, None: "black"}[tile.right]
        ax.text(x, y + 1.03, literal(tile.caption), ha="center", va="top", size=8, color=colour)
    ax.set(xlim=(0, columns * width), ylim=(rows * height, 0))
    ax.set_title(literal(title), loc="left", fontweight="bold", fontsize=11)
    ax.set_axis_off()
    return ax


def resized(rgb: np.ndarray, scale: float) -> np.ndarray:
    """Return a picture at another size."""
    size = max(1, round(rgb.shape[1] * scale)), max(1, round(rgb.shape[0] * scale))
    return cv2.resize(rgb, size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC)


def spread(count: int, most: int) -> np.ndarray:
    """Return up to `most` places among `count`, evenly spaced from the first to the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)
