"""Removing what is unused or computed twice."""

from collections.abc import Hashable

import numpy as np

from onnx_bridge._graph.nodes import Graph, Model

_SMALL = 32


def drop_unused(model: Model) -> None:
    for graph in list(model.graph.walk()):
        wanted, kept = set(graph.outputs), []
        for node in reversed(graph.nodes):
            if not wanted.isdisjoint(node.outputs):
                kept.append(node)
                wanted.update(node.reads)
        graph.nodes = kept[::-1]
    for name in model.constants.keys() - wanted:
        del model.constants[name]


def merge_duplicates(model: Model) -> None:
    """Merge equal small constants, and nodes that compute the same. Random and host nodes are left alone."""
    names: dict[str, str] = {}
    seen: dict[Hashable, str] = {}
    for name, value in model.constants.items():
        if value.size <= _SMALL and value.dtype != object and (first := seen.setdefault(_key(value), name)) != name:
            names[name] = first
    _merge_nodes(model.graph, names)


def _merge_nodes(graph: Graph, names: dict[str, str]) -> None:
    """`names` maps each value that is gone to its twin, and gains those of `graph`."""
    earlier: dict[Hashable, list[str]] = {}
    kept = []
    for node in graph.nodes:
        node.inputs = [names.get(name, name) for name in node.inputs]
        for subgraph in node.subgraphs:
            _merge_nodes(subgraph, names)
        twin = node.inputs if node.kind == "Identity" else node.outputs
        if node.kind != "Identity" and not (node.op.random or node.op.on_host or node.subgraphs):
            attributes = [(name, _key(value)) for name, value in sorted(node.attributes.items())]
            twin = earlier.setdefault((node.op, *node.inputs, *attributes, *map(bool, node.outputs)), node.outputs)
        if twin is node.outputs:
            kept.append(node)
        else:
            names.update((name, same) for name, same in zip(node.outputs, twin, strict=True) if name)
    graph.nodes, graph.outputs = kept, [names.get(name, name) for name in graph.outputs]


def _key(value: object) -> Hashable:
    if isinstance(value, np.ndarray):
        return (value.dtype, value.shape, value.tobytes())
    return repr(value) if isinstance(value, (int, float, str, tuple)) else id(value)
