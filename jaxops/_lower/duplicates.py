"""Merging nodes that compute the same. XLA would too, but only after each has been traced and converted.

Half of a padded program can be such nodes, since every operator works out its own masks and sizes.
"""

from collections.abc import Hashable

import jax

from jaxops._lower.graph import ELEMENTWISE, Graph, Node, Value

_PURE = ELEMENTWISE | {"broadcast_in_dim", "concatenate", "gather", "iota", "reshape", "slice", "split"}


def merge_duplicates(graph: Graph) -> None:
    """It must come after fusion, which a second reader would prevent."""
    firsts: dict[Hashable, Node] = {}
    twins: dict[Value | None, Value] = {}
    kept = []
    for node in graph.nodes:
        node.inputs = [twins.get(each, each) for each in node.inputs]
        if node.kind in _PURE and (first := firsts.setdefault(_key(node), node)) is not node:
            twins.update(zip(node.outputs, first.outputs, strict=True))
        else:
            kept.append(node)
    graph.nodes, graph.outputs = kept, [twins.get(each, each) for each in graph.outputs]


def _key(node: Node) -> Hashable:
    context = node.origin.equation.ctx
    if context.xla_metadata or getattr(context, "compute_type", None):  # JAX 0.12 has no such field
        return node
    inputs, rounding = map(_identity, node.inputs), (each.rounds for each in node.outputs)
    return node.kind, node.origin.settings.platform, *inputs, *rounding, *node.params.items()


def _identity(value: Value | None) -> Hashable:
    """Each use of a literal is a `Value` of its own."""
    if value is None or value.array is None or value.known is None or value.known.recipe.kind != "literal":
        return value
    return value.known.recipe, value.rounds, jax.typeof(value.array).weak_type
