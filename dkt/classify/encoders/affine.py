"""Products of many rows with one small matrix, which are most of a codebook's work.

BLAS lays the matrix out anew in each call and clears the result first. With 32 to 384 terms in a
sum, that takes up to a third of its time.
"""

import numpy as np

from dkt.core.jit import kernel
from dkt.core.simd import WIDE, fma, prefetch, store, wide_load, wide_splat

_ROWS, _COLUMNS = 6, 2 * WIDE  # whose sums fit the registers


class Affine:
    """The map ``rows @ matrix + offsets``, in float32. No row's result depends on the others.

    Columns are added up to a multiple of `_COLUMNS`, and hold `padding`.
    """

    def __init__(self, matrix: np.ndarray, offsets: np.ndarray, padding: float = 0) -> None:
        more = (0, -len(offsets) % _COLUMNS)
        panels = np.pad(matrix, ((0, 0), more)).reshape(len(matrix), -1, _COLUMNS).swapaxes(0, 1)
        self._panels = np.ascontiguousarray(panels, np.float32)
        self._offsets = np.pad(offsets, more, constant_values=padding).astype(np.float32)

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        if rows.shape[1] != self._panels.shape[1]:
            raise ValueError(f"Rows of {rows.shape[1]} values, not {self._panels.shape[1]}.")
        return _multiply(np.ascontiguousarray(rows, np.float32), self._panels, self._offsets)


@kernel
def _multiply(rows: np.ndarray, panels: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    last, terms, width = len(rows) - 1, rows.shape[1], len(offsets)
    out = np.empty((len(rows), width), np.float32)
    for a in range(0, len(rows), _ROWS):
        b, c, d = min(a + 1, last), min(a + 2, last), min(a + 3, last)
        e, f = min(a + 4, last), min(a + 5, last)
        ra, rb, rc, rd, re, rf = rows[a], rows[b], rows[c], rows[d], rows[e], rows[f]
        for column in range(0, width, _COLUMNS):
            a0 = a1 = b0 = b1 = c0 = c1 = d0 = d1 = e0 = e1 = f0 = f1 = wide_splat(0)
            for term in range(terms):
                at = column * terms + term * _COLUMNS
                prefetch(rows, (a + _ROWS) * terms + term * _ROWS)
                left, right = wide_load(panels, at), wide_load(panels, at + WIDE)
                x, y = wide_splat(ra[term]), wide_splat(rb[term])
                a0, a1 = fma(x, left, a0), fma(x, right, a1)
                b0, b1 = fma(y, left, b0), fma(y, right, b1)
                x, y = wide_splat(rc[term]), wide_splat(rd[term])
                c0, c1 = fma(x, left, c0), fma(x, right, c1)
                d0, d1 = fma(y, left, d0), fma(y, right, d1)
                x, y = wide_splat(re[term]), wide_splat(rf[term])
                e0, e1 = fma(x, left, e0), fma(x, right, e1)
                f0, f1 = fma(y, left, f0), fma(y, right, f1)
            left, right = wide_load(offsets, column), wide_load(offsets, column + WIDE)
            sums = (a, a0, a1), (b, b0, b1), (c, c0, c1), (d, d0, d1), (e, e0, e1), (f, f0, f1)
            for row, low, high in sums:
                store(out, row * width + column, low + left)
                store(out, row * width + column + WIDE, high + right)
    return out
