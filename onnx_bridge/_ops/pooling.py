"""Pooling over windows and over whole images, and its inverse."""

import math
from collections.abc import Sequence

import jaxops
from jaxops.extend import Dim, Window
from onnx_bridge._graph.inputs import Sizes, Tensor
from onnx_bridge._graph.registry import op
from onnx_bridge._ops._indices import check_range
from onnx_bridge._ops._windows import Ints, WindowOptions, window_options
from onnx_bridge._tracing.resolve import listed


class _Options(WindowOptions):
    ceil_mode: bool
    oversized: bool


def _options(auto_pad: str, pads: Ints, strides: Ints, dilations: Ints, ceil_mode: int) -> _Options:
    """ONNX Runtime gives an oversized window a place, and exported models rely on that."""
    window = window_options(auto_pad, pads, strides, dilations)
    return {**window, "ceil_mode": bool(ceil_mode), "oversized": True}


@op("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    storage_order: int = 0,
    strides: Ints = None,
    output_count: int,
) -> Tensor | tuple[Tensor, Tensor]:
    options = _options(auto_pad, pads, strides, dilations, ceil_mode)
    y = jaxops.max_pool(x, kernel_shape, **options)
    if output_count == 1:
        return y
    if storage_order not in (0, 1):
        raise ValueError(f"storage_order must be 0 or 1, got {storage_order}")
    return y, jaxops.argmax_pool(x, kernel_shape, column_major=bool(storage_order), **options)


@op("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    options = _options(auto_pad, pads, strides, dilations, ceil_mode)
    return jaxops.average_pool(x, kernel_shape, count_include_pad=bool(count_include_pad), **options)


@op("LpPool")
def lp_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    p: float = 2,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    return jaxops.lp_pool(x, kernel_shape, p=p, **_options(auto_pad, pads, strides, dilations, ceil_mode))


@op("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return jaxops.average_pool(x, None)


@op("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return jaxops.max_pool(x, None)


@op("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: float = 2) -> Tensor:
    return jaxops.lp_pool(x, None, p=p)


@op("MaxUnpool", since=9)
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Sizes | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    if not x.ndim == indices.ndim == len(kernel_shape) + 2:
        raise ValueError(f"a kernel of {kernel_shape} does not suit values {x.shape} and indices {indices.shape}")
    shape: Sequence[Dim] | None = listed(output_shape)
    if shape is None:
        shape = [*x.shape[:2], *Window.checked(kernel_shape, strides or 1, 1, pads or 0).transposed_sizes(x.shape[2:])]
    elif len(shape) != x.ndim:
        raise ValueError(f"output_shape must have {x.ndim} elements, got {shape}")
    y = jaxops.max_unpool(x, indices, shape)
    check_range(indices, math.prod(y.shape), "index {value} is outside the result, which has {limit} elements")
    return y
