"""ONNX's own conventions for shapes. They take Sizes too, and serve host and device alike."""

import math
from collections.abc import Sequence
from typing import TypeVar, overload

from jaxops.extend import Dim, NeedsExact, Shape, Size, equal, normalize_axis
from onnx_bridge._graph.types import AnyArray, HostArray

Shaped = TypeVar("Shaped", bound=AnyArray)


@overload
def listed(value: HostArray) -> list[int]: ...
@overload
def listed(value: HostArray | None) -> list[int] | None: ...
def listed(value: HostArray | None) -> list[int] | None:
    """A host input as a flat list, or None if it was omitted. An input declared as `Sizes` may hold Sizes too."""
    return None if value is None else value.ravel().tolist()


def flattened(shape: Sequence[Dim], axis: int) -> list[Dim]:
    axis = axis if axis == len(shape) else normalize_axis(axis, len(shape))
    return [math.prod(shape[:axis]), math.prod(shape[axis:])]


def joined_operands(arrays: Sequence[Shaped], axis: int) -> Sequence[Shaped]:
    """Concat's operands, less the empty ones that do not fit the rest, such as a cache that starts as [0, 0]."""
    shapes = [Shape(x.shape).traced_with() for x in arrays]
    full = next((shape for shape in shapes if 0 not in shape), None)
    if full is None:
        return arrays
    axis = normalize_axis(axis, len(full))

    def is_left_out(x: Shaped, shape: list[int]) -> bool:
        if len(shape) != len(full):
            return 0 in shape and equal(math.prod(x.shape), 0)
        fits = all(a == b or at == axis for at, (a, b) in enumerate(zip(shape, full, strict=True)))
        return not fits and shape[axis] == 0 and equal(x.shape[axis], 0)

    return [x for x, shape in zip(arrays, shapes, strict=True) if not is_left_out(x, shape)]


def sequence_sizes(total: Dim, split: HostArray | None) -> Sequence[Dim]:
    """The lengths of SplitToSequence's pieces. `split` lists them, or is the length of each."""
    if split is not None and split.ndim:
        return Shape([total]).split(0, split.tolist(), split.size)
    each, total = 1 if split is None else split.item(), int(total)
    if each <= 0:
        raise ValueError(f"split must be positive, got {each}")
    return [min(each, total - start) for start in range(0, total, each)]


def squeezed(shape: Sequence[Dim], axes: Sequence[int] | None) -> list[Dim]:
    if not axes:
        return [size for size in shape if not equal(size, 1)]
    axes = [normalize_axis(axis, len(shape)) for axis in axes]  # one may be named twice
    for axis in axes:
        if not equal(shape[axis], 1):
            raise ValueError(f"cannot squeeze axis {axis}, which has {shape[axis]} elements")
    return [size for axis, size in enumerate(shape) if axis not in axes]


def exactly(size: Dim) -> int:
    """A size that cannot stay open, such as the width of a head. If it is a `Size`, the stage is traced again."""
    if isinstance(size, Size):
        raise NeedsExact(size)
    return size
