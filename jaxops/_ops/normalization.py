"""Normalisations that take their statistics from the input."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._core.arithmetic import exact_divide
from jaxops._core.axes import normalize_axes
from jaxops._core.jit import operator
from jaxops._core.padded import Tensor, TensorLike
from jaxops._core.padding import align, as_tensor, fill, is_padded, on_device, padded, raw, require_static, valid
from jaxops._core.rules import aware
from jaxops._core.true_sizes import TrueSizes, true_sizes, with_unread_padding
from jaxops._lower.deferred import lowered
from jaxops._ops.casting import is_float, widened_floats
from jaxops._primitives.statistics import Normalize


def _axes(axis: int | Sequence[int], ndim: int) -> tuple[int, ...]:
    return tuple(sorted(normalize_axes([axis] if isinstance(axis, int) else axis, ndim)))


def real_part(x: Tensor, axes: Sequence[int], where: ArrayLike | None = None) -> ArrayLike | None:
    """`where`, narrowed so that it keeps the padding of `x` out of statistics over `axes`."""
    if not is_padded(x, axes):
        return where
    return valid(x, axes) if where is None else valid(x, axes) & lax.broadcast_to_rank(jnp.asarray(where), x.ndim)


def _over_axes(
    normalize: Callable[..., Array],
    x: TensorLike,
    *weights: TensorLike | None,
    axis: int | Sequence[int],
    where: TensorLike | None,
    **options: object,
) -> Tensor:
    """The padding rule for statistics over `axis`, where the other inputs broadcast to `x`."""
    given = (x, where, *weights)
    aligned = iter(align(*(as_tensor(each) for each in given if each is not None))[0])
    data, mask, *others = (None if each is None else next(aligned) for each in given)
    assert data is not None
    real = real_part(data, _axes(axis, data.ndim), raw(mask))
    return with_unread_padding(normalize(raw(data), *map(raw, others), axis=axis, where=real, **options), data.shape)


def _over_images(
    _: object,
    x: TensorLike,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    *,
    where: TensorLike | None,
    groups: int | None = None,
    **options: Any,
) -> Tensor:
    """The padding rule for statistics of each sample, with weights for each channel."""
    x = as_tensor(x)
    require_static(x, [_channel_axis(raw(x), options["channels_last"])])
    require_static(scale)
    require_static(bias)
    data, mask = (x, None) if where is None else align(x, as_tensor(where))[0]
    sizes = true_sizes(data.shape) if mask is None else ()
    real = None if sizes else real_part(data, range(1, data.ndim), raw(mask))
    return padded(_by_groups(raw(data), scale, bias, real, sizes, groups=groups, **options), data.shape)


@operator("axis", "keepdims", padding=aware)
def moments(x: TensorLike, *, axis: int | Sequence[int] = -1, keepdims: bool = False) -> tuple[Tensor, Tensor]:
    """The mean and the variance of `x` over `axis`, in float32 at least. A large mean does not spoil the variance.

    >>> jaxops.moments(jnp.array([10001.0, 10003.0]))
    (Array(10002., dtype=float32), Array(1., dtype=float32))
    """
    x = as_tensor(x)
    axes = _axes(axis, x.ndim)
    data = widened_floats(fill(x, 0, axes))
    count = on_device(math.prod(x.shape[at] for at in axes), data.dtype)
    mean = exact_divide(jnp.sum(data, axes, keepdims=True), count)
    centred = fill(padded(data - mean, x.shape), 0, axes)
    variance = exact_divide(jnp.sum(centred * centred, axes, keepdims=True), count)
    sizes = [1 if at in axes else size for at, size in enumerate(x.shape) if keepdims or at not in axes]
    return padded(mean if keepdims else mean.squeeze(axes), sizes), padded(
        variance if keepdims else variance.squeeze(axes), sizes
    )


@operator("axis", "epsilon", padding=_over_axes)
def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: int | Sequence[int] = -1,
    epsilon: float = 1e-5,
    where: ArrayLike | None = None,
) -> Array:
    """`(x - mean) / sqrt(variance + epsilon) * scale + bias`, with the statistics taken over `axis`.

    `scale`, `bias` and `where` broadcast to `x`. Where `where` is false, `x` is not read and counts for nothing.

    >>> jaxops.layer_norm(jnp.array([1.0, 3.0]), epsilon=0.0)
    Array([-1.,  1.], dtype=float32)
    """
    return _normalized(jnp.asarray(x), scale, bias, Normalize(_axes(axis, jnp.ndim(x)), epsilon, True), where)


@operator("axis", "epsilon", padding=_over_axes)
def rms_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    *,
    axis: int | Sequence[int] = -1,
    epsilon: float = 1e-5,
    where: ArrayLike | None = None,
) -> Array:
    """`x / sqrt(mean(x * x) + epsilon) * scale`, with the mean taken over `axis`. `where` is as in `layer_norm`.

    >>> jaxops.rms_norm(jnp.array([2.0, -2.0]), jnp.array([1.0, 3.0]), epsilon=0.0)
    Array([ 1., -3.], dtype=float32)
    """
    return _normalized(jnp.asarray(x), scale, None, Normalize(_axes(axis, jnp.ndim(x)), epsilon, False), where)


def _fitted(name: str, value: ArrayLike | None, x: Array) -> Array | None:
    if value is None:
        return None
    shape = jnp.shape(value)
    if len(shape) > x.ndim or any(a not in (1, b) for a, b in zip(shape[::-1], x.shape[::-1], strict=False)):
        raise ValueError(f"{name} must broadcast to the input's shape {x.shape}, got {shape}")
    return lax.broadcast_to_rank(jnp.asarray(value), x.ndim)


def _normalized(
    x: Array,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    operation: Normalize,
    where: ArrayLike | None,
    sizes: TrueSizes = (),
) -> Array:
    if not is_float(x.dtype):
        raise ValueError(f"expected a floating-point array, got {x.dtype}")
    operands = x, _fitted("scale", scale, x), _fitted("bias", bias, x)
    return operation(*operands, *sizes) if where is None else operation.where(*operands, where)


@operator("groups", "epsilon", "channels_last", padding=_over_images)
def group_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    groups: int,
    epsilon: float = 1e-5,
    channels_last: bool = False,
    where: ArrayLike | None = None,
) -> Array:
    """Normalise each sample of `x` over its spatial axes and each of `groups` runs of channels.

    `x` is [batch, channels, *spatial], or [batch, *spatial, channels] with `channels_last`. `scale` and `bias`
    have one value for each channel. `where` is as in `layer_norm`.

    >>> jaxops.group_norm(jnp.array([[1.0, 3.0, 8.0, 0.0]]), groups=2, epsilon=0.0)
    Array([[-1.,  1.,  1., -1.]], dtype=float32)
    """
    return _by_groups(x, scale, bias, where, (), groups=groups, epsilon=epsilon, channels_last=channels_last)


@operator("groups", "epsilon", "channels_last")
@lowered
def _by_groups(
    x: ArrayLike,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    where: ArrayLike | None,
    sizes: TrueSizes,
    *,
    groups: int | None,
    epsilon: float,
    channels_last: bool,
) -> Array:
    """Without `groups`, each channel is one."""
    x = jnp.asarray(x)
    axis = _channel_axis(x, channels_last)
    channels = x.shape[axis]
    groups = max(channels, 1) if groups is None else groups
    if groups < 1 or channels % groups:
        raise ValueError(f"groups must divide the {channels} channels, got {groups}")
    split = (groups, channels // groups)

    def grouped(array: Array) -> Array:
        return array.reshape(
            *array.shape[:axis], *(split if array.shape[axis] != 1 else (1, 1)), *array.shape[axis + 1 :]
        )

    def per_channel(name: str, value: ArrayLike | None) -> Array | None:
        if value is not None and jnp.shape(value) != (channels,):
            raise ValueError(f"{name} must have the shape ({channels},), got {jnp.shape(value)}")
        return None if value is None else jnp.reshape(value, split + (1,) * (x.ndim - 1 - axis))

    return _normalized(
        grouped(x),
        per_channel("scale", scale),
        per_channel("bias", bias),
        Normalize(tuple(each for each in range(1, x.ndim + 1) if each != axis), epsilon, True),
        None if where is None else grouped(lax.broadcast_to_rank(jnp.asarray(where), x.ndim)),
        sizes and [*sizes[:axis], None, *sizes[axis:]],
    ).reshape(x.shape)


@operator("epsilon", "channels_last", padding=_over_images)
def instance_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = 1e-5,
    channels_last: bool = False,
    where: ArrayLike | None = None,
) -> Array:
    """Normalise each channel of each sample over its spatial axes: `group_norm` with a group for each channel.

    >>> jaxops.instance_norm(jnp.array([[[1.0, 3.0], [8.0, 0.0]]]), epsilon=0.0)
    Array([[[-1.,  1.],
            [ 1., -1.]]], dtype=float32)
    """
    return _by_groups(x, scale, bias, where, (), groups=None, epsilon=epsilon, channels_last=channels_last)


def _channel_axis(x: ArrayLike, channels_last: bool) -> int:
    if jnp.ndim(x) < 2:
        raise ValueError(f"the input needs a batch axis and a channel axis, got the shape {jnp.shape(x)}")
    return jnp.ndim(x) - 1 if channels_last else 1
