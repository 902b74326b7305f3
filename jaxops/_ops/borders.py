"""Adding or removing a border."""

from collections.abc import Sequence
from typing import Any, TypeAlias, cast

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._core.axes import normalize_axes, normalize_axis
from jaxops._core.choices import check_choice
from jaxops._core.jit import operator
from jaxops._core.padded import Tensor, TensorLike
from jaxops._core.padding import as_tensor, fill, on_device, padded, positions, raw, replace, require_at_most, reserve
from jaxops._core.rules import aware
from jaxops._core.size import Dim, Size, apply, maximum, resolved
from jaxops._core.slices import window

Widths: TypeAlias = Dim | Sequence[Dim] | Sequence[Sequence[Dim]]
_MODES = ("constant", "reflect", "edge", "wrap")


@operator("pad_width", "mode", padding=aware)
def pad(x: TensorLike, pad_width: Widths, mode: str = "constant", *, constant_values: ArrayLike = 0) -> Tensor:
    """Add a border, as `numpy.pad` does. A negative width crops. On a `Padded`, the border follows the real elements.

    Args:
        pad_width: one width for every side, one pair (before, after) for every axis, or a pair for each axis.
        mode: "constant", "reflect", "edge" or "wrap".
        constant_values: the scalar that a constant border holds.

    >>> jaxops.pad(jnp.array([1, 2, 3]), (1, 2), "reflect")
    Array([2, 1, 2, 3, 2, 1], dtype=int32)
    """
    check_choice("mode", mode, _MODES)
    x = as_tensor(x)
    if np.ndim(constant_values):
        raise ValueError(f"constant_values must be a scalar, got shape {np.shape(constant_values)}")
    for axis, (before, after) in enumerate(_pairs(pad_width, x.ndim)):
        if _is_zero(before) and _is_zero(after):
            continue
        if _may_crop(before) or _may_crop(after):
            message = f"pads remove {{value}} elements from axis {axis}, which has {{limit}}"
            require_at_most(-(before + after), x.shape[axis], message)
        if mode == "constant":
            x = _shifted(x, axis, before, x.shape[axis] + (before + after), jnp.asarray(constant_values, x.dtype))
        else:
            x = _continued(x, axis, before, after, mode)
    return x


def _pairs(widths: Any, ndim: int) -> list[tuple[Dim, Dim]]:
    rows = widths if isinstance(widths, Sequence) else [widths]
    rows = rows if all(isinstance(row, Sequence) for row in rows) else [rows]
    if len(rows) not in (1, ndim) or any(
        len(row) not in (1, 2) or any(isinstance(each, (float, Sequence)) for each in row) for row in rows
    ):
        raise ValueError(f"pad_width must be a whole number, a pair of them, or {ndim} pairs, got {widths}")
    return [(resolved(row[0]), resolved(row[-1])) for row in rows] * (ndim if len(rows) == 1 else 1)


@operator("sizes", "axes", padding=aware)
def center_crop_or_pad(x: TensorLike, sizes: Sequence[Dim], *, axes: Sequence[int] | None = None) -> Tensor:
    """`center_crop`, which puts an axis that is too short in the middle of zeros. An odd one goes at the end.

    >>> jaxops.center_crop_or_pad(jnp.array([[1, 2, 3]]), (2, 1))
    Array([[2],
           [0]], dtype=int32)
    """
    x = as_tensor(x)
    chosen = normalize_axes(range(len(sizes)) if axes is None else axes, x.ndim)
    if len(chosen) != len(sizes):
        raise ValueError(f"it needs a size for each of the axes {list(chosen)}, got {list(sizes)}")
    for axis, length in zip(chosen, sizes, strict=True):
        x = _shifted(x, axis, apply("quotient", length - x.shape[axis], 2), length, jnp.zeros((), x.dtype))
    return x


@operator("axis", padding=aware)
def pad_like(x: TensorLike, like: TensorLike, axis: int = 0, *, constant_values: ArrayLike = 0) -> Tensor:
    """`x`, extended at the end of `axis` to the size that `like` has there. If `x` is the longer, it is cut.

    A negative axis counts from the end of each array.

    >>> jaxops.pad_like(jnp.array([1, 2]), jnp.zeros((5, 3)), -1, constant_values=9)
    Array([1, 2, 9], dtype=int32)
    """
    x, like = as_tensor(x), as_tensor(like)
    own, its = normalize_axis(axis, x.ndim), normalize_axis(axis, like.ndim)
    border = jnp.asarray(constant_values, x.dtype)
    widths = replace([(0, 0, 0)] * x.ndim, own, (0, raw(like).shape[its] - raw(x).shape[own], 0))
    return padded(lax.pad(fill(x, border, [own]), border, widths), replace(x.shape, own, like.shape[its]))


def _is_zero(amount: Dim) -> bool:
    return isinstance(amount, int) and amount == 0


def _may_crop(amount: Dim) -> bool:
    return isinstance(amount, Size) or (isinstance(amount, int) and amount < 0)


def _shifted(x: Tensor, axis: int, before: Dim, length: Dim, border: Array) -> Tensor:
    """An axis of `length` in which `x` starts at `before`, and `border` is everywhere else."""
    length, capacity = reserve(length)
    old_capacity = raw(x).shape[axis]
    if isinstance(before, Size) and old_capacity:
        source = positions(capacity, axis, x.ndim) - on_device(before)
        inside = (source >= 0) & (source < on_device(x.shape[axis]))
        data = jnp.where(inside, jnp.take(raw(x), source.ravel(), axis, mode="clip"), border)
    else:
        start = cast(int, before) if old_capacity else 0
        widths = replace([(0, 0, 0)] * x.ndim, axis, (start, capacity - old_capacity - start, 0))
        data = lax.pad(fill(x, border, [axis]), border, widths)
    return padded(data, replace(x.shape, axis, length))


def _continued(x: Tensor, axis: int, before: Dim, after: Dim, mode: str) -> Tensor:
    """`x` with a border made of its own elements. Negative amounts crop first."""
    first, kept = maximum(-before, 0), x.shape[axis] - maximum(-before, 0) - maximum(-after, 0)
    length, before, after = x.shape[axis] + (before + after), maximum(before, 0), maximum(after, 0)
    message = f"mode '{mode}' needs elements to repeat, but axis {axis} has {{limit}}"
    require_at_most(apply("min", before + after, 1), kept, message)
    if not (isinstance(before, Size) or isinstance(after, Size) or isinstance(first, Size) or isinstance(kept, Size)):
        x = x if kept == x.shape[axis] else window(x, axis, first, kept)
        data = jnp.pad(raw(x), replace([(0, 0)] * x.ndim, axis, (before, after)), mode)
        return padded(data, replace(x.shape, axis, length))
    length, capacity = reserve(length)
    source, size = lax.iota(np.int32, capacity) - on_device(before), jnp.maximum(on_device(kept), 1)
    if mode == "edge":
        source = jnp.clip(source, 0, size - 1)
    elif mode == "wrap":
        source = source % size
    else:
        source = size - 1 - jnp.abs(source % jnp.maximum(2 * size - 2, 1) - (size - 1))
    return padded(jnp.take(raw(x), source + on_device(first), axis, mode="clip"), replace(x.shape, axis, length))
