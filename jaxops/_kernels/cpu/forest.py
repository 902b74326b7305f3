"""The sums of the leaves that rows reach in a forest of decision trees."""

from collections.abc import Callable

import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxops._core.operation import is_static
from jaxops._kernels.cpu import library
from jaxops._kernels.cpu.call import call, ffi


def suits(rows: int, roots: Array) -> bool:
    return is_static(rows, *roots.shape) and library.is_usable()


def walk(
    inputs: Array,
    roots: Array,
    words: Array,
    values: Array,
    definition: Callable[..., Array],
    *,
    bits: int,
    depth: int,
    has_equality: bool,
) -> Array:
    """[rows, groups * targets], from int32 `inputs` of [rows, columns]. `definition` takes the four arrays.

    A tree is a set of slots, and `roots` is [groups, trees] of them. A slot has a row of `values`, and an int64 word:
    its limit in the upper half, then its successor, then `bits` for its column. The walk goes on to the successor, or
    to the slot after that if the input is at most the limit. With `has_equality`, the column's lowest bit asks for
    equality instead, which the least int32 also passes. A leaf is its own successor.
    """
    result = ShapeDtypeStruct((len(inputs), len(roots) * values.shape[1]), np.float32)

    def native(*arrays: Array) -> Array:
        operands = dict(zip(("inputs", "roots", "words", "values"), arrays, strict=True))
        return ffi("walk_forest", result, operands, bits=bits, depth=depth, has_equality=has_equality)

    return call(native, definition, result, inputs, roots, words, values)
