"""Gradient: the part of the graph that computes `y` is copied into a subgraph, which JAX differentiates."""

import dataclasses
from collections import ChainMap
from collections.abc import Sequence

import jax
from jax import Array

import jaxops
from jaxops.extend import require_static
from onnx_bridge._graph.nodes import Builder, Graph, Node
from onnx_bridge._graph.registry import op, rewrite
from onnx_bridge._tracing import trace
from onnx_bridge._tracing.evaluator import Values, device_value, evaluate


def _leading_to(target: str, nodes: Sequence[Node], given: Sequence[str]) -> list[Node]:
    wanted, needed = {target}.difference(given), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.outputs):
            needed.append(node)
            wanted.update(name for name in node.reads if name not in given)
    return needed[::-1]


def _copied(b: Builder, graph: Graph, names: dict[str, str]) -> Graph:
    """`graph` with new names for what it defines. `names` holds the replacements so far, which win."""

    def define(name: str) -> str:
        if not name:
            return name
        names.setdefault(name, fresh := b.name())
        return fresh

    inputs, nodes = list(map(define, graph.inputs)), []
    for node in graph.nodes:
        operands = [names.get(name, name) for name in node.inputs]
        attributes = {
            key: _copied(b, value, names) if isinstance(value, Graph) else value
            for key, value in node.attributes.items()
        }
        outputs = list(map(define, node.outputs))
        nodes.append(dataclasses.replace(node, inputs=operands, outputs=outputs, attributes=attributes))
    return Graph(inputs, [names.get(name, name) for name in graph.outputs], nodes, graph.output_types)


@rewrite("ai.onnx.preview.training::Gradient")
def gradient(b: Builder, *inputs: str, xs: tuple[str, ...], y: str, zs: tuple[str, ...] = ()) -> list[str]:
    if len(inputs) != len(xs) + len(zs) or not all(inputs):
        raise ValueError(f"it takes an input for each of {[*xs, *zs]}, got {sum(map(bool, inputs))}")
    if unknown := [name for name in (*xs, *zs) if name not in b.model.names]:
        raise ValueError(f"the graph has no value named '{unknown[0]}'")
    nodes = _leading_to(y, b.nodes, (*xs, *zs))
    if not nodes and y not in (*xs, *zs):
        raise NotImplementedError(f"'{y}' must be computed before the node, and in the main graph")
    body = _copied(b, Graph(list(xs), [y], nodes), dict(zip(zs, inputs[len(xs) :], strict=True)))
    return b.add_many("jaxops::Differentiate", inputs[: len(xs)], len(xs), body=body)


# It has no padding rule: the garbage in padded rows would reach the gradient of whatever all rows share.
@op("jaxops::Differentiate", heavy=True)
def differentiate(*points: Array, body: Graph, values: Values) -> tuple[Array, ...]:
    """The gradient of the sum of the body's output."""
    state = trace.current()
    for name in body.captures:
        require_static(values[name])

    def total(arguments: tuple[Array, ...], fault: Array) -> tuple[Array, Array | None]:
        with state.scope(fault):
            scope = ChainMap(dict(zip(body.inputs, arguments, strict=True)), values)
            evaluate(body.nodes, scope)
            return jaxops.reduce_sum(device_value(scope[body.outputs[0]])), state.fault

    gradients, state.fault = jax.grad(total, has_aux=True)(points, state.fault_so_far())
    return gradients
