"""Convolutions, the two that a backward pass makes of each, and pools."""

import math

import numpy as np

from jaxops._core.windows import Window
from jaxops._kernels.problems import MOST_TAPS
from jaxops._lower.building import Builder, inverse
from jaxops._lower.graph import Node, Readers, Value, replace
from jaxops._lower.recognise.products import builder_for
from jaxops._primitives.convolutions import Convolution, WeightGradient
from jaxops._primitives.images import Pool
from jaxops._primitives.products import Product


def _window(kernel: tuple[int, ...], *fields: tuple[int, ...], pads: tuple[tuple[int, int], ...]) -> Window:
    strides, dilations = (tuple(map(int, each)) for each in fields)
    return Window(tuple(map(int, kernel)), strides, dilations, tuple((int(low), int(high)) for low, high in pads))


def convolution(node: Node, readers: Readers) -> bool:
    given = node.params
    if (builder := builder_for(node)) is None or node.output.ndim < 3:
        return False
    (batch, channels, *spatial), of_weights, (rows, columns, *places) = given["dimension_numbers"]
    x, weights = (builder.converted(each, node.output.dtype) for each in node.inputs)
    x, weights = builder.transpose(x, (batch, *spatial, channels)), builder.transpose(weights, of_weights)
    window = _window(weights.shape[2:], given["window_strides"], given["rhs_dilation"], pads=given["padding"])
    groups, spread = given["feature_group_count"], tuple(map(int, given["lhs_dilation"]))
    sizes = tuple(node.output.shape[axis] for axis in places)
    has_few_results = math.prod(sizes) <= min(math.prod(window.kernel), MOST_TAPS) and not weights.known
    y: Value | None = None
    if max(spread) > 1:
        y = _transposed(builder, x, weights, window, spread, groups) if given["batch_group_count"] == 1 else None
    elif groups == 1 and (given["batch_group_count"] > 1 or (has_few_results and _is_backward(node))):
        y = _of_weights(builder, x, weights, window, sizes, given["batch_group_count"])
    else:
        x, window = _cropped(builder, x, window)
        y = builder.apply(Convolution(window, groups), x, weights, None)
    if y is not None:
        replace(node.output, builder.transpose(y, inverse((rows, *places, columns))))
    return y is not None


def _is_backward(node: Node) -> bool:
    """Whether it sums over the first axis of both operands, which is where a forward pass has its batch."""
    of_input, of_weights, _ = node.params["dimension_numbers"]
    return of_input[1] == of_weights[1] == 0


def _cropped(builder: Builder, x: Value, window: Window) -> tuple[Value, Window]:
    """The same input and window, without negative pads."""
    cuts = [(min(low, 0), min(high, 0), 0) for low, high in window.pads]
    pads = [(max(low, 0), max(high, 0)) for low, high in window.pads]
    return builder.padded(x, [(0, 0, 0), *cuts, (0, 0, 0)]), window.with_pads(pads)


def _transposed(
    builder: Builder, x: Value, weights: Value, window: Window, spread: tuple[int, ...], groups: int
) -> Value | None:
    """A convolution of an input with zeros between its elements."""
    if max(window.strides) > 1:
        return None
    if max(window.kernel) == 1:  # so the zeros can as well go between the results
        y = builder.apply(Convolution(window.with_pads([(0, 0)] * len(spread)), groups), x, weights, None)
        gaps = [(*pad, step - 1) for pad, step in zip(window.pads, spread, strict=True)]
        return builder.padded(y, [(0, 0, 0), *gaps, (0, 0, 0)])
    outputs, inputs, *kernel = weights.shape
    grouped = builder.reshape(
        builder.flipped(weights, range(2, weights.ndim)), (groups, outputs // groups, inputs, *kernel)
    )
    stored = builder.merged(grouped, [0, 2], [1], *([axis] for axis in range(3, grouped.ndim)))
    own = Window(window.kernel, spread, window.dilations, window.opposite_pads)
    return builder.apply(Convolution(own, groups, transposed=True), x, stored, None)


def _of_weights(
    builder: Builder, x: Value, cotangent: Value, window: Window, kernel: tuple[int, ...], groups: int
) -> Value | None:
    """The gradient of a layer's weights. Here the batch and the channels have swapped their roles."""
    if math.prod(kernel) > MOST_TAPS:
        return None
    spatial = range(1, x.ndim - 1)
    x = builder.transpose(x, (x.ndim - 1, *spatial, 0))
    cotangent = builder.transpose(cotangent, (1, *range(2, x.ndim), 0))
    forward = Window(kernel, window.dilations, window.strides, window.pads)
    each_axis = zip(forward.pads, forward.spans, forward.strides, window.kernel, x.shape[1:-1], strict=True)
    pads = [(low, (count - 1) * stride + span - size - low) for (low, _), span, stride, count, size in each_axis]
    if max(kernel) == groups == 1 and x.shape[:-1] == cotangent.shape[:-1] and not any(map(any, pads)):
        places, channels = range(x.ndim - 1), [x.ndim - 1]
        y = builder.apply(
            Product(), builder.merged(x, channels, places), builder.merged(cotangent, places, channels), None
        )
        return builder.reshape(y, (y.shape[0], *kernel, y.shape[1]))
    # Less than a stride at the end is never reached, and need not be cut off.
    pads = [(low, 0 if -stride < high < 0 else high) for (low, high), stride in zip(pads, forward.strides, strict=True)]
    x, forward = _cropped(builder, x, forward.with_pads(pads))
    return builder.transpose(builder.apply(WeightGradient(forward, groups), x, cotangent), (x.ndim - 1, *spatial, 0))


def pool(node: Node, readers: Readers) -> bool:
    given, x = node.params, node.inputs[0]
    window = _window(
        given["window_dimensions"], given["window_strides"], given["window_dilation"], pads=given["padding"]
    )
    is_plain = max(given["base_dilation"], default=1) == 1 and min(map(min, window.pads), default=0) >= 0
    if not (is_plain and x.dtype == np.float32 and 0 < len(window.sliding_axes) <= x.ndim - 2):
        return False
    replace(node.output, Builder(node.origin).apply(Pool(window, maximum=node.kind == "reduce_window_max"), x))
    return True
