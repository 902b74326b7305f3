"""Constants on the device, in the forms that lowerings ask for, each made once."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx_bridge._types import FLOAT6, Float6Array, HostArray

EMBEDDED_ELEMENTS = 32  # smaller constants go into the executable, where XLA can fold them


class Weights:
    """Turns host values into operands. This base class embeds them in the trace, as `to_jax` must."""

    def to_device(self, value: HostArray) -> Any:
        if value.dtype in FLOAT6:
            return Float6Array(jnp.asarray(value.view(np.uint8)), value.dtype)
        return jnp.asarray(narrowed(value))

    def prepare(self, function: Callable[..., Any], weights: Sequence[Any], options: Mapping[str, Any]) -> Any:
        if not all(weight is None or isinstance(weight, np.ndarray) for weight in weights):
            weights = [self.to_device(weight) if isinstance(weight, np.ndarray) else weight for weight in weights]
            return function(*weights, **options)
        return self._prepare_constants(function, weights, options)

    def _prepare_constants(
        self, function: Callable[..., Any], weights: Sequence[Any], options: Mapping[str, Any]
    ) -> Any:
        results = function(*weights, **options)
        return jax.tree.map(
            lambda leaf: Weights.to_device(self, leaf) if isinstance(leaf, np.ndarray) else leaf, results
        )


class ResidentWeights(Weights):
    """Keeps a session's constants on the device. Its executables take them as arguments, and so share them."""

    def __init__(self, constants: Mapping[str, HostArray], place: Callable[[HostArray, str, bool], jax.Array]) -> None:
        """`place(value, name, as_stored)` puts a constant, or a form derived from it, on the device."""
        self._constants = constants
        self._names = {id(value): name for name, value in constants.items()}
        self._place = place
        self._forms: dict[Any, Any] = {}
        self._resident: set[int] = set()
        self._lock = threading.RLock()

    def holds(self, array: Any) -> bool:
        return id(array) in self._resident

    def to_device(self, value: HostArray) -> Any:
        if value.size <= EMBEDDED_ELEMENTS or value.dtype in FLOAT6:
            return super().to_device(value)
        return self._prepare_constants(_unchanged, [value], {})

    def _prepare_constants(
        self, function: Callable[..., Any], weights: Sequence[Any], options: Mapping[str, Any]
    ) -> Any:
        names = [None if weight is None else self._names.get(id(weight), "") for weight in weights]
        if "" in names:  # computed on the host during this trace, so it belongs to this executable alone
            return super()._prepare_constants(function, weights, options)
        key = (function, *names, *sorted(options.items()))
        with self._lock:
            if key not in self._forms:
                with jax.ensure_compile_time_eval():
                    leaves, structure = jax.tree.flatten(function(*weights, **options))
                    self._forms[key] = structure.unflatten(self._keep(leaves, names[0] or "", function is _unchanged))
        return jax.tree.map(lambda leaf: jnp.asarray(leaf) if isinstance(leaf, np.ndarray) else leaf, self._forms[key])

    def _keep(self, leaves: Iterable[Any], name: str, as_stored: bool) -> Iterable[Any]:
        for leaf in leaves:
            if isinstance(leaf, (np.ndarray, jax.Array)):
                leaf = np.asarray(leaf)
                if leaf.size > EMBEDDED_ELEMENTS:
                    leaf = self._place(leaf, name, as_stored)
                    self._resident.add(id(leaf))
            yield leaf


def _unchanged(value: HostArray) -> HostArray:
    return value


def narrowed(value: HostArray) -> HostArray:
    """`value` in the type that the current 64-bit mode allows. Integers that would wrap are refused."""
    dtype = jax.dtypes.canonicalize_dtype(value.dtype)
    if dtype == value.dtype:
        return value
    result = value.astype(dtype)
    if value.dtype.kind in "iu" and (wrapped := result != value).any():
        raise ValueError(f"the integer {value[wrapped].flat[0]} needs 64 bits; turn on JAX's jax_enable_x64 option")
    return result
