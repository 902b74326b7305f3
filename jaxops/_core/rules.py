"""Padding rules that whole families of operators share.

A rule is called as `rule(function, *inputs, **options)`, in place of a `function` that knows only plain arrays.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar, overload

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxops._core.axes import chosen_axes
from jaxops._core.padded import Padded, Tensor, TensorLike
from jaxops._core.padding import align, as_tensor, fill, is_padded, match, padded, raw, require_static
from jaxops._core.shapes import reduced
from jaxops._core.size import NeedsExact, Size
from jaxops._core.true_sizes import with_unread_padding

R = TypeVar("R")
Rule = Callable[..., object]
Axis = int | Sequence[int] | None
Neutral = Callable[[np.dtype], ArrayLike]  # from an element type to a value of it


def exact(function: Callable[..., object], /, *inputs: object, **options: object) -> NoReturn:
    """For a function that has no rule: every size must be static."""
    leaves = jax.tree.leaves((inputs, options), is_leaf=lambda x: isinstance(x, Padded))
    sizes = [size for x in leaves for size in (x.sizes if isinstance(x, Padded) else [x]) if isinstance(size, Size)]
    raise NeedsExact(*sizes)


def aware(function: Callable[..., R], /, *inputs: object, **options: object) -> R:
    """For a function that is written with the helpers of `padding`, and so is its own rule."""
    return function(*inputs, **options)


@overload
def elementwise(function: Callable[..., Array], /, *inputs: TensorLike | None, **options: object) -> Tensor: ...
@overload
def elementwise(
    function: Callable[..., tuple[Array, ...]], /, *inputs: TensorLike | None, **options: object
) -> tuple[Tensor, ...]: ...
def elementwise(function: Callable[..., object], /, *inputs: TensorLike | None, **options: object) -> object:
    """Each result element depends on the broadcast inputs at its own position, so sizes carry along.

    It is `jaxops.elementwise` for a function that is trusted to mix no elements.
    """
    aligned, sizes = align(*(as_tensor(x) for x in inputs if x is not None))
    remaining = iter(aligned)
    results = function(*(None if x is None else raw(next(remaining)) for x in inputs), **options)
    return jax.tree.map(lambda result: with_unread_padding(result, sizes), results)


@overload
def same_shape(function: Callable[..., Array], x: Tensor, *rest: object, **options: object) -> Tensor: ...
@overload
def same_shape(
    function: Callable[..., tuple[Array, ...]], x: Tensor, *rest: object, **options: object
) -> tuple[Tensor, ...]: ...
def same_shape(function: Callable[..., object], x: Tensor, *rest: object, **options: object) -> object:
    """Elementwise in the first input. The others are parameters, which do not broadcast against it."""
    for other in rest:
        require_static(other)
    return jax.tree.map(lambda result: with_unread_padding(result, x.shape), function(raw(x), *rest, **options))


def along(neutral: Neutral) -> Rule:
    """For `function(x, axis)` that mixes elements along `axis` and keeps the shape. The padding must be `neutral`."""

    def rule(function: Callable[..., Array], x: Tensor, axis: Axis, **options: object) -> Tensor:
        filled = fill(x, neutral(x.dtype), chosen_axes(axis, x.ndim))
        return with_unread_padding(function(filled, axis, **options), x.shape)

    return rule


def reducing(identity: Neutral) -> Rule:
    """For `function(x, axis, *, keepdims)` that reduces `axis`, and is not changed by more elements of `identity`."""

    def rule(function: Callable[..., Array], x: Tensor, axis: Axis, *, keepdims: bool, **options: object) -> Tensor:
        axes = chosen_axes(axis, x.ndim)
        result = function(fill(x, identity(x.dtype), axes), axis, keepdims=keepdims, **options)
        return padded(result, reduced(x.shape, axes, keepdims))

    return rule


def batched(*positions: int) -> Rule:
    """The first axis of the inputs at `positions`, and of every result, is a batch of independent rows.

    Only that axis may be padded. The padding holds garbage, so this does not suit inputs that are indices.
    """
    batch_inputs: Sequence[int] = positions or (0,)

    def rule(function: Callable[..., object], *inputs: Any, **options: object) -> object:
        values = list(inputs)
        for at, x in enumerate(values):
            if is_padded(x):
                require_static(x, range(at in batch_inputs, x.ndim))
        members = [at for at in batch_inputs if at < len(values) and values[at] is not None]
        for at, x in zip(members, match(*((values[at], 0) for at in members)), strict=True):
            values[at] = x
        batch = values[members[0]].shape[0]
        results = function(*map(raw, values), **options)
        return jax.tree.map(lambda result: padded(result, (batch, *result.shape[1:])), results)

    return rule
