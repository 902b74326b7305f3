"""Softmax and its relatives. Before opset 13, each worked on all the axes from `axis` on, as one."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

import jaxops
from jaxops.extend import normalize_axis
from onnx_bridge._graph.inputs import Tensor
from onnx_bridge._graph.registry import op
from onnx_bridge._ops._elementwise import ELEMENTWISE, require_float


def _declare(kind: str, function: Callable[..., Tensor], *, differentiable: bool = True) -> None:
    @op(kind, differentiable=differentiable)
    def flattening(x: Tensor, *, axis: int = 1) -> Tensor:
        require_float(x)
        return function(x, range(normalize_axis(axis, x.ndim), x.ndim))

    @op(kind, since=13, differentiable=differentiable)
    def along_axis(x: Tensor, *, axis: int = -1) -> Tensor:
        require_float(x)
        return function(x, [normalize_axis(axis, x.ndim)])


_declare("Softmax", jaxops.softmax)
_declare("LogSoftmax", jaxops.log_softmax)
_declare("Hardmax", jaxops.hardmax, differentiable=False)


@op("jaxops::UnderflowLog", **ELEMENTWISE)
def underflow_log(x: Array) -> Array:
    """The logarithm `x`, or minus infinity where the number that it stands for would round to zero."""
    return jnp.where(x < math.log(jnp.finfo(x.dtype).smallest_subnormal) - math.log(2), -jnp.inf, x)
