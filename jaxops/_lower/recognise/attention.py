"""A product with the softmax of another product, with any scales, biases and masks between them."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import numpy as np

from jaxops._lower.building import Builder, constant, inverse
from jaxops._lower.graph import Node, Readers, Value, replace, sole_reader, uncleared
from jaxops._lower.recognise.products import Factor, builder_for, factors
from jaxops._primitives.attention import Attention

_LONGEST = 12  # nodes between the products
_CLEARED, _UNLIMITED = "jaxops_cleared", np.iinfo(np.int32).max


@dataclasses.dataclass
class _Scores:
    """`where(mask, product * scale, 0) + bias`, with the axes of the first product's result."""

    scale: float = 1.0
    mask: Value | None = None
    bias: Value | None = None

    def follow(self, builder: Builder, node: Node, scores: Value, axes: Sequence[int]) -> bool:
        """Add what `node` does to `scores`, whose axes are these of the product's."""

        def operand(value: Value) -> Value:
            value = builder.unbroadcast(value)
            return builder.transpose(value, inverse(axes)) if value.ndim else builder.reshape(value, [1] * len(axes))

        other = node.inputs[-1] if node.inputs[-2] is scores else node.inputs[-2]
        if node.kind in ("mul", "div"):
            number = other.number if node.kind == "mul" or node.inputs[0] is scores else None
            self.scale *= (number if node.kind == "mul" else 1 / number) if number else math.nan
            return self.bias is None and 2**-16 <= abs(self.scale) <= 2**16
        if node.kind == "add":
            self.bias = operand(other) if self.bias is None else builder.arithmetic("add", self.bias, operand(other))
            return True
        shown = operand(node.inputs[0])
        shown = shown if node.inputs[2] is scores else builder.arithmetic("not", shown)
        self.bias = builder.arithmetic("select_n", shown, operand(other), self.bias or 0.0)
        self.mask = shown if self.mask is None else builder.arithmetic("and", self.mask, shown)
        return True


def _path(node: Node, readers: Readers, reach: int = _LONGEST) -> list[Node] | None:
    """The nodes from a product to `node`, if nothing else reads their results."""
    if node.kind == "dot_general":
        return [node]
    is_select = node.kind == "select_n" and len(node.inputs) == 3 and node.inputs[0].dtype == np.bool_
    if not reach or not (is_select or node.kind in ("transpose", "jaxops_softmax", "mul", "div", "add", _CLEARED)):
        return None
    for value in node.reads[is_select:]:
        is_own = (
            sole_reader(readers, value) is node and node.inputs.count(value) == 1 and value.size == node.output.size
        )
        if is_own and value.node is not None and (path := _path(value.node, readers, reach - 1)):
            return [*path, node]
    return None


def attention(last: Node, readers: Readers) -> bool:
    """`last` is the product of the weights and the values."""
    for weights, values in (pair := factors(last), pair[::-1]):
        node = weights.value.node if sole_reader(readers, weights.value) is last else None
        path = (node and weights.value is not values.value and _path(node, readers)) or []
        kinds = [node.kind for node in path if node.kind not in ("transpose", _CLEARED)]
        if kinds[-1:] == ["jaxops_softmax"] and kinds.count("jaxops_softmax") == 1:
            return _replace(last, path, weights, values)
    return False


def _hides_padding_last(path: list[Node]) -> bool:
    """Whether nothing is done to the scores between that and their softmax."""
    kinds = [node.kind for node in path if node.kind != "transpose"]
    return kinds[-3:] == [_CLEARED, "jaxops_softmax", _CLEARED]


def _replace(last: Node, path: list[Node], weights: Factor, values: Factor) -> bool:
    first, builder, scores = path[0], builder_for(last), _Scores()
    if (
        builder is None
        or builder_for(first) is None
        or {x.dtype for x in (*first.inputs, *last.inputs)} != {np.dtype("f")}
    ):
        return False
    axes, keys_axis = list(range(first.output.ndim)), -1
    ends: list[tuple[float, int, Value]] = []  # what stands in for padding: a number, on an axis, from a true size on
    for before, node in itertools.pairwise(path):
        if node.kind == "transpose":
            axes = [axes[axis] for axis in node.params["permutation"]]
        elif node.kind == "jaxops_softmax":
            softmax = node.params["operation"]
            keys_axis = axes[softmax.axes[0]] if len(softmax.axes) == 1 and not softmax.log else -1
        elif node.kind == _CLEARED:
            ends += [(node.params["operation"].value, axes[at], x) for at, x in enumerate(node.inputs[1:]) if x]
        elif not scores.follow(builder, node, before.output, axes):
            return False
    # From here on an axis goes by its place in the first product's result.
    left, right = factors(first)
    batch, cut = len(left.batch), len(left.batch) + len(left.free)
    query, key, query_axes = (
        (left, right, range(batch, cut)) if keys_axis >= cut else (right, left, range(cut, len(axes)))
    )
    shared = [axes[axis] for axis in weights.batch]
    fits = (
        keys_axis >= batch
        and [axes[axis] for axis in weights.summed] == [keys_axis]
        and sorted(shared) == [*range(batch)]
    )
    if not (fits and len(key.free) == len(key.summed) == len(values.free) == 1 and len(query.free) in (1, 2)):
        return False
    real_values, sizes = uncleared(values.value, 0)
    if (keys := sizes[values.summed[0]] if ends and sizes else None) is not None:
        values = values._replace(value=real_values)
    if ends and (ends != [(-math.inf, keys_axis, keys), (0, keys_axis, keys)] or not _hides_padding_last(path)):
        return False
    # Of two free axes, the shorter counts the heads that share their keys.
    *members, places = sorted(query_axes, key=lambda axis: first.output.shape[axis])
    outer = sorted(range(batch), key=lambda axis: query.batch[axis])

    def arranged(value: Value, own: dict[int, int], heads: Sequence[int], *trailing: int) -> Value:
        """`value`, whose axes `own` maps to, as [*leading, heads, *trailing]."""
        leading = [[own[axis]] for axis in outer[:-1]]
        return builder.merged(
            value, *leading, [own[axis] for axis in (*outer[-1:], *heads)], *([each] for each in trailing)
        )

    def like_scores(value: Value | None) -> Value | None:
        if value is None:
            return None
        heads = [*outer[-1:], *members]
        if any(value.shape[axis] > 1 for axis in heads):
            sizes = [first.output.shape[axis] if axis in heads else size for axis, size in enumerate(value.shape)]
            value = builder.broadcast(value, sizes)
        return arranged(value, {axis: axis for axis in axes}, members, places, keys_axis)

    of_query = dict(zip((*range(batch), *query_axes), (*query.batch, *query.free), strict=True))
    q = arranged(query.value, of_query, members, of_query[places], *query.summed)
    k = arranged(key.value, dict(enumerate(key.batch)), (), *key.free, *key.summed)
    v = arranged(values.value, dict(zip(shared, values.batch, strict=True)), (), *values.summed, *values.free)
    mask, bias = like_scores(scores.mask), like_scores(scores.bias)
    operation = Attention(
        q.shape,
        k.shape,
        v.shape,
        q.shape[:-3],
        q.dtype,
        scale=scores.scale,
        dead_rows="nan",
        masked=mask is not None,
        biased=bias is not None,
        blanks=mask is not None,
    )
    free = [[axes[axis] for axis in weights.free], [keys_axis]][:: 1 if weights.value is last.inputs[0] else -1]
    read = dict(zip(order := (*shared, *free[0], *free[1]), last.sizes, strict=False))
    true = [read.get(outer[0]) if len(outer) == 2 else None, read.get(places), keys]
    vector = (
        builder.vector([x or limit for x, limit in zip(true, (_UNLIMITED, _UNLIMITED, k.shape[-2]), strict=True)])
        if any(true)
        else None
    )
    y = builder.apply(operation, q, k, v, mask, bias, constant(np.int32(0)), None, None, vector)
    have = [*outer, *members, places, keys_axis]  # where the keys' axis stands for the values' last
    y = builder.reshape(y, [*(first.output.shape[axis] for axis in have[:-1]), v.shape[-1]])
    replace(last.output, builder.transpose(y, map(have.index, order)))
    return True
