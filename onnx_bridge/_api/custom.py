"""Operators that users supply."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxops import extend
from onnx_bridge._graph.errors import InputError
from onnx_bridge._graph.inputs import Value
from onnx_bridge._graph.registry import Operator, qualified
from onnx_bridge._graph.types import HostArray


class CustomOps:
    """A set of operators for the sessions that are given it as `custom_ops=`. Fill it with `register_op(scope=...)`."""

    def __init__(self) -> None:
        self._operators: dict[str, Operator] = {}


_EVERYWHERE = CustomOps()


def register_op(
    name: str,
    function: Callable[..., object] | None = None,
    *,
    domain: str = "",
    host: bool = False,
    elementwise: bool = False,
    host_inputs: Sequence[str] = (),
    text_outputs: Sequence[int] = (),
    scope: CustomOps | None = None,
) -> Any:
    """Run nodes of type `name` in `domain` with `function`, in models loaded from now on. It works as a decorator too.

    The function takes the node's inputs as arguments and its attributes as keywords, and returns an array or a
    tuple of arrays. It takes the place of a built-in operator of the same name.

    Args:
        host: it is a NumPy function, to run on the host between stages. Otherwise it is traced as JAX.
        elementwise: its inputs broadcast and each result element depends on one position, so it may see padding.
        host_inputs: the parameters of a JAX function that decide shapes. They arrive as NumPy arrays.
        text_outputs: the positions of a host function's outputs that hold strings.
        scope: a `CustomOps` to register it in, instead of for the whole process.
    """
    if function is None:
        named = functools.partial(register_op, name, domain=domain, scope=scope, host=host, elementwise=elementwise)
        return functools.partial(named, host_inputs=host_inputs, text_outputs=text_outputs)
    if not callable(function):
        raise InputError(f"register_op needs a function for '{name}', got {type(function).__name__}")

    kind = qualified(domain, name)
    (scope or _EVERYWHERE)._operators[kind] = Operator(
        f"custom::{kind}",  # so that no pass takes it for the built-in operator
        _Adapter(function, host),
        host_inputs=tuple(host_inputs),
        padding=extend.elementwise if elementwise else None,
        on_host=host,
        text_outputs=tuple(text_outputs),
    )
    return function


class _Adapter:
    """A user's function as an adapter. It has that function's signature, and can be pickled if that can."""

    def __init__(self, function: Callable[..., object], host: bool) -> None:
        self._function, self._host = function, host
        if not isinstance(function, np.ufunc):
            self.__wrapped__ = function

    def __call__(self, *inputs: Value, **attributes: object) -> Value:
        if self._host:  # copies, so that a function that works in place cannot change a weight or a caller's array
            inputs = jax.tree.map(np.array, inputs)
        return jax.tree.map(_host_result if self._host else jnp.asarray, self._function(*inputs, **attributes))


def _host_result(value: ArrayLike) -> HostArray:
    array = np.asarray(value)
    return array.astype(object) if array.dtype.kind == "U" else array


def custom_operators(scope: CustomOps | None) -> dict[str, Operator]:
    return _EVERYWHERE._operators | (scope._operators if scope else {})
