"""Codes over visual words: bags of words, and locality-constrained linear coding (LLC).

Both are pooled over a spatial pyramid, given as a (columns, rows) grid for each level.
"""

import numpy as np

from dkt.classify.encoders.affine import Affine
from dkt.core.jit import kernel
from dkt.core.simd import LANES, any_greater, fma, load, maximum, splat, store, total

Pyramid = tuple[tuple[int, int], ...]

NEIGHBOURS = 5
RIDGE = 1e-4

_BLOCK = 48  # descriptors whose distances stay in the processor's cache


def bag_of_words(
    points: np.ndarray, centres: np.ndarray, words: np.ndarray, pyramid: Pyramid
) -> np.ndarray:
    """The square roots of each cell's counts of nearest words, L2-normalised."""
    slots = pyramid_cells(centres, pyramid) * len(words) + nearest_words(points, words, 1)
    counts = np.bincount(slots.ravel(), minlength=count_cells(pyramid) * len(words))
    return np.sqrt(counts / slots.size).astype(np.float32)


def llc(points: np.ndarray, centres: np.ndarray, words: np.ndarray, pyramid: Pyramid) -> np.ndarray:
    """Each cell's greatest LLC weight for each word (Wang et al., 2010), L2-normalised."""
    nearest = nearest_words(points, words, NEIGHBOURS)
    pooled = np.zeros((count_cells(pyramid), len(words)), np.float32)
    _max_pool(llc_weights(points, words, nearest), nearest, pyramid_cells(centres, pyramid), pooled)
    return pooled.ravel() / np.linalg.norm(pooled)


def count_cells(pyramid: Pyramid) -> int:
    """The number of cells in all levels."""
    return sum(columns * rows for columns, rows in pyramid)


def pyramid_cells(centres: np.ndarray, pyramid: Pyramid) -> np.ndarray:
    """(n, levels): the cell of each centre, counted through the levels and row by row."""
    x, y = centres.T
    cells = [
        count_cells(pyramid[:level]) + (y * rows).astype(int) * columns + (x * columns).astype(int)
        for level, (columns, rows) in enumerate(pyramid)
    ]
    return np.stack(cells, axis=1)


def nearest_words(points: np.ndarray, words: np.ndarray, count: int) -> np.ndarray:
    """(n, count): each point's nearest words, nearest first. `count` is at most 8."""
    closeness = Affine(words.T, -0.5 * np.einsum("ij,ij->i", words, words), -np.inf)
    nearest = np.empty((len(points), count), np.intp)
    for start in range(0, len(points), _BLOCK):
        block = slice(start, start + _BLOCK)
        _select_highest(closeness(points[block]), nearest[block])
    return nearest


@kernel
def llc_weights(points: np.ndarray, words: np.ndarray, nearest: np.ndarray) -> np.ndarray:
    """(n, 5): the weights, summing to 1, with which its nearest words best rebuild each point.

    With Z the words minus the point and C = Z Z', they solve (C + 1e-4 trace(C) I) w = 1.
    """
    size, dimensions = NEIGHBOURS, points.shape[1]
    weights = np.empty((len(points), size), np.float32)
    z, system = np.empty((size, dimensions), np.float32), np.empty((size, size + 1))
    for point in range(len(points)):
        trace = 0.0
        for i in range(size):
            for d in range(0, dimensions, LANES):
                word = load(words, nearest[point, i] * dimensions + d)
                store(z, i * dimensions + d, word - load(points, point * dimensions + d))
            for j in range(i + 1):
                dot = splat(0)
                for d in range(0, dimensions, LANES):
                    dot = fma(load(z, i * dimensions + d), load(z, j * dimensions + d), dot)
                system[j, i] = total(dot)
            trace += system[i, i]
        for i in range(size):
            system[i, i] += RIDGE * trace + 1e-20
            system[i, size] = 1
        for i in range(size):  # elimination on the upper triangle: positive definite, so no pivots
            for j in range(i + 1, size):
                factor = system[i, j] / system[i, i]
                for k in range(j, size + 1):
                    system[j, k] -= factor * system[i, k]
        whole = 0.0
        for i in range(size - 1, -1, -1):
            for j in range(i + 1, size):
                system[i, size] -= system[i, j] * system[j, size]
            system[i, size] /= system[i, i]
            whole += system[i, size]
        for i in range(size):
            weights[point, i] = system[i, size] / whole
    return weights


@kernel
def _select_highest(scores: np.ndarray, out: np.ndarray) -> None:
    """Write the columns of each row's highest `scores`, which it overwrites."""
    width, wanted = scores.shape[1], out.shape[1]
    lanes, found = np.empty(LANES, np.float32), np.zeros(width + 1, np.uintp)
    starts = np.empty(width, np.uintp)
    for point in range(len(scores)):
        row = scores[point]
        highest = splat(-np.inf)
        for start in range(0, width, 2 * LANES):
            highest = maximum(highest, maximum(load(row, start), load(row, start + LANES)))
        store(lanes, 0, highest)

        # At least `wanted` scores reach the `wanted`-th highest of the lanes' maxima.
        bound = np.float32(-np.inf)
        for i in range(LANES):
            rank = 0
            for j in range(LANES):
                rank += lanes[j] >= lanes[i]
            bound = max(bound, lanes[i] if rank >= wanted else bound)

        # Listing the vectors first spares a branch that the processor could not predict.
        vectors, count = 0, 0
        below = splat(np.nextafter(bound, np.float32(-np.inf)))
        for start in range(0, width, LANES):
            starts[np.uintp(vectors)] = start
            vectors += any_greater(load(row, start), below)
        for vector in range(vectors):
            for lane in range(LANES):
                column = starts[vector] + np.uintp(lane)
                found[np.uintp(count)] = column
                count += row[column] >= bound

        for place in range(wanted):
            best, score = found[0], row[found[0]]
            for i in range(1, count):
                better = row[found[i]] > score
                best = found[i] if better else best
                score = max(score, row[found[i]])
            out[point, place], row[best] = best, -np.inf


@kernel
def _max_pool(weights: np.ndarray, nearest: np.ndarray, cells: np.ndarray, out: np.ndarray) -> None:
    for point in range(len(weights)):
        for level in range(cells.shape[1]):
            for i in range(weights.shape[1]):
                cell, word = cells[point, level], nearest[point, i]
                out[cell, word] = max(out[cell, word], weights[point, i])
