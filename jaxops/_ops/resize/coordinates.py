"""Which input elements each element of a resized axis reads, and with what weights.

The same formulas run in NumPy, for short axes of known size, and on the device, where sizes may be traced.
"""

import dataclasses
from collections.abc import Callable
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxops._core.arithmetic import exact_divide
from jaxops._core.choices import check_choice
from jaxops._core.padding import Plain
from jaxops._ops.interpolation import SUPPORT, kernel

_LONGEST_TABLE = 2**14  # longer ones would bloat the executable
_HALF_PIXEL = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
_COORDINATES = (*_HALF_PIXEL, "align_corners", "asymmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize")
_ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")


@dataclasses.dataclass(frozen=True)
class Filter:
    """The options of `resize` that all axes share."""

    method: str
    coordinates: str
    antialias: bool = False
    cubic_a: float = -0.75
    exclude_outside: bool = False
    fill_value: float = 0.0

    def __post_init__(self) -> None:
        check_choice("the method", self.method, SUPPORT)
        check_choice("the coordinate transformation", self.coordinates, _COORDINATES)

    @property
    def crops(self) -> bool:
        return self.coordinates == "tf_crop_and_resize"

    @property
    def widens(self) -> bool:
        return self.antialias and self.method != "nearest"


@dataclasses.dataclass(frozen=True)
class Stretch:
    """How one axis changes. Fields that are not plain ints may be device scalars."""

    axis: int
    size: int | Array  # real elements before
    length: int | Array  # real elements after
    capacity: int  # elements to compute
    scale: float | Array | tuple[float | Array, ...]  # a float, or an exact (numerator, denominator)
    rounding: str
    reach: int = 1  # at least 1 / scale, for a filter that widens
    roi: tuple[ArrayLike, ArrayLike] = (0.0, 1.0)

    def __post_init__(self) -> None:
        check_choice("the rounding", self.rounding, _ROUNDINGS)


def repeat_count(stretch: Stretch, options: Filter) -> int | None:
    """How often each element is repeated, if that is all that happens to the axis."""
    top, bottom = stretch.scale if isinstance(stretch.scale, tuple) else (stretch.scale, 1)
    if options.method != "nearest" or isinstance(top, Array) or isinstance(bottom, Array) or top % bottom:
        return None
    count, rounding = int(top // bottom), stretch.rounding
    if options.coordinates in _HALF_PIXEL:
        repeats = rounding.startswith("round")
    elif options.coordinates == "asymmetric":
        repeats = rounding == "floor" or (count, rounding) == (2, "round_prefer_floor")
    else:
        repeats = (options.coordinates, rounding) == ("tf_half_pixel_for_nn", "floor")
    return count if repeats else None


class Tables:
    """The positions in the input of one axis's results, and the indices and weights that follow from them."""

    def __init__(self, stretch: Stretch, options: Filter, dtype: np.dtype) -> None:
        self._stretch, self._options, self._dtype = stretch, options, dtype
        numbers = jax.tree.leaves((stretch.size, stretch.length, stretch.scale, stretch.roi))
        traced = any(isinstance(number, Array) for number in numbers)
        self._xp: ModuleType = jnp if traced or stretch.capacity > _LONGEST_TABLE else np
        self._divide: Callable[..., Plain] = np.divide if self._xp is np else exact_divide
        self._size, self._length = self._real(stretch.size), self._real(stretch.length)
        scale = stretch.scale
        self._scale = self._quotient(*scale) if isinstance(scale, tuple) else self._real(scale)
        self._position = self._positions()

    def _real(self, number: ArrayLike) -> Plain:
        return self._xp.asarray(number, self._dtype)

    def _quotient(self, top: ArrayLike, bottom: ArrayLike) -> Plain:
        return self._divide(*(self._xp.maximum(self._real(each), self._real(1)) for each in (top, bottom)))

    def _positions(self) -> Plain:
        """Each step rounds as in ONNX Runtime: far along a signal, another order moves a position visibly."""
        xp, divide, mode = self._xp, self._divide, self._options.coordinates
        x = xp.arange(self._stretch.capacity, dtype=self._dtype)
        one, half = self._real(1), self._real(0.5)
        last, steps = self._size - one, xp.maximum(self._length - one, one)
        if mode == "asymmetric":
            return divide(x, self._scale)
        if mode == "align_corners":
            return divide(x * last, steps)
        if mode == "tf_crop_and_resize":
            start, end = map(self._real, self._stretch.roi)
            spread = start * last + divide(x * (end - start) * last, steps)
            spread = xp.where(x == steps, end * last, spread)  # rounding must not push the edge outside
            return xp.where(self._length > 1, spread, half * (start + end) * last)
        centre = divide(x + half, self._scale)
        if mode == "tf_half_pixel_for_nn":
            return xp.where(self._scale == 1, x, centre)
        if mode == "half_pixel_symmetric":
            kept = divide(self._length, self._scale * xp.maximum(self._size, one))
            centre = self._size * half * (one - kept) + centre
        return xp.where(self._length > 1, centre - half, 0) if mode == "pytorch_half_pixel" else centre - half

    def _line(self) -> tuple[float | Plain, float | Plain, float | Plain] | None:
        """Integers (a, b, d) for which result x lies at exactly (a * x + b) / d, if there are such."""
        xp, stretch, mode = self._xp, self._stretch, self._options.coordinates
        if mode == "align_corners":
            return stretch.size - 1, 0, stretch.length - 1
        if not isinstance(stretch.scale, tuple) or self._options.crops:
            return None
        top, bottom = stretch.scale
        if mode == "asymmetric":
            return bottom, 0, top
        if mode == "tf_half_pixel_for_nn":
            return 2 * bottom, xp.where(top == bottom, 0, bottom), 2 * top
        if mode == "half_pixel_symmetric":
            return 2 * bottom, stretch.size * top - stretch.length * bottom + bottom - top, 2 * top
        start = xp.where(stretch.length > 1, bottom - top, 0) if mode == "pytorch_half_pixel" else bottom - top
        return 2 * bottom, start, 2 * top

    def _clamped(self, index: Plain) -> Plain:
        return self._xp.clip(index, 0, self._xp.maximum(self._stretch.size - 1, 0)).astype(np.int32)

    def nearest(self) -> Plain:
        """The index that each result reads. Ties are settled in integers where the scale is a ratio."""
        xp, line = self._xp, self._line()
        floor = xp.floor(self._position)
        if line is None:
            index, rest, denominator = floor, self._position - floor, 1
        else:
            slope, start, denominator = line[0], line[1], xp.maximum(line[2], 1)
            # These products may wrap in 32 bits. Their difference is small, so it comes out right all the same.
            index = floor.astype(int)
            rest = xp.arange(self._stretch.capacity) * slope + start - index * denominator
            index, rest = index + rest // denominator, rest % denominator
        up = {
            "round_prefer_floor": 2 * rest > denominator,
            "round_prefer_ceil": 2 * rest >= denominator,
            "ceil": rest > 0,
        }
        rounding = self._stretch.rounding
        return self._clamped(index if rounding == "floor" else xp.where(up[rounding], index + 1, index))

    def weighted(self) -> tuple[Plain, Plain]:
        """Indices and weights, both [taps, results]."""
        xp, options = self._xp, self._options
        radius = SUPPORT[options.method] * (self._stretch.reach if options.widens else 1)
        offsets = xp.arange(1 - radius, 1 + radius, dtype=self._dtype)[:, None]
        floor = xp.floor(self._position)[None]
        index, distance = floor + offsets, self._position[None] - floor - offsets
        if options.widens:
            distance = distance * xp.minimum(self._scale, self._real(1))
        weights = kernel(options.method, distance, options.cubic_a)
        if options.exclude_outside:
            weights = xp.where((index < 0) | (index >= self._size), 0, weights)
        if options.widens or options.exclude_outside:
            total = weights.sum(0, keepdims=True)
            weights = weights / xp.where(total == 0, 1, total)
        return self._clamped(index), weights

    def outside(self) -> Plain:
        """Where a crop leaves the input."""
        return (self._position < 0) | (self._position > self._size - 1)
