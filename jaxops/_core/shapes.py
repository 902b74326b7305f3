"""The result shapes of the operators that only rearrange. They take Sizes too, and serve host and device alike."""

import itertools
import math
from collections.abc import Iterable, Sequence

from jaxops._core.axes import normalize_axes
from jaxops._core.padding import holds
from jaxops._core.size import Dim, Size, equal, hint, is_one, maximum, minimum, resolved, select
from jaxops._core.windows import Length


class Shape(tuple[Dim, ...]):
    """The true sizes of an array, on the host or the device, and what rearranging it makes of them."""

    __slots__ = ()

    def traced_with(self) -> list[int]:
        """The sizes in the call being traced, without a guard: for choices that are right either way."""
        return list(map(hint, self))

    def agrees(self, other: Sequence[Dim]) -> bool:
        """Whether two shapes are equal. Unlike `equal` it assumes nothing, and sizes that differ leave no guard."""
        pairs = list(zip(map(resolved, self), map(resolved, other), strict=False))
        is_alike = len(self) == len(other) and all(a is b or hint(a) == hint(b) is not None for a, b in pairs)
        return is_alike and all(equal(a, b) for a, b in pairs)

    def broadcasts_against(self, last_sizes: Sequence[Dim]) -> bool:
        """Whether each of the last axes has size 1, or its size in `last_sizes`."""
        pairs = zip(self[::-1], last_sizes[::-1], strict=False)
        return all(is_one(size) or equal(size, target) or equal(size, 1) for size, target in pairs)

    def without_leading_ones(self) -> list[Dim]:
        """The sizes from the first one that is not 1 in every call. It leaves no guard."""
        return list(itertools.dropwhile(is_one, self))

    def axes(self, axes: Iterable[int]) -> tuple[int, ...]:
        """`axes` counted from the front. Each may be named once."""
        return normalize_axes(axes, len(self))

    def permutation(self, perm: Sequence[int] | None) -> tuple[int, ...]:
        """The order of the axes in a transposition, which by default reverses them."""
        if perm is not None and len(perm) != len(self):
            raise ValueError(f"perm {list(perm)} does not fit {len(self)} dimensions")
        return tuple(reversed(range(len(self)))) if perm is None else self.axes(perm)

    def unsqueezed(self, axes: Sequence[int]) -> list[Dim]:
        sizes = list(self)
        for axis in sorted(normalize_axes(axes, len(self) + len(axes))):
            sizes.insert(axis, 1)
        return sizes

    def reshaped(self, wanted: Sequence[Dim], allowzero: int) -> list[Dim]:
        """`wanted` with its -1 worked out. Unless `allowzero`, a 0 copies the same axis of this shape."""
        sizes, free = [], []
        for axis, size in enumerate(map(resolved, wanted)):
            if isinstance(size, Size) and (
                size.traced or (axis < len(self) and size is resolved(self[axis])) or size > 0
            ):
                pass
            elif size == 0 and not allowzero:
                if axis >= len(self):
                    raise ValueError(f"the shape {list(wanted)} copies axis {axis}, which the input lacks")
                size = self[axis]
            elif size == -1:
                free.append(axis)
            elif isinstance(size, (int, Size)) and size < 0:
                raise ValueError(f"the shape {list(wanted)} has a negative size")
            sizes.append(size)
        if len(free) > 1:
            raise ValueError(f"the shape {list(wanted)} has more than one -1")
        if free:
            have, others = list(map(resolved, self)), []
            for size in sizes[: free[0]] + sizes[free[0] + 1 :]:  # cancel, so that a static result stays static
                twin = next((at for at, each in enumerate(have) if isinstance(size, Size) and _same(each, size)), None)
                others.append(size) if twin is None else have.pop(twin)
            rest = math.prod(others)
            if not isinstance(rest, Size) and rest == 0:
                raise ValueError(f"cannot infer the -1 in {list(wanted)} beside a size of 0")
            sizes[free[0]] = math.prod(have) // rest
        return sizes

    def split(self, axis: int, sizes: Sequence[Dim] | None, count: int) -> list[Dim]:
        """The lengths of the pieces of `axis`: `sizes` once they are checked, or else `count` even ones."""
        total = self[axis]
        if not sizes and count:
            each = (total + (count - 1)) // count
            return [maximum(minimum(each, total - each * at), 0) for at in range(count)]
        sizes = sizes or []
        if not equal(sum(sizes), total) or not all(holds(size >= 0) for size in sizes):
            raise ValueError(f"the pieces {list(sizes)} do not add up to {total}")
        return list(sizes)

    def slice_ranges(
        self, begin: Sequence[int], end: Sequence[int], strides: Sequence[int] | None, axes: Sequence[int] | None
    ) -> dict[int, range]:
        """The positions that a slice picks on each axis that it names, which must be static."""
        each_axis = slice_bounds(len(self), begin, end, strides, axes)
        return {axis: clamped_range(int(self[axis]), *bounds) for axis, bounds in each_axis.items()}

    def tuple_depth(self, indices_shape: Sequence[Dim], batch_dims: int = 0) -> int:
        """How many leading axes are used up by the batch and by the tuples in the indices' last axis."""
        if not 0 <= batch_dims < min(len(indices_shape), len(self)):
            raise ValueError(
                f"data and indices must have more than batch_dims = {batch_dims} dimensions, which cannot be negative, "
                f"got shapes {self} and {tuple(indices_shape)}"
            )
        if (length := int(resolved(indices_shape[-1]))) > len(self) - batch_dims:
            raise ValueError(
                f"an index tuple can have at most {len(self) - batch_dims} elements for data of shape {self}, "
                f"got {length}"
            )
        return batch_dims + length


def _same(a: Dim, b: Size) -> bool:
    return isinstance(a, Size) and (a is b or (a.hint == b.hint and equal(a, b)))


def reduced(shape: Sequence[Dim], axes: Sequence[int], keepdims: bool) -> list[Dim]:
    return [1 if axis in axes else size for axis, size in enumerate(shape) if keepdims or axis not in axes]


def range_length(start: Dim, stop: Dim, step: Dim) -> Dim:
    """`len(range(start, stop, step))`, for a step that is not zero."""
    if not isinstance(step, Size) and step == 1:
        return maximum(stop - start, 0)
    return maximum(-((start - stop) // select(step == 0, 1, step)), 0)


def slice_extent(size: Dim, begin: Dim, end: Dim, step: Dim) -> tuple[Dim, Dim]:
    """The first position and the length of a slice, with ONNX's clamping. It leaves no guard."""
    forward = step > 0

    def clamped(bound: Dim, least: Dim) -> Dim:
        if isinstance(bound, int) and forward is True and (bound == 0 or bound >= 2**31 - 1):
            return size if bound else 0
        return minimum(maximum(select(bound < 0, bound + size, bound), least), select(forward, size, size - 1))

    first = clamped(begin, 0)
    last = clamped(end, select(forward, 0, -1))
    if isinstance(first, int) and first == 0 and last is size and isinstance(step, int) and step == 1:
        return 0, size
    return first, range_length(first, last, step)


def clamped_range(size: int, begin: int, end: int, stride: int) -> range:
    """The positions that a slice picks on an axis of `size`, with ONNX's clamping.

    It differs from Python's in one case: going backwards, a start before the axis becomes its first element.
    """
    if stride == 0:
        raise ValueError("a slice's step cannot be zero")
    if stride < 0:
        begin = max(begin, -size)
    return range(size)[begin:end:stride]


def slice_bounds(
    ndim: int,
    begin: Sequence[Length],
    end: Sequence[Length],
    strides: Sequence[Length] | None,
    axes: Sequence[int] | None,
) -> dict[int, tuple[Length, Length, Length]]:
    """Begin, end and stride for each sliced axis, with the defaults filled in."""
    strides = [1] * len(begin) if strides is None else strides
    axes = range(len(begin)) if axes is None else axes
    if not len(begin) == len(end) == len(strides) == len(axes):
        raise ValueError(
            "begin, end, strides and axes must be equally long, "
            f"got {len(begin)}, {len(end)}, {len(strides)} and {len(axes)}"
        )
    return dict(zip(normalize_axes(axes, ndim), zip(begin, end, strides, strict=True), strict=True))
