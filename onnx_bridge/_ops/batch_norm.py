"""BatchNormalization, for inference and for training."""

from typing import cast

from jax import Array

import jaxops
from onnx_bridge._graph.inputs import Frozen, Tensor
from onnx_bridge._graph.nodes import Node
from onnx_bridge._graph.registry import op
from onnx_bridge._tracing import trace
from onnx_bridge._tracing.resolve import exactly

EPSILON = 1e-5


def _is_training(node: Node) -> bool:
    """Before opset 14, a node that names the statistics among its outputs is in training."""
    flagged = node.attributes.get("training_mode", 0) or not node.attributes.get("is_test", 1)
    return bool(flagged) or (node.origin.opset < 14 and any(node.outputs[1:]))


def is_per_channel_map(node: Node) -> bool:
    """Whether the node only scales and shifts each channel by its inputs."""
    return bool(node.attributes.get("spatial", 1)) and not _is_training(node)


@op("BatchNormalization")
def batch_norm(
    x: Tensor,
    scale: Array,
    bias: Array,
    mean: Frozen[Array],
    variance: Frozen[Array],
    *,
    epsilon: float = EPSILON,
    momentum: float = 0.9,
    training_mode: int = 0,
    is_test: int = 1,
    spatial: int = 1,
    consumed_inputs: tuple[int, ...] = (),
) -> Tensor | tuple[Tensor, ...]:
    shape, stored = x.shape, [mean, variance]
    # Without `spatial`, every element of a sample is a channel. A vector is a batch with a single channel.
    if per_element := x.ndim == 1 or (not spatial and scale.ndim > 1):
        shape = (shape[0], *map(exactly, shape[1:]))
        x = jaxops.reshape(x, (shape[0], scale.size))

    def normalized(*statistics: Array) -> Tensor:
        parameters = [each.ravel() if per_element else each for each in (scale, bias, *statistics)]
        y = jaxops.batch_norm(x, *parameters, epsilon=epsilon)
        return jaxops.reshape(y, shape) if per_element else y

    if not _is_training(trace.current().node):
        return normalized(*stored)
    moments = cast(tuple[Array, Array], jaxops.moments(x, axis=[0, *range(2, x.ndim)]))
    y = normalized(*moments)
    running = [
        (old * momentum + new.reshape(old.shape) * (1 - momentum)).astype(old.dtype)
        for old, new in zip(stored, moments, strict=True)
    ]
    return y, *running, *(each.reshape(mean.shape).astype(x.dtype) for each in moments)
