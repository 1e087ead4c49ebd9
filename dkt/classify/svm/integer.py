"""Sequential SGD in integers, straight from rows of 4 bits.

A row's block is a step times small whole *levels*, and a column's sum of steps (see `kernels`) is a
unit times int16 values. A step of SGD adds a whole multiple of the levels, rounded up or down at
random so that its expectation is right. Where a sum could overflow, it is halved and its unit
doubled. Products are exact, so any grouping of rows or columns gives the same bits.

A column stays in the second-level cache while it goes through the rows that it meets. With wide
vectors that cache sets the pace, so one trip through a column applies the steps of its last few
rows and scores its next few. A step corrects the later scores through their rows' products.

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
from dkt.core.simd import FEATURES, call_llvm, intrinsic
from dkt.store.bits import LINE

_TILE = 4  # the columns that score the same rows in turn
_WORDS = 32 if "+avx512bw" in FEATURES else 16 if "+avx2" in FEATURES else 8  # in a vector
_FEW = 2 if _WORDS == 32 else 1  # rows a trip; with more, their products cost more than they save
_MULTIPLY_ADD = {32: "x86.avx512.pmaddw.d.512", 16: "x86.avx2.pmadd.wd"}
_SPAN = 1024 * _WORDS  # the bytes of a row whose products cannot overflow an int32 lane
_LARGEST, _TOP_LEVEL = 2**15 - 1, 15
_FIRST_MULTIPLE = 32

_INT, _LONG = ir.IntType(32), ir.IntType(64)
_SHORTS, _INTS = ir.VectorType(ir.IntType(16), _WORDS), ir.VectorType(_INT, _WORDS // 2)


def in_order(weights: np.ndarray) -> np.ndarray:
    """Return one column's weights in the order of the features."""
    return weights.reshape(-1, 4, LINE // 2).swapaxes(1, 2).ravel()


class _Trip:
    """Writes the loop of `_trip`, whose sums LLVM would not keep in registers."""

    def __init__(self, builder: Any, v: Any, rows: Any, steps: Any) -> None:
        self.build, self.v, self.rows, self.steps = builder, v, rows, steps
        self.pairs = list(itertools.combinations_with_replacement(range(_FEW), 2))
        self.sums = [cgutils.alloca_once_value(builder, _INTS(None)) for _ in self.pairs]

    def loop(self, pending: int, start: Any, stop: Any) -> None:
        """Apply so many steps, and take the products."""
        build, steps = self.build, self.table(self.steps, pending)
        rows, shift = self.table(self.rows, _FEW), _LONG(0)
        for _, zero, times in steps:
            shift = build.sub(shift, build.mul(zero, times))
        zeros, times = [self.splat(row[1]) for row in rows], [self.splat(step[2]) for step in steps]
        shift = self.splat(shift)
        with cgutils.for_range_slice(build, start, stop, _LONG(LINE)) as (byte, _):
            for _, _, ahead in rows:
                place = build.gep(self.pointer(ahead), [byte])
                call_llvm(build, "prefetch.p0", ir.VoidType(), place, _INT(0), _INT(2), _INT(1))
            for word in range(0, LINE // 2, _WORDS):
                words = [
                    build.load(self.vector(self.pointer(each[0]), byte, _LONG(2 * word)), align=1)
                    for each in rows + steps
                ]
                for k in range(4):
                    codes = [build.and_(build.lshr(w, _SHORTS(4 * k)), _SHORTS(15)) for w in words]
                    place = self.vector(self.v, byte, byte, _LONG(LINE // 2 * k + word))
                    weights = build.load(place, align=2)
                    for factors in zip(codes[_FEW:], times, strict=True):
                        weights = build.add(weights, build.mul(*factors))
                    if pending:
                        build.store(weights := build.add(weights, shift), place, align=2)
                    levels = list(map(build.sub, codes, zeros))
                    for total, (a, b) in zip(self.sums, self.pairs, strict=True):
                        self.multiply_add(total, levels[a], weights if a == b else levels[b])

    def collect(self, out: Any) -> None:
        """Add the sums' lanes to `out`."""
        build = self.build
        for total, (a, b) in zip(self.sums, self.pairs, strict=True):
            lanes = build.sext(build.load(total), ir.VectorType(_LONG, _INTS.count))
            whole = call_llvm(build, f"vector.reduce.add.v{_INTS.count}i64", _LONG, lanes)
            place = build.gep(out, [_LONG(a * _FEW + b)])
            build.store(build.add(build.load(place), whole), place)

    def multiply_add(self, total: Any, a: Any, b: Any) -> None:
        """Add the products of `a` and `b` to the lanes of `total`, two to each."""
        build = self.build
        if _WORDS in _MULTIPLY_ADD:  # LLVM fuses it with the sum where there is VNNI
            products = call_llvm(build, _MULTIPLY_ADD[_WORDS], _INTS, a, b)
        else:
            wide = build.mul(*(build.sext(each, ir.VectorType(_INT, _WORDS)) for each in (a, b)))
            halves = (_INTS(list(range(k, _WORDS, 2))) for k in (0, 1))
            products = build.add(*(build.shuffle_vector(wide, wide, half) for half in halves))
        build.store(build.add(build.load(total), products), total)

    def table(self, array: Any, count: int) -> list[list[Any]]:
        places = np.arange(3 * count).reshape(-1, 3).tolist()
        return [[self.build.load(self.build.gep(array, [_LONG(n)])) for n in row] for row in places]

    def pointer(self, address: Any) -> Any:
        return self.build.inttoptr(address, cgutils.voidptr_t)

    def vector(self, array: Any, *offsets: Any) -> Any:
        for offset in offsets:
            array = self.build.gep(array, [offset])
        return self.build.bitcast(array, _SHORTS.as_pointer())

    def splat(self, value: Any) -> Any:
        short = self.build.trunc(value, _SHORTS.element)
        first = self.build.insert_element(_SHORTS(None), short, _INT(0))
        return self.build.shuffle_vector(first, first, ir.VectorType(_INT, _WORDS)(None))


@intrinsic
def _span(
    _: Any, v: Any, rows: Any, steps: Any, out: Any, pending: Any, start: Any, stop: Any
) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kinds = zip(signature.args, args[:4], strict=False)
        *arrays, out = (context.make_array(kind)(context, builder, a).data for kind, a in kinds)
        trip, (pending, start, stop) = _Trip(builder, *arrays), args[4:]
        for count in range(_FEW + 1):
            with builder.if_then(builder.icmp_signed("==", pending, _LONG(count))):
                trip.loop(count, start, stop)
        trip.collect(out)

    return types.void(v, rows, steps, out, *[types.int64] * 3), emit


@kernel
def _trip(
    v: np.ndarray, edges: np.ndarray, rows: np.ndarray, steps: np.ndarray, out: np.ndarray
) -> None:
    """Go through one block of a column `v`, which lies between the first two `edges`.

    Parameters
    ----------
    rows
        (_FEW, 3): a row's address, its zero, and the address of a row to fetch meanwhile.
    steps
        (_FEW + 1, 3): a row's address, its zero, and the multiple to add. The last number of all
        says how many are pending, and becomes 0.
    out
        (_FEW, _FEW): gets the `rows`' scores on the diagonal, and their products above it.
    """
    for n in range(_FEW**2):
        out[n // _FEW, n % _FEW] = 0
    for start in range(edges[0], edges[1], _SPAN):
        _span(v, rows, steps, out, steps[-1, -1], start, min(start + _SPAN, edges[1]))
    steps[-1, -1] = 0


@kernel
def _list_rows(met: np.ndarray, x: np.ndarray, zeros: np.ndarray, rows: np.ndarray) -> None:
    """Describe for a `_trip` the first rows of `met`, of which the last may have to repeat."""
    for r in range(_FEW):
        n, later = met[min(r, len(met) - 1)], met[min(r + _FEW, len(met) - 1)]
        rows[r, 0], rows[r, 1], rows[r, 2] = x[n], zeros[n], x[later]


@kernel
def multiply(
    v: np.ndarray, unit: np.ndarray, x: np.ndarray, scales: np.ndarray, edges: np.ndarray
) -> np.ndarray:
    """Return the float32 products (rows, columns) of the rows at `x` and the sums of steps."""
    products, every = np.zeros((len(x), len(v)), np.float32), np.arange(len(x))
    rows, steps = np.empty((_FEW, 3), np.int64), np.zeros((_FEW + 1, 3), np.int64)
    dots = np.empty((_FEW, _FEW), np.int64)
    for b in range(len(edges) - 1):
        for first in range(0, len(v), _TILE):
            for n in range(0, len(x), _FEW):
                _list_rows(every[n:], x, scales[:, b, 1], rows)
                for c in range(first, min(first + _TILE, len(v))):
                    _trip(v[c], edges[b:], rows, steps, dots)
                    for r in range(min(_FEW, len(x) - n)):
                        products[n + r, c] += dots[r, r] * unit[c, b] * scales[n + r, b, 0]
    return products


@kernel
def descend(
    v: np.ndarray,
    bias: np.ndarray,
    unit: np.ndarray,
    targets: np.ndarray,
    rules: np.ndarray,
    x: np.ndarray,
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
    x, scales, edges
        Packed rows of 4 bits, as `Packing` describes them. `x` has the address of each row's codes,
        since rows lie in several arrays; the caller keeps those alive.
    seen
        (rows,): how many rows came before each, with those that no column meets.
    """
    blocks, parts = len(edges) - 1, bias.shape[1]
    rows, steps = np.empty((_FEW, 3), np.int64), np.zeros((blocks, _FEW + 1, 3), np.int64)
    dots, spare = np.empty((blocks, _FEW, _FEW), np.int64), np.empty((_FEW, _FEW), np.int64)
    met, bounds = np.empty(len(x), np.int64), np.full(unit.shape, _LARGEST)  # on the values' sizes
    for classifier in range(len(v) * parts):
        c, part = classifier // parts, classifier % parts
        own, step, decay = range(part, part + 1 + blocks - parts), rules[c, 0], rules[c, 1]
        left = met[: _list_met(targets[c], rules[c, 2], labels, draws, met)]
        while len(left):
            for b in own:
                _list_rows(left, x, scales[:, b, 1], rows)
                _trip(v[c], edges[b:], rows, steps[b], dots[b])
            halved, r = False, 0
            while r < min(_FEW, len(left)) and not halved:  # or the scores are in an old unit
                n = left[r]
                pull, shrink = targets[c, labels[n]], 1 + decay * seen[n]
                score = bias[c, part] * shrink
                for b in own:
                    score += dots[b, r, r] * unit[c, b] * scales[n, b, 0]
                violated = pull * score < shrink
                bias[c, part] += violated * BIAS_RATE * pull * step / (shrink + decay)
                for b in own:
                    size = step * scales[n, b, 0]
                    if not (violated and size):
                        continue
                    unit[c, b] = before = unit[c, b] or size / _FIRST_MULTIPLE
                    if bounds[c, b] + _growth(size, before) > _LARGEST:
                        _trip(v[c], edges[b:], rows, steps[b], spare)
                        block = v[c, 2 * edges[b] : 2 * edges[b + 1]]
                        unit[c, b], bounds[c, b] = _make_room(block, before, size)
                        halved |= unit[c, b] > before
                    bounds[c, b] += _growth(size, unit[c, b])
                    times = pull * int(size / unit[c, b] + seen[n] * GOLDEN % 1)
                    new = steps[b, steps[b, -1, -1]]
                    new[0], new[1], new[2] = rows[r, 0], scales[n, b, 1], times
                    steps[b, -1, -1] += 1
                    for later in range(r + 1, _FEW):
                        dots[b, later, later] += times * dots[b, r, later]
                r += 1
            left = left[r:]
        for b in own:
            if steps[b, -1, -1]:
                _trip(v[c], edges[b:], rows, steps[b], spare)


@kernel
def _list_met(
    targets: np.ndarray, rate: float, labels: np.ndarray, draws: np.ndarray, met: np.ndarray
) -> int:
    """List the rows that a column meets, and return how many they are."""
    count = 0
    for n in range(len(labels)):
        met[count], target = n, targets[labels[n]]
        count += (target > 0) | ((target < 0) & (draws[n] < rate))
    return count


@kernel
def _make_room(v: np.ndarray, unit: float, size: float) -> tuple[float, int]:
    """Halve a block until a step of this `size` cannot overflow it. Return its unit and peak."""
    low = high = np.int16(0)
    for k in range(len(v)):
        low, high = min(low, v[k]), max(high, v[k])
    peak = max(-np.int64(low), np.int64(high))
    while peak + _growth(size, unit) > _LARGEST:
        for k in range(len(v)):
            v[k] = (v[k] + (v[k] >> 1 & 1)) >> 1  # halves round to even
        unit, peak = 2 * unit, (peak + 1) // 2
    return unit, int(peak)


@kernel
def _growth(size: float, unit: float) -> int:
    return _TOP_LEVEL * math.ceil(min(size / unit, _LARGEST))
