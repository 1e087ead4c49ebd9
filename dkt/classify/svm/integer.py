"""Sequential SGD in integers, straight from rows of 4 bits.

A row's block is a step times small whole *levels*, and a column's sum of steps (see `kernels`) is a
unit times int16 values. A step of SGD adds a whole multiple of the levels, rounded up or down at
random so that its expectation is right. Where a sum could overflow, it is halved and its unit
doubled. All products are exact, so any grouping of rows or columns gives the same bits.

A tile of columns stays in the second-level cache while it goes through its rows, four at a time.
A step corrects the later ones' scores through their products with its own row.

Among each 128 features, the weight of feature ``4 * j + k`` lies at ``32 * k + j``: that is the
order in which shifting 16-bit words brings out the codes.
"""

import itertools
import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from dkt.classify.svm.kernels import BIAS_RATE
from dkt.classify.svm.rows import GOLDEN
from dkt.core.jit import kernel
from dkt.core.simd import FEATURES, intrinsic
from dkt.store.bits import LINE

_WORDS = 32 if "+avx512bw" in FEATURES else 16 if "+avx2" in FEATURES else 8  # in a vector
_MULTIPLY_ADD = {32: "llvm.x86.avx512.pmaddw.d.512", 16: "llvm.x86.avx2.pmadd.wd"}
_SPAN = 1024 * _WORDS  # the bytes of a row whose products cannot overflow an int32 lane
_ROWS, _COLUMNS = 4, 5 if _WORDS == 32 else 2  # whose sums fit the registers
TILE = 5 if _WORDS == 32 else 4
_LARGEST, _TOP_LEVEL = 2**15 - 1, 15
_FIRST_MULTIPLE = 32

_SHORTS, _INTS = ir.VectorType(ir.IntType(16), _WORDS), ir.VectorType(ir.IntType(32), _WORDS // 2)
_LONG = ir.IntType(64)


def in_order(weights: np.ndarray) -> np.ndarray:
    """Return one column's weights in the order of the features."""
    return weights.reshape(-1, 4, LINE // 2).swapaxes(1, 2).ravel()


class _Emitter:
    """Writes the loops over codes and weights, whose sums LLVM would not keep in registers."""

    def __init__(self, context: Any, builder: Any, signature: Any, args: Any) -> None:
        self.builder = builder
        self.args = [
            context.make_array(kind)(context, builder, arg).data
            if isinstance(kind, types.Array)
            else arg
            for kind, arg in zip(signature.args, args, strict=True)
        ]

    def call(self, name: str, returns: Any, *args: Any) -> Any:
        kind = ir.FunctionType(returns, [arg.type for arg in args])
        return self.builder.call(
            cgutils.get_or_insert_function(self.builder.module, kind, name), args
        )

    def at(self, array: Any, *offsets: Any) -> Any:
        for offset in offsets:
            array = self.builder.gep(array, [_LONG(offset) if isinstance(offset, int) else offset])
        return array

    def item(self, array: Any, index: int) -> Any:
        return self.builder.load(self.at(array, index))

    def vector(self, array: Any, *offsets: Any) -> Any:
        """Return the address of a vector."""
        return self.builder.bitcast(self.at(array, *offsets), _SHORTS.as_pointer())

    def splat(self, value: Any) -> Any:
        short = self.builder.trunc(value, _SHORTS.element)
        first = self.builder.insert_element(_SHORTS(ir.Undefined), short, _INTS.element(0))
        return self.builder.shuffle_vector(first, first, ir.VectorType(_INTS.element, _WORDS)(None))

    def each_vector(self, rows: list[Any], start: Any, stop: Any) -> Any:
        """Loop over the bytes of `rows`, yielding a vector of each one's codes and their place."""
        build = self.builder
        with cgutils.for_range_slice(build, start, stop, _LONG(LINE)) as (byte, _):
            for word in range(0, LINE // 2, _WORDS):
                words = [build.load(self.vector(row, byte, 2 * word), align=1) for row in rows]
                for k in range(4):
                    shifted = [build.lshr(each, _SHORTS(4 * k)) for each in words]
                    codes = [build.and_(each, _SHORTS(15)) for each in shifted]
                    yield codes, (byte, byte, LINE // 2 * k + word)

    def sums(self, count: int) -> list[Any]:
        return [cgutils.alloca_once_value(self.builder, _INTS(None)) for _ in range(count)]

    def multiply_add(self, total: Any, a: Any, b: Any) -> None:
        """Add the products of `a` and `b` to the lanes of `total`, two to each."""
        build = self.builder
        if _WORDS in _MULTIPLY_ADD:  # LLVM fuses it with the sum where there is VNNI
            products = self.call(_MULTIPLY_ADD[_WORDS], _INTS, a, b)
        else:
            wide = build.mul(*(build.sext(x, ir.VectorType(_INTS.element, _WORDS)) for x in (a, b)))
            halves = (_INTS(list(range(k, _WORDS, 2))) for k in (0, 1))
            products = build.add(*(build.shuffle_vector(wide, wide, half) for half in halves))
        build.store(build.add(build.load(total), products), total)

    def collect(self, total: Any, place: Any) -> None:
        """Add the lanes of `total` to the int64 at `place`."""
        lanes = self.builder.sext(self.builder.load(total), ir.VectorType(_LONG, _INTS.count))
        whole = self.call(f"llvm.vector.reduce.add.v{_INTS.count}i64", _LONG, lanes)
        self.builder.store(self.builder.add(self.builder.load(place), whole), place)


@intrinsic
def _dots(_: Any, x: Any, rows: Any, v: Any, columns: Any, start: Any, stop: Any, out: Any) -> Any:
    """Add to `out` (columns, rows) the products of codes and weights, which lie at offsets."""

    def emit(*arguments: Any) -> None:
        code = _Emitter(*arguments)
        x, rows, v, columns, start, stop, out = code.args
        rows = [code.at(x, code.item(rows, r)) for r in range(_ROWS)]
        columns = [code.at(v, code.item(columns, c)) for c in range(_COLUMNS)]
        sums = code.sums(_COLUMNS * _ROWS)
        for codes, place in code.each_vector(rows, start, stop):
            weights = [code.builder.load(code.vector(each, *place), align=2) for each in columns]
            for total, pair in zip(sums, itertools.product(weights, codes), strict=True):
                code.multiply_add(total, *pair)
        for n, total in enumerate(sums):
            code.collect(total, code.at(out, n))

    return types.void(x, rows, v, columns, types.intp, types.intp, out), emit


@intrinsic
def _gram(_: Any, x: Any, rows: Any, zeros: Any, start: Any, stop: Any, out: Any) -> Any:
    """Add to `out` (rows, rows), above its diagonal, the products of the rows' levels."""

    def emit(*arguments: Any) -> None:
        code = _Emitter(*arguments)
        x, rows, zeros, start, stop, out = code.args
        rows = [code.at(x, code.item(rows, r)) for r in range(_ROWS)]
        zeros = [code.splat(code.item(zeros, r)) for r in range(_ROWS)]
        pairs = list(itertools.combinations(range(_ROWS), 2))
        sums = code.sums(len(pairs))
        for codes, _ in code.each_vector(rows, start, stop):
            levels = [code.builder.sub(*each) for each in zip(codes, zeros, strict=True)]
            for total, (a, b) in zip(sums, pairs, strict=True):
                code.multiply_add(total, levels[a], levels[b])
        for total, (a, b) in zip(sums, pairs, strict=True):
            code.collect(total, code.at(out, a * _ROWS + b))

    return types.void(x, rows, zeros, types.intp, types.intp, out), emit


@intrinsic
def _add(_: Any, row: Any, zero: Any, times: Any, v: Any, start: Any, stop: Any, out: Any) -> Any:
    """Add a row's levels to `v` so many `times`. Add v's sum to `out`; return its largest size."""

    def emit(*arguments: Any) -> Any:
        code = _Emitter(*arguments)
        build, (row, zero, times, v, start, stop, out) = code.builder, code.args
        zero, times, sums = code.splat(zero), code.splat(times), code.sums(4)
        peak = cgutils.alloca_once_value(build, _SHORTS(None))
        for n, ((codes,), place) in enumerate(code.each_vector([row], start, stop)):
            address = code.vector(v, *place)
            new = build.add(build.load(address, align=2), build.mul(build.sub(codes, zero), times))
            build.store(new, address, align=2)
            code.multiply_add(sums[n % 4], new, _SHORTS(1))
            size = code.call(f"llvm.abs.v{_WORDS}i16", _SHORTS, new, cgutils.false_bit)
            build.store(code.call(f"llvm.smax.v{_WORDS}i16", _SHORTS, build.load(peak), size), peak)
        for total in sums:
            code.collect(total, out)
        largest = code.call(
            f"llvm.vector.reduce.smax.v{_WORDS}i16", _SHORTS.element, build.load(peak)
        )
        return build.sext(largest, _LONG)

    return types.int64(row, types.int64, types.int64, v, types.intp, types.intp, out), emit


@kernel
def _move(
    row: np.ndarray, zero: int, times: int, v: np.ndarray, span: np.ndarray, summary: np.ndarray
) -> None:
    """Step along a `row` in one block, and put the sum and the peak of `v` in `summary`."""
    summary[0] = summary[1] = 0
    for start in range(span[0], span[1], _SPAN):
        peak = _add(row, zero, times, v, start, min(start + _SPAN, span[1]), summary)
        summary[1] = max(summary[1], peak)


@kernel
def _score(
    x: np.ndarray, rows: np.ndarray, v: np.ndarray, first: int, span: np.ndarray, out: np.ndarray
) -> None:
    """Fill `out` (TILE + 1, _ROWS) with one block's products of codes and the tile at `first`.

    `rows` are offsets in `x`. The last row of `out`, and one number more, are scratch.
    """
    for c in range(TILE):
        for r in range(_ROWS):
            out[c, r] = 0
    for c in range(0, min(TILE, len(v) - first), _COLUMNS):
        for k in range(_COLUMNS):
            out[TILE + k // _ROWS, k % _ROWS] = min(first + c + k, len(v) - 1) * v.shape[1]
        for start in range(span[0], span[1], _SPAN):
            _dots(x, rows, v, out[TILE], start, min(start + _SPAN, span[1]), out[c])


@kernel
def multiply(
    v: np.ndarray,
    unit: np.ndarray,
    x: np.ndarray,
    places: np.ndarray,
    scales: np.ndarray,
    edges: np.ndarray,
) -> np.ndarray:
    """Return the float32 products (rows, columns) of the rows `x` and the sums of steps."""
    products = np.zeros((len(x), len(v)), np.float32)
    dots, rows = np.empty((TILE + 2, _ROWS), np.int64), np.empty(_ROWS, np.int64)
    summaries = np.empty((TILE, 2), np.int64)
    for b in range(len(edges) - 1):
        for first in range(0, len(v), TILE):
            count = min(TILE, len(v) - first)
            for c in range(count):
                _move(x[0], np.int64(0), np.int64(0), v[first + c], edges[b:], summaries[c])
            for n in range(0, len(x), _ROWS):
                for r in range(_ROWS):
                    rows[r] = places[min(n + r, len(x) - 1)] * x.shape[1]
                _score(x, rows, v, first, edges[b:], dots)
                for row in range(n, min(n + _ROWS, len(x))):
                    for c in range(count):
                        levels = dots[c, row - n] - int(scales[row, b, 1]) * summaries[c, 0]
                        products[row, first + c] += levels * unit[first + c, b] * scales[row, b, 0]
    return products


@kernel
def descend(
    v: np.ndarray,
    bias: np.ndarray,
    unit: np.ndarray,
    targets: np.ndarray,
    rules: np.ndarray,
    x: np.ndarray,
    places: np.ndarray,
    scales: np.ndarray,
    edges: np.ndarray,
    labels: np.ndarray,
    draws: np.ndarray,
    seen: np.ndarray,
) -> None:
    """Make a step of SGD for each row in turn, changing `v`, `bias` and `unit` in place.

    Parameters
    ----------
    v, bias, unit
        int16 (columns, features), (columns, parts) and (columns, blocks). There is one part, or
        one for each block. A unit is 0 until its first step.
    targets, rules, labels, draws
        As for `kernels.descend`. Every row that is met weighs 1.
    x, places, scales, edges
        Packed rows of 4 bits, as `Packing` describes them, and where in `x` each row lies.
    seen
        (rows,): how many rows came before each, with those that no column meets.
    """
    blocks, parts = len(edges) - 1, bias.shape[1]
    met, pulls = np.empty(len(x), np.int64), np.empty((len(x), TILE), np.int8)
    rows, zeros = np.empty(_ROWS, np.int64), np.empty((blocks, _ROWS), np.int64)
    dots = np.empty((blocks, TILE + 2, _ROWS), np.int64)
    grams = np.empty((blocks, _ROWS, _ROWS), np.int64)
    summaries, nothing = np.empty((blocks, TILE, 2), np.int64), np.int64(0)
    for part in range(parts):
        own = range(part, part + 1 + blocks - parts)
        for first in range(0, len(v), TILE):
            count = min(TILE, len(v) - first)
            total = _list_pulls(targets[first:], rules[first:], count, labels, draws, met, pulls)
            for b in own:
                for c in range(count if total else 0):
                    _move(x[0], nothing, nothing, v[first + c], edges[b:], summaries[b, c])
            n = 0
            while n < total:
                for b in own:
                    for r in range(_ROWS):
                        row = met[min(n + r, total - 1)]
                        rows[r], zeros[b, r] = places[row] * x.shape[1], int(scales[row, b, 1])
                    _score(x, rows, v, first, edges[b:], dots[b])
                    for c in range(count):
                        for r in range(_ROWS):
                            dots[b, c, r] -= zeros[b, r] * summaries[b, c, 0]
                    grams[b, 0, 0] = -1  # not taken yet
                left, halved = min(_ROWS, total - n), False
                for r in range(left):
                    row = met[n]
                    for c in range(count):
                        column, pull = first + c, pulls[n, c]
                        shrink = 1 + rules[column, 1] * seen[row]
                        score = bias[column, part] * shrink
                        for b in own:
                            score += dots[b, c, r] * unit[column, b] * scales[row, b, 0]
                        if pull == 0 or pull * score >= shrink:
                            continue
                        move = pull * rules[column, 0]
                        bias[column, part] += BIAS_RATE * move / (shrink + rules[column, 1])
                        for b in own:
                            size, span = rules[column, 0] * scales[row, b, 0], edges[b:]
                            if size == 0:
                                continue
                            summary = summaries[b, c]
                            halved |= _make_room(v[column], unit[column, b:], size, span, summary)
                            times = pull * int(size / unit[column, b] + seen[row] * GOLDEN % 1)
                            _move(x[places[row]], zeros[b, r], times, v[column], span, summary)
                            for later in range(r + 1, left):
                                if pulls[n + later - r, c]:
                                    _take_gram(x, rows, zeros[b], span, grams[b])
                                    dots[b, c, later] += times * grams[b, r, later]
                    n += 1
                    if halved:  # the scores in hand are in the old unit
                        break


@kernel
def _list_pulls(
    targets: np.ndarray,
    rules: np.ndarray,
    count: int,
    labels: np.ndarray,
    draws: np.ndarray,
    met: np.ndarray,
    pulls: np.ndarray,
) -> int:
    """List the rows that any of the first `count` columns meets, with their signs; say how many."""
    total = 0
    for row in range(len(labels)):
        any_pull = False
        for c in range(count):
            target = targets[c, labels[row]]
            pulls[total, c] = target * ((target > 0) | (draws[row] < rules[c, 2]))
            any_pull |= pulls[total, c] != 0
        met[total] = row
        total += any_pull
    return total


@kernel
def _make_room(
    v: np.ndarray, unit: np.ndarray, size: float, span: np.ndarray, summary: np.ndarray
) -> bool:
    """Halve one block of `v` until a step of this `size` cannot overflow it. Say if it was."""
    if unit[0] == 0:
        unit[0] = size / _FIRST_MULTIPLE
    halved = False
    while summary[1] + _TOP_LEVEL * math.ceil(min(size / unit[0], _LARGEST)) > _LARGEST:
        block = v[2 * span[0] : 2 * span[1]]
        for k in range(len(block)):
            block[k] = (block[k] + (block[k] >> 1 & 1)) >> 1  # halves round to even
        unit[0], summary[1], halved = 2 * unit[0], (summary[1] + 1) // 2, True
    return halved


@kernel
def _take_gram(
    x: np.ndarray, rows: np.ndarray, zeros: np.ndarray, span: np.ndarray, out: np.ndarray
) -> None:
    if out[0, 0]:
        for n in range(out.size):
            out[n // _ROWS, n % _ROWS] = 0
        for start in range(span[0], span[1], _SPAN):
            _gram(x, rows, zeros, start, min(start + _SPAN, span[1]), out)
