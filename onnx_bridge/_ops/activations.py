"""Activation functions. Each lets NaN through, unless its definition replaces it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.extend import activation, check_choice, elementwise, equal, same_shape, widened
from onnx_bridge._graph.inputs import Frozen, Tensor
from onnx_bridge._graph.nodes import Builder
from onnx_bridge._graph.registry import op, rewrite
from onnx_bridge._graph.traits import Trait
from onnx_bridge._graph.types import is_float
from onnx_bridge._ops._elementwise import ELEMENTWISE, on_floats, same_type


@op("Relu", **ELEMENTWISE)
def relu(x: Array) -> Array:
    return jax.nn.relu(x)


@op("LeakyRelu", **ELEMENTWISE)
@on_floats
def leaky_relu(x: Array, *, alpha: float = float(np.float32(0.01))) -> Array:
    return activation(x, "leaky", alpha)


@op("PRelu", since=7, **ELEMENTWISE)
def prelu(x: Array, slope: Array) -> Array:
    same_type(x, slope)
    return activation(x, "leaky", operand=slope)


@op("ThresholdedRelu", **ELEMENTWISE)
@on_floats
def thresholded_relu(x: Array, *, alpha: float = 1.0) -> Array:
    return jnp.where(x > alpha, x, 0)


@op("Shrink", since=9, **ELEMENTWISE)
def shrink(x: Array, *, bias: float = 0.0, lambd: float = 0.5) -> Array:
    wide = widened(x) if is_float(x.dtype) else x.astype(float)
    return jnp.where(wide < -lambd, wide + bias, jnp.where(wide > lambd, wide - bias, 0)).astype(x.dtype)


@op("Elu", **ELEMENTWISE)
@on_floats
def elu(x: Array, *, alpha: float = 1.0) -> Array:
    return activation(x, "elu", alpha)


@op("Celu", since=12, **ELEMENTWISE)
@on_floats
def celu(x: Array, *, alpha: float = 1.0) -> Array:
    return jnp.where(x > 0, x, alpha * jnp.expm1(jnp.where(x > 0, 0, x) / alpha))


@op("Selu", since=6, **ELEMENTWISE)
@on_floats
def selu(x: Array, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Array:
    return gamma * activation(x, "elu", alpha)


@op("Sigmoid", **ELEMENTWISE)
@on_floats
def sigmoid(x: Array) -> Array:
    return lax.logistic(x)


@op("HardSigmoid", **ELEMENTWISE)
@on_floats
def hard_sigmoid(x: Array, *, alpha: float = float(np.float32(0.2)), beta: float = 0.5) -> Array:
    return jnp.clip(alpha * x + beta, 0, 1)


@op("jaxops::Gate", **ELEMENTWISE)
@on_floats
def gate(x: Array, *, slope: float, shift: float, top: float) -> Array:
    return activation(x, "gate", slope, shift, 0, top)


@op("HardSwish", since=14, **ELEMENTWISE)
@on_floats
def hard_swish(x: Array) -> Array:
    return activation(x, "gate", 1 / 6, 0.5, 0, 1)


@op("Softplus", **ELEMENTWISE)
@on_floats
def softplus(x: Array) -> Array:
    return jax.nn.softplus(x)


@op("Softsign", **ELEMENTWISE)
@on_floats
def softsign(x: Array) -> Array:
    return x / (1 + jnp.abs(x))


@op("Mish", since=18, **ELEMENTWISE)
@on_floats
def mish(x: Array) -> Array:
    return activation(x, "mish")


@op("Swish", since=24, **ELEMENTWISE)
@on_floats
def swish(x: Array, *, alpha: float = 1.0) -> Array:
    return activation(x, "swish", alpha)


@op("Gelu", since=20, **ELEMENTWISE)
@on_floats
def gelu(x: Array, *, approximate: str = "none") -> Array:
    check_choice("approximate", approximate, ("none", "tanh"))
    return activation(x, "gelu" if approximate == "none" else "gelu_tanh")


def _gated(function: Callable[..., Array], gate: Tensor, value: Tensor, **attributes: object) -> Tensor:
    if gate.ndim != value.ndim or not all(map(equal, gate.shape, value.shape)):
        raise ValueError(f"its inputs must have the same shape, got {list(gate.shape)} and {list(value.shape)}")
    same_type(gate, value)
    return elementwise(lambda x, y: (function(widened(x), **attributes) * widened(y)).astype(x.dtype), gate, value)


@op("SwiGLU", since=28)
def swiglu(gate: Tensor, value: Tensor, *, alpha: float = 1.0) -> Tensor:
    return _gated(swish, gate, value, alpha=alpha)


@op("GeGLU", since=29)
def geglu(gate: Tensor, value: Tensor, *, approximate: str = "none") -> Tensor:
    return _gated(gelu, gate, value, approximate=approximate)


@op("Clip", since=11, padding=same_shape, traits=Trait.ELEMENTWISE)
def clip(x: Array, low: Frozen[Array] | None = None, high: Frozen[Array] | None = None) -> Array:
    same_type(x, low, high)
    for bound in (low, high):
        if bound is not None and bound.size != 1:
            raise ValueError(f"min and max must be scalars, got shape {list(bound.shape)}")
    limits = jnp.finfo(x.dtype) if is_float(x.dtype) else jnp.iinfo(x.dtype)
    low = jnp.asarray(np.array(limits.min, x.dtype)) if low is None else low.reshape(())
    high = jnp.asarray(np.array(limits.max, x.dtype)) if high is None else high.reshape(())
    return jnp.minimum(jnp.maximum(x, low), high)


@rewrite("Clip")
def clip_by_attributes(b: Builder, x: str, *, min: float | None = None, max: float | None = None) -> str:
    bounds = ("" if each is None else b.constant_like(each, x) for each in (min, max))
    return b.add("Clip", x, *bounds)
