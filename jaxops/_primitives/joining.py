"""Joining arrays that have padding along the axis of the join."""

import dataclasses

from jax import Array

from jaxops._core.operation import Operation, Shaped, typed
from jaxops._core.padding import replace
from jaxops._core.reshape import closed_up


@dataclasses.dataclass(frozen=True)
class CloseUp(Operation):
    """The first `sizes[i]` slices of each array, joined. The result has room for all, and the rest is garbage."""

    axis: int

    def result(self, sizes: Shaped, *arrays: Shaped) -> Shaped:
        capacity = sum(each.shape[self.axis] for each in arrays)
        return typed(replace(arrays[0].shape, self.axis, capacity), arrays[0].dtype)

    def define(self, sizes: Array, *arrays: Array) -> Array:
        return closed_up(arrays, sizes, axis=self.axis)
