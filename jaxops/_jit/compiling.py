"""From a traced function to one that runs: through the pass where our kernels serve, and else as `jax.jit` would."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import jax
from jax.extend.core import Jaxpr, jaxpr_as_fun, jaxprs_in_params

from jaxops._core.operation import is_on_mesh
from jaxops._jit.executables import Family
from jaxops._kernels.cpu import library
from jaxops._lower.deferred import lowered
from jaxops._lower.loops import has_work

Runner: TypeAlias = Callable[[Sequence[Any]], Any]  # from the flat arguments to the results


def may_use_kernels(arguments: Iterable[Any]) -> bool:
    arrays = [each for each in arguments if isinstance(each, jax.Array)]
    devices = {device.platform for each in arrays for device in each.devices()}
    return library.is_usable() and devices <= {"cpu"} and not is_on_mesh(map(jax.typeof, arrays))


def family_for(traced: jax.stages.Traced, arguments: Sequence[Any]) -> Family | None:
    """None where the pass has nothing to give."""
    jaxpr = traced.jaxpr.jaxpr
    is_ours = may_use_kernels(arguments) and has_work(jaxpr) and not _uses_a_mesh(jaxpr, set())
    return Family(traced, arguments) if is_ours else None


def runner_for(traced: jax.stages.Traced, arguments: Sequence[Any], *, has_operators: bool) -> Runner:
    """Nothing else keeps what it compiles. `has_operators` says that the function binds primitives of ours."""
    if (family := family_for(traced, arguments)) is not None:
        return family
    function, results = jaxpr_as_fun(traced.jaxpr), jax.tree.structure(traced.out_info)
    jitted = jax.jit(
        named(lowered(function) if has_operators else function, traced.fun_name), donate_argnums=donated(traced)
    )
    return lambda given: jax.tree.unflatten(results, jitted(*given))


def named(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """A new function, which JAX's caches have never seen. JAX names a compiled program after it."""

    def call(*arrays: Any) -> Any:
        return function(*arrays)

    call.__name__ = name
    return call


def donated(traced: jax.stages.Traced) -> list[int]:
    """The positions among its flat arguments."""
    return [at for at, each in enumerate(jax.tree.leaves(traced.args_info)) if each.donated]


def heading(types: Sequence[str]) -> str:
    """The line that `explain` has for a kind of call."""
    return f"called with {'..., ' * (len(types) > 3)}{', '.join(types[-3:])}:"


def described(runner: Runner | None, arguments: int) -> Iterator[str]:
    """The lines for `explain`."""
    if not isinstance(runner, Family):
        yield "all is left to XLA"
        return
    for executable in runner.executables[-1:]:
        yield f"{len(executable.places)} of {arguments} arguments are packed once"
        yield from (line for each in executable.decisions for line in str(each).splitlines())


def _uses_a_mesh(jaxpr: Jaxpr, seen: set[Jaxpr]) -> bool:
    seen.add(jaxpr)
    for equation in jaxpr.eqns:
        sharding = getattr(equation.outvars[0].aval, "sharding", None) if equation.outvars else None
        if equation.primitive.name in ("shard_map", "sharding_constraint") or (sharding and not sharding.mesh.empty):
            return True
        if any(each not in seen and _uses_a_mesh(each, seen) for each in jaxprs_in_params(equation.params)):
            return True
    return False
