"""Selecting by value at full capacity, for a front end that reads the count and trims the result itself."""

from typing import NamedTuple

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxops._core.padded import Tensor
from jaxops._core.padding import fill, match, on_device, padded, raw, require_static
from jaxops._ops.dynamic.selection import true_positions
from jaxops._ops.dynamic.suppression import kept_positions, without_padding
from jaxops._ops.dynamic.uniqueness import group_slices


class Selection(NamedTuple):
    """Flat `positions` in `shape`, with room for all that there could be. The first `length` are real."""

    positions: Array
    length: Array
    shape: tuple[int, ...]

    @classmethod
    def of_nonzero(cls, x: Tensor) -> "Selection":
        mask = fill(x, 0).astype(bool)
        return cls(*true_positions(mask.ravel(), mask.size), mask.shape)

    @classmethod
    def of_distinct(cls, x: Tensor, axis: int, ascending: bool) -> tuple["Selection", Tensor, Array]:
        """The first of each group of equal slices along `axis`; then each slice's group, and each group's size."""
        first, inverse, counts, count = group_slices(fill(x, 0), on_device(x.shape[axis]), axis, ascending)
        return cls(first, count, first.shape), padded(inverse, [x.shape[axis]]), counts

    @classmethod
    def of_boxes(
        cls,
        boxes: Tensor,
        scores: Tensor,
        limit: Array | np.ndarray,
        iou: ArrayLike,
        threshold: ArrayLike | None,
        *,
        center: bool,
    ) -> "Selection":
        """The scores that `non_max_suppression` keeps. A `limit` in a NumPy array bounds the room."""
        if boxes.ndim != 3 or scores.ndim != 3:
            raise ValueError("boxes must be [batch, n, 4] and scores [batch, classes, n]")
        require_static(boxes, [2])
        boxes, scores = match((boxes, 0), (scores, 0))
        boxes, scores = match((boxes, 1), (scores, 2))
        data = without_padding(scores)
        most = min(max(limit.item(), 0), data.shape[2]) if isinstance(limit, np.ndarray) else data.shape[2]
        bound = most if isinstance(limit, np.ndarray) else limit
        return cls(*kept_positions(raw(boxes), data, bound, iou, threshold, most=most, center=center), data.shape)
