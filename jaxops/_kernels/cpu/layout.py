"""Transposing and joining large arrays, which XLA does one element at a time, or on one thread."""

import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jaxops._kernels.cpu import library
from jaxops._kernels.cpu.call import call, ffi, is_static

_WORTHWHILE = 2**14  # elements; a smaller transpose is better fused with its neighbours
_LARGE = 2**17  # the same for joining
_SHORTEST_RUN = 8
# Any bits are a value of these types, which is not so for booleans. So their padding can be left unwritten.
_MOVED_TYPES = (np.uint8, np.int8, np.float16, jnp.bfloat16, np.float32, np.int32, np.int64)


def concatenate(arrays: Sequence[Array], axis: int) -> Array:
    """`lax.concatenate` of arrays whose shapes fit, along an axis that is not negative."""

    def definition(*arrays: Array) -> Array:
        return lax.concatenate(arrays, axis)

    if not (is_static(*arrays[0].shape[:axis]) and all(isinstance(each.size, int) for each in arrays)):
        return definition(*arrays)
    first, size = arrays[0], sum(each.size for each in arrays)
    shape, rows = (
        (*first.shape[:axis], sum(each.shape[axis] for each in arrays), *first.shape[axis + 1 :]),
        math.prod(first.shape[:axis]),
    )
    is_large = (
        is_static(*shape) and size >= max(_LARGE, rows * len(arrays) * _SHORTEST_RUN) and size == math.prod(shape)
    )
    has_type = {each.dtype for each in arrays} == {first.dtype} and first.dtype in (np.float32, np.uint8, np.int8)
    if not (is_large and has_type and len(arrays) > 1 and library.is_usable()):
        return definition(*arrays)
    result = ShapeDtypeStruct(shape, first.dtype)

    def native(*arrays: Array) -> Array:
        operands = {f"part{at}": each.reshape(rows, each.size // rows) for at, each in enumerate(arrays)}
        stored = ShapeDtypeStruct((rows, result.size // rows), result.dtype)
        return ffi("concatenate", stored, operands, count=len(arrays)).reshape(result.shape)

    return call(native, definition, result, *arrays)


def concatenate_real(
    arrays: Sequence[Array], sizes: Array, axis: int, definition: Callable[[Sequence[Array], Array], Array]
) -> Array:
    """The first `sizes[i]` slices of each array, joined. The result has room for all, and nothing clears the rest."""
    first = arrays[0]
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    if not (all(is_static(*each.shape) for each in arrays) and first.dtype in _MOVED_TYPES and library.is_usable()):
        return definition(arrays, sizes)
    capacity, outer, inner = sum(each.shape[axis] for each in arrays), math.prod(before), math.prod(after)
    if capacity * inner < len(arrays) * _SHORTEST_RUN:
        return definition(arrays, sizes)
    result = ShapeDtypeStruct((*before, capacity, *after), first.dtype)

    def native(arrays: Sequence[Array], sizes: Array) -> Array:
        parts = {f"part{at}": each.reshape(outer, -1, inner) for at, each in enumerate(arrays)}
        stored = ShapeDtypeStruct((outer, capacity, inner), result.dtype)
        return ffi("concatenate_real", stored, {**parts, "sizes": sizes}, count=len(arrays)).reshape(result.shape)

    return call(native, definition, result, arrays, sizes)


def swap_last(x: Array) -> Array:
    """`x.mT`."""
    *batch, rows, columns = x.shape
    suits = is_static(*x.shape) and x.size >= _WORTHWHILE and min(rows, columns) > 1 and x.dtype == np.float32
    if not (suits and library.is_usable()):
        return x.mT
    result = ShapeDtypeStruct((math.prod(batch), columns, rows), x.dtype)

    def native(x: Array) -> Array:
        return ffi("transpose_matrices", result, {"input": x})

    y = call(native, jnp.matrix_transpose, result, x.reshape(-1, rows, columns))
    return y.reshape(*batch, columns, rows)


def move_channels(x: Array, *, last: bool) -> Array:
    """`x` with its channels moved from axis 1 to the end, or back."""
    if not (is_static(*x.shape) and x.size >= _WORTHWHILE and x.dtype == np.float32 and library.is_usable()):
        return jnp.moveaxis(x, 1, -1) if last else jnp.moveaxis(x, -1, 1)
    cut = 2 if last else x.ndim - 1
    y = swap_last(x.reshape(len(x), math.prod(x.shape[1:cut]), -1))
    return y.reshape(len(x), *x.shape[cut:], *x.shape[1:cut])
