"""Scores of packed rows by integer products, in onnxruntime or, with only AVX2, in a kernel.

Training in integers leaves each block of a classifier on 255 even levels. Such products are exact,
so the scores are those of float32 but for rounding. Any other weights take the float32 product.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from types import ModuleType
from typing import Self

import numpy as np

from dkt.classify.svm.columns import eight_bits
from dkt.networks.run import open_session
from dkt.store.bits import Packing
from dkt.store.models import StoredWeights

LARGEST = 320 * 2**20  # bytes of levels
_WIDEST = 2**20  # features, whose products cannot overflow an int32
_FEWEST_TILED = 64  # columns that repay the compiling of a kernel

_kept: dict[tuple, "Levels | None"] = {}
_loading = threading.Lock()


@dataclass(frozen=True, eq=False)
class Levels:
    """Classifiers as int8 `levels` (codes, columns) of each block, with their `steps` and `sums`.

    The codes are in the order in which shifting a row's bytes brings them out. Levels that are
    `tiled` are as `products_avx2` takes them.
    """

    packing: Packing
    levels: list[np.ndarray]
    steps: np.ndarray
    sums: np.ndarray
    tiled: bool

    @classmethod
    def of(cls, weights: StoredWeights, packing: Packing) -> "Levels | None":
        """Return those of `weights`, if they have any. A process keeps the last until `forget`."""
        key = weights.path, weights.fingerprint, packing.bits
        with _loading:
            if key not in _kept:
                forget()
                _kept[key] = cls._read(weights, packing)
            return _kept[key]

    @classmethod
    def _read(cls, weights: StoredWeights, packing: Packing) -> Self | None:
        columns, a_byte, done = len(weights.bias), 8 // packing.bits, 0
        if columns * packing.width > LARGEST or packing.width > _WIDEST:
            return None
        levels = [np.zeros((a_byte, size, columns), np.int8) for size in np.diff(packing.edges)]
        steps, sums = np.empty((2, len(levels), columns))
        for chunk, _ in weights.chunks():
            for n, block in enumerate(packing.blocks.values()):
                found = np.empty(chunk[:, block].shape, np.int8)
                for column, own in enumerate(chunk[:, block]):
                    found[column], (step,) = eight_bits(own)
                    if np.abs(own - found[column] * step).max() > step / 1000:
                        return None
                    steps[n, done + column], sums[n, done + column] = step, found[column].sum()
                for k in range(a_byte):
                    some = found[:, k::a_byte].T
                    levels[n][k, : len(some), done : done + len(chunk)] = some
            done += len(chunk)
        tiled = columns >= _FEWEST_TILED and _avx2().SUITS
        for n, each in enumerate(levels):
            flat = each.reshape(-1, columns)
            levels[n] = _avx2().tiled(flat) if tiled else flat
        return cls(packing, levels, steps, sums, tiled)

    def products(self, packed: np.ndarray) -> np.ndarray:
        """Return each block's float32 (rows, columns, blocks) products with `packed` rows."""
        bits, edges, scales = self.packing.bits, self.packing.edges, self.packing.scales(packed)
        products = np.empty((len(packed), *self.steps.T.shape), np.float32)
        for n, levels in enumerate(self.levels):
            if self.tiled:
                dots = _avx2().multiply(packed, edges[n:], bits, levels)[:, : self.sums.shape[1]]
            else:
                own = packed[:, None, edges[n] : edges[n + 1]]
                codes = own >> np.arange(0, 8, bits, dtype=np.uint8)[:, None]
                codes &= 2**bits - 1
                (dots,) = _multiply()({"a": codes.reshape(len(packed), -1), "b": levels})
            step, zero = scales[:, n].T[..., None]
            products[..., n] = (dots - zero * self.sums[n]) * self.steps[n] * step
        return products


def forget() -> None:
    """Free the levels that this process keeps."""
    _kept.clear()


def _avx2() -> ModuleType:
    from dkt.classify import products_avx2  # other predictions are spared numba

    return products_avx2


@cache
def _multiply() -> Callable[[dict[str, np.ndarray]], list[np.ndarray]]:
    from onnx import parser

    graph = parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 13]>'
        "product (uint8[M, K] a, int8[K, N] b) => (int32[M, N] c) {c = MatMulInteger(a, b)}"
    )
    session = open_session(graph.SerializeToString(), threads=1)
    return lambda inputs: session.run(None, inputs)
