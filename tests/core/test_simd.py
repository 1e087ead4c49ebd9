import os
import subprocess
import sys

import numba
import numpy as np
import pytest

from dkt.core import simd


@pytest.fixture(params=["plain", "wide"])
def makers(request):
    if request.param == "plain":
        return simd.LANES, simd.load, simd.load_half, simd.splat
    return 16, *simd._makers(16)  # which LLVM splits where the processor has no such vectors


def test_vectors_match_numpy(makers):
    lanes, load, load_half, splat = makers

    @numba.njit
    def exercise(a, b, halves, out):
        x, y = load(a, 1), load(b, 0)
        simd.store(out, 0, simd.fma(x, y, splat(2)))
        simd.store(out, lanes, (x + y) * (x - y) / splat(4))
        simd.store(out, 2 * lanes, simd.maximum(x, y))
        simd.store(out, 3 * lanes, simd.minimum(x, y))
        simd.store(out, 4 * lanes, load_half(halves, 0))
        x += y
        return simd.total(x)

    a, b = np.random.default_rng(0).normal(size=(2, lanes + 1)).astype("f4")
    out = np.empty((5, lanes), "f4")
    total = exercise(a, b, b.astype("f2").view("u2"), out)
    x, y = a[1:], b[:-1]
    expected = [x * y + 2, (x * x - y * y) / 4, np.maximum(x, y), np.minimum(x, y), y.astype("f2")]
    np.testing.assert_allclose(out, expected, atol=1e-6)
    np.testing.assert_allclose(total, (x + y).sum(), atol=1e-5)


def test_four_totals_are_added_in_their_order(makers):
    lanes, load, _, _ = makers

    @numba.njit
    def add_row_totals(rows, out):
        simd.prefetch(rows, 10**6)
        a, b, c, d = load(rows, 0), load(rows, lanes), load(rows, 2 * lanes), load(rows, 3 * lanes)
        simd.add_four(out, 1, simd.four_totals(a, b, c, d))

    rows, out = np.arange(4 * lanes, dtype="f4").reshape(4, lanes) ** 2, np.ones(6, "f4")
    add_row_totals(rows, out)
    assert out.tolist() == [1, *(1 + rows.sum(axis=1)), 1]


@pytest.mark.parametrize("features", ["", "+avx,-f16c"])
def test_every_half_is_converted_without_f16c(features):
    code = """
import numba, numpy as np
from dkt.core import simd

@numba.njit
def convert(halves, out):
    for start in range(0, len(out), simd.WIDE):
        simd.store(out, start, simd.wide_load_half(halves, start))

halves, out = np.arange(2**16).astype("u2"), np.empty(2**16, "f4")
convert(halves, out)
np.testing.assert_array_equal(out, halves.view("f2"))
assert (np.signbit(out) == (halves >= 2**15)).all()
"""
    if features and "+avx" not in simd.FEATURES:
        pytest.skip("needs AVX")
    cpu = {"NUMBA_CPU_NAME": "sandybridge" if features else "generic"}
    cpu["NUMBA_CPU_FEATURES"] = features
    subprocess.run([sys.executable, "-c", code], env=os.environ | cpu, check=True)
