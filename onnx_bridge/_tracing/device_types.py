"""The element types that a TPU lacks, or has only in part."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.extend import Settings
from onnx_bridge._graph.errors import UnsupportedError
from onnx_bridge._graph.inputs import Tensor
from onnx_bridge._graph.nodes import Node
from onnx_bridge._graph.types import is_padded

_LACKED = tuple(map(np.dtype, (jnp.int2, jnp.uint2, np.complex128)))  # its compiler can abort the process on 2 bits
_IN_PART = tuple(map(np.dtype, (jnp.int4, jnp.uint4, np.float64)))


def doubt(node: Node, values: object) -> str | None:
    """What to tell the user if the device's compiler refuses the node's stage. `values` are its inputs and results.

    It raises if the node has a type that the device cannot compute with at all.
    """
    if Settings.current().platform != "tpu":
        return None
    dtypes = [x.dtype for x in jax.tree.leaves(values, is_padded) if isinstance(x, Tensor)]
    advice = "Convert the model to a type that it has, or run it on a CPU or a GPU"
    if lacked := [each for each in _LACKED if each in dtypes]:
        raise UnsupportedError(f"{node.origin} computes with {lacked[0]}, which a TPU lacks. {advice}")
    partial = [each for each in _IN_PART if each in dtypes]
    return f"{node.origin} computes with {partial[0]}, which a TPU has only in part. {advice}" if partial else None
