"""Which axes of a call's arguments vary."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax import Array

from jaxops._core.axes import normalize_axes
from jaxops._core.padded import Padded
from jaxops._core.padding import is_padded
from jaxops._core.size import Size

Place: TypeAlias = tuple[int, int]  # an array among the arguments, and one of its axes
InAxes: TypeAlias = "int | Sequence[InAxes] | Mapping[Any, InAxes] | None"


def is_open(x: object) -> bool:
    """Whether it has a size that belongs to a trace of the caller's."""
    parts = (*x.sizes, x.overflowed) if isinstance(x, Padded) else ()
    return isinstance(x, Size) or any(isinstance(each, (Size, jax.core.Tracer)) for each in parts)


def is_traced(x: object) -> bool:
    return isinstance(x, (Array, np.ndarray, np.generic, int, float, complex))


def varying_axes(in_axes: InAxes, args: tuple[object, ...]) -> Iterator[tuple[int, ...]]:
    """The axes that `in_axes` names, for each leaf of `args`."""
    if not isinstance(in_axes, (list, tuple)):
        in_axes = [in_axes] * len(args)
    elif len(args) == 1 != len(in_axes):
        in_axes = [in_axes]
    if len(in_axes) != len(args):
        raise ValueError(f"in_axes has {len(in_axes)} entries, but the call has {len(args)} positional arguments")
    for axes, argument in zip(in_axes, args, strict=True):
        yield from _axes_of_leaves(axes, argument)


def _axes_of_leaves(axes: InAxes, value: object) -> Iterator[tuple[int, ...]]:
    leaves = jax.tree.leaves(value, is_padded)
    is_leaf = len(leaves) == 1 and leaves[0] is value
    if axes is None or isinstance(axes, int) or is_leaf:
        named = () if axes is None else (axes,) if isinstance(axes, int) else axes
        if not isinstance(named, (list, tuple)) or not all(isinstance(axis, int) for axis in named):
            raise ValueError(f"the in_axes of an array must be None, an int or a tuple of ints, got {axes!r}")
        for x in leaves:
            if named and is_traced(x) and not getattr(x, "ndim", 0):
                raise ValueError(f"in_axes names axis {named[0]} of a scalar; give None for that argument")
            yield normalize_axes(named, getattr(x, "ndim", 0)) if is_traced(x) or isinstance(x, Padded) else ()
        return
    children, structure = jax.tree.flatten(value, lambda child: child is not value)
    specs, its_structure = jax.tree.flatten(axes, lambda child: child is not axes)
    are_lists = isinstance(axes, (list, tuple)) and isinstance(value, (list, tuple)) and len(specs) == len(children)
    if not are_lists and structure != its_structure:  # type: ignore[operator]
        raise ValueError(f"in_axes {axes!r} does not match an argument of the structure {structure}")
    for spec, child in zip(specs, children, strict=True):
        yield from _axes_of_leaves(spec, child)
