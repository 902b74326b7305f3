"""Convolution whose taps are moved by learned offsets."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.jit import operator
from jaxops._core.padded import Tensor, TensorLike
from jaxops._core.padding import as_tensor, match, on_device, padded, raw, require_static
from jaxops._core.rules import aware
from jaxops._core.size import equal
from jaxops._core.windows import PerAxis, Window
from jaxops._ops.contraction import einsum
from jaxops._ops.conv import checked_bias, weight_shape
from jaxops._ops.interpolation import axis_taps, read_taps
from jaxops._ops.layout import with_channels_first, with_channels_last


@operator("strides", "pads", "dilations", "groups", "offset_groups", "channels_last", padding=aware)
def deform_conv(
    x: TensorLike,
    w: TensorLike,
    offsets: TensorLike,
    bias: TensorLike | None = None,
    *,
    mask: TensorLike | None = None,
    strides: PerAxis = 1,
    pads: PerAxis = 0,
    dilations: PerAxis = 1,
    groups: int = 1,
    offset_groups: int = 1,
    channels_last: bool = False,
) -> Tensor:
    """`conv`, in which each tap of each window is moved, and reads `x` by linear interpolation.

    Args:
        offsets: [batch, offset_groups * taps * spatial axes, *output]: how far each tap moves along each axis.
        mask: [batch, offset_groups * taps, *output]: a factor for each tap.
        offset_groups: into how many runs the channels are split, each with offsets of its own.
        channels_last: applies to `x` and the result only.

    >>> jaxops.deform_conv(jnp.array([[[0., 4., 8.]]]), jnp.ones((1, 1, 1)), jnp.array([[[0.25, 0., -2.]]]))
    Array([[[1., 4., 0.]]], dtype=float32)
    """
    require_static(w)
    x, w = with_channels_last(as_tensor(x), unless=channels_last), raw(as_tensor(w))
    window = Window.checked(_kernel_sizes(x, w, groups, offset_groups), strides, dilations, pads)
    factors, shift = (None if each is None else as_tensor(each) for each in (mask, bias))
    y = _deformed(x, _grouped_weights(w, groups), as_tensor(offsets), factors, shift, window, offset_groups)
    return with_channels_first(y, unless=channels_last)


def _kernel_sizes(x: Tensor, w: Array, groups: int, offset_groups: int) -> tuple[int, ...]:
    """The kernel's sizes, once the weights are known to suit the channels-last `x`."""
    _, inputs, *kernel = weight_shape(x, w, groups)
    require_static(x, [-1])
    if offset_groups < 1 or x.shape[-1] != inputs * groups or x.shape[-1] % offset_groups:
        raise ValueError(f"{x.shape[-1]} channels and weights {w.shape} do not suit {groups=} and {offset_groups=}")
    return tuple(kernel)


def _grouped_weights(weights: Array, groups: int) -> Array:
    """[outputs, inputs / groups, *kernel] as [groups, taps, inputs / groups, outputs / groups]."""
    outputs, inputs, *kernel = weights.shape
    return weights.reshape(groups, outputs // groups, inputs, math.prod(kernel)).transpose(0, 3, 2, 1)


def _deformed(
    x: Tensor,
    weights: Array,
    offsets: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    window: Window,
    offset_groups: int,
) -> Tensor:
    """`deform_conv` with channels last, for `_grouped_weights`."""
    channels, taps = weights.shape[0] * weights.shape[-1], offset_groups * math.prod(window.kernel)
    checked_bias(bias, channels)
    output = window.output_sizes(x.shape[1:-1])
    for name, value, depth in (("offset", offsets, taps * len(output)), ("mask", mask, taps)):
        require_static(value, [1])
        expected = (x.shape[0], depth, *output)
        if value is not None and not (value.ndim == x.ndim and all(map(equal, value.shape, expected))):
            raise ValueError(f"{name} must have shape {expected}, got {value.shape}")
    x, offsets = match((x, 0), (offsets, 0))
    if mask is not None:
        x, offsets, mask = match((x, 0), (offsets, 0), (mask, 0))
        for axis in range(2, x.ndim):
            offsets, mask = match((offsets, axis), (mask, axis))
    sizes = list(map(on_device, x.shape[1:-1]))
    y = _deform(raw(x), weights, raw(offsets), raw(mask), sizes, window, offset_groups)
    y = y if bias is None else y + lax.broadcast_to_rank(raw(bias), y.ndim)
    return padded(y, (x.shape[0], *offsets.shape[2:], channels))


def _deform(
    x: Array,
    weights: Array,
    offsets: Array,
    mask: Array | None,
    sizes: Sequence[Array],
    window: Window,
    offset_groups: int,
) -> Array:
    batch, *spatial, channels = x.shape
    groups, taps, inputs, outputs = weights.shape
    rank, output, images = len(spatial), offsets.shape[2:], batch * offset_groups
    real = jnp.promote_types(offsets.dtype, np.float32)
    offsets = offsets.reshape(images, taps, rank, *output).astype(real)
    neighbours = []
    for axis, tap in enumerate(np.indices(window.kernel).reshape(rank, taps)):
        moved = jnp.moveaxis(offsets[:, :, axis], 1, -1)
        origin = lax.broadcasted_iota(real, moved.shape, 1 + axis) * window.strides[axis]
        shift = lax.broadcast_to_rank(
            jnp.asarray(tap * window.dilations[axis] - window.pads[axis][0], real), moved.ndim
        )
        neighbours.append(axis_taps(origin + shift + moved, sizes[axis], "linear", "zeros"))

    each = channels // offset_groups
    planes = jnp.moveaxis(x.reshape(batch, *spatial, offset_groups, each), -2, 1).reshape(images, *spatial, each)
    columns = read_taps(planes, neighbours)
    if mask is not None:
        columns *= jnp.moveaxis(mask.reshape(images, taps, *output), 1, -1)[..., None].astype(columns.dtype)
    columns = jnp.moveaxis(columns.astype(x.dtype).reshape(batch, offset_groups, *output, taps, each), 1, -2)
    columns = columns.reshape(batch * math.prod(output), taps, groups, inputs)
    return einsum("ptgi,gtio->pgo", columns, weights).reshape(batch, *output, groups * outputs)
