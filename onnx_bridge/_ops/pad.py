"""Operators that add or remove a border."""

from jax import Array

import jaxops
from jaxops.extend import Shape
from onnx_bridge._graph.inputs import HostValue, Sizes, Tensor
from onnx_bridge._graph.registry import op
from onnx_bridge._tracing.resolve import listed


@op("Pad", since=2)
def pad(
    x: Tensor,
    pads: Sizes,
    constant_value: Array | None = None,
    axes: HostValue | None = None,
    *,
    mode: str = "constant",
    value: float = 0,
) -> Tensor:
    chosen, amounts = range(x.ndim) if axes is None else Shape(x.shape).axes(listed(axes)), listed(pads)
    if len(amounts) != 2 * len(chosen):
        raise ValueError(f"pads must have {2 * len(chosen)} elements, got {len(amounts)}")
    if constant_value is not None and constant_value.size > 1:
        raise ValueError(f"constant_value must be a scalar, got shape {constant_value.shape}")
    border = constant_value.reshape(()) if constant_value is not None and constant_value.size else value
    widths = {axis: amounts[at :: len(chosen)] for at, axis in enumerate(chosen)}
    return jaxops.pad(x, [widths.get(axis, (0, 0)) for axis in range(x.ndim)], mode, constant_values=border)


@op("CenterCropPad", since=18)
def center_crop_pad(x: Tensor, shape: Sizes, *, axes: tuple[int, ...] | None = None) -> Tensor:
    if shape.shape != (count := x.ndim if axes is None else len(axes),):
        raise ValueError(f"shape must have {count} elements, got {listed(shape)}")
    return jaxops.center_crop_or_pad(x, listed(shape), axes=axes)
