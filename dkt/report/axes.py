"""What the figures share: their look, and grids of small pictures."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from matplotlib.axes import Axes

# Okabe and Ito's colours, which stay distinct to colour-blind readers.
BLUE, GREEN, ORANGE, RED, PURPLE = "#0072b2", "#009e73", "#e69f00", "#d55e00", "#cc79a7"
GREY = "#6b7280"
CHART_INCHES = 4.8, 3.5
_CAPTION_HEIGHT = 0.3  # of a tile's


class Tile(NamedTuple):
    """A small RGB picture with a caption. `right` says whether it shows a success or a mistake."""

    rgb: np.ndarray
    caption: str
    right: bool | None = None


def chart(ax: Axes | None, title: str, x_label: str, y_label: str = "") -> Axes:
    """Return `ax`, or new axes, titled and labelled."""
    ax = ax or _new_axes(CHART_INCHES)
    ax.set_title(literal(title), loc="left", fontweight="bold", fontsize=11)
    ax.set(xlabel=x_label, ylabel=y_label, axisbelow=True)
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(color="#e5e7eb")
    return ax


def finish(ax: Axes, if_empty: str) -> Axes:
    """Give a chart its legend, or say why there is nothing on it."""
    if ax.get_legend_handles_labels()[0]:
        ax.legend(fontsize=9, framealpha=0.85, edgecolor="none")
    else:
        ax.text(0.5, 0.5, if_empty, ha="center", color=GREY, transform=ax.transAxes)
    return ax


def show_tiles(ax: Axes | None, title: str, tiles: Sequence[Tile], columns: int) -> Axes:
    """Lay pictures out in rows on one pair of axes, each above its caption."""
    columns = max(1, min(columns, len(tiles)))
    rows = max(1, -(-len(tiles) // columns))
    width = 0.06 + max((tile.rgb.shape[1] / tile.rgb.shape[0] for tile in tiles), default=1)
    height = 1 + _CAPTION_HEIGHT
    inches = min(10 / (columns * width), 2.5)
    ax = ax or _new_axes((max(inches * columns * width, 4), inches * rows * height + 0.5))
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


def literal(text: str) -> str:
    """Return users' text such that matplotlib does not read ``$...$`` in it as mathematics."""
    return text.replace("$", r"\$")


def _new_axes(inches: tuple[float, float]) -> Axes:
    from matplotlib import pyplot  # Picks a screen backend, which a report must not need.

    return pyplot.subplots(figsize=inches, layout="constrained")[1]
