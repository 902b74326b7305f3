"""Recognising attention: a product, a softmax and a product, with whatever exporters put between them."""

import dataclasses

import onnx

from onnx_bridge._graph import Builder, Model, Node
from onnx_bridge._ops.attention.recognised import Original
from onnx_bridge._passes.index import Index, replace_nodes
from onnx_bridge._passes.scalars import either_order, scalar, scaling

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

    def next(self, *kinds: str) -> Node | None:
        return self.index.private_producer(self.name, *kinds)

    def take(self, node: Node, name: str) -> None:
        self.nodes.insert(0, node)
        self.name = name

    def take_scales(self) -> "_Trail":
        while (node := self.next("Mul", "Div")) and (found := scaling(self.index, node)):
            self.take(node, found[0])
            self.scale *= found[1]
        return self

    def take_cast(self, *types: int) -> bool:
        if (node := self.next("Cast")) is None or node.attributes["to"] not in types:
            return False
        self.take(node, node.inputs[0])
        return True


def _attention(index: Index, b: Builder, node: Node) -> str | None:
    if node.kind != "MatMul":
        return None
    trail = _Trail(index, node.inputs[0], [node])
    narrowed = trail.take_cast(*_FLOATS)
    clears_nan = _take_nan_guard(trail)
    if (softmax := index.producer(trail.name, "Softmax") if clears_nan else trail.next("Softmax")) is None:
        return None
    trail.take(softmax, softmax.inputs[0])
    narrowed |= trail.take_cast(onnx.TensorProto.FLOAT)
    bias = _take_bias(trail)
    if (product := trail.take_scales().next("MatMul")) is None:
        return None
    query, key_t = (_Trail(index, name).take_scales() for name in product.inputs)
    inputs = [query.name, key_t.name, node.inputs[1], bias]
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
        widest=4 if narrowed else 8,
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


def _take_bias(trail: _Trail) -> str:
    addition = trail.next("Add")
    for scores, bias in either_order(addition):
        if addition and scores != bias and _Trail(trail.index, scores).take_scales().next("MatMul"):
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
