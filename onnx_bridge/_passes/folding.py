"""Computing, once, whatever depends on constants alone."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence

import jax
import numpy as np
from jax import Array

import jaxops
from onnx_bridge._graph.errors import BridgeError
from onnx_bridge._graph.inputs import Value
from onnx_bridge._graph.limits import FOLDED_GROWTH
from onnx_bridge._graph.nodes import Graph, Model, Node
from onnx_bridge._graph.registry import OPERATORS
from onnx_bridge._graph.traits import Trait
from onnx_bridge._graph.types import HostArray, is_padded
from onnx_bridge._passes.weight_kernels import fold_in_numpy
from onnx_bridge._tracing.evaluator import device_value, evaluate
from onnx_bridge._tracing.host import run_on_host
from onnx_bridge._tracing.trace import NeedsCut, Trace
from onnx_bridge._tracing.values import to_numpy
from onnx_bridge._tracing.weights import Weights


def fold_constants(model: Model, *, compile_constants: bool) -> None:
    """Replace nodes by their values, and each If on a constant by its branch.

    A node that fails stays: it may lie in a branch that is never taken, and otherwise it fails when it is run.
    """
    _fold(model.graph, model.constants, compile_constants)


def _fold(graph: Graph, constants: dict[str, HostArray], compile_constants: bool) -> None:
    pending, graph.nodes = graph.nodes[::-1], []
    while pending:
        node = pending.pop()
        if node.kind == "If" and (condition := constants.get(node.inputs[0])) is not None and condition.size == 1:
            pending += reversed(_inlined(node, node.attributes["then_branch" if condition.item() else "else_branch"]))
            continue
        for subgraph in node.subgraphs:
            _fold(subgraph, constants, compile_constants)
        results = constant_results(node, constants, compile_constants=compile_constants)
        if results is None or any(isinstance(x, list) for x in results):  # constants are tensors
            graph.nodes.append(node)
        else:
            constants.update((name, x) for name, x in zip(node.outputs, results, strict=False) if name)


def _inlined(node: Node, branch: Graph) -> list[Node]:
    pairs = zip(branch.outputs, node.outputs, strict=False)
    return branch.nodes + [Node(OPERATORS["Identity"][-1], [inner], [outer], {}, node.origin) for inner, outer in pairs]


def constant_results(
    node: Node, values: Mapping[str, Value], *, compile_constants: bool = True
) -> Sequence[Value] | None:
    """The node's results in NumPy arrays, if `values` has its inputs in such and it can be computed once for all."""
    op = node.op
    if op.random or op.on_host or node.subgraphs:
        return None
    if not all(_is_constant(values.get(name)) for name in node.inputs if name):
        return None
    inputs = [values[name] if name else None for name in node.inputs]
    tensors = jax.tree.leaves(inputs, is_padded)
    limit = sum(x.size for x in tensors) + FOLDED_GROWTH
    try:
        if node.has(Trait.MEASURES) or node.kind == "Identity":
            results = op.function(*inputs, **node.attributes)
        elif (results := run_on_host(node, inputs, limit)) is NotImplemented:
            if not compile_constants or op.container or any(x.dtype == object for x in tensors):
                return None
            results = fold_in_numpy(node, inputs)
        if results is NotImplemented:
            results = _compiled_value(node, inputs, limit)
    except (BridgeError, NeedsCut, ValueError, TypeError, IndexError, ArithmeticError):
        return None
    results = results if isinstance(results, tuple) else (results,)
    if any(node.outputs[len(results) :]) or not all(map(_is_constant, results)):
        return None
    return [to_numpy(x) for x in results]


def _is_constant(value: object) -> bool:
    return all(map(_is_constant, value)) if isinstance(value, list) else isinstance(value, (np.ndarray, np.generic))


@contextlib.contextmanager
def on_the_host() -> Iterator[None]:
    """A first use of an accelerator takes most of its memory, and the model may not be meant for it."""
    try:
        device = jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS leaves the CPU out, so the accelerator is meant
        device = jax.local_devices()[0]
    with jax.enable_x64(True), jaxops.use_platform(device.platform), jax.default_device(device):
        yield


def _compiled_value(node: Node, inputs: list[Value], limit: int) -> tuple[Value, ...] | None:
    """The node's results by XLA, or None if they are too large or an index is out of range."""
    on_host = {*node.inputs_among(node.op.host_inputs), *node.inputs_among(node.op.constant_inputs)}
    fixed = {name: x for name, x in zip(node.inputs, inputs, strict=True) if name}
    numeric = [name for name, x in fixed.items() if isinstance(x, np.ndarray) and x.dtype.kind in "fiub"]
    operands = {name: fixed.pop(name) for name in numeric if name not in on_host}

    def compute(values: dict[str, Value]) -> tuple[tuple[Value, ...], Array | None]:
        values = {**values, **fixed}
        with Trace(Weights()).active() as state:
            evaluate([node], values)
            results = [device_value(values[name]) if name else np.zeros(()) for name in node.outputs]
            return tuple(results), state.fault

    with on_the_host():
        traced = jax.jit(compute).trace(operands)
        if sum(math.prod(each.shape) for each in jax.tree.leaves(traced.out_info)) > 2 * limit:
            return None
        results, fault = traced.lower().compile()(operands)
    return None if fault is not None and np.asarray(fault)[0] else tuple(map(to_numpy, results))
