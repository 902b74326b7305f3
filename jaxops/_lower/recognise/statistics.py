"""Softmax, layer, RMS and group normalisation, and sums over images."""

import contextlib
import math
from collections.abc import Iterator

import numpy as np

from jaxops._core.true_sizes import Cleared
from jaxops._lower.building import Builder
from jaxops._lower.graph import Node, Readers, Value, is_private, note_sizes, replace, sole_reader
from jaxops._lower.recognise.formulas import NoMatch, Reading, X, function, power, total
from jaxops._primitives.statistics import Normalize, Softmax, Sum

_FARTHEST = 12  # nodes from a root back to the sum under it


def softmax(node: Node, readers: Readers) -> bool:
    """`node` is the exponential of `x` less its maximum."""
    if (shift := node.inputs[0].made_by("sub")) is None:
        return False
    x, shifted = shift.inputs[0], X - function("top", X, is_flat=True)
    for last in (*readers[node.output], *readers[shift.output]):
        if last is None or last.kind not in ("div", "mul", "sub") or last.output.shape != x.shape:
            continue
        with contextlib.suppress(NoMatch):
            found, weights = (reading := Reading(x)).formula(last.output), function("exp", shifted)
            sums, log = total(weights, reading.count), last.kind == "sub"
            expected = shifted - function("log", sums) if log else weights * power(sums, -1)
            if reading.reduced and found.key == expected.key and is_private(readers, reading.nodes, last):
                builder = Builder(last.origin)
                x = builder.apply(Cleared(-math.inf), x, *reading.sizes) if reading.sizes else x
                replace(last.output, note_sizes(builder.apply(Softmax(reading.reduced, log), x), last.sizes))
                return True
    return False


def normalization(node: Node, readers: Readers) -> bool:
    """`node` is the root of the variance. The product that it ends in may have a scale as a third factor."""
    if (frame := _summed_shape(node.output, _FARTHEST)) is None:
        return False
    for last, centred, deviation, scale in _products(node.output, readers):
        x = difference.inputs[0] if (difference := centred.made_by("sub")) else centred
        with contextlib.suppress(NoMatch):
            reading = Reading(x, frame)
            first, second = (reading.formula(each, last.output.shape) for each in (centred, deviation))
            second = power(second, -1) if last.kind == "div" else second
            variance, count = second.arguments("power")[0], reading.count
            is_centred = first.key != X.key
            expected = X - total(X, count) * (1 / count) if is_centred else X
            spread = total(expected * expected, count) * (1 / count) + variance.constant
            nodes = {*reading.nodes, *(each for each in readers[deviation] if each is not None and scale), last}
            is_same = first.key == expected.key and second.key == power(spread, -0.5).key and variance.constant >= 0
            if is_same and reading.reduced and is_private(readers, nodes, last):
                builder = Builder(last.origin)
                operation = Normalize(reading.reduced, variance.constant, is_centred)
                y = builder.reshape(
                    builder.apply(operation, builder.reshape(x, frame), None, None, *reading.sizes), last.output.shape
                )
                y = note_sizes(y, last.sizes)
                replace(last.output, y if scale is None else builder.arithmetic("mul", y, scale))
                return True
    return False


def _summed_shape(value: Value, reach: int) -> tuple[int, ...] | None:
    if (node := value.node) is None or not reach or value.number is not None:
        return None
    if node.kind in ("reduce_sum", "jaxops_sum"):
        return node.inputs[0].shape
    return next(filter(None, (_summed_shape(each, reach - 1) for each in node.reads[-2:])), None)


def _products(deviation: Value, readers: Readers) -> Iterator[tuple[Node, Value, Value, Value | None]]:
    """The nodes that may end a normalisation: each with its centred input, its deviation, and any scale."""

    def other(node: Node, value: Value) -> Value:
        return node.inputs[node.inputs[0] is value]

    while (node := sole_reader(readers, deviation)) is not None:
        if node.kind not in ("reshape", "broadcast_in_dim") and not (node.kind == "div" and node.inputs[0].number == 1):
            break
        deviation = node.output
    if node is None or not (node.kind == "mul" or (node.kind == "div" and node.inputs[1] is deviation)):
        return
    yield node, other(node, deviation), deviation, None
    if node.kind == "mul" and (last := sole_reader(readers, node.output)) is not None and last.kind == "mul":
        yield last, other(last, node.output), deviation, other(node, deviation)


def image_sum(node: Node, readers: Readers) -> bool:
    """A sum over all axes but the batch and one other, which may turn out to be the last in memory."""
    x, axes = node.inputs[0], tuple(sorted(map(int, node.params["axes"])))
    if x.dtype != np.float32 or len(axes) < 2 or len(axes) != x.ndim - 2 or 0 in axes:
        return False
    builder = Builder(node.origin)
    replace(node.output, builder.reshape(builder.apply(Sum(axes), x), node.output.shape))
    return True
