"""Products of matrices. The leading axes broadcast, as in `jnp.matmul`."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core.operation import Operation, Shaped, typed
from jaxops._core.padding import Plain
from jaxops._core.settings import current_platform
from jaxops._primitives.epilogue import finish, with_bias
from jaxops._primitives.precision import accumulator, contraction_operands


def _product_shape(a: Shaped, b: Shaped, columns: int) -> tuple[int, ...]:
    return (*jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], columns)


def sums(a: Array, b: Plain, dtype: np.dtype) -> Array:
    """`a @ b` for a result of `dtype`, at the precision that the user asked for, and not yet rounded."""
    operands, precision = contraction_operands(a, b)
    return jnp.matmul(*operands, precision=precision, preferred_element_type=accumulator(dtype))


@dataclasses.dataclass(frozen=True)
class Product(Operation):
    """`x @ weights + bias`, or with the transpose of the weights."""

    transposed: bool = False

    def result(self, x: Shaped, weights: Shaped, bias: Shaped | None) -> Shaped:
        return typed(_product_shape(x, weights, weights.shape[-1 - self.transposed]), x.dtype)

    def is_per_sample(self, x: Shaped, weights: Shaped, bias: Shaped | None) -> bool:
        return len(weights.shape) == 2

    def define(self, x: Array, weights: Array, bias: Array | None) -> Array:
        return finish(sums(x, weights.mT if self.transposed else weights, x.dtype), with_bias(bias), x.dtype)


@dataclasses.dataclass(frozen=True)
class IntegerProduct(Operation):
    """`(a - a_zero_point) @ (b - b_zero_point)` of 8-bit codes, exactly. A zero point broadcasts against its codes."""

    def result(self, a: Shaped, b: Shaped, *zero_points: Shaped | None) -> Shaped:
        return typed(_product_shape(a, b, b.shape[-1]), np.int32)

    def is_per_sample(self, a: Shaped, b: Shaped, a_zero_point: Shaped | None, _: Shaped | None) -> bool:
        return len(b.shape) == 2 and (a_zero_point is None or not a_zero_point.shape)

    def define(self, a: Array, b: Array, a_zero_point: Array | None, b_zero_point: Array | None) -> Array:
        return jnp.matmul(centred_codes(a, a_zero_point), centred_codes(b, b_zero_point))


def centred_codes(codes: Array, zero_point: Array | None) -> Array:
    return codes.astype(np.int32) - (0 if zero_point is None else zero_point.astype(np.int32))


@dataclasses.dataclass(frozen=True)
class BlockProduct(Operation):
    """`x @ expand(*stored, dtype=, **options) + bias`, for a matrix of `columns` that is quantised in blocks.

    `is_linear` says that `stored` are the codes, scales and zero points of consecutive blocks. `may_round` allows `x`
    to be rounded to 8 bits.
    """

    columns: int
    expand: Callable[..., Array] = dataclasses.field(repr=False)
    options: tuple[tuple[str, object], ...]
    is_linear: bool = False
    may_round: bool = False

    def result(self, x: Shaped, *_: Shaped | None) -> Shaped:
        return typed((*x.shape[:-1], self.columns), x.dtype)

    def is_per_sample(self, x: Shaped, *_: Shaped | None) -> bool:
        return len(x.shape) > 1

    def define(self, x: Array, bias: Array | None, *stored: Array | None) -> Array:
        dtype = x.dtype if current_platform() != "cpu" else np.dtype(np.float32)  # what the device multiplies fast
        matrix = self.expand(*stored, dtype=dtype, **dict(self.options))
        return finish(sums(x.astype(dtype), matrix, x.dtype), with_bias(bias), x.dtype)
