"""Turning what a graph does to its attention scores, step by step, into one bias."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array

import jaxops
from jaxops import reshape
from jaxops.extend import Dim, Shape, elementwise, equal, widened
from onnx_bridge._graph.inputs import Tensor
from onnx_bridge._graph.types import is_float

ABSORBING = -1e30  # adding a score to this, or to less, changes no digit of a float32
_OUTWEIGHING = 2.0**60  # adding a count of keys to this changes no digit either


@dataclasses.dataclass(frozen=True)
class ScoreOp:
    """One node between the two products. It comes with one operand: for "regroup" its result, for "softmax" none."""

    kind: Literal["divide", "add", "hide", "show", "floor", "regroup", "softmax", "clear", "clear hidden", "clear tied"]
    number: float = 0  # the score of a hidden key, or the softmax's axis


@dataclasses.dataclass
class Operands:
    """Attention as `softmax(query @ key_t + bias) @ value`, with zero weights in the rows where `cleared` is true.

    Where `shown` is false, the score is the bias alone, even if the product is NaN.
    """

    query: Tensor
    key_t: Tensor
    value: Tensor
    bias: Tensor | None = None
    shown: Tensor | None = None
    cleared: Tensor | None = None
    share: Tensor | None = None  # what each row's weights add up to, where that may be between 0 and 1
    leading: tuple[Dim, ...] | None = None  # the result's leading axes, if the operands have them grouped otherwise


class NotAttention(Exception):
    """The shapes or types show that the steps do something else."""


def same_sizes(a: Sequence[Dim], b: Sequence[Dim]) -> bool:
    return len(a) == len(b) and all(map(equal, a, b))


def _require(condition: object) -> None:
    if not condition:
        raise NotAttention


def zeroed(condition: Tensor, x: Tensor) -> Tensor:
    return elementwise(lambda rows, x: jaxops.where(rows, jnp.zeros((), x.dtype), x), condition, x)


def gather_steps(
    query: Tensor, key_t: Tensor, value: Tensor, steps: Sequence[ScoreOp], operands: Sequence[Tensor]
) -> Operands:
    """The operands of one attention that does all of `steps`. It raises `NotAttention` if there is none."""
    _require(is_float(query.dtype))
    _require(query.dtype == key_t.dtype == value.dtype and equal(key_t.shape[-1], value.shape[-2]))
    last = (query.shape[-2], key_t.shape[-1])
    shapes = [x.shape for step, x in zip(steps, operands, strict=True) if step.kind == "regroup"]
    grouping = _Grouping(query, key_t, shapes, last)
    found = Operands(grouping.finest(query), grouping.finest(key_t), value)
    rank = max(query.ndim, key_t.ndim)
    for step, x in zip(steps, operands, strict=True):
        if step.kind == "regroup":
            grouping.current, rank = x.shape[:-2], x.ndim
        elif step.kind == "softmax":
            _require(step.number in (-1, rank - 1))
        else:
            _require(Shape(x.shape).broadcasts_against(last))
            rank = max(rank, x.ndim)
            _apply(found, step, grouping.finest(x))
    found.value, found.leading = grouping.finest(value), grouping.current
    if found.bias is not None and any(step.kind == "floor" for step in steps):
        found.query = _blind_where_all_is_hidden(found.query, found.bias)
    return found


class _Grouping:
    """The leading axes of scores that are reshaped, as between [batch * heads, ...] and [batch, heads, ...]."""

    def __init__(self, query: Tensor, key_t: Tensor, shapes: Sequence[tuple[Dim, ...]], last: tuple[Dim, Dim]) -> None:
        self.current = query.shape[:-2] if shapes else None
        self._finest = max([query.shape, *shapes], key=len)[:-2]
        for shape in shapes:
            _require(same_sizes(query.shape[:-2], key_t.shape[:-2]) and same_sizes(shape[-2:], last))
            _require(equal(math.prod(shape[:-2]), math.prod(query.shape[:-2])))

    def finest(self, x: Tensor) -> Tensor:
        """`x`, which broadcasts against the current grouping, for the grouping with the most axes."""
        if self.current is None:
            return x
        _require(x.ndim <= len(self.current) + 2 and Shape(x.shape).broadcasts_against([*self.current, *x.shape[-2:]]))
        used = len(Shape(x.shape[:-2]).without_leading_ones())
        if not used or same_sizes(self.current[-used:], self._finest[-used:]):
            return x
        _require(same_sizes(x.shape[:-2], self.current))
        return reshape(x, (*self._finest, *x.shape[-2:]))


def _apply(found: Operands, step: ScoreOp, x: Tensor) -> None:
    dtype = found.query.dtype
    _require(x.dtype == (dtype if step.kind in ("divide", "add", "floor") else bool))
    bias = widened(jnp.zeros((), dtype)) if found.bias is None else found.bias
    if step.kind == "divide":
        _require(found.bias is None and not Shape(x.shape).without_leading_ones())
        found.query = elementwise(jnp.divide, found.query, x)
    elif step.kind == "add":
        found.bias = x if found.bias is None else elementwise(lambda a, b: widened(a) + widened(b), bias, x)
    elif step.kind == "floor":
        found.bias = elementwise(jnp.maximum, bias, x)
    elif step.kind in ("hide", "show"):
        shown = step.kind == "show"
        found.bias = elementwise(lambda x, bias: jnp.where(x == shown, bias, step.number), x, bias)
        kept = x if shown else elementwise(jnp.logical_not, x)
        found.shown = kept if found.shown is None else elementwise(jnp.logical_and, found.shown, kept)
    elif step.kind == "clear":
        _require(Shape(x.shape).broadcasts_against([1]))
        found.cleared = x
    elif step.kind == "clear tied":
        found.share = _share_of_shown(x, bias, step.number)
        found.cleared = elementwise(lambda share: share == 0, found.share)
        found.bias = elementwise(lambda x, bias: jnp.where(x, -jnp.inf, bias), x, bias)
    else:  # hidden keys have no weight anyway, unless all are hidden
        found.cleared = _over_keys(jaxops.reduce_min, x)


def _share_of_shown(hidden: Tensor, bias: Tensor, number: float) -> Tensor:
    """The part of each row's softmax that is not on `hidden` keys, whose `bias` is the absorbing `number`.

    A key with a higher bias leaves them nothing, one with the same weighs as each of them, and a lower one has none.
    """

    def weight(hidden: Array, bias: Array) -> Array:
        return jnp.where(hidden, 0, jnp.where(bias <= number, bias == number, _OUTWEIGHING)).astype(jnp.float32)

    shown = _over_keys(jaxops.reduce_sum, elementwise(weight, hidden, bias))
    lost = _over_keys(jaxops.reduce_sum, hidden.astype(jnp.float32))
    return elementwise(lambda shown, lost: jnp.where(lost == 0, 1, shown / jnp.maximum(shown + lost, 1)), shown, lost)


def _over_keys(reduce: Callable[..., Tensor], x: Tensor) -> Tensor:
    return reduce(x, -1, keepdims=True) if x.ndim else x


def _blind_where_all_is_hidden(query: Tensor, bias: Tensor) -> Tensor:
    """A score that is replaced has no gradient. One that is absorbed has, in a row that holds nothing else."""
    hidden = _over_keys(jaxops.reduce_min, elementwise(lambda x: x <= ABSORBING, bias))
    return elementwise(lambda x, rows: _zero_when_differentiated(*jnp.broadcast_arrays(x, rows)), query, hidden)


@jax.custom_jvp
def _zero_when_differentiated(x: Array, rows: Array) -> Array:
    """`x`, whose `rows` make no difference to the result, so that inference need not find them."""
    return x


@_zero_when_differentiated.defjvp
def _zeros_jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    x, rows = primals
    return jnp.where(rows, 0, x), jnp.where(rows, 0, tangents[0])
