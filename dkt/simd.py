"""Vectors of eight float32 lanes, for use inside kernels.

LLVM vectorises simple loops by itself, but does not keep a tile of sums in registers. With these
a kernel can. They compile to AVX2 or NEON instructions, or to scalar code where there are none.

An `index` counts elements from the start of a C-contiguous array of any shape, and is not checked.
Vectors support ``+``, ``-``, ``*`` and ``/``.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import models, overload, register_model

intrinsic: Any = extending.intrinsic  # numba's stub hides that callers omit the first argument

LANES = 8
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTEGER = ir.IntType(32)


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="float32x8")


_vector = _VectorType()


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: Any) -> None:
        super().__init__(manager, vector_type, _FLOATS)


def _holds(array: Any, dtype: Any) -> bool:
    return isinstance(array, types.Array) and array.dtype == dtype and array.layout == "C"


def _address(context: Any, builder: Any, signature: Any, args: Any, pointee: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    return builder.bitcast(builder.gep(data, [args[1]]), pointee.as_pointer())


def _call(builder: Any, name: str, args: Any, returns: Any = _FLOATS) -> Any:
    function_type = ir.FunctionType(returns, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, function_type, f"llvm.{name}.v8f32")
    return builder.call(function, args, fastmath=("reassoc", "contract", "nsz"))


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """Return eight values of a float32 array, from `index` on."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, signature, args, _FLOATS), align=4)

    return (_vector(array, types.intp), emit) if _holds(array, types.float32) else None


@intrinsic
def load_half(_: Any, array: Any, index: Any) -> Any:
    """Return eight values of a float16 array, passed as its uint16 view, from `index` on."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        halves = ir.VectorType(ir.HalfType(), LANES)
        values = builder.load(_address(context, builder, signature, args, halves), align=2)
        return builder.fpext(values, _FLOATS)

    return (_vector(array, types.intp), emit) if _holds(array, types.uint16) else None


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write `vector` into a float32 array, from `index` on."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[2], _address(context, builder, signature, args, _FLOATS), align=4)
        return context.get_dummy_value()

    return (types.none(array, types.intp, _vector), emit) if _holds(array, types.float32) else None


@intrinsic
def splat(_: Any, value: Any) -> Any:
    """Return a vector with `value` in every lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = builder.insert_element(_FLOATS(ir.Undefined), args[0], _INTEGER(0))
        return builder.shuffle_vector(first, first, ir.VectorType(_INTEGER, LANES)([0] * LANES))

    return _vector(types.float32), emit


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """Return ``a * b + c``."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call(builder, "fmuladd", args)

    return _vector(_vector, _vector, _vector), emit


@intrinsic
def total(_: Any, vector: Any) -> Any:
    """Return the sum of the lanes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        scalar = ir.FloatType()
        return _call(builder, "vector.reduce.fadd", [scalar(0), args[0]], scalar)

    return types.float32(_vector), emit


@intrinsic
def any_greater(_: Any, a: Any, b: Any) -> Any:
    """Return whether ``a > b`` in any lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_ordered(">", *args), ir.IntType(LANES))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(_vector, _vector), emit


@intrinsic
def largest(_: Any, vector: Any) -> Any:
    """Return the largest of the lanes, none of which may be NaN."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result = _call(builder, "vector.reduce.fmax", args, ir.FloatType())
        result.fastmath.add("nnan")
        return result

    return types.float32(_vector), emit


@intrinsic
def add_four(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Add the first four lanes of `vector` to a float32 array, from `index` on."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        four = builder.shuffle_vector(args[2], args[2], ir.VectorType(_INTEGER, 4)([0, 1, 2, 3]))
        address = _address(context, builder, signature, args, four.type)
        builder.store(builder.fadd(builder.load(address, align=4), four), address, align=4)
        return context.get_dummy_value()

    return (types.none(array, types.intp, _vector), emit) if _holds(array, types.float32) else None


@intrinsic
def four_totals(_: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """Return a vector whose first four lanes are the sums of the lanes of `a`, `b`, `c` and `d`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def fold(left: Any, right: Any, lanes: list[int], partner: int) -> Any:
            masks = (lanes, [lane ^ partner for lane in lanes])
            picks = (ir.VectorType(_INTEGER, LANES)(mask) for mask in masks)
            return builder.fadd(*(builder.shuffle_vector(left, right, pick) for pick in picks))

        interleaved = [0, 8, 1, 9, 4, 12, 5, 13]
        pairs = [fold(args[first], args[first + 1], interleaved, 2) for first in (0, 2)]
        halves = fold(pairs[0], pairs[1], [0, 1, 8, 9, 4, 5, 12, 13], 2)
        return fold(halves, halves, list(range(LANES)), 4)

    return _vector(_vector, _vector, _vector, _vector), emit


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start to bring the cache line at `index` near. An index out of range does no harm."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _address(context, builder, signature, args, ir.IntType(8))
        function_type = ir.FunctionType(ir.VoidType(), [address.type, *[_INTEGER] * 3])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        read, first_level, data = map(_INTEGER, (0, 3, 1))
        builder.call(function, [address, read, first_level, data])
        return context.get_dummy_value()

    return types.none(array, types.intp), emit


def _lanewise(instruction: Callable[[Any, Any, Any], Any]) -> Any:
    """Make a function of two vectors from ``instruction(builder, a, b)``."""

    @intrinsic
    def apply(_: Any, a: Any, b: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return instruction(builder, *args)

        return _vector(_vector, _vector), emit

    return apply


maximum = _lanewise(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))
minimum = _lanewise(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))


def _overload(python_operator: Any, instruction: Any) -> None:
    apply = _lanewise(instruction)

    @overload(python_operator)
    def for_vectors(a: Any, b: Any) -> Any:
        def implementation(a: Any, b: Any) -> Any:
            return apply(a, b)

        return implementation if a == b == _vector else None


for _operators, _instruction in {
    (operator.add, operator.iadd): ir.IRBuilder.fadd,
    (operator.sub, operator.isub): ir.IRBuilder.fsub,
    (operator.mul, operator.imul): ir.IRBuilder.fmul,
    (operator.truediv, operator.itruediv): ir.IRBuilder.fdiv,
}.items():
    for _operator in _operators:
        _overload(_operator, _instruction)
