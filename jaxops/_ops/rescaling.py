"""Normalisations that divide by a norm or a deviation, and have no weights."""

from collections.abc import Sequence

import jax.numpy as jnp

from jaxops._core.axes import chosen_axes, normalize_axis
from jaxops._core.jit import operator
from jaxops._core.padded import Tensor, TensorLike
from jaxops._core.padding import as_tensor, fill, padded, raw
from jaxops._core.rules import aware
from jaxops._core.windows import Window
from jaxops._ops.casting import widened_floats
from jaxops._ops.normalization import real_part
from jaxops._ops.window_reductions import window_sum
from jaxops._primitives.statistics import centred_moments


@operator("axis", "p", padding=aware)
def lp_normalize(x: TensorLike, *, axis: int = -1, p: int = 2) -> Tensor:
    """`x` divided by its 1-norm or 2-norm along `axis`. A vector of zeros stays zeros, and has a gradient of zero.

    >>> jaxops.lp_normalize(jnp.array([[3.0, 4.0], [0.0, 0.0]]))
    Array([[0.6, 0.8], [0. , 0. ]], dtype=float32)
    """
    if p not in (1, 2):
        raise ValueError(f"p must be 1 or 2, got {p}")
    x = as_tensor(x)
    axis = normalize_axis(axis, x.ndim)
    wide = widened_floats(fill(x, 0, [axis]))
    total = jnp.sum(jnp.abs(wide) if p == 1 else wide * wide, axis, keepdims=True)
    safe = jnp.where(total == 0, 1, total)
    y = jnp.where(total == 0, 0, wide / (safe if p == 1 else jnp.sqrt(safe)))
    return padded(y.astype(jnp.result_type(x.dtype, float)), x.shape)


@operator("size", "alpha", "beta", "bias", "channels_last", padding=aware)
def local_response_norm(
    x: TensorLike, size: int, *, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0, channels_last: bool = False
) -> Tensor:
    """AlexNet's `x / (bias + alpha * mean(x ** 2)) ** beta`, with the mean over `size` neighbouring channels.

    `x` is [batch, channels, ...], or [..., channels] with `channels_last`. Channels beyond the ends count as zeros.

    >>> jaxops.local_response_norm(jnp.array([[3.0, 4.0]]), 3, alpha=3.0, beta=0.5, bias=0.0).round(3)
    Array([[0.6, 0.8]], dtype=float32)
    """
    x = as_tensor(x)
    if x.ndim < 2 or size < 1:
        raise ValueError(f"it needs a channel axis and a positive size, got {x.ndim} dimensions and the size {size}")
    axis = x.ndim - 1 if channels_last else 1
    data = widened_floats(fill(x, 0, [axis]))
    squares = window_sum(data * data, window=Window.checked([size], pads=[(size - 1) // 2, size // 2]), first_axis=axis)
    y = data * (bias + alpha / size * squares) ** -beta
    return padded(y.astype(jnp.result_type(x.dtype, float)), x.shape)


@operator("axis", "epsilon", padding=aware)
def mean_variance_norm(x: TensorLike, axis: int | Sequence[int] | None = -1, *, epsilon: float = 1e-9) -> Tensor:
    """`(x - mean) / (deviation + epsilon)` over `axis`. `layer_norm` adds its `epsilon` to the variance instead.

    >>> jaxops.mean_variance_norm(jnp.array([[1.0, 5.0], [2.0, 2.0]]))
    Array([[-1.,  1.], [ 0.,  0.]], dtype=float32)
    """
    x = as_tensor(x)
    axes = chosen_axes(axis, x.ndim)
    centred, _, variance = centred_moments(widened_floats(raw(x)), axes, real_part(x, axes))
    # The square root's slope at zero is infinite, and would turn a constant slice's gradient into NaN.
    deviation = jnp.where(variance == 0, 0, jnp.sqrt(jnp.where(variance == 0, 1, variance)))
    return padded((centred / (deviation + epsilon)).astype(jnp.result_type(x.dtype, float)), x.shape)
