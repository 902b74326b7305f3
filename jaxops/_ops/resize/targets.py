"""`resize`: from the sizes or scales that are asked for to what happens to each axis."""

import math
from collections.abc import Sequence
from typing import TypeAlias, TypeVar

import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxops._core.axes import normalize_axes
from jaxops._core.choices import check_choice
from jaxops._core.jit import operator
from jaxops._core.padded import Tensor, TensorLike
from jaxops._core.padding import as_tensor, on_device, padded, raw, require_static, reserve
from jaxops._core.rules import aware
from jaxops._core.size import Dim, Size, apply, equal, maximum, resolved, select
from jaxops._ops.resize.coordinates import Filter, Stretch
from jaxops._ops.resize.resample import resample

Real = TypeVar("Real", int, float)
Factor: TypeAlias = float | Size
Scale: TypeAlias = Factor | tuple[Dim, Dim]  # a ratio is exact
_FLOAT, _INT = np.dtype(np.float32), np.dtype(np.int64)
_OPTIONS = ("fit", "method", "coordinates", "rounding", "antialias", "cubic_a", "exclude_outside", "fill_value")


@operator("sizes", "scales", "axes", *_OPTIONS, padding=aware)
def resize(
    x: TensorLike,
    sizes: Sequence[Dim] | None = None,
    *,
    scales: Sequence[Factor] | None = None,
    axes: Sequence[int] | None = None,
    fit: str = "stretch",
    method: str = "linear",
    coordinates: str = "half_pixel",
    rounding: str | Sequence[str] = "round_prefer_floor",
    antialias: bool = False,
    cubic_a: float = -0.75,
    exclude_outside: bool = False,
    roi: TensorLike | None = None,
    fill_value: float = 0.0,
) -> Tensor:
    """Resize `axes`, by default all, to `sizes` or by `scales`, with any of the conventions that ONNX names.

    The type is kept. Integers are cut towards zero after plain linear interpolation, and otherwise rounded.

    Args:
        scales: in place of `sizes`. An axis gets `floor(size * scale)` elements, computed in float32.
        fit: "stretch" meets `sizes`. "not_larger" and "not_smaller" keep the aspect ratio, with `sizes` as bounds.
        method: "nearest", "linear" or "cubic".
        coordinates: where a result lies in the input: "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel",
            "align_corners", "asymmetric", "tf_half_pixel_for_nn" or "tf_crop_and_resize".
        rounding: for "nearest": "round_prefer_floor", "round_prefer_ceil", "floor" or "ceil", or one for each axis.
        antialias: widen the linear or cubic filter on axes that shrink.
        cubic_a: the cubic kernel's coefficient; -0.75 in PyTorch, -0.5 in Pillow.
        exclude_outside: leave out neighbours beyond the edge, which otherwise repeat it.
        roi: for "tf_crop_and_resize": all the starts and then all the ends, with the input spanning 0 to 1.
        fill_value: the result where `roi` leaves the input.

    >>> jaxops.resize(jnp.array([0.0, 4.0]), [4])
    Array([0., 1., 3., 4.], dtype=float32)
    >>> jaxops.resize(jnp.array([[1, 2]]), scales=[2], axes=[-1], method="nearest")
    Array([[1, 1, 2, 2]], dtype=int32)
    """
    x = as_tensor(x)
    options = Filter(method, coordinates, antialias, cubic_a, exclude_outside, fill_value)
    axes = normalize_axes(range(x.ndim) if axes is None else axes, x.ndim)
    changes = _changes([x.shape[axis] for axis in axes], sizes, scales, fit)
    if options.crops != (roi is not None):
        raise ValueError("roi and coordinates='tf_crop_and_resize' must be given together")
    roundings = [rounding] * len(axes) if isinstance(rounding, str) else rounding
    if len(roundings) != len(axes):
        raise ValueError(f"rounding must be one name, or one for each of the {len(axes)} axes, got {rounding}")
    shape, capacities, stretches = list(x.shape), list(raw(x).shape), []
    for axis, (length, scale), rounds, region in zip(axes, changes, roundings, _regions(roi, len(axes)), strict=True):
        if not isinstance(region[0], Array) and region == (0, 1) and _is_one(scale):
            continue
        size = x.shape[axis]
        _require_elements(size, length, axis)
        shape[axis], capacities[axis] = reserve(length)
        reach = _reach(scale) if options.widens else 1
        factor = tuple(map(_number, scale)) if isinstance(scale, tuple) else _number(scale, np.float32)
        stretches.append(
            Stretch(axis, _number(size), _number(shape[axis]), capacities[axis], factor, rounds, reach, region)
        )
    return padded(resample(raw(x), stretches, options), shape)


def _changes(
    before: Sequence[Dim], sizes: Sequence[Dim] | None, scales: Sequence[Factor] | None, fit: str
) -> Sequence[tuple[Dim, Scale]]:
    """The new length of each axis, and its scale."""
    check_choice("fit", fit, ("stretch", "not_larger", "not_smaller"))
    name, targets = ("scales", scales) if sizes is None else ("sizes", sizes)
    if targets is None or (sizes is not None and scales is not None):
        raise ValueError("exactly one of sizes and scales must be given")
    if len(targets) != len(before):
        raise ValueError(f"{name} must have {len(before)} elements, one for each axis, got {list(targets)}")
    known = [target for target in targets if isinstance(target, (int, float))]
    if not all(0 < target < math.inf or (name == "sizes" and target == 0) for target in known):
        raise ValueError(f"{name} must be positive and finite, got {list(targets)}")
    if sizes is None:
        return [(_scaled(size, scale), scale) for size, scale in zip(before, targets, strict=True)]
    ratios = list(zip(sizes, before, strict=True))
    if fit == "stretch":
        return [(ratio[0], ratio) for ratio in ratios]
    top, bottom = ratios[0]
    for length, size in ratios[1:]:
        better = length * bottom < top * size if fit == "not_larger" else length * bottom > top * size
        top, bottom = select(better, length, top), select(better, size, bottom)
    return [((2 * top * size + bottom) // maximum(2 * bottom, 1), (top, bottom)) for size in before]


def _scaled(size: Dim, scale: Factor) -> Dim:
    """The product is rounded to float32 first, so that 10 elements at a scale of 0.7 become 7 and not 6."""
    if not isinstance(scale, Size) and scale % 1 == 0:
        return size * int(scale)
    return apply("cast", apply("mul", apply("cast", size, _FLOAT), apply("cast", scale, _FLOAT)), _INT)


def _regions(roi: TensorLike | None, count: int) -> list[tuple[float | Array, float | Array]]:
    """The start and the end for each of `count` axes. Those in a NumPy array stay on the host."""
    if roi is None:
        return [(0.0, 1.0)] * count
    require_static(roi)
    ends = roi if isinstance(roi, np.ndarray) else raw(as_tensor(roi))
    if ends.shape != (2 * count,):
        raise ValueError(f"roi must have shape ({2 * count},), got {ends.shape}")
    return [(ends[at], ends[count + at]) for at in range(count)]


def _require_elements(size: Dim, length: Dim, axis: int) -> None:
    if not isinstance(size, (int, Size)):  # symbolic, under jax.export
        return
    possible = True if isinstance(size, int) and size > 0 else apply("or", size > 0, length == 0)
    if isinstance(possible, Size) and possible.traced:
        possible.tape.guard(possible, True)
    elif not possible:
        raise ValueError(f"axis {axis} is empty, so it cannot be resized to {length}")


def _is_one(scale: Scale) -> bool:
    if not isinstance(scale, tuple):
        return bool(scale == 1)
    is_traced = any(isinstance(each, Size) and each.traced for each in scale)
    return resolved(scale[0]) is resolved(scale[1]) if is_traced else equal(*scale)


def _number(value: Real | Size, dtype: DTypeLike = int) -> Real | Array:
    number = resolved(value)
    return on_device(number, dtype) if isinstance(number, Size) else number


def _reach(scale: Scale) -> int:
    """A bound on 1 / scale."""
    if isinstance(scale, tuple):
        return reserve(maximum(-(-scale[1] // maximum(scale[0], 1)), 1))[1]
    return reserve(apply("cast", apply("ceil", apply("divide", np.float32(1), apply("cast", scale, _FLOAT))), _INT))[1]
