"""Recognising attention: a product, a softmax and a product, with whatever exporters put between them."""

import dataclasses

import numpy as np
import onnx

from onnx_bridge._graph import Builder, Model, Node
from onnx_bridge._ops.attention.recognised import Original
from onnx_bridge._passes.index import Index, replace_nodes
from onnx_bridge._passes.scalars import either_order, scalar, scaling
from onnx_bridge._types import numpy_dtype

_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)


def recognise_attention(model: Model) -> None:
    replace_nodes(model, _attention)


@dataclasses.dataclass
class _Trail:
    """A walk from a value back through the nodes that make it."""

    index: Index
    name: str
    nodes: list[Node] = dataclasses.field(default_factory=list)  # in the order in which they run
    scale: float = 1.0
    casts: list[np.dtype] = dataclasses.field(default_factory=list)

    def next(self, *kinds: str) -> Node | None:
        """The node that makes the value, if only the nodes walked so far use it."""
        users = set(self.index.users(self.name))
        return self.index.producer(self.name, *kinds) if len(users) == 1 or users <= set(self.nodes) else None

    def take(self, node: Node, name: str) -> None:
        self.nodes.insert(0, node)
        self.name = name

    def take_scales(self) -> "_Trail":
        while (node := self.next("Mul", "Div")) and (found := scaling(self.index, node)):
            self.take(node, found[0])
            self.scale *= found[1]
        return self

    def take_casts(self) -> "_Trail":
        while (node := self.next("Cast")) and node.attributes["to"] in _FLOATS:
            self.take(node, node.inputs[0])
            self.casts.append(numpy_dtype(node.attributes["to"]))
        return self

    def take_product(self) -> Node | None:
        """Step over what only scales and casts the scores, and return the MatMul that makes them."""
        return self.take_casts().take_scales().take_casts().next("MatMul")


def _attention(index: Index, b: Builder, node: Node) -> str | None:
    if node.kind != "MatMul":
        return None
    trail = _Trail(index, node.inputs[0], [node])
    clears_nan = _take_nan_guard(trail.take_casts())
    cleared = "" if clears_nan else _take_clearing(trail)
    if (softmax := trail.take_casts().next("Softmax")) is None:
        return None
    trail.take(softmax, softmax.inputs[0])
    bias = _take_bias(trail.take_casts())
    if (product := trail.take_product()) is None:
        return None
    query, key_t = (_Trail(index, name).take_scales() for name in product.inputs)
    inputs = [query.name, key_t.name, node.inputs[1], bias, cleared]
    key, folded = _before_transposing(index, key_t.name)
    default_axis = next(each.default for each in softmax.op.parameters if each.name == "axis")
    return b.add(
        "jaxops::Attention",
        *inputs,
        key,
        folded,
        *_before_repeating(index, key),
        *_before_repeating(index, node.inputs[1]),
        scale=trail.scale * query.scale * key_t.scale,
        axis=softmax.attributes.get("axis", default_axis),
        casts=tuple(trail.casts),
        clears_nan=clears_nan,
        original=Original(b.model, [*query.nodes, *key_t.nodes, product, *trail.nodes], inputs),
    )


def _take_nan_guard(trail: _Trail) -> bool:
    """Step over `Where(IsNaN(p), 0, p)`, if nothing else uses `p`."""
    if (choice := trail.next("Where")) is None:
        return False
    condition, zero, weights = choice.inputs
    test = trail.index.private_producer(condition, "IsNaN")
    if test is None or scalar(trail.index, zero) != 0 or set(trail.index.users(weights)) != {test, choice}:
        return False
    trail.take(choice, condition)
    trail.take(test, weights)
    return True


def _take_clearing(trail: _Trail) -> str:
    """Step over `Where(condition, 0, p)`, which is how the standard's expansion clears rows. Returns the condition."""
    if (choice := trail.next("Where")) is None:
        return ""
    condition, zero, weights = choice.inputs
    typed = trail.index.producer(zero, "CastLike")
    if scalar(trail.index, typed.inputs[0] if typed else zero) != 0 or (typed and typed.inputs[1] != weights):
        return ""
    if typed and set(trail.index.users(zero)) != {choice}:
        return ""
    trail.take(choice, weights)
    if typed:
        trail.take(typed, weights)
    return condition


def _take_bias(trail: _Trail) -> str:
    addition = trail.next("Add")
    for scores, bias in either_order(addition):
        if addition and scores != bias and _Trail(trail.index, scores).take_product():
            trail.take(addition, scores)
            return bias
    return ""


def _swaps_last_axes(node: Node) -> bool:
    order = list(node.attributes.get("perm", ()))
    return order == [*range(len(order) - 2), len(order) - 1, len(order) - 2]


def _before_transposing(index: Index, name: str) -> tuple[str, str]:
    """What `name` may be the transpose of; and the form with folded leading axes, if it was transposed in that."""
    if (swap := index.producer(name, "Transpose")) and _swaps_last_axes(swap):
        return swap.inputs[0], ""
    unfold = index.producer(name, "Reshape")
    swap = unfold and index.producer(unfold.inputs[0], "Transpose")
    if swap and _swaps_last_axes(swap) and (fold := index.producer(swap.inputs[0], "Reshape")):
        return fold.inputs[0], fold.outputs[0]
    return "", ""


def _before_repeating(index: Index, name: str) -> tuple[str, str]:
    """If `name` is a reshaped Expand, as when heads are repeated: the input and the output of that Expand."""
    merge = index.producer(name, "Reshape")
    expand = merge and index.producer(merge.inputs[0], "Expand")
    return (expand.inputs[0], expand.outputs[0]) if expand else ("", "")
