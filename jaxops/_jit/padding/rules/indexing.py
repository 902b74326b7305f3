"""Primitives that take their indices as arrays. An index is clamped, filled or dropped at the true size."""

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.lax import GatherScatterMode as Mode

from jaxops._core.padded import Padded, Tensor
from jaxops._core.padding import is_padded, on_device, positions, raw, refit, require_static, valid
from jaxops._core.size import Dim, minimum
from jaxops._core.slices import shifted
from jaxops._jit.padding.site import Rule, Site, are_same, capacity, is_open, require_on_device

_FARTHEST = np.iinfo(np.int32)


def _as_int32(indices: Array) -> Array:
    """An index that is too far out for 32 bits stays out of range."""
    bounds = jnp.iinfo(indices.dtype)
    if bounds.max > _FARTHEST.max:
        indices = jnp.clip(indices, *(np.array(each, indices.dtype) for each in (max(bounds.min, -1), _FARTHEST.max)))
    return jnp.asarray(indices).astype(np.int32)


def _spare(size: Dim, taken: Dim) -> Dim:
    """The last index at which a piece of the length `taken` can start."""
    return 0 if are_same(size, taken) else size - taken


def _is_partial(size: Dim, taken: Dim) -> bool:
    """Whether the padding of a piece could reach real elements, or the end of the array."""
    return is_open(taken) and not are_same(size, taken)


def _clamped(index: Array, spare: Dim) -> Array:
    return lax.clamp(np.int32(0), _as_int32(index), on_device(spare))


def _with_room(x: Tensor, piece: Sequence[Dim]) -> Array:
    """`raw(x)`, long enough that XLA moves no piece back on account of its padding."""
    each_axis = zip(x.shape, piece, strict=True)
    return refit(raw(x), [capacity(size) + capacity(taken) * _is_partial(size, taken) for size, taken in each_axis])


def _starts(x: Tensor, piece: Sequence[Dim], indices: Sequence[Array]) -> list[Array]:
    spares = list(map(_spare, x.shape, piece))
    for spare in spares:
        require_on_device(spare >= 0)
    return [
        _clamped(index, spare) if is_open(spare) else _as_int32(index)
        for index, spare in zip(indices, spares, strict=True)
    ]


def _dynamic_slice(site: Site, x: Tensor, *indices: Array) -> Array:
    return site.bind(_with_room(x, site.shape), *_starts(x, site.shape, indices), slice_sizes=site.capacities)


def _placed(x: Tensor, piece: Tensor, starts: Sequence[Array], write: Callable[[Array], Array]) -> Array:
    """`x`, updated by a piece that has padding. `write` gets that piece at its place, in an array like `x`."""
    data, inside = raw(piece), []
    for axis, (size, start) in enumerate(zip(x.shape, starts, strict=True)):
        if not are_same(size, piece.shape[axis]):
            data = shifted(data, axis, -start, capacity(size))
            offsets = positions(capacity(size), axis, x.ndim) - start
            inside.append((offsets >= 0) & (offsets < on_device(piece.shape[axis])))
    return jnp.where(functools.reduce(jnp.logical_and, inside), write(data), raw(x))


def _dynamic_update_slice(site: Site, x: Tensor, piece: Tensor, *indices: Array) -> Array:
    starts = _starts(x, piece.shape, indices)
    if not any(map(_is_partial, x.shape, piece.shape)):
        return site.bind(x, piece, *starts)
    return _placed(x, piece, list(map(_clamped, starts, map(_spare, x.shape, piece.shape))), lambda data: data)


def _in_range(indices: Array, spares: Sequence[Dim], *, clamps: bool) -> Array:
    """`indices`, with each vector that is out of range clamped, or else made negative."""
    if not spares:
        return indices
    indices, limits = _as_int32(indices), lax.broadcast_to_rank(jnp.stack(list(map(on_device, spares))), indices.ndim)
    return jnp.maximum(jnp.minimum(indices, limits), 0) if clamps else jnp.where(indices <= limits, indices, -1)


def _piece(x: Tensor, dropped: Sequence[int], sizes: Sequence[Dim]) -> list[Dim]:
    """The shape of what each index picks. It has `sizes` on the axes that are not `dropped`."""
    remaining = iter(sizes)
    return [1 if axis in dropped else next(remaining) for axis in range(x.ndim)]


def _gather(site: Site, x: Tensor, indices: Tensor) -> Array:
    numbers, mode = site.params["dimension_numbers"], site.params["mode"]
    if mode not in (Mode.CLIP, Mode.FILL_OR_DROP, Mode.PROMISE_IN_BOUNDS):
        raise NotImplementedError(f"its mode is {mode.name}")
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    piece = _piece(x, dropped, [site.shape[axis] for axis in numbers.offset_dims])
    spares, places = [_spare(x.shape[axis], piece[axis]) for axis in numbers.start_index_map], raw(indices)
    if any(map(is_open, spares)):
        places = _in_range(places, spares, clamps=mode != Mode.FILL_OR_DROP)
    for spare in spares if mode != Mode.FILL_OR_DROP else ():
        require_on_device(functools.reduce(minimum, site.shape, -spare) <= 0)
    promises = {"indices_are_sorted": False, "unique_indices": False}
    return site.bind(_with_room(x, piece), places, slice_sizes=tuple(map(capacity, piece)), **promises)


def _scatter(site: Site, x: Tensor, indices: Tensor, updates: Tensor) -> Array:
    numbers = site.params["dimension_numbers"]
    indexed, windows = numbers.scatter_dims_to_operand_dims, numbers.update_window_dims
    dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    piece = _piece(x, dropped, [updates.shape[axis] for axis in windows])
    spares = [_spare(x.shape[axis], piece[axis]) for axis in indexed]
    places = _in_range(raw(indices), spares, clamps=site.params["mode"] == Mode.CLIP)
    # The padding of a batch stays in its own part of the array. That of any other axis must go nowhere.
    scattered = [axis for axis in range(indices.ndim - 1) if axis not in numbers.scatter_indices_batching_dims]
    if not indexed:
        require_static(indices, scattered)
    if is_padded(indices, scattered):
        places = jnp.where(valid(indices, scattered), places, -1)
    bind = functools.partial(site.bind, mode=Mode.FILL_OR_DROP, indices_are_sorted=False, unique_indices=False)
    if not any(map(_is_partial, x.shape, piece)):
        return bind(x, places, updates)
    if indices.ndim > 1:
        places, numbers = _by_elements(x, piece, places, numbers)
        return bind(x, places, updates, dimension_numbers=numbers)
    whole = lax.ScatterDimensionNumbers(tuple(range(x.ndim)), (), ())
    starts = [places[indexed.index(axis)] if axis in indexed else jnp.int32(0) for axis in range(x.ndim)]
    expanded = Padded(raw(updates).reshape(*map(capacity, piece)), tuple(piece))
    updated = _placed(x, expanded, starts, lambda data: bind(x, places[:0], data, dimension_numbers=whole))
    return jnp.where(jnp.all(places >= 0), updated, raw(x))


def _by_elements(
    x: Tensor, piece: Sequence[Dim], places: Array, numbers: lax.ScatterDimensionNumbers
) -> tuple[Array, lax.ScatterDimensionNumbers]:
    """The same scatter, with an index for each element of the axes on which a piece's padding must be dropped."""
    kept = [
        axis for axis in range(x.ndim) if axis not in (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    ]
    windows = dict(zip(kept, numbers.update_window_dims, strict=True))
    partial = [axis for axis in kept if _is_partial(x.shape[axis], piece[axis])]
    rank = places.ndim - 1 + len(kept)
    # The axes of the updates that the indices have: before, and from now on.
    before = [axis for axis in range(rank) if axis not in windows.values()]
    after = sorted([*before, *(windows[axis] for axis in partial)])
    places = lax.expand_dims(places, [after.index(windows[axis]) for axis in partial])
    columns = {axis: places[..., at] for at, axis in enumerate(numbers.scatter_dims_to_operand_dims)}
    for axis in partial:
        offsets, start = positions(capacity(piece[axis]), after.index(windows[axis]), len(after)), columns.get(axis, 0)
        columns[axis] = jnp.where((offsets < on_device(piece[axis])) & (start >= 0), start + offsets, -1)
    vectors = jnp.stack(jnp.broadcast_arrays(places.sum(-1), *columns.values())[1:], -1)
    return vectors, lax.ScatterDimensionNumbers(
        tuple(place for axis, place in windows.items() if axis not in partial),
        tuple(sorted([*numbers.inserted_window_dims, *partial])),
        tuple(columns),
        numbers.operand_batching_dims,
        tuple(after.index(before[axis]) for axis in numbers.scatter_indices_batching_dims),
    )


def _blend(site: Site, x: Tensor, indices: Tensor, weights: Tensor) -> Array:
    require_static(indices, [0])
    return site.bind(x, _in_range(raw(indices), [x.shape[site.operation.axis] - 1], clamps=True), weights)


RULES: dict[str, Rule] = {
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": _gather,
    **dict.fromkeys(("scatter", "scatter-add", "scatter-max", "scatter-min", "scatter-mul", "scatter-sub"), _scatter),
    "jaxops_blend": _blend,
}
