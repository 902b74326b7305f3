"""Keeping a half-precision network of convolutions in float32, where the CPU's kernels compute in that anyway.

Otherwise every layer's result is converted twice, and no activation can join its layer. A value stays in float32 only
if all its readers take it so. They therefore agree on it, and `x - min(x)` is still never negative.
"""

import numpy as np
from onnx import TensorProto

from onnx_bridge._graph.nodes import Builder, Model, Node
from onnx_bridge._ops.batch_norm import is_per_channel_map
from onnx_bridge._passes.index import Index, replace_nodes

_LAYERS = ("Conv", "ConvTranspose")
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Sum", "Clip")
_ACTIVATIONS: tuple[str, ...] = ("Relu", "LeakyRelu", "PRelu", "Elu", "Selu", "Sigmoid", "HardSigmoid", "Tanh")
_ACTIVATIONS += ("Swish", "HardSwish", "Mish", "Gelu", "jaxops::Gate")
_ON_THE_FIRST_INPUT = ("AveragePool", "GlobalAveragePool", "MaxPool", "Resize", "Slice", "Split")


def widen_convolutions(model: Model) -> None:
    wide: dict[str, str] = {}  # the float32 forms of values

    def widened(b: Builder, name: str) -> str:
        if (constant := b.value(name)) is not None and constant.dtype == np.float16:
            return b.constant(constant.astype(np.float32))
        return wide.get(name) or b.add("Cast", name, to=TensorProto.FLOAT)

    def rule(index: Index, b: Builder, node: Node) -> list[str] | None:
        floats = _floats(node)
        if not (_has_half_weights(index, node) or any(name in wide for name in floats)):
            return None
        if any(getattr(index.constant(name), "dtype", np.float16) != np.float16 for name in floats):
            return None
        inputs = [widened(b, name) if name in floats else name for name in node.inputs]
        results = b.emit(node.op, inputs, [b.name() for _ in node.outputs], node.attributes, node.origin.opset)
        for name, result in zip(node.outputs, results, strict=True):
            if all(user is not None and name in _floats(user) for user in index.users(name)):
                wide[name] = result
        return [b.add("Cast", result, to=TensorProto.FLOAT16) for result in results]

    if any(each.dtype == np.float16 and each.ndim > 2 for each in model.constants.values()):
        replace_nodes(model, rule)


def _has_half_weights(index: Index, node: Node) -> bool:
    return node.kind in _LAYERS and getattr(index.constant(node.inputs[1]), "dtype", None) == np.float16


def _floats(node: Node) -> list[str]:
    """The inputs that have the type of the results, if the node can be widened."""
    if len(node.outputs) > 1 and node.kind != "Split":
        return []
    if node.kind in _ON_THE_FIRST_INPUT:
        return node.inputs[:1]
    if node.kind == "Pad":
        return list(filter(None, node.inputs[:3:2]))
    is_normalization = node.kind == "BatchNormalization" and is_per_channel_map(node)
    takes_all = is_normalization or node.kind in (*_LAYERS, *_ARITHMETIC, *_ACTIVATIONS, "Concat")
    return list(filter(None, node.inputs)) if takes_all else []
