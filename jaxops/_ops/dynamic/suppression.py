"""Non-maximum suppression, a tile of candidates at a time, so that memory is linear and work follows the result."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._core import control
from jaxops._core.jit import operator
from jaxops._core.padded import Padded, Tensor, TensorLike
from jaxops._core.padding import fill, is_padded, raw, refit
from jaxops._core.settings import current_platform
from jaxops._kernels.cpu import boxes as cpu_boxes
from jaxops._ops.dynamic.define import Capacity, inheriting, leading, off_tape
from jaxops._ops.dynamic.overlap import corners, overlaps, survivors
from jaxops._ops.dynamic.ranking import best_indices
from jaxops._ops.dynamic.selection import unravel
from jaxops._ops.dynamic.wide_suppression import suppress_all_rows
from jaxops._ops.indices import as_indices, position_dtype, signed

_TILE = 64


def non_max_suppression(
    boxes: TensorLike,
    scores: TensorLike,
    *,
    iou_threshold: ArrayLike = 0.5,
    score_threshold: ArrayLike | None = None,
    max_per_class: ArrayLike | None = None,
    center_boxes: bool = False,
    capacity: Capacity = None,
) -> Padded:
    """Go through boxes from the best score down, and keep each that overlaps no box already kept.

    With `boxes` [n, 4] and `scores` [n], the result holds the indices of the boxes kept. With `boxes`
    [batch, n, 4] and `scores` [batch, classes, n], each class of each image is handled alone, and the result has
    rows of (image, class, box). Equal scores go by index, and a NaN score is never kept.

    Args:
        boxes: two opposite corners, or with `center_boxes` a centre, a width and a height.
        iou_threshold: boxes overlap if their intersection over union is greater than this.
        score_threshold: only boxes with a greater score are candidates.
        max_per_class: how many boxes a class may keep.
        capacity: under `jit` it is the number of scores, or less if an `int` for `max_per_class` bounds it.

    >>> boxes = jnp.array([[0, 0, 1, 1], [0, 0, 1, 1.1], [5, 5, 6, 6]])
    >>> jaxops.non_max_suppression(boxes, jnp.array([0.8, 0.9, 0.1])).trim()
    Array([1, 2], dtype=int32)
    """
    given = off_tape(boxes), off_tape(scores)
    boxes, scores, mismatched = _at_one_capacity(*given)
    size = boxes.shape[-2] if boxes.ndim > 1 else 0
    most = min(max(int(max_per_class), 0), size) if isinstance(max_per_class, (int, np.integer)) else size
    limit = as_indices(size if max_per_class is None else max_per_class)
    kept, count = _suppress(boxes, scores, limit, iou_threshold, score_threshold, most=most, center=bool(center_boxes))
    return inheriting(leading(kept, count, axis=0, capacity=capacity), [None] * kept.ndim, *given, invalid=mismatched)


def _at_one_capacity(boxes: Tensor, scores: Tensor) -> tuple[Array, Array, ArrayLike]:
    """Plain arrays in which no padding is a candidate, and whether the true numbers of boxes and scores differ."""
    is_plain = not any(isinstance(x, Padded) for x in (boxes, scores))
    if is_plain or (boxes.ndim, scores.ndim) not in ((2, 1), (3, 3)):
        return raw(boxes), raw(scores), False
    mismatched = (boxes.shape[-2] != scores.shape[-1]) | (boxes.shape[0] != scores.shape[0]) | (boxes.shape[-1] != 4)  # type: ignore[operator]
    data = without_padding(scores)
    coordinates = 4 if is_padded(boxes, [-1]) else raw(boxes).shape[-1]
    return refit(raw(boxes), (*data.shape[:-2], data.shape[-1], coordinates)), data, mismatched


def without_padding(scores: Tensor) -> Array:
    return fill(scores.astype(_working_type(scores.dtype)), np.nan)


def _working_type(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


@operator("most", "center")
def _suppress(
    boxes: Array, scores: Array, limit: Array, iou: ArrayLike, threshold: ArrayLike | None, *, most: int, center: bool
) -> tuple[Array, Array]:
    single = boxes.ndim == 2 and scores.ndim == 1
    boxes, scores = (boxes[None], scores[None, None]) if single else (boxes, scores)
    positions, count = kept_positions(boxes, scores, limit, iou, threshold, most=most, center=center)
    return positions.astype(int) if single else unravel(positions, scores.shape).T, count


def _check_shapes(boxes: tuple[int, ...], scores: tuple[int, ...]) -> None:
    if len(boxes) != 3 or len(scores) != 3 or boxes != (scores[0], scores[2], 4):
        raise ValueError(f"boxes must be [batch, n, 4] and scores [batch, classes, n], got {boxes} and {scores}")


def kept_positions(
    boxes: Array,
    scores: Array,
    limit: ArrayLike,
    iou: ArrayLike,
    threshold: ArrayLike | None,
    *,
    most: int,
    center: bool,
) -> tuple[Array, Array]:
    """The flat positions in `scores` of the boxes kept, then zeros; and their number. `most` bounds `limit`."""
    _check_shapes(boxes.shape, scores.shape)
    images, classes, _ = scores.shape
    dtype, capacity = position_dtype(scores.size + _TILE), images * classes * most
    if capacity == 0:
        return jnp.zeros(0, dtype), jnp.zeros((), dtype)
    boxes, scores = (x.astype(_working_type(x.dtype)) for x in (boxes, scores))
    room = jnp.clip(signed(jnp.asarray(limit)), 0, most).astype(dtype).reshape(())
    overlap = jnp.asarray(iou, boxes.dtype).reshape(())
    least = None if threshold is None else jnp.asarray(threshold, scores.dtype).reshape(())
    definition = functools.partial(_by_tiles, most=most, center=center)
    arguments = lax.stop_gradient((boxes, scores, room, overlap, least))
    return cpu_boxes.suppress(*arguments, capacity=capacity, center=center, definition=definition)


def _by_tiles(
    boxes: Array, scores: Array, room: Array, overlap: Array, threshold: Array | None, *, most: int, center: bool
) -> tuple[Array, Array]:
    (images, classes, size), dtype = scores.shape, room.dtype
    capacity, tile, scores = images * classes * most, min(size, _TILE), scores.reshape(images * classes, size)
    # Costs rank from the smallest up, where NaN comes last: it marks what is not, or no longer, a candidate.
    costs = -scores if threshold is None else jnp.where(scores > threshold, -scores, jnp.nan)
    if current_platform() != "cpu":
        return suppress_all_rows(boxes, costs, room, overlap, most=most, center=center)
    boxes = boxes.reshape(images * size, 4)
    candidates = jnp.sum(~jnp.isnan(costs), axis=1, dtype=dtype)
    lane = lax.iota(dtype, tile)

    def suppress_class(row: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        start = state[1]

        def corners_of(indices: Array) -> tuple[Array, ...]:
            return corners(boxes.at[row // classes * size + indices].get(mode="clip"), center)

        def next_tile(state: tuple[Array, ...]) -> tuple[Array, Array, Array, Array]:
            kept, count, cost, left = state
            indices = best_indices(cost, tile, largest=False).astype(dtype)
            tiled = corners_of(indices)

            def against_kept(chunk: Array, alive: Array) -> Array:
                at = start + chunk * tile
                earlier = corners_of(lax.dynamic_slice_in_dim(kept, at, tile) - row * size)
                return alive & ~(overlaps(earlier, tiled, overlap) & (at + lane < count)[:, None]).any(0)

            alive = control.fori_loop(
                jnp.zeros((), dtype), (count - start + tile - 1) // tile, against_kept, lane < left
            )
            alive = survivors(alive, overlaps(tiled, tiled, overlap) & (lane[:, None] < lane[None]))
            slots = count + jnp.cumsum(alive, dtype=dtype) - 1
            alive &= slots < start + room
            kept = kept.at[jnp.where(alive, slots, kept.size)].set(row * size + indices, mode="drop")
            return kept, count + alive.sum(dtype=dtype), cost.at[indices].set(jnp.nan), left - tile

        def unfinished(state: tuple[Array, ...]) -> Array:
            return (state[1] < start + room) & (state[3] > 0)

        return control.while_loop(unfinished, next_tile, (*state, costs[row], candidates[row]))[:2]

    empty = jnp.zeros(capacity + tile, dtype), jnp.zeros((), dtype)
    kept, count = control.scan(
        lambda state, row: (suppress_class(row, state), None), empty, lax.iota(dtype, len(costs))
    )[0]
    return kept[:capacity], count
