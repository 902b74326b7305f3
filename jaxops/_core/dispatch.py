"""How a call with padded arguments reaches a padding rule, which knows only ints and `Size`s.

Inside a session or `bucketed`, the sizes are `Size`s already. Anywhere else they are device scalars. The call then
gets a tape of its own, on which each scalar is a traced root, and what the rule assumes wrongly becomes an overflow.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core.meshes import call_auto_sharded
from jaxops._core.overflow import spoiled
from jaxops._core.padded import Padded
from jaxops._core.padding import harmless, is_padded, on_device, padded
from jaxops._core.size import NeedsExact, Size, resolved
from jaxops._core.size_trace import SizeTrace, active_trace

Arguments = Mapping[str, Any]  # by name, as an operator's signature binds them
# The arguments, their sizes and their overflows.
_Inputs = tuple[dict[str, object], Sequence[Array], Sequence[Array | bool]]


def open_parts(values: Iterable[object]) -> Iterator[Padded | Size]:
    """The padded arrays and the sizes among `values`, and in the lists and tuples among them."""
    for value in values:
        if type(value) is Padded or type(value) is Size:
            yield value
        elif isinstance(value, (list, tuple)):
            yield from open_parts(value)


def call_rule(rule: Callable[[Arguments], object], traced: Arguments, static: Arguments, *, jit: bool = True) -> Any:
    """`rule({**traced, **static})`. A device scalar among the `static` arguments stands for a size."""
    parts = list(open_parts(traced.values()))
    if not all(map(is_on_tape, parts)) or any(isinstance(leaf, Array) for leaf in jax.tree.leaves(static)):
        return _call_on_own_tape(rule, traced, static, jit)
    if not (trace := active_trace()).guards_gradients:
        return rule({**traced, **static})
    trace.guards_gradients = False  # once is enough for the operators that this one calls
    try:
        return rule({**jax.tree.map(harmless, traced, is_leaf=is_padded), **static})
    finally:
        trace.guards_gradients = True


def is_on_tape(x: Padded | Size) -> bool:
    """Whether its run-time sizes are all `Size`s, and it has one."""
    if isinstance(x, Size):
        return True
    return x.overflowed is False and Size in (kinds := set(map(type, x.sizes))) and not any(map(_is_scalar, kinds))


def _is_scalar(kind: type) -> bool:
    return issubclass(kind, (jax.core.Tracer, Array, np.ndarray, np.generic))


@dataclasses.dataclass(frozen=True)
class _Slot:
    """A size by its place among the call's scalars. Axes that share a scalar still do on the other side of `jit`."""

    index: int


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Detached:
    """A padded array whose sizes travel apart from it."""

    data: Array
    sizes: tuple[int | _Slot, ...] = dataclasses.field(metadata={"static": True})


class _Scalars:
    """Numbers the distinct run-time sizes that it is shown."""

    def __init__(self, known: Iterable[Array | Size] = ()) -> None:
        self.values: list[Array | Size] = list(known)

    def slot(self, size: Any) -> Any:
        """A `_Slot` for a run-time size. Any other static argument stays as it is."""
        if not isinstance(size, np.generic) and not isinstance(size := resolved(size), (Size, Array, np.ndarray)):
            return size
        if not isinstance(size, Size) and (size.ndim or not jnp.issubdtype(size.dtype, jnp.integer)):
            raise ValueError(
                "a size must be an integer scalar, and other options must be Python values, "
                f"got an array of {size.dtype}{list(size.shape)}"
            )
        if not any(each is size for each in self.values):
            self.values.append(cast(Array | Size, size))
        return _Slot(next(at for at, each in enumerate(self.values) if each is size))

    def detach(self, x: object) -> object:
        if not isinstance(x, Padded):
            return _as_array(x)
        if x.data.ndim != len(x.sizes):
            raise ValueError(
                f"a Padded has {len(x.sizes)} sizes for data of shape {x.data.shape}; for a batch, use jax.vmap"
            )
        if any(
            isinstance(size, int) and isinstance(capacity, int) and not 0 <= size <= capacity
            for size, capacity in zip(x.sizes, x.data.shape, strict=True)
        ):
            raise ValueError(f"the static sizes of a Padded must fit its data {x.data.shape}, got {x.sizes}")
        return _Detached(x.data, tuple(map(self.slot, x.sizes)))

    def on_device(self, start: int = 0) -> list[Array]:
        return [on_device(each) if isinstance(each, Size) else each for each in self.values[start:]]


class _Outcome(NamedTuple):
    results: object
    new_scalars: list[Array]
    overflowed: Array | bool | None


def _as_array(value: object) -> object:
    return value.__jax_array__() if isinstance(value, Size) else value


def _is_detached(value: object) -> bool:
    return isinstance(value, _Detached)


def _filled_in(values: object, scalars: Sequence[Array | Size]) -> Any:
    """The pytree `values`, with a scalar for each `_Slot`."""
    return jax.tree.map(lambda each: scalars[each.index] if isinstance(each, _Slot) else each, values)


def _call_on_own_tape(rule: Callable[[Arguments], object], traced: Arguments, static: Arguments, jit: bool) -> object:
    numbered = _Scalars()
    flags = [x.overflowed for x in open_parts(traced.values()) if isinstance(x, Padded) and x.overflowed is not False]
    detached = jax.tree.map(numbered.detach, dict(traced), is_leaf=is_padded)
    fixed = tuple(jax.tree.map(numbered.slot, dict(static)).items())
    scalars = numbered.on_device()
    outcome = (_jitted_run if jit else _run)((detached, scalars, flags), rule=rule, static=fixed)
    scalars += outcome.new_scalars
    overflowed = False if outcome.overflowed is None else outcome.overflowed

    def attach(x: object) -> object:
        return Padded(x.data, _filled_in(x.sizes, scalars), overflowed) if isinstance(x, _Detached) else x

    return jax.tree.map(attach, outcome.results, is_leaf=_is_detached)


def _run(
    arguments: _Inputs, *, rule: Callable[[Arguments], object], static: tuple[tuple[str, object], ...]
) -> _Outcome:
    detached, scalars, flags = arguments
    capacities: dict[int, int] = {}
    for x in filter(_is_detached, jax.tree.leaves(detached, is_leaf=_is_detached)):
        for size, capacity in zip(x.sizes, x.data.shape, strict=True):
            if isinstance(size, _Slot):
                capacities[size.index] = min(capacity, capacities.get(size.index, capacity))

    with SizeTrace().active() as trace:
        roots = [
            trace.root(jnp.asarray(scalar), capacities.get(at), capacities.get(at), traced=True)
            for at, scalar in enumerate(scalars)
        ]
        flags = [*flags, *((scalars[at] < 0) | (scalars[at] > capacity) for at, capacity in capacities.items())]

        def attach(x: object) -> object:
            return harmless(padded(x.data, _filled_in(x.sizes, roots))) if isinstance(x, _Detached) else x

        try:
            results = rule(jax.tree.map(attach, detached, is_leaf=_is_detached) | _filled_in(dict(static), roots))
        except NeedsExact:
            name = getattr(rule, "__name__", "this operator").lstrip("_")
            raise ValueError(
                f"{name} needs a static size where it got a run-time one; trim() first, or use bucketed"
            ) from None
        flags = [*flags, *([] if trace.failed is None else [trace.failed])]
        overflowed = functools.reduce(jnp.logical_or, flags) if flags else None
        if overflowed is not None:
            results = jax.tree.map(_as_array, results, is_leaf=is_padded)
            results = spoiled(results, overflowed, detached)
        numbered = _Scalars(roots)
        results = jax.tree.map(numbered.detach, results, is_leaf=is_padded)
        return _Outcome(results, numbered.on_device(len(roots)), overflowed)


@functools.partial(jax.jit, static_argnames=("rule", "static"))
def _jitted_run(
    arguments: _Inputs, *, rule: Callable[[Arguments], object], static: tuple[tuple[str, object], ...]
) -> _Outcome:
    return call_auto_sharded(functools.partial(_run, rule=rule, static=static), arguments)
