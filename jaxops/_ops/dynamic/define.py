"""Making a dynamic operator out of a shape function and a padded compute."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxops._core.buckets import bucket
from jaxops._core.dispatch import open_parts
from jaxops._core.jit import operator
from jaxops._core.overflow import spoiled
from jaxops._core.padded import Padded, Tensor, TensorLike
from jaxops._core.padding import raw, refit, replace
from jaxops._core.size import Dim, Size

Capacity: TypeAlias = int | Sequence[int] | None
ShapeFunction: TypeAlias = Callable[..., Sequence[int | Array]]


_Options: TypeAlias = Sequence[tuple[str, Hashable]]


def dynamic_operator(
    shape: ShapeFunction, *, bound: ShapeFunction | None = None
) -> Callable[[Callable[..., object]], Callable[..., Any]]:
    """Turn a padded compute into an operator that returns `Padded`, and takes an optional `capacity=`.

    The compute gets the keyword `capacity`, a whole static shape, and returns an array of that shape or a tuple
    of them. In all three functions, positional arguments are traced and keywords are static. A `Padded`
    argument reaches them as it is, and the result inherits its overflow.

    Called eagerly, the operator reads the true shape back and rounds it up to a bucket, so that few shapes are
    compiled. Under `jit` it uses the caller's capacity, or else `bound`. A capacity is one number, or one for
    each run-time axis. A result that does not fit is marked `overflowed`.

    Args:
        shape: gives the true shape: an `int` for a static axis, an integer scalar array for a run-time one.
            A negative size says that the arguments are invalid: an error, or under `jit` an overflow.
        bound: gives the largest shape that arguments of these shapes can lead to, if there is one.

    >>> @jaxops.dynamic_operator(shape=lambda values, counts: (counts.sum(),))
    ... def repeat(values, counts, *, capacity):
    ...     return jnp.repeat(values, counts, total_repeat_length=capacity[0])
    >>> repeat(jnp.array([7, 9]), jnp.array([2, 1])).trim()
    Array([7, 7, 9], dtype=int32)
    >>> jax.jit(lambda counts: repeat(jnp.array([7, 9]), counts, capacity=2))(jnp.array([2, 1])).overflowed
    Array(True, dtype=bool)
    """

    def decorate(compute: Callable[..., object]) -> Callable[..., object]:
        name = compute.__name__.lstrip("_")

        @functools.wraps(compute)
        def call(*args: object, capacity: Capacity = None, **options: object) -> object:
            static = sorted(options.items())
            measured = _measure(args, shape=shape, options=static)
            sizes = [concrete(size) for size in measured.sizes]
            if any(size is not None and size < 0 for size in sizes):
                raise ValueError(f"the arguments of {name} give no valid shape")
            if capacity is None:
                limits: Sequence[Any] = [None] * len(sizes) if bound is None else bound(*args, **options)
                capacities = [_chosen(*each, name) for each in zip(measured.sizes, sizes, limits, strict=True)]
            else:
                capacities = _given(capacity, measured.sizes)
            return _compute(args, measured, compute=compute, capacity=tuple(capacities), options=static)

        return call

    return decorate


def concrete(value: ArrayLike | Size) -> Any:
    """An array as Python numbers, or None where it is traced."""
    return None if isinstance(value, jax.core.Tracer) else np.asarray(value).tolist()


def _chosen(measured: Dim | Array, size: int | None, limit: int | None, name: str) -> int:
    if isinstance(measured, int):
        return measured
    if size is not None:
        return bucket(size) if limit is None else min(bucket(size), limit)
    if limit is None:
        raise ValueError(f"under jit or vmap, {name} cannot know the size of its result: pass capacity=")
    return limit


def _given(capacity: int | Sequence[int], sizes: Sequence[Dim | Array]) -> list[int]:
    count = sum(not isinstance(size, int) for size in sizes)
    given = list(capacity) if isinstance(capacity, Sequence) else [capacity] * count
    if len(given) != count or not all(isinstance(each, (int, np.integer)) and each >= 0 for each in given):
        raise ValueError(f"capacity must be a static whole number, or a list of {count}, got {capacity!r}")
    return [size if isinstance(size, int) else int(given.pop(0)) for size in sizes]


@operator("shape", "options", padding=None)
def _measure(args: tuple[object, ...], *, shape: ShapeFunction, options: _Options) -> Padded:
    """The true shape, in a `Padded` without data, which keeps static sizes static on their way out of `jit`."""
    sizes = shape(*jax.lax.stop_gradient(args), **dict(options))
    return Padded(None, tuple(size.astype(int) if isinstance(size, Array) else int(size) for size in sizes), None)  # type: ignore[arg-type]


@operator("compute", "capacity", "options", padding=None)
def _compute(
    args: tuple[object, ...],
    measured: Padded,
    *,
    compute: Callable[..., object],
    capacity: tuple[int, ...],
    options: _Options,
) -> object:
    sizes, overflowed = [], jnp.zeros((), bool)
    for size, room in zip(measured.sizes, capacity, strict=True):
        assert not isinstance(size, Size)
        sizes.append(size if isinstance(size, int) else jnp.clip(size, 0, room))
        overflowed |= sizes[-1] != size
    for x in open_parts(args):
        overflowed |= getattr(x, "overflowed", False)

    def wrap(data: Array) -> Padded:
        if data.shape != capacity:
            raise ValueError(f"{compute.__name__} must return its capacity {capacity}, got shape {data.shape}")
        return Padded(data, tuple(sizes))

    return spoiled(jax.tree.map(wrap, compute(*args, capacity=capacity, **dict(options))), overflowed, args)


@dynamic_operator(
    lambda data, count, *, axis: replace(data.shape, axis, count), bound=lambda data, count, *, axis: data.shape
)
def leading(data: Array, count: Array, *, axis: int, capacity: tuple[int, ...]) -> Array:
    """The first `count` elements of `axis`: for operators that learn their size only by doing all their work."""
    return refit(data, capacity)


def off_tape(x: TensorLike) -> Tensor:
    """`x` as an operator whose result depends on data takes it: plain, or with device scalars for run-time sizes."""
    if not isinstance(x, Padded):
        return jnp.asarray(x)
    x = jax.tree.map(jnp.asarray, x)
    capacities = [size if isinstance(size, int) else room for size, room in zip(x.sizes, x.data.shape, strict=True)]
    return Padded(refit(x.data, capacities), x.sizes, x.overflowed)


def inheriting(
    result: Padded, sizes: Sequence[Dim | Array | None], *inputs: Tensor, invalid: ArrayLike | Size = False
) -> Padded:
    """`result`, which was computed from the capacities of `inputs`, with their overflow and with `sizes`.

    Where `sizes` holds None, the result keeps its own.
    """
    flags = [x.overflowed for x in inputs if isinstance(x, Padded)]
    if not flags:
        return result
    true = tuple(own if size is None else size for size, own in zip(sizes, result.sizes, strict=True))
    overflowed = functools.reduce(jnp.logical_or, [*flags, jnp.asarray(invalid)], jnp.asarray(result.overflowed))
    return spoiled(Padded(result.data, true), overflowed, list(map(raw, inputs)))
