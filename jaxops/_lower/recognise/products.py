"""`dot_general` as rows times weights."""

import math
from typing import NamedTuple

import numpy as np
from jax import lax

from jaxops._kernels.cpu.dense import FLOATS, SMALLEST
from jaxops._lower.building import Builder, inverse, long_axes
from jaxops._lower.graph import Node, Readers, Value, note_sizes, replace, sole_reader, source_of
from jaxops._primitives.constant import FEW
from jaxops._primitives.products import Product

_FEWEST_COLUMNS, _SHALLOWEST = 8, 4
SMALLEST_UNPACKED = 2**19  # multiplications; XLA does fewer sooner, unless the weights can be packed once


class Factor(NamedTuple):
    """An operand of `dot_general`, with its axes by their roles."""

    value: Value
    batch: tuple[int, ...]
    free: tuple[int, ...]
    summed: tuple[int, ...]

    def count(self, axes: tuple[int, ...]) -> int:
        return math.prod(self.value.shape[axis] for axis in axes)

    def sizes(self, axes: tuple[int, ...]) -> list[int]:
        return [self.value.shape[axis] for axis in axes]


def factors(node: Node) -> list[Factor]:
    found = []
    for value, summed, batch in zip(node.inputs, *node.params["dimension_numbers"], strict=True):
        free = tuple(axis for axis in range(value.ndim) if axis not in (*summed, *batch))
        found.append(Factor(value, tuple(map(int, batch)), free, tuple(map(int, summed))))
    return found


def builder_for(node: Node) -> Builder | None:
    """A builder at the precision of a product or a convolution, if our kernels can give that."""
    precision, types = node.params["precision"], {each.dtype for each in node.inputs}
    is_named = precision is None or (isinstance(precision, tuple) and isinstance(precision[0], lax.Precision))
    if not (
        is_named
        and types <= {*map(np.dtype, FLOATS)}
        and (node.output.dtype == np.float32 or types == {node.output.dtype})
    ):
        return None
    settings = node.origin.settings
    return Builder(
        node.origin._replace(settings=settings if precision is None else settings._replace(precision="float32"))
    )


def product(node: Node, readers: Readers) -> bool:
    if (builder := builder_for(node)) is None:
        return False
    left, right = factors(node)
    is_swapped = _has_weights_first(node, left, right, readers)
    rows, weights = (right, left) if is_swapped else (left, right)
    m, k, n = rows.count(rows.free), rows.count(rows.summed), weights.count(weights.free)
    if n < _FEWEST_COLUMNS or k < _SHALLOWEST or m * k * n < SMALLEST:
        return False
    if weights.value.known is None and node.output.size * k < SMALLEST_UNPACKED:
        return False
    pairs = sorted(zip(rows.summed, weights.summed, strict=True))
    batch = [[[axis] for axis in each.batch] for each in (rows, weights)]
    leading = [rows.free] if rows.batch or not rows.free else [[axis] for axis in rows.free]
    x = builder.merged(rows.value, *batch[0], *leading, [pair[0] for pair in pairs])
    matrix = builder.merged(weights.value, *batch[1], [pair[1] for pair in pairs], weights.free)
    y = builder.apply(Product(), *(builder.converted(each, node.output.dtype) for each in (x, matrix)), None)
    y = builder.reshape(y, [*rows.sizes(rows.batch), *rows.sizes(rows.free), *weights.sizes(weights.free)])
    first, cut = len(rows.batch), len(rows.batch) + len(rows.free)
    y = builder.transpose(y, [*range(first), *range(cut, y.ndim), *range(first, cut)]) if is_swapped else y
    replace(node.output, note_sizes(y, node.sizes))
    return True


def _has_weights_first(node: Node, left: Factor, right: Factor, readers: Readers) -> bool:
    """Either operand can serve as the weights, which give the result's last axes. The first reason decides."""
    are_narrow = [each.count(each.free) < _FEWEST_COLUMNS for each in (left, right)]
    if are_narrow[0] != are_narrow[1]:
        return are_narrow[1]
    first = len(left.batch)
    own = [range(first, cut := first + len(left.free)), range(cut, node.output.ndim)]
    reader = sole_reader(readers, node.output)
    if reader is not None and reader.kind == "add":  # a bias has the weights' axes
        bias = Builder(reader.origin).unbroadcast(reader.inputs[reader.inputs[0] is node.output])
        varying = long_axes(bias.shape, range(bias.ndim))
        if any(are_biased := [varying == long_axes(node.output.shape, each) for each in own]):
            return are_biased[0]
    lasting = [_how_lasting(each.value) for each in (left, right)]
    sums_samples = 0 in left.summed and 0 in right.summed  # as the gradient of a layer's weights does
    if lasting[0] != lasting[1] and not left.batch and not (sums_samples and max(lasting) < 2):
        return lasting[0] > lasting[1]
    if reader is not None and reader.kind == "transpose":
        places = inverse(reader.params["permutation"])
        return sorted(places[axis] for axis in own[0])[-1:] > sorted(places[axis] for axis in own[1])[-1:]
    return left.value.ndim == 2 < right.value.ndim and len(right.free) > 1 and right.summed != (0,)


def _how_lasting(value: Value) -> int:
    """A constant is the likeliest to be weights, and then an argument."""
    if value.known is not None and not value.known.has_arguments:
        return 2 * (value.size > FEW)
    return value.known is not None or source_of(value).node is None
