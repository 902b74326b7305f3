"""Convolution and its transpose."""

import operator
from typing import Any

import numpy as np
from jax import Array

import jaxops
from jaxops.extend import equal
from onnx_bridge._graph.inputs import Sizes, Tensor
from onnx_bridge._graph.registry import op
from onnx_bridge._ops._elementwise import same_type
from onnx_bridge._ops._windows import Ints, check_kernel_shape, window_options
from onnx_bridge._ops.structure import expand
from onnx_bridge._tracing.resolve import listed


@op("Conv", heavy=True)
def conv(
    x: Tensor,
    w: Array,
    bias: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    same_type(x, w, bias)
    check_kernel_shape(kernel_shape, w.shape)
    return jaxops.conv(x, w, bias, groups=group, **window_options(auto_pad, pads, strides, dilations))


@op("jaxops::BorderedConv", heavy=True)
def bordered_conv(
    x: Tensor,
    border: Sizes,
    w: Array,
    bias: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    pads: Ints = None,
    **attributes: Any,
) -> Tensor:
    """Conv of `x` with a border of zeros, which is given as Pad takes it."""
    if len(amounts := listed(border)) != 2 * x.ndim:
        raise ValueError(f"the Pad before it must have {2 * x.ndim} amounts, got {len(amounts)}")
    widths = [amounts[axis :: x.ndim] for axis in range(x.ndim)]
    spatial = [side[axis] for side in (amounts[: x.ndim], amounts[x.ndim :]) for axis in range(2, x.ndim)]
    own = pads if pads and auto_pad == "NOTSET" else (0,) * len(spatial)
    is_known = all(isinstance(each, int) and each >= 0 for each in (*amounts, *own))
    if is_known and sum(spatial) == sum(amounts) and len(own) == len(spatial):
        auto_pad, pads = "NOTSET", tuple(map(operator.add, own, spatial))
    else:
        x = jaxops.pad(x, widths)
    return conv(x, w, bias, auto_pad=auto_pad, pads=pads, **attributes)


@op("ConvTranspose", heavy=True)
def conv_transpose(
    x: Tensor,
    w: Array,
    bias: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    same_type(x, w, bias)
    check_kernel_shape(kernel_shape, w.shape)
    sizes = (output_shape[2:] if len(output_shape) == x.ndim else output_shape) if output_shape else None
    options = window_options(auto_pad, pads, strides, dilations)
    return jaxops.conv_transpose(
        x, w, bias, groups=group, output_padding=output_padding or 0, output_sizes=sizes, **options
    )


@op("jaxops::BroadcastTo")
def broadcast_to(x: Tensor, *, shape: tuple[int, ...]) -> Tensor:
    """Broadcast `x` to `shape`.

    Folding a constant into a convolution leaves this node behind, in case the constant was larger than `x`.
    """
    if x.ndim >= len(shape) and all(
        want == 1 or equal(size, want) for size, want in zip(x.shape[::-1], shape[::-1], strict=False)
    ):
        return x
    return expand(x, np.array(shape))
