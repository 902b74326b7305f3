"""From a jaxpr to a graph. Calls are inlined, and since derivatives are taken by now, so are custom ones."""

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from jaxops._core.arithmetic import Rounded
from jaxops._core.operation import Call
from jaxops._core.settings import Settings
from jaxops._core.true_sizes import Unread
from jaxops._kernels.cpu import library
from jaxops._kernels.cpu.call import KernelCall
from jaxops._lower.building import Builder, bound, constant, finished, operation_node
from jaxops._lower.graph import Graph, Node, Origin, Value, source_of
from jaxops._lower.known import Known
from jaxops._primitives.constant import Constant

AsConstant: TypeAlias = Callable[[Any], Constant | None]
DEFERRED, MAPPED = "jaxops_deferred", "jaxops_mapped"
_CALLS = ("closed_call", "custom_jvp_call", "custom_vjp_call", "eval_jaxpr", "jit", "remat2", DEFERRED, MAPPED)
_IDENTITIES = ("stop_gradient", "name")
_Scope = type(source_info_util.new_name_stack("scope").stack[0])


def read(
    jaxpr: ClosedJaxpr, known: Sequence[Known | None], as_constant: AsConstant, made: list[Node], *, native: bool
) -> Graph:
    """`known` has an entry for each input. Unless `native`, the graph is to do without our CPU kernels."""
    reader = _Reader(as_constant, made, native)
    inputs = [
        Value(getattr(each, "shape", ()), getattr(each, "dtype", None), known=facts)  # type: ignore[arg-type]
        for each, facts in zip(jaxpr.in_avals, known, strict=True)
    ]
    graph = Graph(inputs, reader.nodes, reader.inline(jaxpr, inputs, source_info_util.new_name_stack(), ""))
    reader.note_unread(graph)
    graph.tidy()
    return graph


class _Reader:
    def __init__(self, as_constant: AsConstant, made: list[Node], native: bool) -> None:
        self.nodes: list[Node] = []
        self._made = made
        self._as_constant, self._native, self._unread = as_constant, native, list[Node]()
        self._settings = self._allowed(Settings.current())

    def _allowed(self, settings: Settings) -> Settings:
        return settings if self._native else settings._replace(instructions=library.NONE)

    def _constant(self, array: Any) -> Value:
        value = constant(array)
        if value.known is None and (found := self._as_constant(array)) is not None:
            value.known = Known.of_constant(found)
        return value

    def inline(
        self, called: ClosedJaxpr | Jaxpr, inputs: Sequence[Value], names: source_info_util.NameStack, label: str
    ) -> list[Value]:
        jaxpr = getattr(called, "jaxpr", called)
        values = dict(zip(jaxpr.constvars, map(self._constant, getattr(called, "consts", ())), strict=True))
        values.update(zip(jaxpr.invars, inputs, strict=True))

        def value_of(atom: Var | Literal) -> Value:
            return constant(atom.val) if isinstance(atom, Literal) else values[atom]

        for equation in jaxpr.eqns:
            own = equation.source_info.name_stack
            scopes = [label] * bool(label) + [each.name for each in own.stack if type(each) is _Scope]
            origin = Origin(equation, names + own if own.stack else names, "/".join(scopes), self._settings, self._made)
            values.update(zip(equation.outvars, self._add(origin, list(map(value_of, equation.invars))), strict=True))
        return list(map(value_of, jaxpr.outvars))

    def _add(self, origin: Origin, inputs: list[Value]) -> list[Value]:
        equation = origin.equation
        kind, params = equation.primitive.name, equation.params
        if (body := called_by(equation)) is not None:
            return self._call(origin, body, inputs)
        if kind in _IDENTITIES or (kind == "convert_element_type" and _changes_nothing(equation)):
            return inputs
        types: list[Any] = [each.aval for each in equation.outvars]
        if _is_reshape(kind, inputs, types):
            if kind == "reshape" and params["dimensions"] is not None:
                inputs = [Builder(origin).transpose(inputs[0], params["dimensions"])]
            node = Node("reshape", lax.reshape, inputs, {"new_sizes": types[0].shape}, origin)
        elif isinstance(call := params.get("call"), Call):
            if isinstance(call.operation, Rounded):
                source_of(inputs[0]).rounds = True
                return inputs
            settings = self._allowed(call.settings)
            node = operation_node(call.operation, call.operands(inputs), origin._replace(settings=settings))
            if isinstance(call.operation, KernelCall) and self._native:
                node.function = bound
            if isinstance(call.operation, Unread):
                self._unread.append(node)
        else:
            function = functools.partial(bind, equation.primitive)
            node = Node(_kind_of(kind, params), function, inputs, params, origin)
            node.has_effects = bool(equation.effects)
        self.nodes.append(node)
        return finished(node, types)

    def _call(self, origin: Origin, body: ClosedJaxpr | Jaxpr, inputs: list[Value]) -> list[Value]:
        kind, params = origin.equation.primitive.name, origin.equation.params
        if needs_barrier(origin.equation):
            barrier = Builder(origin).node("barrier", lambda *each: lax.optimization_barrier(each), inputs, inputs[0])
            assert barrier.node is not None
            inputs = finished(barrier.node, inputs)
        outer = self._settings
        self._settings = self._allowed(params["settings"]) if kind == DEFERRED else outer
        outputs = self.inline(body, inputs, origin.names, origin.label)
        self._settings = outer
        return outputs

    def note_unread(self, graph: Graph) -> None:
        """Tell each node which part of its result is read. That holds only where nothing else reads the result."""
        if not self._unread:
            return
        counts = Counter([*graph.outputs, *(each for node in self.nodes for each in node.reads)])
        for mark in self._unread:
            value, *sizes = mark.inputs
            if counts[value] == 1 and value.node is not None and len(value.node.outputs) == 1:
                value.node.sizes = sizes
            mark.output.replacement = value
        for mark in reversed(self._unread):
            source_of(mark.inputs[0]).rounds |= mark.output.rounds


def bind(primitive: Any, /, *operands: Any, **params: Any) -> Any:
    return primitive.bind(*operands, **primitive.get_bind_params(params))


def _kind_of(name: str, params: Mapping[str, Any]) -> str:
    """The rules know a primitive by its name, so one that is given more to do goes by another."""
    if name == "reshape" or any(params.get(each) is not None for each in ("accuracy", "out_dtype")):
        return f"{name} with options"
    return "add" if name == "add_any" else name


def called_by(equation: JaxprEqn) -> ClosedJaxpr | Jaxpr | None:
    """The body of a call that itself means nothing to the compiler."""
    if equation.primitive.name not in _CALLS or equation.ctx.xla_metadata:
        return None
    shardings = (*equation.params.get("in_shardings", ()), *equation.params.get("out_shardings", ()))
    body = equation.params.get("call_jaxpr", equation.params.get("jaxpr"))
    return None if any(isinstance(each, jax.sharding.Sharding) for each in shardings) else body


def needs_barrier(call: JaxprEqn) -> bool:
    """A checkpoint must not reuse the forward pass."""
    return bool(call.params.get("differentiated") and call.params.get("prevent_cse"))


def _changes_nothing(equation: JaxprEqn) -> bool:
    return equation.invars[0].aval == equation.outvars[0].aval


def _is_reshape(kind: str, inputs: Sequence[Value], types: Sequence[Any]) -> bool:
    if kind not in ("reshape", "squeeze", "broadcast_in_dim") or types[0].sharding.mesh.explicit_axes:
        return False
    if kind != "broadcast_in_dim":
        return True
    before, after = ([size for size in each.shape if size != 1] for each in (inputs[0], types[0]))
    return before == after
