"""Dense SIFT and rgSIFT descriptors, with the flat window of Vedaldi and Fulkerson's VLFeat.

A descriptor is 4 x 4 cells of 8 orientations for each channel. One cell is one vector of
`dkt.core.simd`, and neighbouring descriptors share their cells, so each is summed only once.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np

from dkt.core.jit import kernel
from dkt.core.simd import fma, load, maximum, minimum, splat, square_root, store, total

CELLS = 4
ORIENTATIONS = 8
LENGTH = CELLS * CELLS * ORIENTATIONS
CAP = 0.2
FAINT = 0.04
"""A patch whose norm is below this gets a shorter descriptor, so that noise stays faint."""


@dataclass(frozen=True)
class Sampling:
    """Where descriptors are taken, in pixels, and how.

    A stored codebook omits what is at its default, so the defaults can never change.

    Attributes
    ----------
    side
        Every image is first scaled so that its longer side has this length.
    step
        The distance between neighbouring descriptors.
    bins
        The width of a cell at each scale.
    shrinks
        How many smaller copies, half an octave apart, are also described with the last of `bins`.
    blur
        Whether to `smooth` a channel first.
    faint
        What stands for `FAINT` in the intensity channel.
    colour
        The weight of r and g against intensity, which would get too few of a PCA's dimensions.
    position
        The weight of a descriptor's x and y, if a codebook is to take them as two dimensions.
    """

    side: int
    step: int
    bins: tuple[int, ...]
    shrinks: int = 0
    blur: bool = True
    faint: float = FAINT
    colour: float = 0.6
    position: float = 0.0

    @classmethod
    def suited_to(cls, side: int) -> "Sampling":
        """The sampling for images whose longer side is usually `side`."""
        if side < 48:
            return cls(max(side, 28), 1, (2, 4))
        if side < 128:
            return cls(side, 2, (2, 4, 6))
        side = min(side, 300)
        return cls(side, 4, (4, 8), shrinks=6, blur=False, faint=0.005, colour=0.4, position=1.5)


def describe(image: np.ndarray, sampling: Sampling, *, colour: bool) -> tuple[np.ndarray, ...]:
    """Dense RootSIFT (Arandjelovic and Zisserman, 2012) of an RGB uint8 image of any size.

    Returns
    -------
    descriptors
        float32 (n, 384) for rgSIFT, or (n, 128) for SIFT if not `colour`.
    centres
        float32 (n, 2): x and y, as fractions of the width and height.
    """
    step, levels = sampling.step, list(scales(image, sampling, colour=colour))
    grids = [_centres(planes[0].shape, size, step) for size, planes in levels]
    centres = np.concatenate([grid.reshape(-1, 2) for grid in grids])
    descriptors = np.empty((len(centres), (3 if colour else 1) * LENGTH), np.float32)
    start = 0
    for (size, planes), grid in zip(levels, grids, strict=True):
        spacing, window, stop = math.gcd(size, step), _window(size), start + grid.size // 2
        out, start = descriptors[start:stop].reshape(*grid.shape[:2], -1), stop
        for channel, plane in enumerate(planes):
            rule = (FAINT, sampling.colour) if channel else (sampling.faint, 1.0)
            cells = _sum_cells(plane, size, spacing)
            _gather(cells, size // spacing, step // spacing, window, *rule, out, channel * LENGTH)
    return descriptors, centres


def scales(
    image: np.ndarray, sampling: Sampling, *, colour: bool
) -> Iterator[tuple[int, list[np.ndarray]]]:
    """Yield the width of a cell and the channels to describe, at each scale that has room."""
    whole = channels(rescale(image, sampling), colour=colour)
    copies, largest = [whole], sampling.bins[-1]
    for shrink in range(1, sampling.shrinks + 1):
        shape = [round(length * 2 ** (-shrink / 2)) for length in whole[0].shape[::-1]]
        if min(shape) > (CELLS - 1) * largest:
            twice = copies[max(shrink - 2, 0)]
            copies.append(
                [cv2.resize(plane, shape, interpolation=cv2.INTER_AREA) for plane in twice]
            )
    for size, planes in [(n, whole) for n in sampling.bins] + [(largest, c) for c in copies[1:]]:
        yield size, [smooth(plane, size) for plane in planes] if sampling.blur else planes


def rescale(image: np.ndarray, sampling: Sampling) -> np.ndarray:
    """Scale an image to the working size. A sliver is widened until a descriptor fits."""
    scale = sampling.side / max(image.shape[:2])
    height, width = (max(round(n * scale), CELLS * max(sampling.bins)) for n in image.shape[:2])
    method = cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR
    return cv2.resize(image, (width, height), interpolation=method)


def channels(image: np.ndarray, *, colour: bool) -> list[np.ndarray]:
    """Intensity and, if `colour`, r = R / (R + G + B) and g = G / (R + G + B), from 0 to 1.

    One level is added to R, G and B, which gives black the r and g of any other grey.
    """
    red, green, blue = (plane + np.float32(1) for plane in cv2.split(image))
    brightness = red + green + blue
    intensity = brightness / (3 * 256)
    return [intensity, red / brightness, green / brightness] if colour else [intensity]


def smooth(plane: np.ndarray, size: int) -> np.ndarray:
    """Blur a channel to the scale of cells of `size` pixels."""
    return cv2.GaussianBlur(plane, (0, 0), size / 6, borderType=cv2.BORDER_REPLICATE)


def _centres(shape: tuple[int, ...], size: int, step: int) -> np.ndarray:
    span = (CELLS - 1) * size
    ys, xs = ((np.arange(0, n - span, step, dtype=np.float32) + (span + 1) / 2) / n for n in shape)
    centres = np.empty((len(ys), len(xs), 2), np.float32)
    centres[..., 0], centres[..., 1] = xs, ys[:, None]
    return centres


@cache
def _window(size: int) -> np.ndarray:
    """(4, 4): the mean over each cell of a Gaussian window 1.5 cells wide."""
    offsets = (np.arange(CELLS)[:, None] - (CELLS - 1) / 2) + np.arange(1 - size, size) / size
    means = np.exp(-0.5 * (offsets / 1.5) ** 2).mean(axis=1)
    return np.outer(means, means).astype(np.float32)


@kernel
def _polar_gradients(plane: np.ndarray, y: int, length: np.ndarray, angle: np.ndarray) -> None:
    """The gradients of row `y`: their length, and their angle from 0 to 8."""
    height, width = plane.shape
    above, row, below = plane[max(y - 1, 0)], plane[y], plane[min(y + 1, height - 1)]
    half, one = np.float32(0.5), np.float32(1)
    down = half if 0 < y < height - 1 else one
    for x in range(width - 2):
        angle[x + 1] = half * (row[x + 2] - row[x])
    angle[0], angle[width - 1] = row[1] - row[0], row[width - 1] - row[width - 2]
    for x in range(width):
        dx, dy = angle[x], down * (below[x] - above[x])
        length[x] = np.sqrt(dx * dx + dy * dy)
        # The angle within a quadrant is pi/4 + atan(t), here by a polynomial good to 0.04 degrees.
        t = (abs(dy) - abs(dx)) / (abs(dy) + abs(dx) + np.float32(1e-20))
        odd = np.float32(1.26733) + t * t * (np.float32(-0.36757) + t * t * np.float32(0.10102))
        turn = one + t * odd
        turn = np.float32(4) - turn if dx < 0 else turn
        angle[x] = np.float32(8) - turn if dy < 0 else turn


@kernel
def _sum_cells(plane: np.ndarray, size: int, spacing: int) -> np.ndarray:
    """(rows, columns, 8): orientation histograms under a triangular window, each `spacing` pixels.

    The window reaches `size` pixels each way, and the border's gradients repeat beyond it.
    """
    height, width = plane.shape
    rows, columns = (height - 1) // spacing + 1, (width - 1) // spacing + 1
    taps = np.empty(2 * size - 1, np.float32)
    for tap in range(len(taps)):
        taps[tap] = (size - abs(tap - size + 1)) / size**2
    orientations = np.empty(8, np.float32)
    for lane in range(8):
        orientations[lane] = lane
    lanes, zero, one, eight = load(orientations, 0), splat(0), splat(1), splat(8)

    length, angle = np.empty(width, np.float32), np.empty(width, np.float32)
    votes = np.empty((width + len(taps), 8), np.float32)
    across = np.empty((height, columns * 8), np.float32)
    for y in range(height):
        _polar_gradients(plane, y, length, angle)
        for padded in range(width + len(taps)):
            x = np.uintp(min(max(padded - size + 1, 0), width - 1))
            away = splat(angle[x]) - lanes
            away = maximum(away, zero - away)
            share = maximum(one - minimum(away, eight - away), zero)
            store(votes, padded * 8, share * splat(length[x]))
        for column in range(columns):
            cell = zero
            for tap in range(len(taps)):
                cell = fma(splat(taps[tap]), load(votes, (column * spacing + tap) * 8), cell)
            store(across, (y * columns + column) * 8, cell)

    cells = np.zeros((rows, columns * 8), np.float32)
    for row in range(rows):
        for tap in range(len(taps)):
            weight, y = taps[tap], min(max(row * spacing + tap - size + 1, 0), height - 1)
            for i in range(columns * 8):
                cells[row, i] += weight * across[y, i]
    return cells.reshape(rows, columns, 8)


@kernel
def _gather(
    cells: np.ndarray,
    size: int,
    step: int,
    window: np.ndarray,
    faint: float,
    weight: float,
    out: np.ndarray,
    offset: int,
) -> None:
    """Fill ``out[y, x, offset : offset + 128]``: normalised, capped, normalised, and its root."""
    rows, columns, width = out.shape
    for y in range(rows):
        for x in range(columns):
            at = (y * columns + x) * width + offset
            energy = splat(0)
            for i in range(CELLS):
                for j in range(CELLS):
                    source = (y * step + i * size) * cells.shape[1] + x * step + j * size
                    cell = load(cells, source * 8) * splat(window[i, j])
                    store(out, at + (i * CELLS + j) * 8, cell)
                    energy = fma(cell, cell, energy)
            norm = np.sqrt(total(energy))
            cap, energy = splat(CAP * norm), splat(0)
            for i in range(0, LENGTH, 8):
                cell = minimum(load(out, at + i), cap)
                energy = fma(cell, cell, energy)
            scale = splat(min(norm / faint, 1) / (np.sqrt(total(energy)) + 1e-12))
            for i in range(0, LENGTH, 8):
                root = square_root(minimum(load(out, at + i), cap) * scale)
                store(out, at + i, root * splat(weight))
