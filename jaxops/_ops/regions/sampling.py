"""Where the bins of a box take their samples."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.arithmetic import exact_divide
from jaxops._core.choices import check_choice
from jaxops._core.jit import operator
from jaxops._core.padded import Tensor, TensorLike
from jaxops._core.rules import aware
from jaxops._kernels.cpu import boxes as cpu_boxes
from jaxops._ops.interpolation import Tap, axis_taps, unfused
from jaxops._ops.regions.loop import Pooling, pool_boxes
from jaxops._ops.regions.operands import checked_size, over_boxes


@operator("output_size", "spatial_scale", "sampling_ratio", "reduction", "aligned", "channels_last", padding=aware)
def roi_align(
    x: TensorLike,
    boxes: TensorLike,
    batch_indices: TensorLike,
    *,
    output_size: Sequence[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    reduction: str = "mean",
    aligned: bool = True,
    channels_last: bool = False,
) -> Tensor:
    """Pool boxes of `x`, [batch, channels, height, width], into [boxes, channels, *output_size], as in Mask R-CNN.

    It is exact for boxes of any size, and needs little memory beyond the result. Gradients reach `x` and `boxes`,
    in reverse mode only.

    Args:
        boxes: [boxes, 4], as (x1, y1, x2, y2). Times `spatial_scale`, they are in elements of `x`.
        batch_indices: [boxes], the image of each. One outside the batch gives NaN.
        sampling_ratio: bilinear samples along each side of a bin. With 0, as many as the bin is long, rounded up.
        reduction: "mean", or "max", which as in ONNX is the largest of the samples' four weighted neighbours.
        aligned: whether element i has its centre at i + 0.5. If not, it lies at i, and no box is smaller than 1.
        channels_last: whether `x` and the result have their channels on the last axis.

    >>> x = jnp.arange(4.0).reshape(1, 1, 2, 2)
    >>> jaxops.roi_align(x, jnp.array([[0.0, 0.0, 2.0, 2.0]]), jnp.array([0]), output_size=(1, 2))
    Array([[[[1., 2.]]]], dtype=float32)
    """
    check_choice("the reduction", reduction, ("mean", "max"))
    if sampling_ratio < 0:
        raise ValueError(f"sampling_ratio cannot be negative, got {sampling_ratio}")
    sampler = _Bilinear(sampling_ratio, aligned, averages=reduction == "mean")
    pooling = Pooling(sampler, checked_size(output_size), reduction == "max", sampling_ratio**2 or None)

    def definition(x: Array, boxes: Array, images: Array, sizes: Array) -> Array:
        return pool_boxes(x, _scaled(boxes, spatial_scale) - (0.5 if aligned else 0), images, list(sizes), pooling)

    def pool(x: Array, boxes: Array, images: Array, sizes: Sequence[Array]) -> Array:
        return cpu_boxes.align(
            x,
            boxes,
            images,
            jnp.stack([jnp.asarray(size, np.int32) for size in sizes]),
            bins=pooling.bins,
            scale=spatial_scale,
            ratio=sampling_ratio,
            aligned=aligned,
            averages=sampler.averages,
            definition=definition,
        )

    return over_boxes(pool, x, boxes, batch_indices, channels_last)


@operator("output_size", "spatial_scale", "channels_last", padding=aware)
def roi_pool(
    x: TensorLike,
    boxes: TensorLike,
    batch_indices: TensorLike,
    *,
    output_size: Sequence[int],
    spatial_scale: float = 1.0,
    channels_last: bool = False,
) -> Tensor:
    """Fast R-CNN's pooling: the maximum of the whole elements that each bin touches, or 0 if there are none.

    The arguments are those of `roi_align`. A box is rounded to whole elements, and includes both its corners.

    >>> x = jnp.arange(4.0).reshape(1, 1, 2, 2)
    >>> jaxops.roi_pool(x, jnp.array([[0.0, 0.0, 1.0, 1.0]]), jnp.array([0]), output_size=(1, 2))
    Array([[[[2., 3.]]]], dtype=float32)
    """
    pooling = Pooling(_WholeElements(), checked_size(output_size), takes_max=True)

    def pool(x: Array, boxes: Array, images: Array, sizes: Sequence[Array]) -> Array:
        corners = lax.round(_scaled(boxes, spatial_scale), lax.RoundingMethod.AWAY_FROM_ZERO)
        return pool_boxes(x, corners, images, sizes, pooling)

    return over_boxes(pool, x, boxes, batch_indices, channels_last)


def _scaled(boxes: Array, scale: float) -> Array:
    return unfused(boxes.astype(jnp.promote_types(boxes.dtype, np.float32)) * scale)


def _as_count(count: Array) -> Array:
    return jnp.where(count >= 1, count, 1).astype(np.int32)


@dataclasses.dataclass(frozen=True)
class _Bilinear:
    ratio: int
    aligned: bool
    averages: bool

    def _grid(self, edges: Array, size: Array, bins: int) -> tuple[Array, Array, Array]:
        """A bin's length, its number of samples, and how many of them to visit. Each is [boxes, 1].

        Samples off the map are zero, so a bin far larger than the map visits only a run that covers it.
        """
        length = edges[:, 1:] - edges[:, :1]
        length = exact_divide(length if self.aligned else jnp.maximum(length, 1), bins)
        if self.ratio:
            return length, jnp.full_like(length, self.ratio), jnp.full_like(length, self.ratio)
        samples = jnp.ceil(length)
        covering = jnp.ceil((size + 1).astype(length.dtype) * samples / length) + 4
        return length, samples, jnp.minimum(samples, covering)

    def count(self, edges: Array, size: Array, bins: int) -> Array:
        return _as_count(self._grid(edges, size, bins)[2][:, 0])

    def taps(self, edges: Array, size: Array, bins: int, sample: Array) -> list[Tap]:
        length, samples, visited = self._grid(edges, size, bins)
        start = edges[:, :1] + unfused(jnp.arange(bins, dtype=edges.dtype)[None] * length)
        number, divisor, end = sample[:, None].astype(edges.dtype), jnp.maximum(samples, 1), size.astype(edges.dtype)
        skipped = jnp.clip(jnp.floor((-1 - start) * samples / length) - 2, 0, samples - visited)
        number = number + lax.stop_gradient(jnp.where(samples > visited, skipped, 0))
        position = start + exact_divide((number + 0.5) * length, divisor)
        outside = (position < -1) | (position > end) | (samples < 1)
        return [
            Tap(tap.indices, tap.weight / divisor if self.averages else tap.weight, outside)
            for tap in axis_taps(jnp.clip(position, 0, end - 1), size, "linear", "border")
        ]


@dataclasses.dataclass(frozen=True)
class _WholeElements:
    def _spans(self, edges: Array, size: Array, bins: int) -> tuple[Array, Array]:
        """The first element of each bin, and the one past its last."""
        length = exact_divide(jnp.maximum(edges[:, 1:] - edges[:, :1] + 1, 1), bins)
        cuts, end = jnp.arange(bins + 1, dtype=edges.dtype)[None] * length, size.astype(edges.dtype)
        first, stop = jnp.floor(cuts[:, :-1]) + edges[:, :1], jnp.ceil(cuts[:, 1:]) + edges[:, :1]
        return jnp.clip(first, 0, end).astype(np.int32), jnp.clip(stop, 0, end).astype(np.int32)

    def count(self, edges: Array, size: Array, bins: int) -> Array:
        first, stop = self._spans(edges, size, bins)
        return _as_count((stop - first).max(1))

    def taps(self, edges: Array, size: Array, bins: int, sample: Array) -> list[Tap]:
        first, stop = self._spans(edges, size, bins)
        index = jnp.maximum(jnp.minimum(first + sample[:, None], stop - 1), 0)
        return [Tap(index, jnp.ones(index.shape, edges.dtype), stop <= first)]
