"""Merging nodes that compute the same. XLA would too, but only after each has been traced and converted.

Half of a padded program can be such nodes, since every operator works out its own masks and sizes.
"""

import itertools
from collections.abc import Hashable

import jax

from jaxops._lower.graph import ELEMENTWISE, Graph, Node, Value

_PRODUCTS = ("dot_general", "jaxops_product", "jaxops_weight_gradient")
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


def share_cleared(graph: Graph) -> None:
    """Where a product needs an array with its padding cleared, all readers get that one, so that only it is stored."""
    if not (nodes := [node for node in graph.nodes if node.kind == "jaxops_cleared"]):
        return
    readers = graph.readers()

    def is_stored(value: Value) -> bool:
        own = [each for each in readers[value] if each is not None]
        return any(is_stored(x.output) if x.kind in ("reshape", "transpose") else x.kind in _PRODUCTS for x in own)

    for node in nodes:
        x, *sizes = node.inputs
        unread = itertools.zip_longest(sizes, x.node.sizes if x.node else ())
        if not (all(size in (None, end) for size, end in unread) and is_stored(node.output)):
            continue
        for other in (each for each in readers[x] if each is not None and each is not node):
            if other.kind == node.kind and (other.inputs, other.params) == (node.inputs, node.params):
                other.output.replacement = node.output
            other.inputs = [node.output if each is x else each for each in other.inputs]
    graph.tidy()
