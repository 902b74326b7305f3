"""Reading an image at given positions."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.arithmetic import exact_divide
from jaxops._core.choices import check_choice
from jaxops._core.jit import operator
from jaxops._core.padded import Tensor, TensorLike
from jaxops._core.padding import as_tensor, match, on_device, padded, positions, raw, require_static, reserve
from jaxops._core.rules import aware
from jaxops._core.size import Dim, equal
from jaxops._ops.interpolation import SUPPORT, axis_taps, read_taps, restore_dtype, unfused
from jaxops._ops.layout import with_channels_first, with_channels_last


@operator("method", "padding", "align_corners", "channels_last", padding=aware)
def grid_sample(
    x: TensorLike,
    grid: TensorLike,
    *,
    method: str = "linear",
    padding: str = "zeros",
    align_corners: bool = False,
    channels_last: bool = False,
) -> Tensor:
    """Interpolate `x`, [batch, channels, *spatial], at the positions in `grid`. Returns [batch, channels, *points].

    Args:
        grid: [batch, *points, len(spatial)]. A position lists the last axis first, as (x, y), from -1 to 1.
        method: "linear", "cubic", or "nearest", which rounds ties to the even index.
        padding: what lies beyond the edge: "zeros", "border" or "reflection".
        align_corners: whether -1 and 1 are the centres of the outermost elements, and not their outer edges.
        channels_last: whether `x` and the result have their channels on the last axis.

    >>> jaxops.grid_sample(jnp.array([[[0.0, 4.0]]]), jnp.array([[[-1.0], [0.5]]]), align_corners=True)
    Array([[[0., 3.]]], dtype=float32)
    """
    check_choice("the method", method, SUPPORT)
    check_choice("the padding", padding, ("zeros", "border", "reflection"))
    x, grid = with_channels_last(as_tensor(x), unless=channels_last), as_tensor(grid)
    if x.ndim < 3:
        raise ValueError(f"x must have a batch, channels and at least one spatial axis, got shape {x.shape}")
    require_static(grid, range(grid.ndim)[-1:])
    if grid.ndim < 2 or grid.shape[-1] != x.ndim - 2 or not equal(grid.shape[0], x.shape[0]):
        raise ValueError(f"grid must have shape [{x.shape[0]}, ..., {x.ndim - 2}], got {grid.shape}")
    images, points = match((x, 0), (grid, 0))
    y = _sample(raw(images), raw(points), list(map(on_device, x.shape[1:-1])), method, padding, align_corners)
    return with_channels_first(padded(y, (*points.shape[:-1], x.shape[-1])), unless=channels_last)


@operator("sizes", "align_corners", padding=aware)
def affine_grid(theta: TensorLike, sizes: Sequence[Dim], *, align_corners: bool = False) -> Tensor:
    """The `grid` with which `grid_sample` warps images by affine maps, into the spatial `sizes`.

    `theta` is [batch, len(sizes), len(sizes) + 1]. It maps a result's position, as (x, y, 1), to the one that it reads.

    >>> jaxops.affine_grid(jnp.array([[[1.0, 0.25]]]), [2])
    Array([[[-0.25], [ 0.75]]], dtype=float32)
    """
    theta, rank = as_tensor(theta), len(sizes)
    require_static(theta, range(1, theta.ndim))
    if theta.shape[1:] != (rank, rank + 1):
        raise ValueError(f"theta must have shape [batch, {rank}, {rank + 1}], got {theta.shape}")
    real = jnp.promote_types(theta.dtype, np.float32)
    columns = lax.expand_dims(raw(theta).astype(real), range(1, rank + 1))
    grid, shape = columns[..., rank], [theta.shape[0]]
    for axis, (length, capacity) in enumerate(map(reserve, sizes)):
        twice, count = 2 * positions(capacity, axis + 1, rank + 2).astype(real), on_device(length, real)
        place = exact_divide(twice, jnp.maximum(count - 1, 1)) if align_corners else exact_divide(twice + 1, count)
        grid = grid + columns[..., rank - 1 - axis] * (place - 1)
        shape.append(length)
    return padded(grid.astype(jnp.result_type(theta.dtype, float)), (*shape, rank))


def _sample(x: Array, grid: Array, sizes: Sequence[Array], method: str, padding: str, align_corners: bool) -> Array:
    """With channels last, of an image that ends at `sizes`."""
    grid = grid.astype(jnp.promote_types(grid.dtype, np.float32))
    taps = []
    for at, size in enumerate(sizes):
        size, place = jnp.asarray(size, grid.dtype), grid[..., -1 - at] + 1
        position = place / 2 * (size - 1) if align_corners else (unfused(place * size) - 1) / 2
        taps.append(axis_taps(position, size, method, padding, align_corners))
    result = read_taps(x, taps)
    return result if result.dtype == x.dtype else restore_dtype(result, x.dtype)
