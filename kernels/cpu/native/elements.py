"""Moving between float32 and the types that weights and KV are stored in."""

from typing import Any

from llvmlite import ir
from numba import types

from splitserve.kernels.cpu.native.language import F32, I32, Value, primitive
from splitserve.kernels.cpu.native.vectors import emit_splat

_I16 = ir.IntType(16)
_STORAGE = {"int8": ir.IntType(8), "bfloat16": _I16, "float16": ir.HalfType(), "float32": F32}
_LARGEST = {"bfloat16": (2 - 2**-7) * 2.0**127, "float16": 65504.0, "float32": (2 - 2**-23) * 2.0**127}


def emit_widen(builder: Any, dtype: str, address: Value, lanes: int) -> Value:
    """Load consecutive elements as a vector of float32."""
    floats, words = ir.VectorType(F32, lanes), ir.VectorType(I32, lanes)
    stored = builder.load(
        builder.inttoptr(address, ir.VectorType(_STORAGE[dtype], lanes).as_pointer()), align=1
    )
    if dtype == "int8":
        return builder.sitofp(builder.sext(stored, words), floats)
    if dtype == "bfloat16":
        return builder.bitcast(builder.shl(builder.zext(stored, words), words([16] * lanes)), floats)
    return builder.fpext(stored, floats) if dtype == "float16" else stored


def emit_widen_pairs(builder: Any, address: Value, lanes: int, half: int) -> Value:
    """Load the even (0) or odd (1) half of consecutive bfloat16 numbers, with only a shift or a mask."""
    pairs = builder.load(builder.inttoptr(address, ir.VectorType(I32, lanes).as_pointer()), align=2)
    operation, operand = (builder.and_, -1 << 16) if half else (builder.shl, 16)
    return builder.bitcast(
        operation(pairs, emit_splat(builder, I32(operand), lanes)), ir.VectorType(F32, lanes)
    )


def element_reader(dtype: str) -> Any:
    """Make `read(address)`."""
    return primitive(types.float32, types.int64)(
        lambda builder, address: builder.extract_element(emit_widen(builder, dtype, address, 1), I32(0))
    )


def element_writer(dtype: str) -> Any:
    """Make `write(address, value)`, which rounds to the nearest even and always stores a finite number.

    Attention gives later positions a weight of zero, which only cancels them if they are finite.
    """

    def emit(builder: Any, address: Value, value: Value) -> None:
        for comparison, bound in (("<", F32(_LARGEST[dtype])), (">", F32(-_LARGEST[dtype]))):
            value = builder.select(builder.fcmp_ordered(comparison, value, bound), value, bound)
        if dtype == "float16":
            value = builder.fptrunc(value, ir.HalfType())
        elif dtype == "bfloat16":
            bits = builder.bitcast(value, I32)
            odd = builder.and_(builder.lshr(bits, I32(16)), I32(1))
            value = builder.trunc(
                builder.lshr(builder.add(builder.add(bits, odd), I32(0x7FFF)), I32(16)), _I16
            )
        builder.store(value, builder.inttoptr(address, value.type.as_pointer()))

    return primitive(types.void, types.int64, types.float32)(emit)
