"""The geometry of a window that slides over spatial axes, which convolution and pooling share."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._core.size import Dim

PerAxis: TypeAlias = int | Sequence[int]
Length = TypeVar("Length", int, Dim)


@dataclasses.dataclass(frozen=True)
class Window:
    """One entry for each spatial axis. A pad is a pair (before, after), and crops where it is negative."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[tuple[int, int], ...]

    @classmethod
    def checked(
        cls, kernel: Sequence[int], strides: PerAxis = 1, dilations: PerAxis = 1, pads: PerAxis = 0
    ) -> "Window":
        """From a user's options. `pads` is one number, or every axis's amount before and then every one's after."""
        rank = len(kernel)
        amounts = per_axis("pads", pads, 2 * rank, least=0)
        return cls(
            per_axis("the kernel's sizes", kernel, rank, least=1),
            per_axis("strides", strides, rank, least=1),
            per_axis("dilations", dilations, rank, least=1),
            tuple(zip(amounts[:rank], amounts[rank:], strict=True)),
        )

    @property
    def spans(self) -> tuple[int, ...]:
        """How many input elements the window reaches across."""
        return tuple((size - 1) * dilation + 1 for size, dilation in zip(self.kernel, self.dilations, strict=True))

    @property
    def opposite_pads(self) -> tuple[tuple[int, int], ...]:
        """What a transposed convolution adds to its spread input, if these pads are cut off its result; and back."""
        each_axis = zip(self.pads, self.spans, strict=True)
        return tuple((span - 1 - before, span - 1 - after) for (before, after), span in each_axis)

    def with_pads(self, pads: Sequence[tuple[int, int]]) -> "Window":
        return dataclasses.replace(self, pads=tuple(pads))

    def rounding_up(self) -> "Window":
        """With room for a last window that hangs over the end, provided that it starts before the end of the input."""
        rooms = zip(self.pads, self.strides, self.spans, strict=True)
        return self.with_pads([(before, min(after + stride - 1, span - 1)) for (before, after), stride, span in rooms])

    def trimmed(self, sizes: Sequence[int]) -> "Window":
        """Without the taps at either end that only ever meet the pads. The window keeps its places."""
        kernel, pads = list(self.kernel), list(self.pads)
        for at, (size, count) in enumerate(zip(sizes, self.output_sizes(sizes), strict=True)):
            if isinstance(size, int):
                (before, after), dilation = pads[at], self.dilations[at]
                late = max(min((self.spans[at] - before - size) // dilation, after // dilation, kernel[at] - 1), 0)
                early = max(min((before - (count - 1) * self.strides[at]) // dilation, kernel[at] - late - 1), 0)
                kernel[at] -= early + late
                pads[at] = (before - early * dilation, after - late * dilation)
        return dataclasses.replace(self, kernel=tuple(kernel), pads=tuple(pads))

    def output_sizes(self, sizes: Sequence[Length]) -> tuple[Length, ...]:
        """The number of places for the window along each axis."""
        axes = zip(sizes, self.pads, self.spans, self.strides, strict=True)
        counts = tuple((size + (sum(pad) - span + stride)) // stride for size, pad, span, stride in axes)
        if any(isinstance(count, int) and count < 0 for count in counts):
            raise ValueError(f"a window that spans {self.spans} does not fit in {tuple(sizes)} with pads {self.pads}")
        return counts

    def transposed_sizes(self, sizes: Sequence[Length]) -> tuple[Length, ...]:
        """The sizes that a transposed convolution gives, in which the pads are cut off the result."""
        axes = zip(sizes, self.pads, self.spans, self.strides, strict=True)
        counts = tuple(size * stride + (span - stride - sum(pad)) for size, pad, span, stride in axes)
        if any(isinstance(count, int) and count < 0 for count in counts):
            raise ValueError(f"the pads {self.pads} leave a result of the sizes {counts}")
        return counts

    def pad(self, x: Array, value: ArrayLike = 0, *, first_axis: int = 1) -> Array:
        if not any(map(any, self.pads)):
            return x
        amounts = [(0, 0, 0)] * x.ndim
        amounts[first_axis : first_axis + len(self.pads)] = [(*pad, 0) for pad in self.pads]
        return lax.pad(x, jnp.asarray(value, x.dtype), amounts)

    def along(self, axes: Iterable[int]) -> "Window":
        """The window of these of its axes, in this order."""
        axes = list(axes)
        return Window(*(tuple(field[axis] for axis in axes) for field in vars(self).values()))

    def among(self, before: int, after: int) -> "Window":
        """With further axes, along which it does not slide."""
        fields = zip(vars(self).values(), (1, 1, 1, (0, 0)), strict=True)
        return Window(*((still,) * before + field + (still,) * after for field, still in fields))

    @property
    def sliding_axes(self) -> list[int]:
        """The axes along which it does more than copy."""
        each_axis = zip(self.kernel, self.strides, self.pads, strict=True)
        return [axis for axis, each in enumerate(each_axis) if each != (1, 1, (0, 0))]

    def taps(self, x: Array, value: ArrayLike = 0, *, first_axis: int = 1) -> Iterator[Array]:
        """For each element of the kernel, in row-major order, what it meets in `x` padded with `value`."""
        axes = slice(first_axis, first_axis + len(self.kernel))
        counts, padded = self.output_sizes(x.shape[axes]), self.pad(x, value, first_axis=first_axis)
        if max(self.kernel) > 1:  # or XLA may compute whatever made `x` again for every tap
            padded = lax.optimization_barrier(padded)
        for place in itertools.product(*map(range, self.kernel)):
            starts, limits, steps = [0] * padded.ndim, list(padded.shape), [1] * padded.ndim
            starts[axes] = [at * dilation for at, dilation in zip(place, self.dilations, strict=True)]
            steps[axes] = self.strides
            reaches = zip(starts[axes], counts, self.strides, strict=True)
            limits[axes] = [start + (count - 1) * stride + 1 for start, count, stride in reaches]
            yield lax.slice(padded, starts, limits, steps)


def per_axis(name: str, value: PerAxis, count: int, *, least: int) -> tuple[int, ...]:
    """An option as `count` whole numbers. A single number stands for all of them."""
    given = np.asarray(value)
    if given.dtype.kind not in "iu" or given.shape not in ((), (count,)):
        raise ValueError(f"{name} must be a whole number or {count} of them, got {value}")
    if (given < least).any():
        raise ValueError(f"{name} must be at least {least}, got {value}")
    return tuple(np.broadcast_to(given, count).tolist())


def spatial_axes(ndim: int, channels_last: bool) -> range:
    if ndim < 3:
        raise ValueError(f"x must have a batch, a channel and at least one spatial axis, got {ndim} dimensions")
    return range(1, ndim - 1) if channels_last else range(2, ndim)
