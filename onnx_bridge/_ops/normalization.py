"""Normalisations that take their statistics from the input."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

import jaxops
from jaxops.extend import Dim, Shape, normalize_axis, resolved, same_shape, widened
from onnx_bridge._graph.inputs import HostValue, Sizes, Tensor
from onnx_bridge._graph.registry import op
from onnx_bridge._graph.types import device_dtype
from onnx_bridge._tracing.resolve import listed


def _trailing(x: Tensor, axis: int) -> range:
    return range(normalize_axis(axis, x.ndim), x.ndim)


def _inverse_root(x: Tensor, epsilon: float, stash_type: int) -> Tensor:
    return same_shape(lambda data: lax.rsqrt(data + epsilon).astype(device_dtype(stash_type)), x)


@op("LayerNormalization")  # ONNX Runtime has it below opset 17 too
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    output_count: int,
) -> Tensor | tuple[Tensor, ...]:
    axes = _trailing(x, axis)
    y = jaxops.layer_norm(x, scale, bias, axis=axes, epsilon=epsilon)
    if output_count == 1:
        return y
    mean, variance = jaxops.moments(x, axis=axes, keepdims=True)
    return y, mean.astype(device_dtype(stash_type)), _inverse_root(variance, epsilon, stash_type)


@op("RMSNormalization", since=23)
@op("SimplifiedLayerNormalization")  # ONNX Runtime's older name for it, in either domain
@op("com.microsoft::SimplifiedLayerNormalization")
def rms_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1, output_count: int
) -> Tensor | tuple[Tensor, ...]:
    axes = _trailing(x, axis)
    wide = same_shape(widened, x, floats_only=True)
    y = jaxops.rms_norm(x if x.dtype == scale.dtype else wide, scale, axis=axes, epsilon=epsilon).astype(scale.dtype)
    if output_count == 1:
        return y
    mean_square, _ = jaxops.moments(same_shape(jnp.square, wide), axis=axes, keepdims=True)
    return y, _inverse_root(mean_square, epsilon, stash_type)


@op("InstanceNormalization", since=6)
def instance_normalization(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return jaxops.instance_norm(x, scale, bias, epsilon=epsilon)


@op("GroupNormalization", since=18)
def group_normalization(
    x: Tensor,
    scale: Array,
    bias: Array,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    opset: int,
) -> Tensor:
    if opset < 21 and scale.shape == bias.shape == (num_groups,):  # one value for each group
        repeats = int(x.shape[1]) // num_groups
        scale, bias = (jnp.repeat(each, repeats) for each in (scale, bias))
    return jaxops.group_norm(x, scale, bias, groups=num_groups, epsilon=epsilon)


@op("jaxops::ReshapedInstanceNorm")
def reshaped_instance_norm(
    x: Tensor,
    inner: Sizes,
    scale: Array,
    bias: Array,
    outer: Sizes,
    *,
    allowzero: tuple[int, int],
    epsilon: float = 1e-5,
) -> Tensor:
    """InstanceNormalization in the shape `inner`, with the result in the shape `outer`. Mostly those make groups."""
    grouped = Shape(x.shape).reshaped(listed(inner), allowzero[0])
    final = Shape(grouped).reshaped(listed(outer), allowzero[1])
    if scale.shape == bias.shape == (groups := _groups(x.shape, grouped, final),):
        each = [jnp.repeat(weight, int(x.shape[1]) // groups) for weight in (scale, bias)]
        return jaxops.group_norm(x, *each, groups=groups, epsilon=epsilon)
    return jaxops.reshape(jaxops.instance_norm(jaxops.reshape(x, grouped), scale, bias, epsilon=epsilon), final)


def _groups(shape: Sequence[Dim], grouped: Sequence[Dim], final: Sequence[Dim]) -> int:
    """Into how many groups of whole channels the reshapes cut each sample and join it again; or else -1."""
    if len(grouped) < 3 or len(shape) < 2:
        return -1
    groups, channels = resolved(grouped[1]), resolved(shape[1])
    divides = isinstance(groups, int) and isinstance(channels, int) and 0 < groups <= channels and not channels % groups
    return int(groups) if divides and Shape([grouped[0], *final]).agrees([shape[0], *shape]) else -1


@op("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    return jaxops.lp_normalize(x, axis=axis, p=p)


@op("LRN")
def local_response_norm(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    return jaxops.local_response_norm(x, size, alpha=alpha, beta=beta, bias=bias)


@op("MeanVarianceNormalization", since=9)
def mean_variance_normalization(x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Tensor:
    return jaxops.mean_variance_norm(x, axes or None, epsilon=epsilon)


@op("jaxops::Standardize")
def standardize(x: Tensor, axes: HostValue, *, epsilon: float, centred: bool) -> Tensor:
    """A layer or RMS normalisation that a graph spells out, without its scale and bias."""
    chosen = sorted({normalize_axis(axis, x.ndim) for axis in axes.ravel()})
    return (jaxops.layer_norm if centred else jaxops.rms_norm)(x, axis=chosen, epsilon=epsilon)
