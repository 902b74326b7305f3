"""What the elementwise operators share: their declaration, and checks on their inputs' types."""

import functools
from collections.abc import Callable
from typing import TypedDict

import jax
import jax.numpy as jnp
from jax import Array

from jaxops.extend import elementwise, widened
from onnx_bridge._graph.inputs import Weight
from onnx_bridge._graph.registry import Rule
from onnx_bridge._graph.traits import Trait
from onnx_bridge._graph.types import is_float


class _Elementwise(TypedDict):
    padding: Rule
    traits: Trait


ELEMENTWISE: _Elementwise = {"padding": elementwise, "traits": Trait.ELEMENTWISE}


def same_type(*inputs: Weight | None) -> None:
    """Refuse inputs that JAX would promote to one type, since ONNX never does."""
    dtypes = dict.fromkeys(jax.dtypes.canonicalize_dtype(x.dtype) for x in inputs if x is not None)
    if len(dtypes) > 1:
        raise ValueError(f"its inputs must have the same type, got {' and '.join(map(str, dtypes))}")


def require_float(x: Weight) -> None:
    if not is_float(x.dtype):
        raise ValueError(f"it takes floating-point numbers, got {x.dtype}")


def require_bool(x: Weight) -> None:
    if x.dtype != bool:
        raise ValueError(f"it takes booleans, got {x.dtype}")


def require_integer(x: Weight) -> None:
    if not jnp.issubdtype(x.dtype, jnp.integer):
        raise ValueError(f"it takes integers, got {x.dtype}")


def on_floats(function: Callable[..., Array]) -> Callable[..., Array]:
    """For an adapter whose inputs share one float type. Half precision is calculated in float32 and rounded once."""

    @functools.wraps(function)
    def adapter(*inputs: Array, **attributes: object) -> Array:
        same_type(*inputs)
        require_float(inputs[0])
        return function(*map(widened, inputs), **attributes).astype(inputs[0].dtype)

    return adapter
