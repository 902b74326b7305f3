"""Recognising attention: a product, a softmax and a product, with whatever exporters put between them."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import numpy as np
import onnx

from onnx_bridge._graph.nodes import Builder, Model, Node
from onnx_bridge._graph.types import is_float, numpy_dtype
from onnx_bridge._ops.attention.recognised import Original
from onnx_bridge._ops.attention.score_steps import ABSORBING, ScoreOp
from onnx_bridge._passes.index import Index, replace_nodes
from onnx_bridge._passes.scalars import either_order, scalar, scaling

_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)
_MOST_STEPS = 8
_FURTHEST_SCALE = 2.0**16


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
    steps: list[tuple[ScoreOp, str]] = dataclasses.field(default_factory=list)  # in order too, with their operands

    def next(self, *kinds: str) -> Node | None:
        """The node that makes the value, if only the nodes walked so far use its elements."""
        users = {user for user in self.index.users(self.name) if user is None or user.kind != "Shape"}
        return self.index.producer(self.name, *kinds) if len(users) == 1 or users <= set(self.nodes) else None

    def take(self, node: Node, name: str) -> None:
        self.nodes.insert(0, node)
        self.name = name

    def after(self, node: Node, name: str, step: ScoreOp, operand: str = "") -> "_Trail":
        """A copy that has taken one more step."""
        steps = [(step, operand), *self.steps]
        return dataclasses.replace(self, name=name, nodes=[node, *self.nodes], casts=[*self.casts], steps=steps)

    def take_scales(self) -> "_Trail":
        while (node := self.next("Mul", "Div")) and (found := scaling(self.index, node)):
            if not 1 / _FURTHEST_SCALE <= abs(self.scale * found[1]) <= _FURTHEST_SCALE:
                break  # on the other side of the product, it could overflow
            self.take(node, found[0])
            self.scale *= found[1]
        return self

    def take_casts(self) -> "_Trail":
        while (node := self.next("Cast")) and node.attributes["to"] in _FLOATS:
            self.take(node, node.inputs[0])
            self.casts.append(numpy_dtype(node.attributes["to"]))
        return self


def _attention(index: Index, b: Builder, node: Node) -> str | None:
    if node.kind != "MatMul":
        return None
    trail = _Trail(index, node.inputs[0], [node])
    if regroup := trail.take_casts().next("Reshape"):
        trail = trail.after(regroup, regroup.inputs[0], ScoreOp("regroup"), regroup.outputs[0])
    clears_nan = _take_nan_guard(trail.take_casts())
    cleared = "" if clears_nan else _take_clearing(trail)
    if (softmax := trail.take_casts().next("Softmax")) is None:
        return None
    default_axis = next(each.default for each in softmax.op.parameters if each.name == "axis")
    axis, later = softmax.attributes.get("axis", default_axis), len(trail.steps)
    if (found := _back_to_product(trail.after(softmax, softmax.inputs[0], ScoreOp("softmax", axis)))) is None:
        return None
    trail, product = found
    if cleared:
        at = len(trail.steps) - later
        trail.steps.insert(at, (_clearing_step(trail.steps[: at - 1], cleared), cleared))
    query, key_t = (_Trail(index, name).take_scales() for name in product.inputs)
    inputs, operands = [query.name, key_t.name, node.inputs[1]], [name for _, name in trail.steps]
    nodes = [*query.nodes, *key_t.nodes, product, *trail.nodes]
    # A Reshape stays in the graph, for its shape. XLA drops it, and the nodes before it, unless the original runs.
    nodes = nodes[max((at + 1 for at, each in enumerate(nodes) if each.kind == "Reshape"), default=0) :]
    key, folded = _before_transposing(index, key_t.name)
    return b.add(
        "jaxops::Attention",
        *inputs,
        key,
        folded,
        *_before_repeating(index, key),
        *_before_repeating(index, node.inputs[1]),
        *operands,
        steps=tuple(step for step, _ in trail.steps),
        scale=trail.scale * query.scale * key_t.scale * product.attributes.get("alpha", 1),
        casts=tuple(trail.casts),
        clears_nan=clears_nan,
        original=Original(b.model, nodes, [*inputs, *operands]),
    )


def _clearing_step(steps: Sequence[tuple[ScoreOp, str]], condition: str) -> ScoreOp:
    """How to zero the weights where `condition` holds, if `steps` came before the softmax."""
    if not steps or (steps[-1][0].kind, steps[-1][1]) != ("hide", condition):
        return ScoreOp("clear")
    number = steps[-1][0].number
    if number == -math.inf or all(step.kind in ("divide", "regroup") for step, _ in steps[:-1]):
        return ScoreOp("clear hidden")
    return ScoreOp("clear tied", number)  # a second mask can bring the other keys just as low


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


def _back_to_product(trail: _Trail) -> tuple[_Trail, Node] | None:
    """The trail continued to the MatMul that makes the scores, and that node."""
    scaled = dataclasses.replace(trail.take_casts(), nodes=[*trail.nodes], casts=[*trail.casts])
    if product := scaled.take_scales().take_casts().next("MatMul", "jaxops::ScaledMatMul"):
        return scaled, product
    if len(trail.steps) > _MOST_STEPS or (node := trail.next()) is None:
        return None
    ways = (_back_to_product(trail.after(node, *way)) for way in _as_steps(trail.index, node))
    return next(filter(None, ways), None)


def _as_steps(index: Index, node: Node) -> Iterator[tuple[str, ScoreOp, str]]:
    """The ways to read `node` as a step: the input that holds the scores, the step, and its operand."""
    if node.kind == "Reshape":
        yield node.inputs[0], ScoreOp("regroup"), node.outputs[0]
    elif node.kind == "Div" and not node.attributes:
        yield node.inputs[0], ScoreOp("divide"), node.inputs[1]
    elif node.kind == "Add":
        yield from ((scores, ScoreOp("add"), bias) for scores, bias in either_order(node) if scores != bias)
    elif node.kind == "Max":
        yield from (
            (scores, ScoreOp("floor"), least) for scores, least in either_order(node) if _absorbing(index, least)
        )
    elif node.kind == "Where":
        condition, if_true, if_false = node.inputs
        if number := _absorbing(index, if_true):
            yield if_false, ScoreOp("hide", number), condition
        elif number := _absorbing(index, if_false):
            yield if_true, ScoreOp("show", number), condition


def _absorbing(index: Index, name: str) -> float | None:
    """The value of a lone number so low that adding it to a score is the same as putting it in its place."""
    value = index.constant(name)
    if value is None or value.size != 1 or value.ndim > 1 or not is_float(value.dtype) or value.itemsize > 4:
        return None
    return number if (number := float(value.item())) <= ABSORBING else None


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
