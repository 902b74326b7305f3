"""What a padding rule knows of the equation that it stands in for."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from jax import Array
from jax.extend.core import Primitive

from jaxops._core.padded import Tensor
from jaxops._core.padding import holds, raw, refit
from jaxops._core.size import Condition, Dim, NeedsExact, Size, hint, is_one, resolved
from jaxops._lower.reading import bind

# It is called as `rule(site, *operands)`. Each array that it gives begins, along every axis, with the true result.
Rule: TypeAlias = Callable[..., Any]


def capacity(size: Dim) -> int:
    """The length of an axis of this size. It holds for every array that a rule is given."""
    return size.ceiling if isinstance(size := resolved(size), Size) else size


def is_open(size: Dim) -> bool:
    return isinstance(resolved(size), Size)


def are_same(a: Dim, b: Dim) -> bool:
    """Whether they are equal in every call. It leaves no guard."""
    a, b = resolved(a), resolved(b)
    return a is b if isinstance(a, Size) or isinstance(b, Size) else a == b


def require(condition: Condition) -> None:
    """Go on only for the sizes that meet it."""
    if not holds(condition):
        raise NeedsExact(condition)


def require_on_device(condition: Condition) -> None:
    """For what JAX has proved of sizes from 1 on. One that only the device knows may be 0."""
    if isinstance(condition, Size) and condition.traced:
        holds(condition)


@dataclasses.dataclass
class Site:
    """An equation. Each size is an int or a `Size`.

    Attributes:
        params: those that never change.
        shapes, dtypes: the true shapes and the types of its results.
        numbers: its offsets, and then its counts.
        bodies: its loop bodies or branches, as functions of arrays at their capacities.
        is_batched: whether the sizes differ between the elements of a `vmap`.
    """

    primitive: Primitive
    params: Mapping[str, Any]
    shapes: Sequence[tuple[Dim, ...]]
    dtypes: Sequence[np.dtype]
    numbers: Sequence[Dim]
    bodies: Sequence[Callable[..., list[Array]]]
    is_batched: bool

    @property
    def shape(self) -> tuple[Dim, ...]:
        return self.shapes[0]

    @property
    def capacities(self) -> tuple[int, ...]:
        return tuple(map(capacity, self.shape))

    @property
    def operation(self) -> Any:
        """That of a primitive of our own."""
        return self.params["call"].operation

    def bind(self, *operands: Tensor | None, **params: Any) -> Any:
        """The primitive on the arrays at their capacities. For one of our own, `params` are its operation's fields."""
        if "call" not in self.params:
            return bind(self.primitive, *map(raw, operands), **{**self.params, **params})
        with self.params["call"].settings.active():
            return dataclasses.replace(self.operation, **params)(*map(raw, operands))


def broadcasting(x: Tensor, shape: Sequence[Dim]) -> Array:
    """`raw(x)`, such that it broadcasts to the capacities of `shape` as `x` does to `shape`."""
    lengths = []
    for size, wanted in zip(x.shape[::-1], shape[::-1], strict=False):
        if not (are_same(size, wanted) or is_one(size)):  # it was 1 in one trace, and like the result in another
            is_full = hint(size) == hint(wanted)
            require(size == (wanted if is_full else 1))
            size = wanted if is_full else 1
        lengths.append(capacity(size))
    return refit(raw(x), lengths[::-1])
