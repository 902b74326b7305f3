"""Keeping the side of a Where that is not chosen out of the gradient.

`Where(x > 0, Sqrt(x), 0)` is finite everywhere, but for a negative x its gradient is zero times NaN. So each value
that enters such a branch gets a gradient only where the branch is chosen. No result changes.
"""

from collections import Counter

from jaxops.extend import same_shape
from onnx_bridge._graph.nodes import Builder, Graph, Model, Node
from onnx_bridge._graph.traits import Trait

# Operators that can make an infinity or a NaN of ordinary numbers.
_SINGULAR = frozenset(
    {"Acos", "Acosh", "Asin", "Atanh", "Cosh", "Div", "Exp", "Expm1", "Log", "Log1p", "Mod", "Pow", "Reciprocal"}
    | {"Sinh", "Sqrt"}
)


def guard_branch_gradients(model: Model) -> None:
    for graph in model.graph.walk():
        uses = Counter([*(name for node in graph.nodes for name in node.reads), *graph.outputs])
        producers = {name: node for node in graph.nodes for name in node.outputs}
        for where in [node for node in graph.nodes if node.kind == "Where"]:
            for position in (1, 2):
                branch = _branch(where.inputs[position], producers, uses)
                if any(node.kind in _SINGULAR for node in branch):
                    for guard in _guard(model, graph, where, branch, chosen=position == 1):
                        producers[guard.outputs[0]] = guard
                    uses = Counter([*(name for node in graph.nodes for name in node.reads), *graph.outputs])


def _branch(result: str, producers: dict[str, Node], uses: Counter[str]) -> list[Node]:
    """The elementwise nodes that serve only one use of `result`, in an order in which they can run."""
    found: list[Node] = []
    seen: Counter[str] = Counter()
    pending = [result]
    while pending:
        seen[name := pending.pop()] += 1
        node = producers.get(name)
        if node is not None and seen[name] == uses[name] and _is_pointwise(node):
            found.append(node)
            pending += filter(None, _broadcast_inputs(node))
    return found[::-1]


def _is_pointwise(node: Node) -> bool:
    if node.kind in ("Cast", "jaxops::GradientWhere"):
        return True
    return node.has(Trait.ELEMENTWISE) and node.op.differentiable and len(node.outputs) == 1


def _broadcast_inputs(node: Node) -> list[str]:
    """A guard gives a value the condition's shape, which a parameter such as a bound of Clip cannot have."""
    return node.inputs[:1] if node.op.padding is same_shape else node.inputs


def _guard(model: Model, graph: Graph, where: Node, branch: list[Node], *, chosen: bool) -> list[Node]:
    """Move `branch` next to `where`, so that the condition comes first, and guard its inputs. Returns the guards."""
    builder = Builder(model, where.origin)
    names = {node.outputs[0]: node.outputs[0] for node in branch}
    for node in branch:
        for at, name in enumerate(_broadcast_inputs(node)):
            if name:
                if name not in names:
                    names[name] = builder.add("jaxops::GradientWhere", where.inputs[0], name, chosen=chosen)
                node.inputs[at] = names[name]
    others = [node for node in graph.nodes if node not in branch]
    at = others.index(where)
    graph.nodes = [*others[:at], *builder.nodes, *branch, *others[at:]]
    return builder.nodes
