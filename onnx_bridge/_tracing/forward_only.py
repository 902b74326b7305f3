"""An identity that refuses reverse-mode differentiation, with a message that names a node."""

import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from onnx_bridge._graph.errors import UnsupportedError

_marker = Primitive("forward_only")


def forward_only(x: Array, reason: str) -> Array:
    """`x`. Put it after something that cannot be transposed: the backward pass then meets this first."""
    return _marker.bind(x, reason=reason) if jnp.issubdtype(x.dtype, jnp.inexact) else x


def _refuse(cotangent: Array | ad.Zero, *_: object, reason: str) -> list[None]:
    if type(cotangent) is ad.Zero:
        return [None]
    raise UnsupportedError(
        f"{reason}, so reverse-mode differentiation cannot go through it. "
        "Give to_jax its trip count in static_inputs=, or a bound in capacities="
    )


_marker.def_impl(lambda x, *, reason: x)
_marker.def_abstract_eval(lambda x, *, reason: x)
ad.deflinear2(_marker, _refuse)
batching.defvectorized(_marker)
mlir.register_lowering(_marker, lambda _, x, *, reason: [x])
