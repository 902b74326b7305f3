"""Weights that are known while a program is traced, and so can be packed ahead of time."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core.operation import Operation, Shaped

FEW = 32  # elements; a smaller constant goes into the executable, where XLA can fold it


@dataclasses.dataclass(frozen=True, eq=False)
class Constant(Operation):
    """An array on the host. A jaxpr does not keep it alive, so its owner may move or drop it once it is packed.

    Attributes:
        is_argument: whether a later call of the same program may bring other values.
    """

    has_kernel = False
    FEW = FEW

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], np.ndarray] = dataclasses.field(repr=False)
    is_argument: bool = dataclasses.field(default=False, repr=False)

    def result(self) -> Shaped:
        return self

    def define(self) -> Array:
        return jnp.asarray(self.read())
