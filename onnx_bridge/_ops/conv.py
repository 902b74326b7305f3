"""Convolution and its transpose."""

from typing import Any

from jaxops._conv import forward
from jaxops._conv.choice import choose
from jaxops._conv.problem import check_ranks
from onnx_bridge._registry import op
from onnx_bridge._runtime import layouts, trace
from onnx_bridge._shapes.families import aware
from onnx_bridge._shapes.padded import require_static
from onnx_bridge._shapes.windows import Ints, place_window

_LAYER: dict[str, Any] = {
    "constant_inputs": ["w"],
    "padding": aware,
    "layout": layouts.channels_last(always=True),
    "heavy": True,
}


def _checked_kernel(x: Any, w: Any, bias: Any, group: int, kernel_shape: Ints) -> tuple[int, ...]:
    require_static(w)
    require_static(bias)
    check_ranks(x.shape, w.shape, group)
    if kernel_shape and tuple(kernel_shape) != w.shape[2:]:
        raise ValueError(f"kernel_shape is {kernel_shape}, but the weights have a kernel of {w.shape[2:]}")
    return w.shape[2:]


@op("Conv", **_LAYER)
def conv(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
    channels_last: bool = False,
) -> Any:
    kernel = _checked_kernel(x, w, bias, group, kernel_shape)
    placed = place_window(
        x, kernel, auto_pad=auto_pad, pads=pads, strides=strides, dilations=dilations, channels_last=channels_last
    )
    problem = forward.describe(placed.data, w, placed.window, group, channels_last)
    lowering = choose(problem)
    prepared = trace.prepare(forward.prepare, w, lowering=lowering, groups=group)
    return placed.result(
        forward.apply(placed.data, prepared, bias, problem=problem, lowering=lowering, channels_last=channels_last)
    )
