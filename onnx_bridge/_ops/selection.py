"""Operators that select elements by value.

Where the data decides how many, an internal operator finds their positions at full capacity, `Trim` cuts those
to size, and only then are coordinates computed or elements gathered.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxops
from jaxops.extend import Selection, normalize_axis, resolved
from onnx_bridge._graph.inputs import Frozen, PlainWeight, Sizes, Tensor
from onnx_bridge._graph.nodes import Builder
from onnx_bridge._graph.registry import op, rewrite
from onnx_bridge._tracing import trace


@op("TopK")
def top_k(x: Tensor, k: Sizes, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Tensor, Tensor]:
    if k.size != 1:
        raise ValueError(f"k must have one element, got shape {k.shape}")
    return jaxops.top_k(x, resolved(k.item()), axis=axis, largest=bool(largest))


def _trimmed(b: Builder, vector: str, count: str) -> str:
    return b.add("jaxops::Trim", vector, count, axis=0)


def _flattened(b: Builder, x: str) -> str:
    return b.add("Reshape", x, b.constant(np.array([-1], np.int64)))


@op("jaxops::Unravel", differentiable=False)
def unravel_positions(positions: Tensor, shape: Array) -> Tensor:
    return jaxops.unravel_index(positions, list(shape))


@op("jaxops::TruePositions", numbers_from_text=True, differentiable=False)
def true_positions(x: Tensor, *, vector: bool = False) -> tuple[Array, Array, Array]:
    """The flat positions of what is not zero, their number, and the shape that they are positions in."""
    if vector and x.ndim != 1:
        raise ValueError(f"the condition must have 1 dimension, got {x.ndim}")
    positions, count, shape = Selection.of_nonzero(x)
    return positions, count, jnp.array(shape, int)


@rewrite("NonZero", since=9, differentiable=False)
def nonzero(b: Builder, x: str) -> str:
    positions, count, shape = b.add_many("jaxops::TruePositions", [x], 3)
    return b.add("jaxops::Unravel", _trimmed(b, positions, count), shape)


@rewrite("Compress", since=9)
def compress(b: Builder, x: str, condition: str, *, axis: int | None = None) -> str:
    positions, count = b.add_many("jaxops::TruePositions", [condition], 2, vector=True)
    return b.add("Gather", _flattened(b, x) if axis is None else x, _trimmed(b, positions, count), axis=axis or 0)


@op("jaxops::GroupSlices", numbers_from_text=True, differentiable=False)
def group_slices(x: Tensor, *, axis: int, ascending: bool) -> tuple[Array, Tensor, Array, Array]:
    first, inverse, counts = Selection.of_distinct(x, normalize_axis(axis, x.ndim), ascending)
    return first.positions, inverse, counts, first.length


@rewrite("Unique", since=11)
def unique(b: Builder, x: str, *, axis: int | None = None, sorted: int = 1) -> tuple[str, ...]:
    x, axis = (_flattened(b, x), 0) if axis is None else (x, axis)
    first, inverse, counts, count = b.add_many("jaxops::GroupSlices", [x], 4, axis=axis, ascending=bool(sorted))
    first = _trimmed(b, first, count)
    return b.add("Gather", x, first, axis=axis), first, inverse, _trimmed(b, counts, count)


@op("jaxops::KeptBoxes", differentiable=False)
def find_kept_boxes(
    boxes: Tensor,
    scores: Tensor,
    limit: PlainWeight,
    iou: Frozen[PlainWeight],
    threshold: Frozen[Array] | None = None,
    *,
    center: bool,
) -> tuple[Array, Array, Array]:
    for scalar in (limit, iou, threshold):
        if scalar is not None and math.prod(scalar.shape) != 1:
            raise ValueError(f"the limit and the thresholds must be scalars, got shape {scalar.shape}")
    trace.require((iou >= 0) & (iou <= 1), 0, "iou_threshold must be between 0 and 1")
    positions, count, shape = Selection.of_boxes(boxes, scores, limit, iou, threshold, center=center)
    return positions, count, jnp.array(shape, int)


@rewrite("NonMaxSuppression", since=10, differentiable=False)
def non_max_suppression(
    b: Builder,
    boxes: str,
    scores: str,
    max_output_boxes_per_class: str = "",
    iou_threshold: str = "",
    score_threshold: str = "",
    *,
    center_point_box: int = 0,
) -> str:
    if center_point_box not in (0, 1):
        raise ValueError(f"center_point_box must be 0 or 1, got {center_point_box}")
    limit, iou = max_output_boxes_per_class or b.constant(np.int64(0)), iou_threshold or b.constant(np.float32(0))
    inputs = [boxes, scores, limit, iou, score_threshold]
    positions, count, shape = b.add_many("jaxops::KeptBoxes", inputs, 3, center=bool(center_point_box))
    return b.add("Transpose", b.add("jaxops::Unravel", _trimmed(b, positions, count), shape))
