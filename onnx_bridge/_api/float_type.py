"""Running an imported model in another float type.

Weights and inputs are converted. From there the type spreads: a node that gets one value of it gets all its floats
in it. So what the model computes from integers alone, such as positions, stays exact until it meets an activation.
"""

from collections.abc import Collection, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from jax import Array
from jax.typing import DTypeLike

from jaxops.extend import padded, raw
from onnx_bridge._api.trainable import trainable_weights
from onnx_bridge._graph.errors import InputError
from onnx_bridge._graph.inputs import Value
from onnx_bridge._graph.nodes import Graph, Model, Node
from onnx_bridge._graph.traits import Trait
from onnx_bridge._graph.types import HostArray, numpy_dtype
from onnx_bridge._tracing.evaluator import device_value

FLOATS = tuple(map(np.dtype, (jnp.bfloat16, np.float16, np.float32, np.float64)))


def checked_float_type(dtype: DTypeLike) -> np.dtype:
    try:
        found = np.dtype(dtype)
    except TypeError:
        found = None
    if found is None or found not in FLOATS:
        raise InputError(f"dtype must be bfloat16, float16, float32 or float64, got {dtype!r}")
    if jax.dtypes.canonicalize_dtype(found) != found:
        raise InputError("dtype=float64 needs JAX's jax_enable_x64 option")
    return found


def convert_model(model: Model, dtype: np.dtype) -> set[str]:
    """Convert the weights among the constants, and the casts. Returns the values that must keep their type."""
    exact = _frequencies(model.graph)
    for name in trainable_weights(model, [name for name in model.constants if name not in exact]):
        model.constants[name] = converted_array(model.constants[name], dtype)
    _redirect_casts(model.graph, dtype)
    return exact


def _frequencies(graph: Graph) -> set[str]:
    """The values that only go into sines and cosines. These keep their type, since an angle needs all its digits."""
    nodes = graph.all_nodes()
    sources = {name: node for node in nodes if node.kind not in ("Sin", "Cos") for name in node.outputs}
    pending, others = [name for each in graph.walk() for name in each.outputs], set()
    while pending:
        if (name := pending.pop()) not in others:
            others.add(name)
            if (node := sources.get(name)) and not node.has(Trait.MEASURES):
                pending += node.reads
    return {name for node in nodes for name in node.reads} - others


def _redirect_casts(graph: Graph, dtype: np.dtype) -> None:
    """Make casts to floats cast to `dtype`, except those to a wider type, which are there for accuracy."""
    for node in graph.all_nodes():
        if (
            node.kind == "Cast"
            and (to := numpy_dtype(node.attributes["to"])) in FLOATS
            and to.itemsize <= dtype.itemsize
        ):
            node.attributes = {**node.attributes, "to": onnx.helper.np_dtype_to_tensor_dtype(dtype)}


_Plain = TypeVar("_Plain", Array, HostArray)


def _is_other_float(value: object, dtype: np.dtype) -> bool:
    own = getattr(value, "dtype", None)
    return own is not None and own != dtype and own in FLOATS


def converted_array(x: _Plain, dtype: np.dtype) -> _Plain:
    """`x` as `dtype`, if it is a float. What is finite stays finite: a mask's least float32 must not become -inf."""
    if not _is_other_float(x, dtype):
        return x
    xp = np if isinstance(x, np.ndarray) else jnp
    limits = jnp.finfo(dtype)
    if (largest := float(limits.max)) < float(jnp.finfo(x.dtype).max):
        x = xp.where(xp.isinf(x), x, xp.clip(x, -largest, largest))
    if isinstance(x, np.ndarray) and x.size == 1 and 0 < abs(x.item()) < float(limits.smallest_subnormal):
        x = np.sign(x) * float(limits.smallest_subnormal)  # an epsilon must not become zero
    return xp.asarray(x).astype(dtype)


def converted(value: Value, dtype: np.dtype) -> Value:
    """The same for any value in a trace."""
    if isinstance(value, list):
        return [converted(each, dtype) for each in value]
    if not _is_other_float(value, dtype):
        return value
    if isinstance(value, np.ndarray):
        return converted_array(value, dtype)
    value = device_value(value)
    return padded(converted_array(raw(value), dtype), value.shape)


def matched(node: Node, inputs: Sequence[Value], *, dtype: np.dtype) -> tuple[Value, ...]:
    """A node's inputs, with all floats in `dtype` if one is. Shapes, scales and statistics keep their own type."""
    kept: Collection[str] = () if node.kind == "Clip" else (*node.op.host_inputs, *node.op.frozen_inputs)
    free = [not node.subgraphs and node.op.input_name(at) not in kept for at in range(len(inputs))]
    tensors = [
        each for x, is_free in zip(inputs, free, strict=True) if is_free for each in (x if isinstance(x, list) else [x])
    ]
    if not any(getattr(x, "dtype", None) is not None and x.dtype == dtype for x in tensors):
        return tuple(inputs)
    return tuple(converted(x, dtype) if is_free else x for x, is_free in zip(inputs, free, strict=True))
