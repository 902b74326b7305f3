"""Any JAX function of `Padded` arrays. It is traced with a symbol for each run-time size."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, overload

import jax
from jax import Array
from jax.extend.core import ClosedJaxpr

from jaxops._core.dispatch import Arguments, call_rule, open_parts
from jaxops._core.operation import replaced
from jaxops._core.overflow import spoiled
from jaxops._core.padded import Padded, Tensor, TensorLike, implements
from jaxops._core.padding import align, as_tensor, holds, is_padded, on_device, padded, raw, refit
from jaxops._core.size import Size
from jaxops._core.size_trace import active_trace
from jaxops._jit.mapped import WAY_OUT, Mapped
from jaxops._jit.padding.symbols import value_of
from jaxops._jit.padding.template import Template
from jaxops._lower.deferred import rebound

_SCOPE = jax.export.SymbolicScope()
_MAPS = itertools.count()
_MOST_ATTEMPTS = 32


@overload
def elementwise(function: Callable[..., Array], *arrays: TensorLike) -> Tensor: ...
@overload
def elementwise(function: Callable[..., tuple[Array, ...]], *arrays: TensorLike) -> tuple[Tensor, ...]: ...
def elementwise(function: Callable[..., object], *arrays: TensorLike) -> object:
    """Apply a JAX function to arrays that broadcast together, of which any may be `Padded`.

    It is `Padded.map`, except that a plain array can stand beside a padded axis, and that none need be padded.

    >>> kept = jaxops.Padded(jnp.array([1, 9, 0, 0]), (jnp.array(2),))
    >>> jaxops.elementwise(jnp.maximum, kept, 5).trim()
    Array([5, 9], dtype=int32)
    """
    if next(open_parts(arrays), None) is None:
        return function(*arrays)

    def rule(arguments: Arguments) -> object:
        aligned, _ = align(*map(as_tensor, arguments["arrays"]))
        return _mapped(function, aligned)

    return call_rule(rule, {"arrays": arrays}, {}, jit=False)


@implements("map")
def map_arrays(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, for pytrees in which some arrays are `Padded`."""
    leaves, structure = jax.tree.flatten(arguments, is_padded)
    if not (places := [at for at, x in enumerate(leaves) if isinstance(x, Padded)]):
        return function(*arguments)

    def of_padded(*arrays: Array) -> Any:
        return function(*jax.tree.unflatten(structure, replaced(leaves, zip(places, arrays, strict=True))))

    # Not jitted, since a function made on the spot would be compiled again in every call.
    given = {"arrays": [leaves[at] for at in places]}
    return call_rule(lambda arguments: _mapped(of_padded, arguments["arrays"]), given, {}, jit=False)


def _mapped(function: Callable[..., Any], arrays: Sequence[Tensor]) -> Any:
    """The padding rule."""
    arrays = [padded(raw(x), x.shape) for x in arrays]
    sizes = list({size.index: size for x in arrays for size in x.shape if isinstance(size, Size)}.values())
    if not sizes:
        return function(*arrays)
    trace = active_trace()
    with trace.inner_scope():
        names, least, traced, nesting = _traced(function, arrays, sizes)
    symbols, capacities = dict[str, Any](), dict[str, Any]()
    for x in arrays:
        for size, room in zip(x.shape, raw(x).shape, strict=True):
            if isinstance(size, Size):
                holds(symbols.setdefault(name := names[size.index], size) == size)
                capacities[name] = jax.core.min_dim(room, capacities.get(name, room))
    symbols = {name: size + 1 - least for name, size in symbols.items()}
    capacities = {name: room + 1 - least for name, room in capacities.items()}
    jaxpr, held = traced.jaxpr, dict(zip(traced.jaxpr.constvars, traced.consts, strict=True))
    outer = {name: x for name, x in held.items() if isinstance(x, jax.core.Tracer)}
    inner = rebound(
        jaxpr, {name: x for name, x in held.items() if name not in outer}, [*outer, *jaxpr.invars], jaxpr.outvars
    )
    fitted = [
        refit(raw(x), [value_of(size, capacities) for size in aval.shape])
        for x, aval in zip(arrays, traced.in_avals, strict=True)
    ]
    *results, failed = Mapped(inner, capacities)(*map(on_device, symbols.values()), *outer.values(), *fitted)
    if any(size.traced for size in sizes):
        trace.tape.guard(trace.root(failed, 0, None, traced=True), False)
    else:
        results = spoiled(results, failed)
    shapes = ([value_of(size, symbols) for size in getattr(aval, "shape", ())] for aval in traced.out_avals)
    return jax.tree.unflatten(nesting, list(map(padded, results, shapes)))


def _traced(
    function: Callable[..., Any], arrays: Sequence[Tensor], sizes: Sequence[Size]
) -> tuple[dict[int, str], int, ClosedJaxpr, Any]:
    """A symbol for each size, the size for which a symbol is 1, the function's jaxpr, and how it nests its results.

    Sizes that came apart may well be equal, so if the function needs that, they share a symbol.
    """
    scopes = [size.scope for x in arrays for size in raw(x).shape if jax.export.is_symbolic_dim(size)]  # type: ignore[attr-defined]
    symbol = functools.partial(jax.export.symbolic_shape, scope=scopes[0] if scopes else _SCOPE)
    prefix, errors = f"padded{next(_MAPS) if scopes else ''}_", []  # an outer one's symbols are among the capacities

    def attempt(names: dict[int, str], least: int) -> tuple[dict[int, str], int, ClosedJaxpr, Any]:
        dims: dict[int, Any] = {at: symbol(name)[0] + (least - 1) for at, name in names.items()}
        shapes = (tuple(dims[size.index] if isinstance(size, Size) else size for size in x.shape) for x in arrays)
        types = [jax.typeof(raw(x)).update(shape=shape) for x, shape in zip(arrays, shapes, strict=True)]
        traced, results = jax.make_jaxpr(lambda *given: function(*given), return_shape=True)(*types)
        return names, least, traced, jax.tree.structure(results)

    for labels in itertools.islice(_partitions(sizes), _MOST_ATTEMPTS):
        try:
            found = attempt(names := {x.index: f"{prefix}{label}" for x, label in zip(sizes, labels, strict=True)}, 1)
        except Exception as error:  # it is raised below, unless equal sizes mend it
            errors.append(error)
            continue
        # JAX takes a symbol to be at least 1, so that x[1:] has n - 1 elements. Many functions need it to.
        with contextlib.suppress(Exception):
            zeros, dimensions = (
                dict.fromkeys(names.values(), 0),
                {x for each in Template(found[2]).types for x in each.shape},
            )
            return attempt(names, 0) if any(value_of(each, zeros) < 0 for each in dimensions) else found
        return found
    if prefix in str(errors[0]) or "_DimExpr" in str(errors[0]) or "len()" in str(errors[0]):
        raise ValueError(
            f"the function needs a plain int where a size is known only at run time. {WAY_OUT}"
        ) from errors[0]
    raise errors[0]


def _partitions(sizes: Sequence[Size]) -> Iterator[tuple[int, ...]]:
    """Ways to label them, from the most labels to the fewest. Two share one only if they may be equal."""

    def labellings(done: tuple[int, ...], merges: int) -> Iterator[tuple[int, ...]]:
        if (at := len(done)) == len(sizes):
            yield from [done] * (not merges)
            return
        yield from labellings((*done, at), merges)
        for other in sorted(set(done), key=lambda each: sizes[each].hint != sizes[at].hint) if merges else ():
            if sizes[at].traced or sizes[other].traced or sizes[other].hint == sizes[at].hint:
                yield from labellings((*done, other), merges - 1)

    return itertools.chain.from_iterable(labellings((), merges) for merges in range(len(sizes)))
