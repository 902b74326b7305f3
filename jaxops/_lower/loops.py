"""Lowering the bodies of loops and branches. What is constant outside is constant inside, and is packed once."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxprs_in_params

from jaxops._core.control import while_each
from jaxops._core.operation import Call
from jaxops._lower.graph import Graph, Node
from jaxops._lower.known import Known
from jaxops._primitives.constant import Constant

Lower: TypeAlias = Callable[[ClosedJaxpr, Sequence[Known | None]], Graph]
Body: TypeAlias = Callable[..., list[Array]]
HEAVY = ("dot_general", "conv_general_dilated", "reduce_window_max", "reduce_window_sum")


def has_work(jaxpr: Jaxpr, seen: set[Jaxpr] | None = None) -> bool:
    """Whether the pass has anything to do in it."""
    seen = set() if seen is None else seen
    if jaxpr in seen:
        return False
    seen.add(jaxpr)
    for equation in jaxpr.eqns:
        operation = call.operation if isinstance(call := equation.params.get("call"), Call) else None
        if equation.primitive.name in HEAVY or isinstance(operation, Constant) or (operation and operation.has_kernel):
            return True
        if any(has_work(each, seen) for each in jaxprs_in_params(equation.params)):
            return True
    return False


def lower_bodies(node: Node, lower: Lower) -> None:
    """Give a loop or a branch lowered `bodies`. Its function then takes those, as functions, in their place."""
    if node.kind not in ("scan", "while", "cond") or node.params.get("branches_platforms") is not None:
        return
    if not any(map(has_work, jaxprs_in_params(node.params))):
        return
    params, count = node.params, len(node.inputs)
    bodies: list[tuple[ClosedJaxpr, range, int]]  # each, the inputs that never change in it, and its other inputs
    if node.kind == "cond":
        bodies, node.function, options = [(each, range(1, count), 0) for each in params["branches"]], _switch, {}
    elif node.kind == "while":
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        bodies = [(params["cond_jaxpr"], range(first), count - second)]
        bodies += [(params["body_jaxpr"], range(first, second), count - second)]
        node.function, options = _while, {"first": first, "second": second}
    else:
        body = params["jaxpr"]
        first, carried = scan_counts(body, node.inputs, node.outputs)
        bodies = [(body, range(first), count - first)]
        options = {name: params[name] for name in ("length", "reverse", "unroll")}
        node.function, options = _scan, options | {"fixed": first, "carried": carried}
    graphs = [lower(each, [node.inputs[at].known for at in fixed] + [None] * rest) for each, fixed, rest in bodies]
    node.params = {"bodies": graphs, **options}
    needed: dict[int, bool] = {}
    for graph, (_, fixed, _) in zip(graphs, bodies, strict=True):
        readers = graph.readers()
        for at, value in zip(fixed, graph.inputs, strict=False):
            needed[at] = needed.get(at, False) or (value in readers and value.array is None)
    node.inputs = [each if needed.get(at, True) else None for at, each in enumerate(node.inputs)]


def scan_counts(body: ClosedJaxpr, inputs: Sequence[Any], outputs: Sequence[Any]) -> tuple[int, int]:
    """How many of a scan's inputs are fixed, and how many carried. JAX's versions say that in different ways."""
    whole, carried = (
        sum(len(getattr(a, "shape", ())) == len(getattr(b, "shape", ())) for a, b in zip(inner, outer, strict=True))
        for inner, outer in ((body.in_avals, inputs), (body.out_avals, outputs))
    )
    return whole - carried, carried


def _switch(index: Array, *operands: Any, bodies: Sequence[Body]) -> list[Array]:
    return lax.switch(index, bodies, *operands)


def _while(*operands: Any, bodies: Sequence[Body], first: int, second: int) -> list[Array]:
    goes_on, advance = bodies
    return while_each(
        lambda state: goes_on(*operands[:first], *state)[0],
        lambda state: advance(*operands[first:second], *state),
        list(operands[second:]),
    )


def _scan(*operands: Any, bodies: Sequence[Body], fixed: int, carried: int, **options: Any) -> list[Array]:
    def advance(state: list[Array], rows: list[Array]) -> tuple[list[Array], list[Array]]:
        results = bodies[0](*operands[:fixed], *state, *rows)
        return results[:carried], results[carried:]

    start, stacked = list(operands[fixed : fixed + carried]), list(operands[fixed + carried :])
    state, stacked = lax.scan(advance, start, stacked, **options)
    return [*state, *stacked]
