"""Replacing an elementwise function from 8-bit codes to 8-bit codes by a table of its 256 results.

Quantised networks have their activations in this form. The table comes from the nodes themselves, so it changes no
result.
"""

from collections.abc import Callable, Hashable, Sequence

import jax
import numpy as np
from jax import Array

from onnx_bridge._graph.errors import BridgeError
from onnx_bridge._graph.inputs import Value
from onnx_bridge._graph.nodes import Builder, Model, Node
from onnx_bridge._graph.traits import Trait
from onnx_bridge._graph.types import HostArray
from onnx_bridge._passes.folding import on_the_host
from onnx_bridge._passes.index import Index, replace_nodes
from onnx_bridge._passes.integer_products import code_parameters
from onnx_bridge._tracing.evaluator import evaluate
from onnx_bridge._tracing.trace import Trace
from onnx_bridge._tracing.weights import Weights

_MOST_NODES = 24  # in one function; a longer chain gets several tables


def tabulate_codes(model: Model) -> None:
    """It must come after folding, which dequantises the functions' constants."""
    if any(node.kind == "QuantizeLinear" for node in model.graph.all_nodes()):
        replace_nodes(model, _Tabulator().replace)


class _Tabulator:
    def __init__(self) -> None:
        # For each value that depends on one array of codes alone: the nodes from there to it, in order.
        self._paths: dict[str, list[Node]] = {}
        self._programs: dict[Hashable, Callable[..., Array]] = {}

    def replace(self, index: Index, b: Builder, node: Node) -> str | None:
        """It is offered the nodes in order."""
        if (path := self._path_to(index, node)) is None:
            return None
        self._paths[node.outputs[0]] = path
        if node.kind != "QuantizeLinear":
            return None
        source, zero_point = path[0].inputs[0], index.model.constants[path[0].inputs[2]]
        codes = np.arange(256, dtype=np.uint8).view(zero_point.dtype)
        try:
            table = self._computed(index, path, codes)
        except BridgeError:  # it is raised again when the nodes run
            return None
        if table.dtype == codes.dtype and (table == codes).all():
            return source
        return b.add("jaxops::LookUpCodes", source, b.constant(table))

    def _path_to(self, index: Index, node: Node) -> list[Node] | None:
        given = [name for name in node.inputs if name and index.constant(name) is None]
        if not given or not _treats_all_elements_alike(index, node):
            return None
        if node.kind == "DequantizeLinear" and not index.private_producer(node.inputs[0]):
            return [node]  # these codes are stored anyway
        paths = [self._paths.get(name, []) for name in given]
        nodes = list(dict.fromkeys(each for path in paths for each in path))
        is_one_source = all(paths) and len({path[0].inputs[0] for path in paths}) == 1
        if is_one_source and len(nodes) < _MOST_NODES:
            return [*nodes, node]
        return [node] if node.kind == "DequantizeLinear" else None

    def _computed(self, index: Index, path: Sequence[Node], codes: HostArray) -> HostArray:
        """A network repeats a few functions with other constants, so each is compiled once."""
        names = list(dict.fromkeys(name for node in path for name in (*node.inputs, *node.outputs)))
        source, result = path[0].inputs[0], path[-1].outputs[0]
        constants = {name: x for name in names if (x := index.constant(name)) is not None}
        fixed = {name: constants.pop(name) for name in _steering(path) if name in constants}
        form = [
            (node.op, repr(node.attributes), *(name and names.index(name) for name in node.inputs)) for node in path
        ]

        def compute(*arguments: Array) -> Array:
            values: dict[str, Value] = dict(zip([source, *constants], arguments, strict=True), **fixed)
            with Trace(Weights()).active():
                evaluate(path, values)
            return values[result]

        program = self._programs.setdefault((*form, repr(list(fixed.values()))), jax.jit(compute))
        with on_the_host():
            return np.asarray(program(codes, *constants.values()))


def _treats_all_elements_alike(index: Index, node: Node) -> bool:
    if node.kind in ("QuantizeLinear", "DequantizeLinear"):
        return (found := code_parameters(index, node)) is not None and not found[0].ndim
    has_only_scalars = not any(getattr(index.constant(name), "ndim", 0) for name in node.inputs)
    return node.has(Trait.ELEMENTWISE) and has_only_scalars and not node.op.random and len(node.outputs) == 1


def _steering(nodes: Sequence[Node]) -> list[str]:
    """The inputs that an adapter treats differently if it knows their value."""
    return [name for node in nodes for name in node.inputs_among((*node.op.host_inputs, *node.op.constant_inputs))]
