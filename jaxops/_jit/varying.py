"""`jit` for arguments whose sizes vary."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from jaxops._core.host import corners, cut, resized
from jaxops._core.operation import replaced
from jaxops._core.padded import Padded, true_shape
from jaxops._core.padding import is_padded, raw
from jaxops._jit.in_axes import InAxes, Place, is_open, varying_axes
from jaxops._jit.jitted import Jitted
from jaxops._jit.mapping import map_arrays
from jaxops._jit.plans import Plan
from jaxops._jit.streams import Route, Streams
from jaxops._jit.tracing import Invocation, unseen, varying_results

P = ParamSpec("P")
R = TypeVar("R")


class VaryingJitted(Jitted[P, R]):
    """A call under another transformation, or with options for which only `jax.jit` will do, is compiled exactly."""

    def __init__(
        self, function: Callable[P, R], *, in_axes: InAxes, symbolic: bool, padded: bool, **options: Any
    ) -> None:
        super().__init__(function, **options)
        self._own_options = {"in_axes": in_axes, "symbolic": symbolic, "padded": padded}
        self._in_axes, self._padded = in_axes, padded
        self._streams = Streams(symbolic=symbolic, shows_padding=padded)
        self._named: dict[PyTreeDef, tuple[list[Place], list[int]]] = {}  # the axes, and the ranks of their arrays

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        traced, static = self._split(args, kwargs) if self._static else ((args, kwargs), ())
        leaves, structure = jax.tree.flatten(traced, lambda x: type(x) is Padded)

        def applied(function: Callable[..., Any], given: Sequence[Any]) -> Any:
            own_args, own_kwargs = self._joined(jax.tree.unflatten(structure, given), static)
            return function(*own_args, **own_kwargs)

        def trace_with(types: list[Any]) -> jax.stages.Traced:
            return applied(jax.jit(unseen(self._function), **self._options).trace, types)

        places = self._places(structure, leaves, args, static)
        if padded := [at for at, x in enumerate(leaves) if type(x) is Padded]:
            if any(is_open(leaves[at]) for at in padded):
                return map_arrays(lambda *given: applied(self._function, given), *leaves)
            opened = (
                (at, axis)
                for at in padded
                for axis in range(leaves[at].ndim)
                if not isinstance(leaves[at].sizes[axis], int)
            )
            places = sorted({*places, *opened})
            for at in padded:
                leaves[at] = Padded(leaves[at].data, true_shape(leaves[at]))
        call, sizes = Invocation(leaves, places, trace_with), tuple(leaves[at].shape[axis] for at, axis in places)
        stream = None if self._is_left_to_jax() else self._streams.get((structure, static), call, sizes)
        if stream is None:
            results = applied(super().__call__, list(map(_exact, leaves)))
            return _as_padded(results, varying_results(call, sizes)) if self._padded else results
        route = stream.route(call, sizes)
        if self._padded and stream.varying_results is None:
            stream.varying_results = varying_results(call, sizes)
        if isinstance(route.program, Plan):
            return _padded_call(route, route.program, leaves, stream.varying_results)
        results = route.program(list(map(_exact, leaves)))
        return results if stream.varying_results is None else _as_padded(results, stream.varying_results)

    def _places(
        self, structure: PyTreeDef, leaves: Sequence[Any], args: Sequence[Any], static: Sequence[Any]
    ) -> list[Place]:
        """The axes that `in_axes` names."""
        places, ranks = self._named.get(structure, ([], [-1]))
        if ranks != [np.ndim(raw(leaves[at])) for at, _ in places]:
            fixed = {place for place, _, _ in static}
            each_leaf = varying_axes(self._in_axes, tuple(None if at in fixed else x for at, x in enumerate(args)))
            places = [(at, axis) for at, axes in enumerate(each_leaf) for axis in sorted(axes)]
            self._named[structure] = places, [leaves[at].ndim for at, _ in places]
        return places

    def explain(self) -> str:
        """The buckets with their kernels, and the calls that were compiled exactly, each with the reason."""
        lines = list(self._streams.explain())
        return "\n".join(lines + [super().explain()] * (bool(self._families) or not lines))

    def clear_cache(self) -> None:
        super().clear_cache()
        self._streams.clear()


def _exact(x: Any) -> Any:
    return cut(x.data, x.shape) if type(x) is Padded else x  # type: ignore[arg-type]


def _padded_call(route: Route, plan: Plan, leaves: Sequence[Any], shown: Collection[Place] | None) -> Any:
    """`shown` are the axes of the results that are known to vary, if those are to stay padded."""
    shapes = plan.padded_arguments
    arguments = [resized(raw(x), shapes[at]) if at in shapes else _exact(x) for at, x in enumerate(leaves)]
    results: list[Any] = plan([*arguments, *route.operands])
    true = {at: tuple(route.outline.numbers[places].tolist()) for at, places in plan.padded_results.items()}
    structure, kept = plan.variation.results, set[int]()
    if shown is not None:
        kept = _plain_leaves(structure).intersection(true)
        results = replaced(results, {at: Padded(results[at], true[at]) for at in kept})
    cuts = {at: (results[at], tuple(map(slice, shape))) for at, shape in true.items() if at not in kept}
    nested = structure.unflatten(replaced(results, zip(cuts, corners(cuts.values()), strict=True)))
    return nested if shown is None else _as_padded(nested, {*shown, *plan.open_results}, structure)


def _plain_leaves(structure: PyTreeDef) -> set[int]:
    """The positions of the results that are no part of a `Padded` that the function itself gives."""
    numbered = jax.tree.leaves(structure.unflatten(range(structure.num_leaves)), is_padded)
    return {each for each in numbered if isinstance(each, int)}


def _as_padded(results: Any, places: Collection[Place], structure: PyTreeDef | None = None) -> Any:
    """The results, with a run-time size on each of these axes."""
    structure = structure or jax.tree.structure(results)
    leaves = list(structure.flatten_up_to(results))
    for at in _plain_leaves(structure).intersection(at for at, _ in places):
        sizes = [np.int32(size) if (at, axis) in places else size for axis, size in enumerate(leaves[at].shape)]
        leaves[at] = Padded(raw(leaves[at]), tuple(sizes))  # type: ignore[arg-type]
    return structure.unflatten(leaves)
