"""Vectors of float32 lanes, for use inside kernels.

LLVM vectorises simple loops by itself, but does not keep a tile of sums in registers. With these
a kernel can. They compile to AVX or NEON instructions, or to scalar code where there are none.

A plain vector has `LANES` lanes on every machine. A wide one has `WIDE`, which is twice as many
where the processor has AVX-512. Both support ``+``, ``-``, ``*`` and ``/``. An `index` counts
elements from the start of a C-contiguous array of any shape, and is not checked.
"""

import operator
import platform
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import models, overload, register_model

intrinsic: Any = extending.intrinsic  # numba's stub hides that callers omit the first argument

# numba files its cached code under these features too, so no machine loads another's width.
FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
LANES = 8
WIDE = 16 if "+avx512f" in FEATURES else LANES
# Without an instruction for it, LLVM would call a routine that numba does not link.
_CONVERTS_HALVES = "+f16c" in FEATURES or platform.machine().lower() in ("arm64", "aarch64")
_INTEGER = ir.IntType(32)


class _Vector(types.Type):
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(name=f"float32x{lanes}")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Any) -> None:
        super().__init__(manager, vector, _floats(vector.lanes))


def _floats(lanes: int) -> Any:
    return ir.VectorType(ir.FloatType(), lanes)


def _alike(*vectors: Any) -> bool:
    return isinstance(vectors[0], _Vector) and len(set(vectors)) == 1


def _holds(array: Any, dtype: Any) -> bool:
    return isinstance(array, types.Array) and array.dtype == dtype and array.layout == "C"


def _address(context: Any, builder: Any, signature: Any, args: Any, pointee: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    return builder.bitcast(builder.gep(data, [args[1]]), pointee.as_pointer())


def call_llvm(builder: Any, name: str, returns: Any, *args: Any, fastmath: tuple = ()) -> Any:
    """Emit a call of one of LLVM's own functions, whose `name` lacks the ``llvm.``."""
    function_type = ir.FunctionType(returns, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, function_type, f"llvm.{name}")
    return builder.call(function, args, fastmath=fastmath)


def _call(builder: Any, name: str, args: Any, returns: Any) -> Any:
    name = f"{name}.v{args[-1].type.count}f32"
    return call_llvm(builder, name, returns, *args, fastmath=("reassoc", "contract", "nsz"))


def _pick(builder: Any, left: Any, right: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(left, right, ir.VectorType(_INTEGER, len(lanes))(list(lanes)))


def _from_halves(builder: Any, halves: Any) -> Any:
    """Return the float32 values of a vector of float16, which is given as integers."""
    lanes = halves.type.count
    floats, integers = _floats(lanes), ir.VectorType(_INTEGER, lanes)
    if _CONVERTS_HALVES:
        return builder.fpext(builder.bitcast(halves, ir.VectorType(ir.HalfType(), lanes)), floats)

    def each(number: int) -> Any:
        return integers([number] * lanes)

    bits = builder.sext(halves, integers)
    size, sign = builder.and_(bits, each(0x7FFF)), builder.and_(bits, each(-(2**31)))
    is_finite, is_subnormal = (builder.icmp_signed("<", size, each(n)) for n in (0x7C00, 0x400))
    rebias = builder.select(is_finite, each((127 - 15) << 23), each((255 - 31) << 23))
    normal = builder.add(builder.shl(size, each(13)), rebias)
    subnormal = builder.fmul(builder.sitofp(size, floats), floats([2.0**-24] * lanes))
    size = builder.select(is_subnormal, builder.bitcast(subnormal, integers), normal)
    return builder.bitcast(builder.or_(size, sign), floats)


def _makers(lanes: int) -> tuple[Any, Any, Any]:
    """Return the three functions that make a vector of so many lanes."""
    vector, floats = _Vector(lanes), _floats(lanes)

    @intrinsic
    def load(_: Any, array: Any, index: Any) -> Any:
        """Return values of a float32 array, from `index` on."""

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.load(_address(context, builder, signature, args, floats), align=4)

        return (vector(array, types.intp), emit) if _holds(array, types.float32) else None

    @intrinsic
    def load_half(_: Any, array: Any, index: Any) -> Any:
        """Return values of a float16 array, passed as its uint16 view, from `index` on."""

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            halves = ir.VectorType(ir.IntType(16), lanes)
            values = builder.load(_address(context, builder, signature, args, halves), align=2)
            return _from_halves(builder, values)

        return (vector(array, types.intp), emit) if _holds(array, types.uint16) else None

    @intrinsic
    def splat(_: Any, value: Any) -> Any:
        """Return a vector with `value` in every lane."""

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            first = builder.insert_element(floats(ir.Undefined), args[0], _INTEGER(0))
            return _pick(builder, first, first, [0] * lanes)

        return vector(types.float32), emit

    return load, load_half, splat


load, load_half, splat = _makers(LANES)
wide_load, wide_load_half, wide_splat = _makers(WIDE)


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write `vector` into a float32 array, from `index` on."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[2], _address(context, builder, signature, args, args[2].type), align=4)
        return context.get_dummy_value()

    fits = _holds(array, types.float32) and _alike(vector)
    return (types.none(array, types.intp, vector), emit) if fits else None


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """Return ``a * b + c``."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call(builder, "fmuladd", args, args[0].type)

    return (a(a, b, c), emit) if _alike(a, b, c) else None


@intrinsic
def square_root(_: Any, vector: Any) -> Any:
    """Return the square root of each lane, rounded as NumPy's is."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call(builder, "sqrt", args, args[0].type)

    return (vector(vector), emit) if _alike(vector) else None


@intrinsic
def total(_: Any, vector: Any) -> Any:
    """Return the sum of the lanes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        scalar = ir.FloatType()
        return _call(builder, "vector.reduce.fadd", [scalar(0), args[0]], scalar)

    return (types.float32(vector), emit) if _alike(vector) else None


@intrinsic
def any_greater(_: Any, a: Any, b: Any) -> Any:
    """Return whether ``a > b`` in any lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_ordered(">", *args), ir.IntType(a.lanes))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return (types.boolean(a, b), emit) if _alike(a, b) else None


@intrinsic
def largest(_: Any, vector: Any) -> Any:
    """Return the largest of the lanes, none of which may be NaN."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result = _call(builder, "vector.reduce.fmax", args, ir.FloatType())
        result.fastmath.add("nnan")
        return result

    return (types.float32(vector), emit) if _alike(vector) else None


@intrinsic
def add_four(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Add the first four lanes of `vector` to a float32 array, from `index` on."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        four = _pick(builder, args[2], args[2], range(4))
        address = _address(context, builder, signature, args, four.type)
        builder.store(builder.fadd(builder.load(address, align=4), four), address, align=4)
        return context.get_dummy_value()

    fits = _holds(array, types.float32) and _alike(vector)
    return (types.none(array, types.intp, vector), emit) if fits else None


@intrinsic
def four_totals(_: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """Return a vector whose first four lanes are the sums of the lanes of `a`, `b`, `c` and `d`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def fold(left: Any, right: Any, four: list[int], partner: int) -> Any:
            """Add neighbouring lanes. Each group of four lanes keeps to itself, which is cheap."""
            lanes = [start + lane for start in range(0, a.lanes, 4) for lane in four]
            masks = lanes, [lane ^ partner for lane in lanes]
            return builder.fadd(*(_pick(builder, left, right, mask) for mask in masks))

        pairs = [fold(args[i], args[i + 1], [0, a.lanes, 1, a.lanes + 1], 2) for i in (0, 2)]
        sums, apart = fold(pairs[0], pairs[1], [0, 1, a.lanes, a.lanes + 1], 2), a.lanes // 2
        while apart >= 4:
            sums, apart = fold(sums, sums, [0, 1, 2, 3], apart), apart // 2
        return sums

    return (a(a, b, c, d), emit) if _alike(a, b, c, d) else None


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start to bring the cache line at `index` near. An index out of range does no harm."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _address(context, builder, signature, args, ir.IntType(8))
        read, first_level, data = map(_INTEGER, (0, 3, 1))
        call_llvm(builder, "prefetch.p0", ir.VoidType(), address, read, first_level, data)
        return context.get_dummy_value()

    return types.none(array, types.intp), emit


def _lanewise(instruction: Callable[[Any, Any, Any], Any]) -> Any:
    """Make a function of two vectors from ``instruction(builder, a, b)``."""

    @intrinsic
    def apply(_: Any, a: Any, b: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return instruction(builder, *args)

        return (a(a, b), emit) if _alike(a, b) else None

    return apply


maximum = _lanewise(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))
minimum = _lanewise(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))


def _overload(python_operator: Any, instruction: Any) -> None:
    apply = _lanewise(instruction)

    @overload(python_operator)
    def for_vectors(a: Any, b: Any) -> Any:
        def implementation(a: Any, b: Any) -> Any:
            return apply(a, b)

        return implementation if _alike(a, b) else None


for _operators, _instruction in {
    (operator.add, operator.iadd): ir.IRBuilder.fadd,
    (operator.sub, operator.isub): ir.IRBuilder.fsub,
    (operator.mul, operator.imul): ir.IRBuilder.fmul,
    (operator.truediv, operator.itruediv): ir.IRBuilder.fdiv,
}.items():
    for _operator in _operators:
        _overload(_operator, _instruction)
