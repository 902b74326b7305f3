"""Telling kernels the true sizes, so that they can skip the padding."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._core.operation import Operation
from jaxops._core.padded import Tensor
from jaxops._core.padding import fill, is_padded, on_device, padded, raw
from jaxops._core.size import Dim, Size, resolved
from jaxops._core.size_trace import skips_padding

TrueSizes: TypeAlias = Sequence[Array | None]  # a scalar for each open axis. It is empty if there is none


def true_sizes(shape: Iterable[Dim]) -> TrueSizes:
    """The open sizes of `shape` on the device, provided that nobody can look at the padding."""
    sizes = list(map(resolved, shape))
    if not (skips_padding() and any(isinstance(size, Size) for size in sizes)):
        return ()
    return [on_device(size) if isinstance(size, Size) else None for size in sizes]


def with_unread_padding(data: Array, shape: Sequence[Dim]) -> Tensor:
    """`padded`, for a result whose padding need not be computed."""
    return padded(Unread()(data, *sizes) if (sizes := true_sizes(shape)) else data, shape)


@dataclasses.dataclass(frozen=True)
class Unread(Operation):
    """Its first operand, with the promise that nothing depends on what lies beyond the true sizes."""

    has_kernel = False

    def define(self, x: Array, *sizes: Array | None) -> Array:
        return x


def filled(x: Tensor, value: ArrayLike, axes: Iterable[int] | None = None) -> Array:
    """`fill`, for the operand of a sum or the like. The pass may hand that the true sizes instead."""
    axes = range(x.ndim) if axes is None else list(axes)
    if not (is_padded(x, axes) and jnp.issubdtype(x.dtype, jnp.floating)):
        return fill(x, value, axes)
    sizes = [on_device(size) if axis in axes and is_padded(x, [axis]) else None for axis, size in enumerate(x.shape)]
    return Cleared(float(value))(raw(x), *sizes)  # type: ignore[arg-type]


@dataclasses.dataclass(frozen=True)
class Cleared(Operation):
    """Its first operand with `value` beyond the true sizes. Nothing depends on what else the padding leads to."""

    has_kernel = False

    value: float

    def define(self, x: Array, *sizes: Array | None) -> Array:
        return cleared(x, sizes, self.value)


@dataclasses.dataclass(frozen=True)
class Count(Operation):
    """Its operand, with the promise that it divides a sum, and is the number of real elements in that."""

    has_kernel = False

    def define(self, x: Array) -> Array:
        return x


def cleared(x: Array, sizes: TrueSizes | Array | None, value: ArrayLike = 0) -> Array:
    """`x` with `value` beyond the true `sizes` of its leading axes."""
    for axis, size in enumerate(() if sizes is None else sizes):
        if size is not None:
            x = jnp.where(lax.broadcasted_iota(size.dtype, x.shape, axis) < size, x, jnp.asarray(value, x.dtype))
    return x
