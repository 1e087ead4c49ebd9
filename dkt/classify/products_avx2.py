"""Products of packed rows and int8 levels, for processors that have AVX2 and nothing newer.

There a general product of bytes must widen each pair of terms to 32 bits, which takes as long as
multiplying them. Codes have 4 bits at most, so eight such pairs can first be summed in 16.
"""

import itertools
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from dkt.core.jit import kernel
from dkt.core.simd import FEATURES, call_llvm, intrinsic

SUITS = "+avx2" in FEATURES and not {"+avx512bw", "+avxvnni"} & set(FEATURES)

_ROWS, _COLUMNS, _RUN = 5, 16, 32  # a tile's sums fill the registers; a run's cannot overflow
_PANEL = 256  # codes, whose levels for a thousand columns stay in the second-level cache
_BYTES, _SHORTS, _INTS = (ir.VectorType(ir.IntType(bits), 256 // bits) for bits in (8, 16, 32))


def tiled(levels: np.ndarray) -> np.ndarray:
    """Return `levels` (codes, columns) in the order in which `multiply` reads them."""
    runs = levels.reshape(-1, _RUN // 4, 4, levels.shape[1])
    tiles = np.zeros((len(runs), -(-levels.shape[1] // _COLUMNS), _RUN // 4, _COLUMNS, 4), np.int8)
    for tile in range(tiles.shape[1]):
        some = runs[..., tile * _COLUMNS :][..., :_COLUMNS].swapaxes(2, 3)
        tiles[:, tile, :, : some.shape[2]] = some
    return tiles


def multiply(packed: np.ndarray, edges: np.ndarray, bits: int, tiles: np.ndarray) -> np.ndarray:
    """Return the int32 products of the codes between the first two `edges`, and spare columns."""
    sums = np.zeros((-(-len(packed) // _ROWS), tiles.shape[1], _ROWS, _COLUMNS), np.int32)
    _multiply(packed, edges[0], edges[1], bits, tiles, np.zeros((_ROWS, _PANEL), np.uint8), sums)
    return sums.swapaxes(1, 2).reshape(-1, tiles.shape[1] * _COLUMNS)[: len(packed)]


@kernel
def _multiply(
    packed: np.ndarray,
    start: int,
    stop: int,
    bits: int,
    tiles: np.ndarray,
    codes: np.ndarray,
    sums: np.ndarray,
) -> None:
    done, count = 0, tiles.shape[1]
    for shift in range(0, 8, bits):
        for first in range(start, stop, _PANEL):
            runs = min(_PANEL, stop - first) // _RUN
            for top in range(len(sums)):
                for r in range(min(_ROWS, len(packed) - top * _ROWS)):
                    row = packed[top * _ROWS + r, first:]
                    for k in range(runs * _RUN):
                        codes[r, k] = row[k] >> shift & (1 << bits) - 1
                for tile in range(count):
                    for run in range(runs):
                        at = ((done + run) * count + tile) * _RUN * _COLUMNS
                        to = (top * count + tile) * _ROWS * _COLUMNS
                        _add_run(codes, tiles, sums, run * _RUN, at, to)
            done += runs


@intrinsic
def _add_run(_: Any, codes: Any, tiles: Any, sums: Any, first: Any, at: Any, to: Any) -> Any:
    """Add the products of a run of codes and a tile's levels to its sums, given three offsets."""

    def emit(context: Any, build: Any, signature: Any, args: Any) -> None:
        def place(n: int, offset: int, kind: Any) -> Any:
            data = context.make_array(signature.args[n])(context, build, args[n]).data
            found = build.gep(build.gep(data, [args[n + 3]]), [ir.IntType(64)(offset)])
            return build.bitcast(found, kind.as_pointer())

        def kept(total: Any) -> Any:
            """Pass a sum through no instruction, or LLVM regroups them all and spills them."""
            return build.asm(ir.FunctionType(_SHORTS, [_SHORTS]), "", "=x,0", [total], True)

        totals = dict.fromkeys(itertools.product(range(_ROWS), (0, 8)), _SHORTS(None))
        for k in range(0, _RUN, 4):
            halves = {column: place(1, k * _COLUMNS + 4 * column, _BYTES) for column in (0, 8)}
            levels = {column: build.load(half, align=1) for column, half in halves.items()}
            for row in range(_ROWS):
                four = build.load(place(0, row * _PANEL + k, _INTS.element), align=1)
                four = build.insert_element(_INTS(None), four, _INTS.element(0))
                four = build.bitcast(build.shuffle_vector(four, four, _INTS(None)), _BYTES)
                for column, own in levels.items():
                    terms = call_llvm(build, "x86.avx2.pmadd.ub.sw", _SHORTS, four, own)
                    totals[row, column] = kept(build.add(totals[row, column], terms))
        for (row, column), total in totals.items():
            target = place(2, row * _COLUMNS + column, _INTS)
            wide = call_llvm(build, "x86.avx2.pmadd.wd", _INTS, total, _SHORTS(1))
            build.store(build.add(build.load(target, align=4), wide), target, align=4)

    return types.void(codes, tiles, sums, *[types.int64] * 3), emit
