"""Giving the same elements another shape or order, and repeating them."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.axes import normalize_axis
from jaxops._core.jit import operator
from jaxops._core.padded import Tensor, TensorLike
from jaxops._core.padding import align, as_tensor, holds, match, on_device, padded, raw, replace, reserve
from jaxops._core.reshape import closed_up, concatenate_padded, reshape_padded
from jaxops._core.rules import aware
from jaxops._core.shapes import Shape
from jaxops._core.size import Dim, Size, hint
from jaxops._core.size_trace import active_trace
from jaxops._lower.deferred import lowered
from jaxops._primitives.joining import CloseUp


@operator("shape", padding=aware)
def reshape(x: TensorLike, shape: Dim | Sequence[Dim]) -> Tensor:
    """The elements of `x`, in order, in another shape. One size may be -1, which stands for what is left.

    The shape may hold run-time sizes of `x` itself, as in `(x.shape[0], -1)`, or else one other run-time size.

    >>> jaxops.reshape(jnp.arange(6), (2, -1))
    Array([[0, 1, 2],
           [3, 4, 5]], dtype=int32)
    """
    x, sizes = as_tensor(x), shape if isinstance(shape, Sequence) else [shape]
    if any(isinstance(size, int) and size < 0 for size in sizes):
        sizes = Shape(x.shape).reshaped(sizes, allowzero=True)
    unbounded = [at for at, size in enumerate(sizes) if hint(size) is None]
    if len(unbounded) == 1 and active_trace().given_capacity() is None:  # the other axes say how much room it needs
        at = unbounded[0]
        given, sizes = sizes[at], Shape(x.shape).reshaped(replace(sizes, at, -1), allowzero=True)
        holds(given == sizes[at])
    return reshape_padded(x, sizes)


@operator("axes", padding=aware)
def transpose(x: TensorLike, axes: Sequence[int] | None = None) -> Tensor:
    """`x` with its axes in the order `axes`, by default reversed.

    >>> jaxops.transpose(jnp.zeros((2, 3, 4)), (2, 0, 1)).shape
    (4, 2, 3)
    """
    x = as_tensor(x)
    order = Shape(x.shape).permutation(axes)
    return padded(jnp.transpose(raw(x), order), [x.shape[axis] for axis in order])


@operator("axis", padding=aware)
def concatenate(arrays: Sequence[TensorLike], axis: int = 0) -> Tensor:
    """Join arrays along `axis`. Each starts where the real elements of the one before it end.

    >>> kept = jaxops.Padded(jnp.array([1, 2, 0, 0]), (jnp.array(2),))
    >>> jaxops.concatenate([kept, jnp.array([3])]).trim()
    Array([1, 2, 3], dtype=int32)
    """
    if not len(arrays):
        raise ValueError("there is nothing to concatenate")
    tensors = [as_tensor(x) for x in arrays]
    if len({x.dtype for x in tensors}) > 1:
        tensors = [x.astype(jnp.result_type(*map(raw, tensors))) for x in tensors]
    return concatenate_padded(tensors, normalize_axis(axis, tensors[0].ndim), _joined, _close_up)


@lowered
def _joined(arrays: Sequence[Array], axis: int) -> Array:
    return lax.concatenate(arrays, axis)


def _close_up(arrays: Sequence[Array], sizes: Array, *, axis: int) -> Array:
    return CloseUp(axis)(sizes, *arrays) if active_trace().skips_padding else closed_up(arrays, sizes, axis=axis)


@operator("axis", padding=aware)
def expand_dims(x: TensorLike, axis: int | Sequence[int]) -> Tensor:
    """`x` with new axes of size 1, at these places in the result.

    >>> jaxops.expand_dims(jnp.zeros(3), (0, -1)).shape
    (1, 3, 1)
    """
    x, axes = as_tensor(x), axis if isinstance(axis, Sequence) else [axis]
    return padded(raw(x).reshape(Shape(raw(x).shape).unsqueezed(axes)), Shape(x.shape).unsqueezed(axes))


@operator("reps", padding=aware)
def tile(x: TensorLike, reps: Dim | Sequence[Dim]) -> Tensor:
    """`x` repeated `reps` times along each axis, as in NumPy.

    >>> jaxops.tile(jnp.array([1, 2]), 2)
    Array([1, 2, 1, 2], dtype=int32)
    """
    tiled, counts = as_tensor(x), list(reps) if isinstance(reps, Sequence) else [reps]
    if len(counts) > tiled.ndim:
        tiled = expand_dims(tiled, range(len(counts) - tiled.ndim))
    for axis, count in enumerate(counts, tiled.ndim - len(counts)):
        size, data = tiled.shape[axis], raw(tiled)
        count, most = reserve(count)
        if isinstance(size, Size) and not (isinstance(count, int) and count == 1):
            wrapped = jnp.arange(most * data.shape[axis]) % jnp.maximum(on_device(size), 1)
            data = jnp.take(data, wrapped, axis, mode="clip")
        else:
            data = jnp.tile(data, replace([1] * tiled.ndim, axis, most))
        tiled = padded(data, replace(tiled.shape, axis, size * count))
    return tiled


@operator("shape", padding=aware)
def expand(x: TensorLike, shape: Sequence[Dim]) -> Tensor:
    """`x` as it broadcasts against an array of `shape`. Unlike in `jnp.broadcast_to`, `shape` may be the smaller.

    Inside `bucketed`, `expand(0.0, x.shape)` makes an array of run-time sizes.

    >>> jaxops.expand(jnp.array([[1], [2]]), (3,))
    Array([[1, 1, 1],
           [2, 2, 2]], dtype=int32)
    """
    reserved = [reserve(size) for size in shape]
    blank = padded(jnp.broadcast_to(False, [capacity for _, capacity in reserved]), [size for size, _ in reserved])
    (x, target), sizes = align(as_tensor(x), blank)
    return padded(jnp.broadcast_to(raw(x), jnp.broadcast_shapes(raw(x).shape, raw(target).shape)), sizes)


@operator("axis", padding=aware)
def stack(arrays: Sequence[TensorLike], axis: int = 0) -> Tensor:
    """Join arrays of one shape along a new `axis`.

    >>> jaxops.stack([jnp.array([1, 2]), jnp.array([3, 4])], axis=1)
    Array([[1, 3],
           [2, 4]], dtype=int32)
    """
    tensors = [as_tensor(x) for x in arrays]
    if len({x.ndim for x in tensors}) != 1:
        raise ValueError(f"it takes one array or more of one shape, got the shapes {[x.shape for x in tensors]}")
    for each in range(tensors[0].ndim):
        tensors = match(*((x, each) for x in tensors))
    shape, axis = tensors[0].shape, normalize_axis(axis, tensors[0].ndim + 1)
    return padded(jnp.stack(list(map(raw, tensors)), axis), (*shape[:axis], len(tensors), *shape[axis:]))
