"""The function that `jaxops.jit` returns."""

import functools
import inspect
import sys
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Generic, ParamSpec, TypeVar, overload

import jax
from jax.extend.core import Jaxpr, get_opaque_trace_state, jaxprs_in_params

from jaxops._core.operation import is_on_mesh
from jaxops._core.settings import will_be_lowered
from jaxops._jit.executables import Family
from jaxops._kernels.cpu import library
from jaxops._lower.deferred import lowered
from jaxops._lower.loops import has_work

P = ParamSpec("P")
R = TypeVar("R")

_OWN_OPTIONS = {"static_argnums", "static_argnames", "donate_argnums", "donate_argnames"}
_nothing = jax.jit(lambda: None)  # its jaxpr is another whenever a setting that affects tracing is
with jax.core.eval_context():
    _EAGER = get_opaque_trace_state()


@overload
def jit(function: Callable[P, R], /, **options: Any) -> "Jitted[P, R]": ...
@overload
def jit(**options: Any) -> Callable[[Callable[P, R]], "Jitted[P, R]"]: ...
def jit(function: Callable[P, R] | None = None, /, **options: Any) -> Any:
    """`jax.jit`, with our kernels on a CPU. It takes the same options, and on other devices it is `jax.jit`.

    It finds the products, convolutions, pools, normalisations, activations and attention in ordinary JAX code, and in
    its gradients. A weight that is a JAX array is packed once, and that copy is kept for as long as the array lives.
    Weights that are donated, trained or often replaced are not packed, nor are any under another transformation.
    The result has a method `explain()`, which lists the kernels.

    >>> layer = jaxops.jit(lambda x, w, b: jax.nn.relu(x @ w + b))
    >>> layer(jnp.ones((8, 64)), jnp.ones((64, 32)), jnp.ones(32))[0, 0]
    Array(65., dtype=float32)
    """
    return functools.partial(Jitted, **options) if function is None else Jitted(function, **options)


class Jitted(Generic[P, R]):
    """`lower`, `trace` and `eval_shape` are those of `jax.jit`. What they compile packs its weights in every call."""

    def __init__(self, function: Callable[P, R], **options: Any) -> None:
        if not callable(function):
            raise TypeError(f"jit takes a function, got {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self._function, self._options = function, options

        @functools.wraps(function, updated=())
        def for_any_caller(*args: P.args, **kwargs: P.kwargs) -> R:
            arrays = [each for each in jax.tree.leaves((args, kwargs)) if isinstance(each, jax.Array)]
            is_ours = library.is_usable() and not is_on_mesh(map(jax.typeof, arrays))
            return (lowered(function) if is_ours else function)(*args, **kwargs)

        self._general: Any = jax.jit(for_any_caller, **options)
        self.lower, self.trace, self.eval_shape = self._general.lower, self._general.trace, self._general.eval_shape
        self._static = _static_arguments(function, options.get("static_argnums"), options.get("static_argnames"))
        self._has_other_options = not _OWN_OPTIONS.issuperset(options)
        self._families: weakref.WeakKeyDictionary[object, dict[Hashable, Family | None]] = weakref.WeakKeyDictionary()
        self._last: tuple[object, Hashable, Family | None] = None, None, None

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if self._has_other_options or get_opaque_trace_state() != _EAGER or jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            return self._general(*args, **kwargs)
        traced, static = self._split(args, kwargs) if self._static else ((args, kwargs), ())
        leaves, structure = jax.tree.flatten(traced)
        try:
            key = structure, static, *[getattr(each, "aval", None) or (jax.typeof(each),) for each in leaves]
        except TypeError:
            return self._general(*args, **kwargs)  # it names the argument that is no array
        context = _nothing.trace().jaxpr
        last_context, last_key, family = self._last
        if context is not last_context or key != last_key:  # comparing is quicker than hashing
            families = self._families.setdefault(context, {})
            if key not in families:
                families[key] = self._family(args, kwargs, leaves)
            self._last = context, key, (family := families[key])
        return self._general(*args, **kwargs) if family is None else family(leaves)

    def _split(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[object, tuple[object, ...]]:
        """The traced arguments as `jax.jit` arranges them, and the others."""
        static = {at: x for at, x in enumerate(args) if at in self._static or at - len(args) in self._static}
        static |= {name: x for name, x in kwargs.items() if name in self._static}  # type: ignore[misc]
        traced = (
            [x for at, x in enumerate(args) if at not in static],
            {k: x for k, x in kwargs.items() if k not in static},
        )
        return traced, tuple((place, type(x), x) for place, x in static.items())

    def _family(self, args: Sequence[Any], kwargs: dict[str, Any], leaves: Sequence[Any]) -> Family | None:
        """None where the call is left to `jax.jit`."""
        devices = {device.platform for each in leaves if isinstance(each, jax.Array) for device in each.devices()}
        if not (library.is_usable() and devices <= {"cpu"}) or is_on_mesh(map(jax.typeof, leaves)):
            return None
        with will_be_lowered(True):
            traced = self._general.trace(*args, **kwargs)
        jaxpr = traced.jaxpr.jaxpr
        return Family(traced, leaves) if has_work(jaxpr) and not _uses_a_mesh(jaxpr, set()) else None

    def explain(self) -> str:
        """For each set of shapes so far: the kernels with their epilogues, what is left to XLA, and refused fusions."""
        lines = []
        for key, family in (each for families in list(self._families.values()) for each in list(families.items())):
            types = [each[0] if isinstance(each, tuple) else each for each in key[2:]]  # type: ignore[index]
            shown = ", ".join(each.str_short() for each in types[-3:])
            lines.append(f"called with {'..., ' * (len(types) > 3)}{shown}:")
            if family is None:
                lines.append("  all is left to XLA")
            for executable in family.executables[-1:] if family else ():
                lines.append(f"  {len(executable.places)} of {len(types)} arguments are packed once")
                lines += [f"  {line}" for each in executable.decisions for line in str(each).splitlines()]
        return "\n".join(lines) or "It has not been called, except under other transformations or with other options."

    def clear_cache(self) -> None:
        self._general.clear_cache()
        self._families.clear()
        self._last = None, None, None

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., R]:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str | tuple[object, ...]:
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:  # a decorator has taken the function's name
            return name
        return functools.partial(Jitted, **self._options), (self._function,)


def _static_arguments(
    function: Callable[..., object], positions: int | Iterable[int] | None, names: str | Iterable[str] | None
) -> set[int | str]:
    """As in `jax.jit`, the positions follow from the names if only those are given, and the other way round."""
    static: set[int | str] = {positions} if isinstance(positions, int) else {*(positions or ())}
    static |= {names} if isinstance(names, str) else {*(names or ())}
    if (positions is None) != (names is None):
        for at, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD and static & {at, name}:
                static |= {at, name}
    return static


def _uses_a_mesh(jaxpr: Jaxpr, seen: set[Jaxpr]) -> bool:
    seen.add(jaxpr)
    for equation in jaxpr.eqns:
        sharding = getattr(equation.outvars[0].aval, "sharding", None) if equation.outvars else None
        if equation.primitive.name in ("shard_map", "sharding_constraint") or (sharding and not sharding.mesh.empty):
            return True
        if any(each not in seen and _uses_a_mesh(each, seen) for each in jaxprs_in_params(equation.params)):
            return True
    return False
