"""Exact products of 8-bit matrices with zero points."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops._core.jit import operator
from jaxops._core.padded import Tensor, TensorLike
from jaxops._core.padding import align, as_tensor, is_padded, match, padded, raw, require_static, valid
from jaxops._core.rules import aware
from jaxops._core.size import equal
from jaxops._core.true_sizes import with_unread_padding
from jaxops._primitives.epilogue import CODES
from jaxops._primitives.products import IntegerProduct


@operator(padding=aware)
def quantized_matmul(
    a: TensorLike, b: TensorLike, a_zero_point: ArrayLike | None = None, b_zero_point: ArrayLike | None = None
) -> Tensor:
    """`(a - a_zero_point) @ (b - b_zero_point)` for int8 or uint8 operands, exactly, as int32.

    The operands broadcast as in `jnp.matmul`. A zero point is one number, or one for each row of `a` (shape [M] or
    [..., M, 1]) or column of `b` ([N] or [..., 1, N]). Multiply the result by both scales to get real numbers.
    A schedule chooses among the lowerings "int8", "float32" and "native", which give the same result.

    >>> jaxops.quantized_matmul(jnp.array([[255, 0]], jnp.uint8), jnp.array([[-128], [127]], jnp.int8), 1)
    Array([[-32639]], dtype=int32)
    """
    a, b = as_tensor(a), as_tensor(b)
    if not a.ndim or not b.ndim:
        raise ValueError(f"both operands need at least one dimension, got shapes {a.shape} and {b.shape}")
    units = [axis for axis, x in ((-2, a), (-1, b)) if x.ndim == 1]  # these only make a matrix of a vector
    a = padded(raw(a)[None], (1, *a.shape)) if a.ndim == 1 else a
    b = padded(raw(b)[:, None], (*b.shape, 1)) if b.ndim == 1 else b
    by_row, by_column = _zero_point("a", a, a_zero_point, -2), _zero_point("b", b, b_zero_point, -1)
    if not equal(a.shape[-1], b.shape[-2]):
        raise ValueError(f"a has {a.shape[-1]} columns, but b has {b.shape[-2]} rows")
    (a, b), batch = align(*match((a, -1), (b, -2)), skip=2)
    codes = raw(a)
    if is_padded(a, [-1]):  # padded columns stand for zero, which cancels whatever the padding of `b` holds
        codes = jnp.where(valid(a, [-1]), codes, jnp.asarray(0 if by_row is None else by_row).astype(a.dtype))
    y, sizes = IntegerProduct()(codes, raw(b), by_row, by_column), (*batch, a.shape[-2], b.shape[-1])
    return with_unread_padding(
        y.squeeze(units), [size for axis, size in enumerate(sizes, -y.ndim) if axis not in units]
    )


def _zero_point(name: str, codes: Tensor, zero_point: TensorLike | None, axis: int) -> Array | None:
    """One number, or one for each row (`axis` -2) or column (-1) of `codes`, shaped to broadcast."""
    if codes.dtype not in CODES:
        raise ValueError(f"{name} must be int8 or uint8, got {codes.dtype}")
    if zero_point is None:
        return None
    if not jnp.issubdtype((zero_point := as_tensor(zero_point)).dtype, jnp.integer):
        raise ValueError(f"{name}_zero_point must be an integer, got {zero_point.dtype}")
    if (numbers := raw(zero_point)).size == 1:
        return numbers.reshape(())
    require_static(zero_point)
    require_static(codes, [axis] if numbers.ndim == 1 else [*range(-min(numbers.ndim, codes.ndim), -2), axis])
    numbers, shape = jnp.expand_dims(numbers, -3 - axis) if numbers.ndim == 1 else numbers, raw(codes).shape
    fits = all(size in (1, full) for size, full in zip(numbers.shape[::-1], shape[::-1], strict=False))
    if not fits or numbers.ndim > len(shape) or numbers.shape[-3 - axis] != 1:
        line = "row" if axis == -2 else "column"
        raise ValueError(
            f"{name}_zero_point must be one number, or one for each {line} of {shape}, got shape {zero_point.shape}"
        )
    return numbers
