"""Primitives that only move elements, by amounts that follow from the sizes."""

import itertools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.padded import Tensor
from jaxops._core.padding import fill, on_device, padded, raw
from jaxops._core.reshape import closed_up, concatenate_padded, reshape_padded
from jaxops._core.size import Dim
from jaxops._core.slices import shifted
from jaxops._jit.padding.site import Rule, Site, are_same, broadcasting, capacity, is_open, require_on_device


def _broadcast(site: Site, x: Tensor) -> Array:
    own = [site.shape[axis] for axis in site.params["broadcast_dimensions"]]
    return site.bind(broadcasting(x, own), shape=site.capacities)


def _reshape(site: Site, x: Tensor) -> Array:
    if (order := site.params["dimensions"]) is not None:
        x = padded(lax.transpose(raw(x), order), [x.shape[axis] for axis in order])
    return raw(reshape_padded(x, site.shape))


def _cut(data: Array, axis: int, start: Dim, length: Dim, stride: Dim = 1) -> Array:
    """It always binds a slice, since the pass may take one array to have one true shape."""
    room, count = data.shape[axis], capacity(length)
    if is_open(stride):
        return jnp.take(data, on_device(start) + on_device(stride) * jnp.arange(count, dtype="i"), axis, mode="clip")
    span = max((count - 1) * int(stride) + 1, 0)
    if is_open(start):
        data, start, room = shifted(data, axis, start, span, reach=(0, span * is_open(length))), 0, span
    return lax.slice_in_dim(data, int(start), min(int(start) + span, room), int(stride), axis)


def _slice(site: Site, x: Tensor) -> Array:
    data = raw(x)
    for axis, length in enumerate(site.shape):
        start, stride = site.numbers[axis :: x.ndim]
        if not are_same(length, x.shape[axis]):
            require_on_device(start + (length - 1) * stride < x.shape[axis])
            require_on_device(start >= 0)
            data = _cut(data, axis, start, length, stride)
    return data


def _split(site: Site, x: Tensor) -> list[Array]:
    axis = site.params["axis"]
    lengths = [shape[axis] for shape in site.shapes]
    starts = itertools.accumulate(lengths[:-1], initial=0)
    return [_cut(raw(x), axis, start, length) for start, length in zip(starts, lengths, strict=True)]


def _concatenate(site: Site, *arrays: Tensor) -> Array:
    return raw(concatenate_padded(arrays, site.params["dimension"], lax.concatenate, closed_up))


def _pad(site: Site, x: Tensor, value: Array) -> Array:
    lows, gaps = site.numbers, site.params["gaps"]
    moved = [
        axis for axis in range(x.ndim) if not (are_same(lows[axis], 0) and are_same(x.shape[axis], site.shape[axis]))
    ]
    data, amounts = fill(x, value, moved), list[Any]()
    for low, gap, length, room in zip(lows, gaps, data.shape, site.capacities, strict=True):
        spread = max(length * (gap + 1) - gap, 0)
        amounts.append((0, 0, gap) if is_open(low) else (low, room - low - spread, gap))
    data = lax.pad(data, value, amounts)
    for axis, low in enumerate(lows):
        data = shifted(data, axis, -low, site.capacities[axis], value) if is_open(low) else data
    return data


def _reverse(site: Site, x: Tensor) -> Array:
    data = site.bind(x)
    for axis in site.params["dimensions"]:
        if is_open(size := x.shape[axis]):
            data = _cut(data, axis, capacity(size) - size, size)
    return data


def _tile(site: Site, x: Tensor) -> Array:
    data, repeats = raw(x), [1] * x.ndim
    for axis, (size, total) in enumerate(zip(x.shape, site.shape, strict=True)):
        if not is_open(size):
            repeats[axis] = -(-capacity(total) // max(capacity(size), 1))
        elif not are_same(size, total):
            data = jnp.take(data, jnp.arange(capacity(total), dtype="i") % on_device(size), axis, mode="clip")
    return site.bind(data, reps=tuple(repeats))


RULES: dict[str, Rule] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "pad": _pad,
    "reshape": _reshape,
    "rev": _reverse,
    "slice": _slice,
    "split": _split,
    "tile": _tile,
}
