"""Rewriting the places where a graph counts on subnormal floats, which XLA takes for zero."""

import ml_dtypes
import numpy as np

from onnx_bridge._graph.nodes import Builder, Model, Node
from onnx_bridge._graph.registry import find_operator
from onnx_bridge._graph.types import HostArray
from onnx_bridge._passes.index import Index, replace_nodes

_FLUSHED = (np.float32, np.float64, ml_dtypes.bfloat16)  # float16 is computed in float32, where it has no subnormals
_GUARDS = ("Add", "Sub", "Sum", "Max", "Min", "Clip", "Where")
_COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
_MOVEMENTS: tuple[str, ...] = ("Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Expand", "Slice")
_MOVEMENTS += ("Gather", "GatherElements", "GatherND")
_BOOST = 2.0**60  # it makes every subnormal normal


def avoid_subnormals(model: Model) -> None:
    """It must come after folding, which finds the constants."""
    replace_nodes(model, _logarithm_of_softmax)
    nodes = model.graph.all_nodes()
    for node in nodes:
        if 0 < node.attributes.get("epsilon", 0) < _least(np.float32):
            node.attributes = {**node.attributes, "epsilon": _least(np.float32)}
    filled = (node.attributes.get("value") for node in nodes if node.kind == "ConstantOfShape")
    if any(map(_is_subnormal, (*model.constants.values(), *filled))):
        for rule in (_function_of_guard, _guard, _scaling):
            replace_nodes(model, rule)


def _logarithm_of_softmax(index: Index, b: Builder, node: Node) -> str | None:
    if node.kind != "Log":
        return None
    name, movers = node.inputs[0], list[Node]()
    while mover := index.producer(name, *_MOVEMENTS):
        name, movers = mover.inputs[0], [mover, *movers]
    if (softmax := index.producer(name, "Softmax")) is None:
        return None
    operator = find_operator("LogSoftmax", softmax.op.since)
    assert operator is not None
    (y,) = b.emit(operator, softmax.inputs, [b.name()], softmax.attributes, softmax.origin.opset)
    for mover in movers:
        y = _again(b, mover, [y, *mover.inputs[1:]])
    return b.add("jaxops::UnderflowLog", y)


def _guard(index: Index, b: Builder, node: Node) -> str | None:
    """A subnormal that keeps a value off zero becomes the least normal number."""
    if node.kind not in _GUARDS + _COMPARISONS:
        return None
    inputs = [_raised(index, b, name) or name for name in node.inputs]
    return None if inputs == node.inputs else _again(b, node, inputs)


def _function_of_guard(index: Index, b: Builder, node: Node) -> str | None:
    """Where a guard gave its constant, a function that magnifies it gets the result for the true value."""
    if node.kind not in ("Log", "Sqrt", "Reciprocal", "Div") or node.attributes:
        return None
    if (guard := index.producer(node.inputs[-1], *_GUARDS)) is None:
        return None
    found = [x for name in guard.inputs if (x := index.constant(name)) is not None and _is_subnormal(x)]
    if len(found) != 1 or not found[0].all():
        return None
    least = np.asarray(_least(found[0].dtype), found[0].dtype)
    is_raised = b.add("Equal", b.add("Abs", node.inputs[-1]), b.constant(least))
    share = b.add("Where", is_raised, b.constant(np.abs(found[0]) / least), b.constant(np.ones_like(least)))
    y = _again(b, node, node.inputs)
    if node.kind == "Log":
        return b.add("Add", y, b.add("Log", share))
    return b.add("Mul", y, b.add("Sqrt", share)) if node.kind == "Sqrt" else b.add("Div", y, share)


def _scaling(index: Index, b: Builder, node: Node) -> str | None:
    """A product or quotient takes a larger constant, and is scaled back."""
    for at, name in enumerate(node.inputs if node.kind in ("Mul", "Div") else ()):
        if (x := index.constant(name)) is not None and _is_subnormal(x):
            boost, inputs = np.asarray(_BOOST, x.dtype), list(node.inputs)
            inputs[at] = b.constant(x * boost)
            return b.add("Mul" if (node.kind, at) == ("Div", 1) else "Div", _again(b, node, inputs), b.constant(boost))
    return None


def _raised(index: Index, b: Builder, name: str) -> str | None:
    """`name` with normal numbers, if it is a constant of subnormals, or is spread or cast from one."""
    if (x := index.constant(name)) is not None:
        return b.constant(_normal(x)) if _is_subnormal(x) else None
    if (node := index.producer(name, "ConstantOfShape")) and _is_subnormal(node.attributes.get("value")):
        return b.add(node.kind, *node.inputs, value=_normal(node.attributes["value"]))
    if (node := index.producer(name, "CastLike", *_MOVEMENTS)) and (source := _raised(index, b, node.inputs[0])):
        return _again(b, node, [source, *node.inputs[1:]])
    return None


def _again(b: Builder, node: Node, inputs: list[str]) -> str:
    return b.emit(node.op, inputs, [b.name()], node.attributes, node.origin.opset)[0]


def _least(dtype: np.dtype | type) -> float:
    return float(ml_dtypes.finfo(dtype).smallest_normal)


def _is_subnormal(x: HostArray | None) -> bool:
    """Whether `x` has subnormals, and zeros at most besides. A weight is told by its first element."""
    if not isinstance(x, np.ndarray) or x.dtype not in _FLUSHED or not x.size:
        return False
    least = _least(x.dtype)
    return bool(abs(float(x.flat[0])) < least and x.any() and (np.abs(x) < least).all())


def _normal(x: HostArray) -> HostArray:
    return (np.sign(x) * _least(x.dtype)).astype(x.dtype)
