"""Kernels that wait, so that the elementwise nodes after them can become their epilogue.

A heavy adapter calls a layer of `jaxops.extend`. If one node alone reads its result, and that node's operator declares
a `step`, the result stays `Pending` and the node adds to its epilogue. A step rule is called as
`rule(result, *other inputs, **attributes)`, with the node's first input that is pending. It returns the steps, or None
to run the node as usual.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np
from jax import Array

from jaxops import Padded
from jaxops.extend import Pending, agree, equal, identity_layer, raw
from onnx_bridge._graph.inputs import Tensor, Value
from onnx_bridge._graph.nodes import Node
from onnx_bridge._graph.traits import Trait
from onnx_bridge._tracing import layouts, trace
from onnx_bridge._tracing.values import Operand, SizeArray, Transposed


def _pending_in(value: Value) -> Pending | None:
    base = value.base if isinstance(value, Transposed) else value
    return base if isinstance(base, Pending) else None


def is_pending(value: Value) -> bool:
    return _pending_in(value) is not None


def _with_base(value: Value, base: Tensor | Pending) -> Operand:
    return dataclasses.replace(value, base=base) if isinstance(value, Transposed) else base


def computed(value: Value) -> Value:
    """`value`, with its kernel called if that is pending."""
    if (result := _pending_in(value)) is None:
        return value
    return _with_base(value, result.result())


def _readers(nodes: Sequence[Node]) -> dict[str, list[Node]]:
    """For each value, the nodes that read its elements."""
    readers: dict[str, list[Node]] = defaultdict(list)
    for node in nodes:
        for name in node.reads if not node.has(Trait.MEASURES) else ():
            readers[name].append(node)
    return readers


def may_wait(nodes: Sequence[Node], outputs: Collection[str]) -> set[str]:
    """The values whose elements are read just once, by a node that might take them while they are pending."""
    takers = {
        name
        for name, (first, *more) in _readers(nodes).items()
        if not more and (first.op.step or first.op.takes_pending)
    }
    return takers.difference(outputs)


def may_be_shared(nodes: Sequence[Node], outputs: Collection[str]) -> set[str]:
    """The values that only heavy nodes read, each of which might apply a `restarted` epilogue by itself.

    Those that do not all call the same kernel, which XLA keeps once.
    """
    readers = _readers(nodes).items()
    takers = {name for name, own in readers if all(node.op.heavy and node.op.takes_pending for node in own)}
    return takers.difference(outputs)


def between_kernels(nodes: Sequence[Node]) -> set[Node]:
    """The nodes with a step that lie on a path of such nodes from one kernel to another.

    XLA has nothing to fuse these with, so a kernel that skips the padding and shares our threads does them better.
    """
    made: set[str] = set()
    for node in nodes:
        if node.op.heavy or node.has(Trait.STORES) or (node.op.step and made.intersection(node.inputs[:2])):
            made.update(node.outputs)
    read: set[str] = set()
    for node in reversed(nodes):
        if node.op.heavy:
            read.update(node.inputs[:1])
        elif node.has(Trait.STORES) or (node.op.step and node.outputs[0] in read):
            read.update(node.inputs)
    both = made & read
    return {node for node in nodes if node.op.step and node.outputs[0] in both}


def restarted(node: Node, inputs: Sequence[Value]) -> Operand | None:
    """The node's result as the first steps of a kernel that has no others, if one of its inputs is large enough."""
    for at, value in enumerate(inputs[:2]):
        base = value.base if isinstance(value, Transposed) else value
        if isinstance(base, (Array, Padded)) and isinstance(layer := identity_layer(base), Pending):
            result = _extended(node, [*inputs[:at], _with_base(value, layer), *inputs[at + 1 :]], at)
            if result is not None:
                return result
    return None


def reads_codes(node: Node, inputs: Sequence[Value]) -> bool:
    """Whether a node with a step reads 8-bit codes. XLA converts those slowly, wherever the node lies."""
    return bool(node.op.step) and getattr(inputs[0], "dtype", None) in (np.uint8, np.int8)


def for_adapter(node: Node, inputs: Sequence[Value]) -> list[Value]:
    """The inputs, computed unless the adapter takes them as they are. A layout rule must have nothing to move."""
    keeps = node.op.takes_pending
    if keeps and node.op.layout not in (None, layouts.transparent):
        first = inputs[0]
        keeps = isinstance(first, Transposed) and first.permutation == layouts.from_channels_last(first.ndim)
    return [x if keeps and not at else computed(x) for at, x in enumerate(inputs)]


def absorbed(node: Node, inputs: Sequence[Value]) -> Operand | None:
    """The node's result as a longer epilogue on one of its inputs, or None."""
    waiting = [at for at, x in enumerate(inputs) if _pending_in(x)] if node.op.step else []
    return _extended(node, inputs, waiting[-1]) if waiting and waiting[-1] <= 1 else None


def _extended(node: Node, inputs: Sequence[Value], at: int) -> Operand | None:
    result, others = _pending_in(inputs[at]), [*inputs[:at], *inputs[at + 1 :]]
    assert result is not None and node.op.step is not None
    defaults = {each.name: each.default for each in node.op.parameters if each.kind is each.KEYWORD_ONLY}
    steps = node.op.step(Result(inputs[at], result, is_first=not at), *others, **defaults | node.attributes)
    if steps is None or not result.has_room_for(steps):
        return None
    return _with_base(inputs[at], result.then(steps))


@dataclasses.dataclass(frozen=True)
class Result:
    """A pending input of a node, as a step rule sees it."""

    value: Value  # with any transpose that waits
    pending: Pending
    is_first: bool  # whether it is the node's first input

    @property
    def dtype(self) -> np.dtype:
        return self.pending.dtype

    @property
    def channel_axis(self) -> int:
        """The axis that the kernel has last."""
        last = self.pending.ndim - 1
        return self.value.permutation.index(last) if isinstance(self.value, Transposed) else last

    def operand(self, other: Value) -> Array | None:
        """`other`, which broadcasts against the result, as a step's operand, if the kernel takes its shape."""
        if isinstance(other, SizeArray) or not 0 <= other.ndim <= self.value.ndim:
            return None
        held, shape = self.pending.held, (1,) * (self.value.ndim - other.ndim) + tuple(other.shape)
        vector = tuple(self.pending.shape[-1] if axis == self.channel_axis else 1 for axis in range(len(shape)))
        is_static = all(isinstance(size, int) for size in shape)
        if is_static and (set(shape) <= {1} or (isinstance(self.pending.shape[-1], int) and shape == vector)):
            values = raw(trace.to_device(layouts.settled(computed(other))))
            return values.reshape(() if values.size == 1 else -1)
        if len(shape) < 2 or any(getattr(size, "traced", False) for size in (*shape, *self.value.shape)):
            return None
        permutation = self.value.permutation if isinstance(self.value, Transposed) else tuple(range(len(shape)))
        if self.pending.by_samples and not permutation[0] and agree(shape, (self.value.shape[0], *vector[1:])):
            held = (held[0], *[1] * (len(held) - 2), held[-1])
        elif not all(map(equal, shape, self.value.shape)):
            return None
        base = layouts.base_of(computed(other), permutation)
        if raw(base).shape != held or not isinstance(base, (Padded, Array)):
            return None
        return raw(base).ravel() if held != self.pending.held and held[0] == 1 else raw(base)  # one sample's vector
