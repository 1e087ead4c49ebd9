import numba
import numpy as np

from dkt import simd


@numba.njit
def exercise(a, b, halves, out):
    x, y = simd.load(a, 1), simd.load(b, 0)
    simd.store(out, 0, simd.fma(x, y, simd.splat(2)))
    simd.store(out, 8, (x + y) * (x - y) / simd.splat(4))
    simd.store(out, 16, simd.maximum(x, y))
    simd.store(out, 24, simd.minimum(x, y))
    simd.store(out, 32, simd.load_half(halves, 0))
    x += y
    return simd.total(x)


def test_vectors_match_numpy():
    a, b = np.random.default_rng(0).normal(size=(2, 9)).astype("f4")
    out = np.empty((5, 8), "f4")
    total = exercise(a, b, b.astype("f2").view("u2"), out)
    x, y = a[1:], b[:8]
    expected = [x * y + 2, (x * x - y * y) / 4, np.maximum(x, y), np.minimum(x, y), y.astype("f2")]
    np.testing.assert_allclose(out, expected, atol=1e-6)
    np.testing.assert_allclose(total, (x + y).sum(), atol=1e-5)


@numba.njit
def add_row_totals(rows, out):
    simd.prefetch(rows, 10**6)
    a, b, c, d = simd.load(rows, 0), simd.load(rows, 8), simd.load(rows, 16), simd.load(rows, 24)
    simd.add_four(out, 1, simd.four_totals(a, b, c, d))


def test_four_totals_are_added_in_their_order():
    rows, out = np.arange(32, dtype="f4").reshape(4, 8) ** 2, np.ones(6, "f4")
    add_row_totals(rows, out)
    assert out.tolist() == [1, *(1 + rows.sum(axis=1)), 1]
