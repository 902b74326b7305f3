"""Turning constants into operands, in the forms that lowerings ask for."""

from collections.abc import Callable, Mapping, Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.extend import Constant
from onnx_bridge._graph.types import FLOAT6, Float6Array, HostArray


class Weights:
    """Turns host values into operands. This base class embeds them in the trace, as `to_jax` must."""

    def to_device(self, value: HostArray) -> jax.Array | Float6Array:
        if value.dtype in FLOAT6:
            return Float6Array(jnp.asarray(value.view(np.uint8)), value.dtype)
        if (value := narrowed(value)).size <= Constant.FEW:
            return jnp.asarray(value)
        return Constant(value.shape, value.dtype, self._reader(value))()

    def _reader(self, value: HostArray) -> Callable[[], HostArray]:
        return lambda: value

    def prepare(
        self, function: Callable[..., object], weights: Sequence[object], options: Mapping[str, object]
    ) -> object:
        if not all(weight is None or isinstance(weight, np.ndarray) for weight in weights):
            weights = [self.to_device(weight) if isinstance(weight, np.ndarray) else weight for weight in weights]
            return function(*weights, **options)
        return self._prepare_constants(function, cast(Sequence[HostArray | None], weights), options)

    def _prepare_constants(
        self, function: Callable[..., object], weights: Sequence[HostArray | None], options: Mapping[str, object]
    ) -> object:
        return function(*weights, **options)


def narrowed(value: HostArray) -> HostArray:
    """`value` in the type that the current 64-bit mode allows. Integers that would wrap are refused."""
    dtype = jax.dtypes.canonicalize_dtype(value.dtype)
    if dtype == value.dtype:
        return value
    result = value.astype(dtype)
    if value.dtype.kind in "iu" and (wrapped := result != value).any():
        raise ValueError(f"the integer {value[wrapped].flat[0]} needs 64 bits; turn on JAX's jax_enable_x64 option")
    return result
