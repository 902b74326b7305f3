"""Operators that read an image at computed positions, or put one together from blocks."""

from jax import Array

import jaxops
from jaxops.extend import equal
from onnx_bridge._graph.inputs import HostValue, Sizes, Tensor
from onnx_bridge._graph.registry import op
from onnx_bridge._ops._windows import Ints, check_kernel_shape, window_options
from onnx_bridge._tracing.resolve import listed


@op("GridSample", since=16)
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    method = {"bilinear": "linear", "bicubic": "cubic"}.get(mode, mode)
    return jaxops.grid_sample(x, grid, method=method, padding=padding_mode, align_corners=bool(align_corners))


@op("AffineGrid", since=20)
def affine_grid(theta: Tensor, size: Sizes, *, align_corners: int = 0) -> Tensor:
    batch, _, *spatial = listed(size)
    if not theta.ndim or not equal(theta.shape[0], batch):
        raise ValueError(f"theta must have shape {(batch, len(spatial), len(spatial) + 1)}, got {theta.shape}")
    return jaxops.affine_grid(theta, spatial, align_corners=bool(align_corners))


@op("DeformConv", since=19, heavy=True)
def deformable_convolution(
    x: Tensor,
    w: Array,
    offset: Tensor,
    b: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    offset_group: int = 1,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    check_kernel_shape(kernel_shape, w.shape)
    window = window_options("NOTSET", pads, strides, dilations)
    options = {"groups": group, "offset_groups": offset_group}
    return jaxops.deform_conv(x, w, offset, b, mask=mask, **window, **options)


@op("Col2Im", since=18)
def col2im(
    x: Tensor,
    image_shape: Sizes,
    block_shape: HostValue,
    *,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    sizes, kernel = listed(image_shape), listed(block_shape)
    return jaxops.col2im(x, sizes, kernel, strides=strides or 1, pads=pads or 0, dilations=dilations or 1)
