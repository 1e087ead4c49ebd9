"""Filter responses, the placing of parts, and the suppression of all but the peaks.

Positions are rows and columns of a padded feature array, and name a window's top left cell. The
kernels check no bounds: they rely on the pyramid's padding.
"""

from typing import Any

import numpy as np

from dkt.core.jit import kernel
from dkt.core.simd import (
    LANES,
    WIDE,
    fma,
    largest,
    load,
    maximum,
    splat,
    total,
    wide_load,
    wide_splat,
)
from dkt.detect.hog.features import CHANNELS

REACH = 4  # the furthest that a part moves from its anchor, in cells
MARGIN = LANES  # padding that covers the reach, and a run of windows that passes the last one
_FIRST_SHARE = 0.1  # of a level's windows, those that the cascade lets past the root
_LATER_SHARE = 0.5  # of the rest, those that it lets past each part
_FEWEST_KEPT = 6
_MOST_COVERED = 0.5
_NESTED, _LEAST_PART = 0.8, 0.15  # the share of a box within another, and of that one's area


@kernel
def _three_cells(cells: np.ndarray, at: int) -> tuple[Any, Any, Any]:
    """Return a vector of the same channels from each of three neighbouring cells."""
    return (
        wide_load(cells, at),
        wide_load(cells, at + CHANNELS),
        wide_load(cells, at + 2 * CHANNELS),
    )


@kernel
def _add_products(a: tuple[Any, Any, Any], b: tuple[Any, Any, Any], sums: Any) -> Any:
    return fma(a[2], b[2], fma(a[1], b[1], fma(a[0], b[0], sums)))


@kernel
def _respond_run(
    features: np.ndarray, weights: np.ndarray, y: int, x: int, out: np.ndarray
) -> None:
    """Write the responses of eight neighbouring windows.

    Loads are what limits the speed. The windows share each load of the weights, and three columns
    of the filter share each load of a cell, which makes 13 loads for 24 products.
    """
    height, width, _ = weights.shape
    in_threes = (width - width % 3) * CHANNELS
    s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = wide_splat(0)
    for row in range(height):
        start, own = ((y + row) * features.shape[1] + x) * CHANNELS, row * width * CHANNELS
        for column in range(0, in_threes, 3 * CHANNELS):
            for k in range(column, column + CHANNELS, WIDE):
                three, at = _three_cells(weights, own + k), start + k
                s0 = _add_products(_three_cells(features, at), three, s0)
                s1 = _add_products(_three_cells(features, at + CHANNELS), three, s1)
                s2 = _add_products(_three_cells(features, at + 2 * CHANNELS), three, s2)
                s3 = _add_products(_three_cells(features, at + 3 * CHANNELS), three, s3)
                s4 = _add_products(_three_cells(features, at + 4 * CHANNELS), three, s4)
                s5 = _add_products(_three_cells(features, at + 5 * CHANNELS), three, s5)
                s6 = _add_products(_three_cells(features, at + 6 * CHANNELS), three, s6)
                s7 = _add_products(_three_cells(features, at + 7 * CHANNELS), three, s7)
        for k in range(in_threes, width * CHANNELS, WIDE):
            weight, at = wide_load(weights, own + k), start + k
            s0 = fma(wide_load(features, at), weight, s0)
            s1 = fma(wide_load(features, at + CHANNELS), weight, s1)
            s2 = fma(wide_load(features, at + 2 * CHANNELS), weight, s2)
            s3 = fma(wide_load(features, at + 3 * CHANNELS), weight, s3)
            s4 = fma(wide_load(features, at + 4 * CHANNELS), weight, s4)
            s5 = fma(wide_load(features, at + 5 * CHANNELS), weight, s5)
            s6 = fma(wide_load(features, at + 6 * CHANNELS), weight, s6)
            s7 = fma(wide_load(features, at + 7 * CHANNELS), weight, s7)
    out[0], out[1], out[2], out[3] = total(s0), total(s1), total(s2), total(s3)
    out[4], out[5], out[6], out[7] = total(s4), total(s5), total(s6), total(s7)


@kernel
def respond(
    features: np.ndarray, weights: np.ndarray, top: int, left: int, rows: int, columns: int
) -> np.ndarray:
    """Return a filter's response at ``rows x columns`` positions from `top`, `left` on."""
    response = np.empty((rows, columns), np.float32)
    run = np.empty(LANES, np.float32)
    for y in range(rows):
        for x in range(0, columns, LANES):
            _respond_run(features, weights, top + y, left + x, run)
            for k in range(min(LANES, columns - x)):
                response[y, x + k] = run[k]
    return response


@kernel
def _respond_near(
    features: np.ndarray, weights: np.ndarray, ys: np.ndarray, xs: np.ndarray
) -> np.ndarray:
    """Return a response map that is filled in only within reach of the positions `ys`, `xs`."""
    rows, runs = features.shape[0], features.shape[1] // LANES + 1
    wanted = np.zeros((runs, rows), np.bool_)
    for i in range(len(ys)):
        first = np.uintp((xs[i] - REACH) // LANES)
        for step in range(2 * REACH + 1):
            row = np.uintp(ys[i] - REACH + step)
            wanted[first, row] = wanted[first + np.uintp(1), row] = True
    response = np.empty((rows, runs * LANES), np.float32)
    sums = np.empty(LANES, np.float32)
    for run in range(runs):
        for y in range(rows):
            if wanted[run, y]:
                _respond_run(features, weights, y, run * LANES, sums)
                for k in range(LANES):
                    response[y, run * LANES + k] = sums[k]
    return response


@kernel
def _costs(deformation: np.ndarray) -> np.ndarray:
    """Return the cost of each move down (row 0) and across (row 1), from -REACH to REACH."""
    costs = np.empty((2, 2 * REACH + 1), np.float32)
    for axis in range(2):
        for move in range(-REACH, REACH + 1):
            costs[axis, move + REACH] = (deformation[axis, 0] * move + deformation[axis, 1]) * move
    return costs


@kernel
def distance_transform(
    response: np.ndarray, deformation: np.ndarray, ys: np.ndarray, xs: np.ndarray
) -> np.ndarray:
    """Return the best response less deformation cost near each anchor (Felzenszwalb's eq. 8).

    ``deformation[axis]`` is `a`, `b` for rows and then columns: a move of `d` cells along the axis
    costs ``a * d**2 + b * d``, for ``|d| <= REACH``.
    """
    costs, width = _costs(deformation), response.shape[1]
    left_costs, right_costs = load(costs, 2 * REACH + 1), load(costs, 2 * REACH + 2)
    best = np.empty(len(ys), np.float32)
    for i in range(len(ys)):
        left = right = splat(-np.inf)  # nine columns, as two vectors that overlap
        for step in range(2 * REACH + 1):
            at, cost = (ys[i] - REACH + step) * width + xs[i] - REACH, splat(costs[0, step])
            left = maximum(load(response, at) - cost, left)
            right = maximum(load(response, at + 1) - cost, right)
        best[i] = largest(maximum(left - left_costs, right - right_costs))
    return best


@kernel
def best_moves(
    features: np.ndarray,
    weights: np.ndarray,
    deformation: np.ndarray,
    ys: np.ndarray,
    xs: np.ndarray,
) -> np.ndarray:
    """Return the rows and columns by which a part moves from each anchor to score best."""
    response, costs = _respond_near(features, weights, ys, xs), _costs(deformation)
    moves = np.zeros((len(ys), 2), np.intp)
    for i in range(len(ys)):
        best = -np.inf
        for down in range(-REACH, REACH + 1):
            for across in range(-REACH, REACH + 1):
                cost = costs[0, down + REACH] + costs[1, across + REACH]
                score = response[ys[i] + down, xs[i] + across] - cost
                if score > best:
                    best, moves[i, 0], moves[i, 1] = score, down, across
    return moves


@kernel
def _cutoff(scores: np.ndarray, count: int) -> float:
    """Return a score that `count` of `scores`, or a few more, reach."""
    low, high = np.inf, -np.inf
    for score in scores:
        low, high = min(low, score), max(high, score)
    for _ in range(10):
        middle, reached = float(np.float32((low + high) / 2)), 0
        for i in range(len(scores)):
            reached += scores[i] >= middle
        low, high = (middle, high) if reached >= count else (low, middle)
    return low


@kernel
def add_parts(
    features: np.ndarray,
    parts: np.ndarray,
    anchors: np.ndarray,
    deformations: np.ndarray,
    ys: np.ndarray,
    xs: np.ndarray,
    scores: np.ndarray,
    cascade: bool,
) -> int:
    """Add each part's best placement to the scores of root windows (Felzenszwalb's eq. 9).

    The window at `ys`, `xs` has part `p` anchored at ``2 * (ys, xs) + anchors[p]`` in `features`.
    With `cascade`, only the best-scoring windows go on to each next part. The windows that remain
    are moved to the front of `ys`, `xs` and `scores`, and their number is returned.
    """
    count = len(scores)
    part_ys, part_xs = np.empty(count, np.intp), np.empty(count, np.intp)
    for p in range(len(parts)):
        wanted = max(_FEWEST_KEPT, int(count * (_LATER_SHARE if p else _FIRST_SHARE)))
        cutoff = _cutoff(scores[:count], wanted) if cascade and wanted < count else -np.inf
        kept = 0
        for i in range(count):
            if scores[i] >= cutoff:
                ys[kept], xs[kept], scores[kept] = ys[i], xs[i], scores[i]
                part_ys[kept], part_xs[kept] = 2 * ys[i] + anchors[p, 0], 2 * xs[i] + anchors[p, 1]
                kept += 1
        count = kept
        response = _respond_near(features, parts[p], part_ys[:count], part_xs[:count])
        best = distance_transform(response, deformations[p], part_ys[:count], part_xs[:count])
        for i in range(count):
            scores[i] += best[i]
    return count


def suppress(boxes: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return the indices, best first, of the boxes that no better one half covers.

    The share covered is that of the box's own area, so a box within a better one goes too.
    """
    order = np.lexsort((*boxes.T, -scores))
    return order[_uncovered(np.ascontiguousarray(boxes[order], np.float32))]


@kernel
def are_unnested(boxes: np.ndarray) -> np.ndarray:
    """Return which of some boxes, best first, do not enclose a better one that stays.

    A box that is far smaller is another object, as is somebody far behind a person.
    """
    is_kept = np.ones(len(boxes), np.bool_)
    areas = (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
    for i in range(len(boxes)):
        for k in range(i):
            width = min(boxes[i, 2], boxes[k, 2]) - max(boxes[i, 0], boxes[k, 0])
            height = min(boxes[i, 3], boxes[k, 3]) - max(boxes[i, 1], boxes[k, 1])
            is_inside = width > 0 and width * height > _NESTED * areas[k]
            if is_inside and is_kept[k] and areas[k] > _LEAST_PART * areas[i]:
                is_kept[i] = False
                break
    return is_kept


@kernel
def _uncovered(boxes: np.ndarray) -> np.ndarray:
    is_kept = np.zeros(len(boxes), np.bool_)
    kept, count = np.empty((4, len(boxes)), np.float32), 0  # a corner a row, to vectorise
    for i in range(len(boxes)):
        x1, y1, x2, y2 = boxes[i, 0], boxes[i, 1], boxes[i, 2], boxes[i, 3]
        most, covers = np.float32(_MOST_COVERED) * (x2 - x1) * (y2 - y1), False
        for k in range(count):
            width = min(x2, kept[2, k]) - max(x1, kept[0, k])
            height = min(y2, kept[3, k]) - max(y1, kept[1, k])
            covers |= (width > 0) & (width * height > most)
        if not covers:
            kept[0, count], kept[1, count], kept[2, count], kept[3, count] = x1, y1, x2, y2
            is_kept[i], count = True, count + 1
    return is_kept
