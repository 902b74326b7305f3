"""Exact products of 8-bit matrices with zero points.

Both are shifted to int8. Then (a - za) @ (b - zb) is a @ b - za * column_sums(b - zb) - row_sums(a) * zb, and all
that depends on b alone is prepared apart, so that it is done once for weights.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core.padding import Plain
from jaxops._core.settings import current_platform
from jaxops._kernels.interface import Kernel
from jaxops._kernels.problems import Codes, Dense
from jaxops._primitives.epilogue import Epilogue, finish_integers

EXACT_IN_FLOAT32 = 2**24


class Factor(NamedTuple):
    """The right operand, ready to be multiplied."""

    pieces: tuple[Plain, ...]  # consecutive rows, as int8 or float32, in the layout of `_laid_out`
    zero_point: Plain | None  # None where it is known to be zero
    column_sums: Plain


def _signed(codes: Plain, zero_point: Plain | None) -> tuple[Plain, Plain]:
    """Codes as int8, and their zero point to match as int32. NumPy arrays stay on the host."""
    zero_point = np.zeros((), np.int32) if zero_point is None else zero_point.astype(np.int32)
    if codes.dtype == np.int8:
        return codes, zero_point
    return (codes ^ np.uint8(128)).view(np.int8), zero_point - np.int32(128)


def _unless_zero(zero_point: Plain) -> Plain | None:
    if isinstance(zero_point, Array):
        return zero_point
    return np.asarray(zero_point) if zero_point.any() else None


def _exact_pieces(b: Plain) -> Sequence[Plain]:
    """`b` cut between rows, so that no piece's sums of products with int8 can leave float32's integers."""
    depth, most = b.shape[-2], EXACT_IN_FLOAT32 // 128
    count = max(-(-depth * 128 // most), 1)
    if isinstance(b, Array) or not b.size:
        return jnp.array_split(b, count, axis=-2)
    magnitudes = np.abs(b, dtype=np.int16)
    for fewer in range(max(int(magnitudes.sum(-2).max()) // most, 1), count):
        if all(piece.sum(-2).max() <= most for piece in np.array_split(magnitudes, fewer, axis=-2)):
            return np.array_split(b, fewer, axis=-2)
    return np.array_split(b, count, axis=-2)


def _laid_out(b: Plain) -> Plain:
    """`b` as it is stored, or the other way round. A GPU's tensor cores read 8-bit matrices by columns only."""
    return b.swapaxes(-1, -2) if current_platform() == "gpu" else b


def prepare(b: Plain, zero_point: Plain | None, *, problem: Dense, in_floats: bool = False) -> Factor:
    """All the work that depends on the right operand alone. It takes NumPy or JAX arrays."""
    b, zero_point = _signed(b, zero_point)
    sums = b.sum(-2, dtype=np.int32, keepdims=True) - _ranked(zero_point, b) * b.shape[-2]
    pieces = [piece.astype(np.float32) for piece in _exact_pieces(b)] if in_floats else [b]
    return Factor(tuple(map(_laid_out, pieces)), _unless_zero(zero_point), sums)


def _integer_product(a: Plain, b: Plain) -> Array:
    if a.shape[:-1] == (1,) and current_platform() == "cpu":  # for one row, XLA would widen all of b in each call
        return _integer_product(jnp.pad(a, ((0, 1), (0, 0))), b)[:1]
    return jnp.matmul(a, b, preferred_element_type=jnp.int32)


def apply(x: Codes, b: Factor, epilogue: Epilogue, sizes: Array | None, problem: Dense) -> Array:
    (a, zero_point), depth = _signed(*x), problem.k
    rows = a.reshape(math.prod(a.shape[:-1]), depth) if b.pieces[0].ndim == 2 else a
    products, start = [], 0
    for piece in map(_laid_out, b.pieces):
        part = rows[..., start : start + piece.shape[-2]]
        start += piece.shape[-2]
        if piece.dtype == jnp.int8:
            products.append(_integer_product(part, piece))
        else:
            products.append(jnp.matmul(part.astype(jnp.float32), piece, precision="highest").astype(jnp.int32))
    total = sum(products[1:], products[0])
    if b.pieces[0].ndim == 2:
        total = total.reshape(*a.shape[:-1], total.shape[-1])
    total -= _ranked(zero_point, total) * _ranked(b.column_sums, total)
    if b.zero_point is not None:
        total -= _ranked(a.sum(-1, dtype=jnp.int32, keepdims=True), total) * _ranked(b.zero_point, total)
    return finish_integers(total, epilogue)


def _ranked(x: Plain, like: Plain) -> Plain:
    return x.reshape((1,) * (like.ndim - x.ndim) + x.shape)


def _has_no_fast_int8(problem: Dense) -> bool:
    return current_platform() == "cpu" and bool(problem.batch)


KERNELS: tuple[Kernel[Dense], ...] = (
    Kernel("int8", apply, prepare),
    Kernel("float32", apply, functools.partial(prepare, in_floats=True), pays=_has_no_fast_int8),
)
