"""Sliding a window over an input whose batch and spatial sizes may be known only at run time."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._core.choices import check_choice
from jaxops._core.operation import Operation, Shaped, typed
from jaxops._core.padded import Tensor
from jaxops._core.padding import fill, on_device, padded, refit, reserve
from jaxops._core.size import Dim, Size, maximum, minimum, resolved
from jaxops._core.windows import PerAxis, Window, spatial_axes

Pads: TypeAlias = PerAxis | str  # the amounts, or one of the names below
_NAMED_PADS = ("SAME", "SAME_LOWER", "VALID")


class Delay(NamedTuple):
    """An axis grows by `most` elements, of which a run-time `amount` go in front."""

    axis: int
    amount: Dim
    most: int


def delayed(data: Array, value: ArrayLike, delays: Sequence[Delay]) -> Array:
    """`data`, with `value` in the elements by which it grows."""
    if not delays:
        return data
    mosts, spares = {each.axis: each.most for each in delays}, {x.axis: on_device(x.most - x.amount) for x in delays}
    operation = Delayed(tuple(mosts.get(axis, 0) for axis in range(data.ndim)))
    return operation(data, jnp.asarray(value, data.dtype), *map(spares.get, range(data.ndim)))


@dataclasses.dataclass(frozen=True)
class Delayed(Operation):
    """Each axis grows by `most` elements, of which a run-time number go behind. A kernel takes the rest as its pads."""

    has_kernel = False

    most: tuple[int, ...]

    def result(self, x: Shaped, *_: Shaped | None) -> Shaped:
        return typed((size + most for size, most in zip(x.shape, self.most, strict=True)), x.dtype)

    def define(self, x: Array, value: Array, *behind: Array | None) -> Array:
        starts = [np.int32(0) if each is None else each for each in behind]
        extended = lax.pad(x, value, [(most, most, 0) for most in self.most])
        return lax.dynamic_slice(extended, starts, self.result(x).shape, allow_negative_indices=False)


@dataclasses.dataclass(frozen=True)
class WindowPlan:
    """A static problem whose result starts with the true one: slide `window` over `input(x)`, then call `result`."""

    window: Window
    axes: range  # the spatial ones
    shape: tuple[Dim, ...]  # the input's true shape
    pads: tuple[tuple[Dim, Dim], ...]  # the true pads, without the room that ceil_mode adds
    output_sizes: tuple[Dim, ...]
    overhangs: bool = False  # whether a window may reach beyond the true pads
    delays: tuple[Delay, ...] = ()

    def input(self, x: Tensor, neutral: ArrayLike) -> Array:
        """What the window slides over. `neutral` is what it must meet outside of `x`."""
        return delayed(fill(x, neutral, self.axes), neutral, self.delays)

    def outline(self, computed: Sequence[int]) -> tuple[tuple[Dim, ...], tuple[int, ...]]:
        """The true shape and the capacities of a result that is computed with the shape `computed`."""
        shape, capacities = [self.shape[0], *computed[1:]], list(computed)
        for axis, size in zip(self.axes, self.output_sizes, strict=True):
            if isinstance(size, Size) and size is not resolved(self.shape[axis]):
                size, capacities[axis] = reserve(size, computed[axis])
            shape[axis] = size
        true = tuple(map(resolved, shape))
        return true, tuple(
            room if isinstance(size, Size) else size for size, room in zip(true, capacities, strict=True)
        )

    def result(self, y: Array) -> Tensor:
        shape, capacities = self.outline(y.shape)
        return padded(refit(y, capacities), shape)


def is_same(pads: Pads) -> bool:
    return isinstance(pads, str) and pads.startswith("SAME")


def checked_window(kernel: Sequence[int], strides: PerAxis, dilations: PerAxis, pads: Pads) -> Window:
    """The window that a user's options describe. Named pads depend on the input, and are zero here."""
    if isinstance(pads, str):
        check_choice("pads", pads, _NAMED_PADS)
    return Window.checked(kernel, strides, dilations, 0 if isinstance(pads, str) else pads)


def split_pad(total: Dim, *, odd_after: bool) -> tuple[Dim, Dim]:
    """`total` as (before, after)."""
    half = total // 2
    return (half, total - half) if odd_after else (total - half, half)


def place_window(
    shape: Sequence[Dim],
    kernel: Sequence[int],
    *,
    strides: PerAxis,
    pads: Pads,
    dilations: PerAxis,
    ceil_mode: bool = False,
    channels_last: bool,
) -> WindowPlan:
    """Resolve a window's options against an input of the true `shape`."""
    axes, shape = spatial_axes(len(shape), channels_last), tuple(shape)
    window, sizes = checked_window(kernel, strides, dilations, pads), [resolved(shape[axis]) for axis in axes]
    if not is_same(pads):
        static = window.rounding_up() if ceil_mode else window
        return WindowPlan(static, axes, shape, window.pads, static.output_sizes(sizes), ceil_mode)

    def same_pad(size: Dim, span: int, stride: int) -> tuple[Dim, Dim]:
        return split_pad(maximum(span - 1 - (size - 1) % stride, 0), odd_after=pads == "SAME")

    true_pads, static_pads, delays = [], [], []
    for axis, size, span, stride in zip(axes, sizes, window.spans, window.strides, strict=True):
        true_pads.append(same_pad(size, span, stride))
        before, after = true_pads[-1]
        if not (isinstance(before, int) and isinstance(after, int)):
            least, most = (int(same_pad(extreme, span, stride)[0]) for extreme in (stride, 1))
            if least != most:
                delays.append(Delay(axis, before - least, most - least))
            before, after = least, span - 1 - most
        static_pads.append((before, after))
    counts = tuple((size + (stride - 1)) // stride for size, stride in zip(sizes, window.strides, strict=True))
    return WindowPlan(window.with_pads(static_pads), axes, shape, tuple(true_pads), counts, delays=tuple(delays))


def with_one_place(placed: WindowPlan, input_capacities: Sequence[int]) -> WindowPlan:
    """`placed`, except that a window too large by less than its stride still has a place."""
    window, overhangs = placed.window, False
    room, counts = list(window.pads), list(placed.output_sizes)
    for at, (axis, span, stride) in enumerate(zip(placed.axes, window.spans, window.strides, strict=True)):
        size, (before, after) = resolved(placed.shape[axis]), room[at]
        fitting = span - before - after  # the least size that holds a whole window
        least = max(fitting - stride + 1, 1)
        if least < fitting and (isinstance(size, Size) or (isinstance(size, int) and least <= size < fitting)):
            counts[at], overhangs = maximum(counts[at], minimum(size // least, 1)), True
            room[at] = (before, after + max(fitting - input_capacities[axis], 0))
    return dataclasses.replace(placed, window=window.with_pads(room), output_sizes=tuple(counts), overhangs=overhangs)
