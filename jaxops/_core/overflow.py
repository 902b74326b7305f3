"""What an overflow does to results and to their gradients, so that neither can be taken for an answer."""

import functools
from collections.abc import Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxops._core.control import varies_within, vary_together
from jaxops._core.padded import Padded
from jaxops._core.padding import is_padded, raw

T = TypeVar("T")


def spoiled(results: T, overflowed: Array | bool, inputs: object = ()) -> T:
    """The pytree `results`, as it is unless `overflowed`.

    Then a `Padded` is marked, and a plain array is NaN, or the least value of its type. The gradient is NaN, also
    for the elements of the pytree `inputs` that the overflow cut off.
    """
    sources = [x for x in jax.tree.leaves(inputs) if _is_differentiable(x)]

    def marked(x: Array | Padded) -> Array | Padded:
        data = raw(x) if isinstance(x, Padded) else jnp.where(overflowed, _mark(x.dtype), x)
        if _is_differentiable(data):
            data = vary_together(data, like=overflowed)
            data = _with_nan_gradient(data, overflowed, [each for each in sources if varies_within(each, data)])
        return Padded(data, x.sizes, overflowed) if isinstance(x, Padded) else data

    return jax.tree.map(marked, results, is_leaf=is_padded)


def _is_differentiable(x: object) -> bool:
    return isinstance(x, jax.core.Tracer) and jnp.issubdtype(x.dtype, jnp.inexact)


def _mark(dtype: np.dtype) -> Array:
    return jnp.asarray(
        jnp.nan if jnp.issubdtype(dtype, jnp.inexact) else dtype.kind != "b" and jnp.iinfo(dtype).min, dtype
    )


@jax.custom_jvp
def _with_nan_gradient(x: Array, overflowed: Array, sources: Sequence[Array]) -> Array:
    return x


@functools.partial(_with_nan_gradient.defjvp, symbolic_zeros=True)
def _nan_tangent(
    primals: tuple[Array, Array, Sequence[Array]], tangents: tuple[Array, object, Sequence[Array]]
) -> tuple[Array, Array]:
    (x, overflowed, _), (tangent, _, others) = primals, tangents
    if not isinstance(tangent, SymbolicZero):
        for other in others:
            if not isinstance(other, SymbolicZero):  # this term is zero, or else it leads the NaN to all of `other`
                tangent += jnp.sum(jnp.where(overflowed, jnp.real(other).astype(np.float32), 0)).astype(x.dtype)
        tangent *= jnp.where(overflowed, jnp.nan, 1).astype(x.dtype)
    return _with_nan_gradient(*primals), tangent
