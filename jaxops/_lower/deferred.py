"""Putting the pass off until JAX lowers the whole program, so that it comes after `grad` and `vmap`.

A backward pass is then just more products and convolutions, and no kernel needs a rule of its own.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, Primitive, Var, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from jaxops._core.operation import Call, Operation, by_definition, replaced
from jaxops._core.settings import Settings, will_be_lowered
from jaxops._kernels.cpu.call import KernelCall, may_use_kernels
from jaxops._lower.program import Program
from jaxops._lower.reading import DEFERRED
from jaxops._primitives.constant import FEW

P = ParamSpec("P")
R = TypeVar("R")


def lowered(function: Callable[P, R]) -> Callable[P, R]:
    """Have the pass lower all that a function does together. It may close over arrays, and must return a pytree."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if by_definition.value or (will_be_lowered.value and not jax.sharding.get_abstract_mesh().manual_axes):
            return function(*args, **kwargs)
        return _deferred(lambda: function(*args, **kwargs))

    return call


def _deferred(function: Callable[[], R]) -> R:
    with will_be_lowered(True):
        traced, types = jax.make_jaxpr(function, return_shape=True)()
    if traced.effects:
        return jax.tree.unflatten(jax.tree.structure(types), jaxpr_as_fun(traced)())
    jaxpr, given = traced.jaxpr, dict(zip(traced.jaxpr.constvars, traced.consts, strict=True))
    kept = {name: x for name, x in given.items() if not isinstance(x, jax.core.Tracer) and x.size <= FEW}
    operands = {name: x for name, x in given.items() if name not in kept}
    # An operand that is returned as it came, as a weight is for the backward pass, must not be copied.
    passed = {at: operands[x] for at, x in enumerate(jaxpr.outvars) if isinstance(x, Var) and x in operands}
    computed = [at for at in range(len(jaxpr.outvars)) if at not in passed]
    inner = rebound(jaxpr, kept, list(operands), [jaxpr.outvars[at] for at in computed])
    results = _primitive.bind(*operands.values(), jaxpr=inner, settings=Settings.current())
    passed.update(zip(computed, results, strict=True))
    return jax.tree.unflatten(jax.tree.structure(types), [passed[at] for at in sorted(passed)])


def rebound(jaxpr: Jaxpr, constants: dict[Var, Any], inputs: list[Var], outputs: list[Any]) -> ClosedJaxpr:
    """The same equations, with other constants, inputs and results."""
    debug = jaxpr.debug_info._replace(arg_names=None, result_paths=None)
    return ClosedJaxpr(Jaxpr(list(constants), inputs, outputs, jaxpr.eqns, debug_info=debug), list(constants.values()))


def _evaluate(*operands: Any, jaxpr: ClosedJaxpr, settings: Settings) -> list[Array]:
    return jaxpr_as_fun(jaxpr)(*operands)


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, jaxpr: ClosedJaxpr, settings: Settings) -> Any:
    """Two programs: the values with what the tangents need of them, and the tangents, which are linear."""
    moving = {at: tangent for at, tangent in enumerate(tangents) if type(tangent) is not ad.Zero}
    floats = [at for at, each in enumerate(jaxpr.out_avals) if jnp.issubdtype(each.dtype, jnp.inexact)]

    def forward(given: dict[int, Array]) -> tuple[list[Array], list[Array]]:
        results = jaxpr_as_fun(jaxpr)(*replaced(primals, given))
        return [results[at] for at in floats], results

    with settings.active():
        linear, results = _deferred(
            lambda: jax.linearize(forward, {at: primals[at] for at in moving}, has_aux=True)[1:]
        )
        changes = _deferred(lambda: linear(moving))
    zeros = [ad.Zero(each.to_tangent_aval()) for each in jaxpr.out_avals]
    return results, replaced(zeros, zip(floats, changes, strict=True))


def _transpose(cotangents: Sequence[Any], *operands: Any, jaxpr: ClosedJaxpr, settings: Settings) -> list[Any]:
    linear = {at: each.aval for at, each in enumerate(operands) if ad.is_undefined_primal(each)}
    given = {at: each for at, each in enumerate(cotangents) if type(each) is not ad.Zero}

    def forward(values: dict[int, Array]) -> dict[int, Array]:
        results = jaxpr_as_fun(jaxpr)(*replaced(operands, values))
        return {at: results[at] for at in given}

    with settings.active():
        found = _deferred(lambda: jax.linear_transpose(forward, linear)(given)[0]) if given else {}
    return list(map(found.get, range(len(operands))))


def _batch(operands: Sequence[Array], axes: Sequence[int | None], *, jaxpr: ClosedJaxpr, settings: Settings) -> Any:
    with settings.active():
        results = _deferred(lambda: jax.vmap(jaxpr_as_fun(jaxpr), tuple(axes))(*operands))
    return results, [0] * len(results)


def _lower(context: mlir.LoweringRuleContext, *operands: Any, jaxpr: ClosedJaxpr, settings: Settings) -> Any:
    def run(*arrays: Array) -> list[Array]:
        with settings.active(), will_be_lowered(False):
            return Program(jaxpr, native=may_use_kernels(context, settings.platform)).bind(*arrays)

    return mlir.lower_fun(run)(context, *operands)


def _lower_alone(context: mlir.LoweringRuleContext, *operands: Any, call: Call) -> Any:
    """A heavy primitive that no pass has seen gets one of its own."""
    return _lower(
        context,
        *operands,
        jaxpr=jax.make_jaxpr(lambda *arrays: call(*arrays))(*context.avals_in),
        settings=call.settings,
    )


_primitive = Primitive(DEFERRED)
_primitive.multiple_results = True
_primitive.def_impl(_evaluate)
_primitive.def_abstract_eval(lambda *_, jaxpr, settings: jaxpr.out_avals)
mlir.register_lowering(_primitive, _lower)
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
for _operation in Operation.__subclasses__():
    if _operation.has_kernel and _operation is not KernelCall:
        mlir.register_lowering(_operation.primitive, _lower_alone)
