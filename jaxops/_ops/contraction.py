"""Matrix products at the precision that the user asked for. Every contraction in jaxops goes through here."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops._core.jit import operator
from jaxops._core.padded import Tensor, TensorLike, implements
from jaxops._core.padding import align, as_tensor, fill, match, require_static
from jaxops._core.true_sizes import with_unread_padding
from jaxops._lower.deferred import lowered
from jaxops._primitives.precision import accumulator, contraction_operands
from jaxops._primitives.products import Product


def einsum(equation: str, *operands: ArrayLike) -> Array:
    """`jnp.einsum` under `use_precision`, with half-precision sums kept in float32."""
    dtype = jnp.result_type(*operands)
    arrays, precision = contraction_operands(*operands)
    return jnp.einsum(equation, *arrays, precision=precision, preferred_element_type=accumulator(dtype)).astype(dtype)


def _matmul_rule(plain: Callable[..., Array], a: TensorLike, b: TensorLike, *, bias: ArrayLike | None) -> Tensor:
    a, b = as_tensor(a), as_tensor(b)
    if not (a.ndim and b.ndim):
        raise ValueError(f"both operands need at least one dimension, got shapes {a.shape} and {b.shape}")
    inner = max(b.ndim - 2, 0)
    if bias is not None:
        require_static(bias)
        require_static(b, [-1])
    (left, right), batch = align(*match((a, a.ndim - 1), (b, inner)), skip=2)
    product = plain(fill(left, 0, [a.ndim - 1]), fill(right, 0, [inner]), bias=bias)
    return with_unread_padding(product, (*batch, *left.shape[-2:-1], *right.shape[inner + 1 :]))


@implements("matmul")
@operator(padding=_matmul_rule)
@lowered
def matmul(a: ArrayLike, b: ArrayLike, *, bias: ArrayLike | None = None) -> Array:
    """`jnp.matmul`, but in true float32 on every device unless `use_precision` says otherwise.

    `bias` has a number for each column of the result. In half precision it is added before the sums are rounded.

    >>> jaxops.matmul(jnp.ones((1, 3)), jnp.ones((3, 2)))
    Array([[3., 3.]], dtype=float32)
    """
    dtype = jnp.result_type(a, b)
    a, b = jnp.asarray(a, dtype), jnp.asarray(b, dtype)
    if not (a.ndim and b.ndim):
        raise ValueError(f"both operands need at least one dimension, got shapes {a.shape} and {b.shape}")
    left, right = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    if left.shape[-1] != right.shape[-2]:
        raise TypeError(f"a has {left.shape[-1]} columns, but b has {right.shape[-2]} rows")
    if bias is not None and jnp.shape(bias) != right.shape[-1:]:
        raise ValueError(f"bias must have the shape {right.shape[-1:]}, got {jnp.shape(bias)}")
    y = Product()(left, right, None if bias is None else jnp.asarray(bias))
    return y.squeeze([axis for axis, x in ((-2, a), (-1, b)) if x.ndim == 1])
