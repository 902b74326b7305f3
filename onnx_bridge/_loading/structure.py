"""Checks on the structure of a file's graphs: node order, cycles, and what its functions would expand to."""

import graphlib
from collections.abc import Iterator, Mapping, Sequence

import onnx

from onnx_bridge._graph import limits

FunctionKey = tuple[str, str, str]


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def all_nodes(nodes: Sequence[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def all_tensors(proto: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    yield from proto.graph.initializer
    for body in (proto.graph, *proto.functions):
        for node in all_nodes(body.node):
            yield from (tensor for graph in subgraphs(node) for tensor in graph.initializer)
            yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))


def node_name(node: onnx.NodeProto) -> str:
    """The name by which messages know a node: its own, or else its first output's."""
    return node.name or next(filter(None, node.output), node.op_type)


def reads(node: onnx.NodeProto) -> set[str]:
    names = set(node.input)
    for graph in subgraphs(node):
        inner = {value.name for value in graph.output}.union(*map(reads, graph.node))
        inner.difference_update(value.name for value in (*graph.input, *graph.initializer))
        names |= inner.difference(*(each.output for each in graph.node))
    return names - {""}


def constant_name(node: onnx.NodeProto) -> str | None:
    """The value that a Constant node defines, or None for any other node."""
    is_constant = node.op_type == "Constant" and node.domain in ("", "ai.onnx")
    return node.output[0] if is_constant and node.output else None


def sorted_nodes(nodes: Sequence[onnx.NodeProto]) -> Sequence[onnx.NodeProto]:
    """The nodes with each after those that it depends on. A sorted file keeps its order.

    Of several Constant nodes that define one name, the last counts, as in ONNX Runtime.
    """
    nodes = list({constant_name(node) or at: node for at, node in enumerate(nodes)}.values())
    producers: dict[str, int] = {}
    for at, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in producers:
                raise ValueError(f"node '{node_name(node)}' defines the value '{name}' a second time")
            producers[name] = at
    needs = {at: [producers[name] for name in reads(node) if name in producers] for at, node in enumerate(nodes)}
    if all(earlier < at for at, needed in needs.items() for earlier in needed):
        return nodes
    try:
        return [nodes[at] for at in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError as error:
        cycle = " -> ".join(f"'{node_name(nodes[at])}'" for at in error.args[1][:10])
        raise ValueError(f"the graph has a cycle: {cycle}") from None


def check_expansion(nodes: Sequence[onnx.NodeProto], functions: Mapping[FunctionKey, onnx.FunctionProto]) -> None:
    """Refuse recursive functions, and calls that would expand beyond the limit, without expanding any."""
    sizes: dict[FunctionKey, int] = {}

    def size(body: Sequence[onnx.NodeProto], callers: tuple[FunctionKey, ...]) -> int:
        total = 0
        for node in all_nodes(body):
            key = (node.domain, node.op_type, node.overload)
            if key in callers:
                raise ValueError(f"function '{node.op_type}' is recursive")
            if key in functions and key not in sizes:
                if len(callers) >= limits.NESTING:
                    raise ValueError(f"function '{node.op_type}' is nested beyond the limit of {limits.NESTING}")
                sizes[key] = size(functions[key].node, (*callers, key))
            total += 1 + sizes.get(key, 0)
        return total

    if (total := size(nodes, ())) > limits.NODES:
        raise ValueError(f"it expands to {total:,} nodes, beyond the limit of {limits.NODES:,}")
