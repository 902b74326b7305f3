"""Arithmetic and comparisons between tensors."""

import jax.numpy as jnp
from jax import lax

from onnx_bridge._registry import op
from onnx_bridge._runtime import layouts
from onnx_bridge._shapes import families

for _kind, _function in {
    "Add": lambda a, b: a + b,
    "Sub": lambda a, b: a - b,
    "Mul": lambda a, b: a * b,
    "Div": lambda a, b: a / b if jnp.issubdtype(a.dtype, jnp.floating) else lax.div(*jnp.broadcast_arrays(a, b)),
    "Less": lambda a, b: a < b,
    "Greater": lambda a, b: a > b,
    "Equal": lambda a, b: a == b,
    "Neg": lambda x: -x,
    "Exp": lambda x: jnp.exp(x),
    "Relu": lambda x: jnp.maximum(x, 0),
}.items():
    op(_kind, padding=families.elementwise, layout=layouts.elementwise)(_function)
