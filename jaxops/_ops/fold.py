"""Adding overlapping blocks back into an image."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.jit import operator
from jaxops._core.padded import Tensor, TensorLike
from jaxops._core.padding import as_tensor, fill, padded, require_static, reserve
from jaxops._core.rules import aware
from jaxops._core.size import Dim, equal
from jaxops._core.windows import PerAxis, Window, per_axis
from jaxops._ops.rearranging import reshape

_MOST_UNROLLED = 8


@operator("sizes", "kernel", "strides", "pads", "dilations", padding=aware)
def col2im(
    x: TensorLike,
    sizes: Sequence[Dim],
    kernel: PerAxis,
    *,
    strides: PerAxis = 1,
    pads: PerAxis = 0,
    dilations: PerAxis = 1,
) -> Tensor:
    """Add blocks, [batch, channels * taps, blocks], into images, [batch, channels, *sizes], as PyTorch's `fold` does.

    Each block goes where a window of `conv` with these options would lie.

    >>> jaxops.col2im(jnp.array([[[1., 2.], [10., 20.]]]), [3], 2)
    Array([[[ 1., 12., 20.]]], dtype=float32)
    """
    x, rank = as_tensor(x), len(sizes)
    window = Window.checked(per_axis("the kernel", kernel, rank, least=1), strides, dilations, pads)
    counts, taps = window.output_sizes(sizes), math.prod(window.kernel)
    require_static(x, range(x.ndim)[1:2])
    if x.ndim != 3 or x.shape[1] % taps or not equal(x.shape[2], math.prod(counts)):
        raise ValueError(f"the input must have shape [batch, channels * {taps}, {math.prod(counts)}], got {x.shape}")
    channels = x.shape[1] // taps
    data = fill(reshape(x, [*x.shape[:2], *counts]), 0, range(2, rank + 2))
    data = data.reshape(data.shape[0], channels, *window.kernel, *data.shape[2:])
    data = data.astype(np.float32) if x.dtype in (jnp.float16, jnp.bfloat16) else data
    reserved = [reserve(size) for size in sizes]
    for (_, capacity), stride, dilation, pad in zip(
        reserved, window.strides, window.dilations, window.pads, strict=True
    ):
        data = _overlap_add(data, 2, rank + 2, capacity, stride, dilation, pad[0])
    return padded(data.astype(x.dtype), (x.shape[0], channels, *(size for size, _ in reserved)))


def _overlap_add(x: Array, tap_axis: int, block_axis: int, length: int, stride: int, dilation: int, pad: int) -> Array:
    """Sum tap t of block b into place `b * stride + t * dilation - pad`. Places outside `length` are dropped.

    `tap_axis`, which comes before `block_axis`, goes away.
    """
    taps, blocks, axis = x.shape[tap_axis], x.shape[block_axis], block_axis - 1
    x = jnp.moveaxis(x, tap_axis, axis)
    total = jnp.zeros((*x.shape[:axis], length, *x.shape[axis + 2 :]), x.dtype)
    if not x.size:
        return total
    if taps > _MOST_UNROLLED:
        places = (
            dilation * jnp.arange(taps, dtype=np.int32)[:, None] + stride * jnp.arange(blocks, dtype=np.int32)[None]
        )
        return total.at[(slice(None),) * axis + (places - pad,)].add(x, mode="drop", wrap_negative_indices=False)
    edges = [(0, 0, 0)] * total.ndim
    for tap in range(taps):
        before = tap * dilation - pad
        edges[axis] = (before, length - before - (blocks - 1) * stride - 1, stride - 1)
        total += lax.pad(lax.index_in_dim(x, tap, axis, keepdims=False), jnp.zeros((), x.dtype), edges)
    return total
