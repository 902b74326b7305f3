"""The nodes that passes put in place of attention and rotary embedding as graphs spell them out.

A pass knows no shapes, so each node checks them here, and runs the nodes that it replaced if they do not fit.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

import jaxops
from jaxops.extend import Dim, Size, attend, elementwise, resolved
from onnx_bridge._graph.inputs import Sizes, Tensor, Value
from onnx_bridge._graph.nodes import Model, Node
from onnx_bridge._graph.registry import op
from onnx_bridge._ops.attention.heads import permuted, with_rank
from onnx_bridge._ops.attention.score_steps import NotAttention, ScoreOp, gather_steps, same_sizes, zeroed
from onnx_bridge._tracing.evaluator import evaluate
from onnx_bridge._tracing.resolve import listed
from onnx_bridge._tracing.values import size_array


class Original:
    """The nodes that were replaced, as a function of the values `inputs`. All else that they read is constant."""

    def __init__(self, model: Model, nodes: Sequence[Node], inputs: Sequence[str]) -> None:
        self._nodes = [dataclasses.replace(node, inputs=list(node.inputs)) for node in nodes]
        self._inputs = list(inputs)
        read = {name for node in nodes for name in node.inputs}.difference(inputs)
        self._constants = {name: model.constants[name] for name in read if name in model.constants}

    def __call__(self, *operands: Value) -> Tensor:
        values: dict[str, Value] = {**self._constants, **dict(zip(self._inputs, operands, strict=True))}
        evaluate(self._nodes, values)
        return values[self._nodes[-1].outputs[0]]


def _without_axis(x: Tensor, axis: int) -> Tensor:
    return jaxops.reshape(x, x.shape[:axis] + x.shape[axis + 1 :])


def _is_open(*sizes: Dim) -> bool:
    return any(isinstance(size, Size) for size in sizes)


def _swapped(x: Tensor) -> Tensor:
    return permuted(x, *range(x.ndim - 2), x.ndim - 1, x.ndim - 2)


def _only_swaps(source: Tensor, folded: Tensor, result: Tensor) -> bool:
    """Whether `result`, which is `folded` with its last axes swapped and then reshaped, is `source` so swapped."""
    return (
        source.ndim >= 2
        and same_sizes(folded.shape[-2:], source.shape[-2:])
        and same_sizes(result.shape, (*source.shape[:-2], source.shape[-1], source.shape[-2]))
    )


def _groups(repeated: Tensor, single: Tensor | None, expanded: Tensor | None) -> Tensor | None:
    """The heads of which `repeated` holds adjacent copies, if it does: `single` was expanded, and that reshaped."""
    if single is None or expanded is None or (repeated.ndim, single.ndim, expanded.ndim) != (4, 5, 5):
        return None
    if _is_open(*single.shape[1:3], expanded.shape[2]) or single.shape[2] != 1 or expanded.shape[2] == 0:
        return None
    (batch, groups, _, length, size), copies = single.shape, expanded.shape[2]
    if same_sizes(expanded.shape, (batch, groups, copies, length, size)) and same_sizes(
        repeated.shape, (batch, groups * copies, length, size)
    ):
        return _without_axis(single, 2)
    return None


def _suits_one_kernel(query: Tensor, key_t: Tensor, value: Tensor, casts: tuple[np.dtype, ...]) -> bool:
    if min(query.ndim, key_t.ndim, value.ndim) < 2:
        return False
    if any(each != query.dtype and each.itemsize <= query.dtype.itemsize for each in casts):
        return False
    if _is_open(query.shape[-1], key_t.shape[-2], value.shape[-1]):
        return False
    return bool(query.shape[-1] == key_t.shape[-2])


@op("jaxops::Attention", heavy=True)
def attention(
    query: Tensor,
    key_t: Tensor,
    value: Tensor,
    key: Tensor | None,
    key_folded: Tensor | None,
    key_single: Tensor | None,
    key_expanded: Tensor | None,
    value_single: Tensor | None,
    value_expanded: Tensor | None,
    *adjustments: Tensor,
    steps: tuple[ScoreOp, ...],
    scale: float,
    casts: tuple[np.dtype, ...],
    clears_nan: bool,
    original: Original,
) -> Tensor:
    """`softmax(query @ key_t * scale) @ value`, with MatMul's broadcasting, and with `steps` between the products.

    Each step has its operand in `adjustments`. `casts` are the types that the scores and weights pass through.

    The other inputs are optional steps on the way to `key_t` and `value`. Where their shapes prove that those steps
    only transposed and repeated, the earliest is read instead, and XLA drops the rest as unused.
    """
    try:
        if not _suits_one_kernel(query, key_t, value, casts):
            raise NotAttention
        found = gather_steps(query, key_t, value, steps, adjustments)
    except NotAttention:
        return original(query, key_t, value, *adjustments)
    query, key_t, value, bias, cleared = found.query, found.key_t, found.value, found.bias, found.cleared
    if cleared is not None and bias is not None:  # a row of -inf would put NaN in the gradients
        bias = zeroed(cleared, bias)
    if key is None or found.leading is not None or (key_folded is not None and not _only_swaps(key, key_folded, key_t)):
        key, key_single = _swapped(key_t), None
    given = query, key, value, bias, found.shown
    rank = max(x.ndim for x in given if x is not None)
    operands: list[Any] = [None if x is None else with_rank(x, max(rank, 3)) for x in given]
    heads = [1 if x is None else x.shape[-3] for x in operands]
    has_heads = rank > 3 and not _is_open(*heads)
    has_heads = has_heads and heads[1] == heads[2] and {*heads} <= {1, heads[0]}
    if has_heads:
        groups = _groups(key, key_single, key_expanded), _groups(value, value_single, value_expanded)
        if None not in map(_count, groups) and _count(groups[0]) == _count(groups[1]):
            operands[1:3] = groups
    else:  # every leading axis is a batch axis, which may be padded and broadcasts freely
        operands = [None if x is None else jaxops.expand_dims(with_rank(x, rank), rank - 2) for x in given]
    dead_rows, blanks = "clear" if clears_nan else "nan", found.shown is not None
    y, _ = attend(*operands[:3], bias=operands[3], mask=operands[4], scale=scale, dead_rows=dead_rows, blanks=blanks)
    y = y if has_heads else _without_axis(y, rank - 2)
    if found.share is not None:
        y = elementwise(lambda y, share: y * share.astype(y.dtype), y, found.share)
    y = y if cleared is None else zeroed(cleared, y)
    return y if found.leading is None else jaxops.reshape(y, (*found.leading, *y.shape[-2:]))


def _count(groups: Tensor | None) -> Dim | None:
    return None if groups is None else groups.shape[1]


@op("jaxops::RotateHalves")
def rotate_halves(
    x: Tensor, cos: Tensor, sin: Tensor, *bounds: Sizes, axes: tuple[int, ...], original: Original
) -> Tensor:
    """`x * cos + concat(-x[c:d], x[a:b]) * sin`, for the `bounds` a to d. `axes` are the slices' and the join's."""
    numbers = [resolved(item) for each in bounds for item in listed(each)]
    half = numbers[1] if len(numbers) == len(bounds) and not _is_open(*numbers) else 0
    if not (
        half > 0
        and numbers[:3] == [0, half, half]
        and numbers[3] >= 2 * half
        and all(each.ndim and not _is_open(each.shape[-1]) and each.shape[-1] == 2 * half for each in (x, cos, sin))
        and {*axes} <= {-1, x.ndim - 1}
        and x.dtype == cos.dtype == sin.dtype
        and jnp.issubdtype(x.dtype, jnp.floating)
    ):
        return original(x, cos, sin, *(size_array(each, np.int64) for each in bounds))
    return jaxops.rotate_halves(x, cos, sin)
