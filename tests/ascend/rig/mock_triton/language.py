"""Where the interpreter differs from Ascend's Triton."""

import sys
import types

import numpy
import triton.language as tl
from triton import _utils
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

_cast, _binary_op = InterpreterBuilder.cast_impl, InterpreterBuilder.binary_op
_unary_op, _dot = InterpreterBuilder.unary_op, InterpreterBuilder.create_dot


def _widened(handle):
    """The interpreter holds bfloat16 as uint16, and would compute on those integers."""
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(numpy.uint32) << 16).view(numpy.float32), tl.float32)


def _narrowed(values):
    bits = values.astype(numpy.float32).view(numpy.uint32)
    to_nearest_even = bits + 0x7FFF + ((bits >> 16) & 1)
    return TensorHandle((to_nearest_even >> 16).astype(numpy.uint16), tl.bfloat16)


def cast(builder, source, dtype):
    source = _widened(source)
    return _narrowed(source.data) if dtype.scalar == tl.bfloat16 else _cast(builder, source, dtype)


def binary_op(builder, left, right, operator):
    result = _binary_op(builder, _widened(left), _widened(right), operator)
    if result.data.dtype == bool:
        return TensorHandle(result.data, tl.int1)
    return _narrowed(result.data) if left.dtype.scalar == tl.bfloat16 else result


def unary_op(builder, operand, operator):
    result = _unary_op(builder, _widened(operand), operator)
    return _narrowed(result.data) if operand.dtype.scalar == tl.bfloat16 else result


def dot(builder, left, right, *rest):
    return _dot(builder, _widened(left), _widened(right), *rest)


def arange(semantic, start, end, *, ret_ty=None):
    """Of any length, and not of powers of two alone."""
    values = TensorHandle(numpy.arange(start, end, dtype=numpy.int32), tl.int32)
    return tl.tensor(values, tl.block_type(tl.int32, [end - start]))


def _tensor(values, dtype):
    kind = tl.block_type(dtype, list(values.shape)) if values.ndim else dtype
    return tl.tensor(TensorHandle(numpy.atleast_1d(values), dtype), kind)


def _window(offsets, sizes, strides):
    numbers = (map(int, map(tl.core._unwrap_if_constexpr, x)) for x in (offsets, sizes, strides))
    return tuple(slice(at, at + n * step, step) for at, n, step in zip(*numbers, strict=True))


def extract_slice(ful, offsets, sizes, strides):
    return _tensor(ful.handle.data[_window(offsets, sizes, strides)].copy(), ful.dtype)


def insert_slice(ful, sub, offsets, sizes, strides):
    values = ful.handle.data.copy()
    values[_window(offsets, sizes, strides)] = sub.handle.data
    return _tensor(values, ful.dtype)


def get_element(source, indice):
    return _tensor(source.handle.data[tuple(map(int, indice))], source.dtype)


def install():
    InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot = cast, dot
    InterpreterBuilder.binary_op, InterpreterBuilder.unary_op = binary_op, unary_op
    type(interpreter.interpreter_semantic).arange = arange
    _utils.is_power_of_two = lambda size: True

    cann = tl.extra.cann = types.ModuleType("triton.language.extra.cann")
    cann.extension = types.ModuleType(f"{cann.__name__}.extension")
    cann.libdevice = libdevice
    for function in (extract_slice, insert_slice, get_element):
        setattr(cann.extension, function.__name__, function)
    sys.modules.update({cann.__name__: cann, cann.extension.__name__: cann.extension})
