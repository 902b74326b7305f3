"""Keeping a network in 8-bit codes, where its graph dequantises before each node and quantises after (the QDQ form)."""

import numpy as np

from onnx_bridge._graph.nodes import Builder, Model, Node
from onnx_bridge._graph.types import HostArray
from onnx_bridge._passes.conv_borders import pads_with_zeros
from onnx_bridge._passes.index import Index, replace_nodes

_MOST_TERMS = 2**31 // 255**2  # a longer sum could overflow int32
# Each picks or moves elements of its first input. A positive scale keeps the codes in order, so MaxPool is one.
_MOVEMENTS: tuple[str, ...] = (
    "MaxPool",
    "Reshape",
    "Flatten",
    "Transpose",
    "Squeeze",
    "Unsqueeze",
    "DepthToSpace",
    "SpaceToDepth",
)
_MOVEMENTS += ("Slice", "Split", "Resize", "Pad")


def multiply_codes(model: Model) -> None:
    """It must come before folding, which would dequantise the weights."""
    if any(node.kind == "DequantizeLinear" for node in model.graph.all_nodes()):
        for rule in (_product, _convolution, _movement, _join, _sum):
            replace_nodes(model, rule)


def _product(index: Index, b: Builder, node: Node) -> str | None:
    options = {"alpha": 1, "beta": 1, "transA": 0, "transB": 0} | node.attributes
    if node.kind not in ("MatMul", "Gemm") or (options["alpha"], options["beta"], options["transA"]) != (1, 1, 0):
        return None
    left, right = (index.producer(name, "DequantizeLinear") for name in node.inputs[:2])
    if left is None or right is None or (weight := index.constant(right.inputs[0])) is None:
        return None
    x_parameters, w_parameters = code_parameters(index, left), code_parameters(index, right)
    if not (x_parameters and w_parameters) or weight.ndim != 2 or weight.dtype != w_parameters[1].dtype:
        return None
    weight, columns = (weight.T, 0) if options["transB"] else (weight, 1)
    by_column = right.attributes.get("axis", 1) in (columns, columns - 2) and w_parameters[0].size == weight.shape[1]
    if x_parameters[0].size != 1 or not (w_parameters[0].size == 1 or by_column) or len(weight) > _MOST_TERMS:
        return None
    codes = left.inputs[0], b.constant(weight) if options["transB"] else right.inputs[0]
    sums = b.add("MatMulInteger", *codes, *_zero_points(b, x_parameters[1], w_parameters[1]))
    product = _scaled(b, sums, x_parameters[0], w_parameters[0])
    return b.add("Add", product, node.inputs[2]) if any(node.inputs[2:]) else product


def _convolution(index: Index, b: Builder, node: Node) -> str | None:
    left, right = (
        (index.producer(name, "DequantizeLinear") for name in node.inputs[:2]) if node.kind == "Conv" else (None, None)
    )
    if left is None or right is None or (weight := index.constant(right.inputs[0])) is None or weight.ndim < 3:
        return None
    x_parameters, w_parameters = code_parameters(index, left), code_parameters(index, right)
    if not (x_parameters and w_parameters) or x_parameters[0].ndim or weight.dtype != w_parameters[1].dtype:
        return None
    by_output = right.attributes.get("axis", 1) in (0, -weight.ndim) and w_parameters[0].size == len(weight)
    if not (w_parameters[0].size == 1 or by_output) or not 0 < weight.size <= _MOST_TERMS * len(weight):
        return None
    zero_points = _zero_points(b, x_parameters[1], w_parameters[1])
    sums = b.add("ConvInteger", left.inputs[0], right.inputs[0], *zero_points, **node.attributes)
    by_channel = (1, -1, *[1] * (weight.ndim - 2))
    y = _scaled(b, sums, x_parameters[0], w_parameters[0].reshape(by_channel))
    return b.add("Add", y, b.add("Reshape", node.inputs[2], b.constant(by_channel))) if any(node.inputs[2:]) else y


def _zero_points(b: Builder, of_input: HostArray, of_weights: HostArray) -> list[str]:
    """Most weights are symmetric, and need none."""
    return [b.constant(of_input), *([b.constant(of_weights)] if of_weights.any() else [])]


def _scaled(b: Builder, sums: str, x_scale: HostArray, w_scale: HostArray) -> str:
    with np.errstate(all="ignore"):
        return b.add("jaxops::ScaleSums", sums, b.constant(x_scale * w_scale))


def _movement(index: Index, b: Builder, node: Node) -> str | None:
    """Moving numbers between two nodes with the same parameters is moving their codes."""
    mover = index.private_producer(node.inputs[0], *_MOVEMENTS) if node.kind == "QuantizeLinear" else None
    source = mover and index.producer(mover.inputs[0], "DequantizeLinear")
    if mover is None or source is None or not _only_moves(index, mover) or node.attributes.get("precision"):
        return None
    before, after = code_parameters(index, source), code_parameters(index, node)
    if (
        not (before and after)
        or before[0].ndim
        or after[0].ndim
        or before != after
        or before[1].dtype != after[1].dtype
    ):
        return None
    if not 2**-100 < before[0] < 2**100:
        return None
    b.origin = mover.origin
    inputs, outputs = [source.inputs[0], *mover.inputs[1:]], [b.name() for _ in mover.outputs]
    if mover.kind == "Pad":
        inputs[2:3] = [b.constant(before[1])]
    return b.emit(mover.op, inputs, outputs, mover.attributes, mover.origin.opset)[mover.outputs.index(node.inputs[0])]


def _only_moves(index: Index, node: Node) -> bool:
    if node.kind == "Pad":
        return pads_with_zeros(index, node)
    if node.kind == "Resize":
        extrapolates = node.attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize"
        return node.attributes.get("mode", "nearest") == "nearest" and not extrapolates
    return node.kind == "Split" or not any(node.outputs[1:])


def _join(index: Index, b: Builder, node: Node) -> str | None:
    """Quantising each part before they are joined leaves no floats to store."""
    join = index.private_producer(node.inputs[0], "Concat") if node.kind == "QuantizeLinear" else None
    if join is None or not all(index.producer(name, "DequantizeLinear") for name in join.inputs):
        return None
    if (found := code_parameters(index, node)) is None or found[0].ndim:
        return None
    parts = [
        b.emit(node.op, [name, *node.inputs[1:]], [b.name()], node.attributes, node.origin.opset)[0]
        for name in join.inputs
    ]
    b.origin = join.origin
    return b.add("Concat", *parts, **join.attributes)


def _sum(index: Index, b: Builder, node: Node) -> str | None:
    """In a residual connection, the later branch's kernel can add the earlier one's codes."""
    sources = [index.producer(name, "DequantizeLinear") for name in node.inputs] if node.kind == "Add" else []
    if len(sources) != 2 or node.attributes or None in sources:
        return None
    earlier, later = sorted(filter(None, sources), key=lambda source: index.position(source.inputs[0]))
    if (
        (parameters := code_parameters(index, earlier)) is None
        or parameters[0].ndim
        or index.constant(earlier.inputs[0]) is not None
    ):
        return None
    return b.add("jaxops::AddCodes", later.outputs[0], earlier.inputs[0], *map(b.constant, parameters))


def code_parameters(index: Index, node: Node) -> tuple[HostArray, HostArray] | None:
    """A constant float32 scale and 8-bit zero point, as scalars or vectors."""
    scale, zero = (index.constant(name) for name in [*node.inputs, ""][1:3])
    if scale is None or zero is None or node.attributes.get("block_size") or node.attributes.get("output_dtype"):
        return None
    if scale.dtype != np.float32 or zero.dtype not in (np.int8, np.uint8) or scale.ndim > 1 or scale.size != zero.size:
        return None
    return (scale.reshape(()), zero.reshape(())) if scale.size == 1 else (scale, zero)
