"""The shape pass of a JAX function: tracing it at the true sizes, or once with symbols for all of them."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import jax

from jaxops._core.padded import Padded
from jaxops._core.padding import raw, replace
from jaxops._core.settings import will_be_lowered
from jaxops._jit.in_axes import Place
from jaxops._jit.padding.template import Template
from jaxops._jit.plans import resized_type
from jaxops._jit.variation import Outline, Variation

Sizes: TypeAlias = tuple[int, ...]  # one for each axis that varies
_Pattern: TypeAlias = tuple[str | int, ...]  # a symbol for each such axis, or else its size


@dataclasses.dataclass
class Invocation:
    """A call, which can be traced at any sizes.

    Attributes:
        leaves: its traced arguments. One that varies may be a `Padded`.
        trace_with: from such arguments to the function, traced anew.
    """

    leaves: Sequence[Any]
    places: Sequence[Place]
    trace_with: Callable[[list[Any]], jax.stages.Traced]
    _last: tuple[Sequence[Any], jax.stages.Traced] | None = None

    def types(self, sizes: Sequence[Any]) -> list[Any]:
        """The arguments, with a type in the place of each that varies."""
        shapes = {at: x.shape for at, x in enumerate(self.leaves) if isinstance(x, Padded)}
        shapes |= {at: self.leaves[at].shape for at, _ in self.places}
        for (at, axis), size in zip(self.places, sizes, strict=True):
            shapes[at] = replace(shapes[at], axis, size)
        return [resized_type(jax.typeof(raw(x)), shapes[at]) if at in shapes else x for at, x in enumerate(self.leaves)]

    def traced(self, sizes: Sequence[Any]) -> jax.stages.Traced:
        if self._last is None or self._last[0] is not sizes:
            with will_be_lowered(True):
                self._last = sizes, self.trace_with(self.types(sizes))
        return self._last[1]

    def any_trace(self, sizes: Sizes) -> jax.stages.Traced:
        """For what is the same at all sizes."""
        return self.traced(sizes) if self._last is None else self._last[1]


class Tracer:
    """Gives the outline for any sizes. Traces of one structure share a `Variation`, for as long as that is in use.

    Attributes:
        doubt: why the function could not be traced with symbols, if that was asked for.
    """

    def __init__(self, *, symbolic: bool) -> None:
        self.doubt: str | None = None
        self._symbolic = symbolic
        self._variations: weakref.WeakValueDictionary[Hashable, Variation] = weakref.WeakValueDictionary()
        self._patterns: dict[_Pattern, Variation | None] = {}

    def outline(self, call: Invocation, sizes: Sizes, like: Variation | None = None) -> Outline:
        """It raises what the function does. A twin gets the symbols of the variation that it should be `like`."""
        if self._symbolic and max(sizes, default=0) > 1 and (found := self._evaluated(call, sizes, like)) is not None:
            return found
        traced = call.traced(sizes)
        template, results = Template(traced.jaxpr), jax.tree.structure(traced.out_info)
        if (variation := self._variations.get(key := (template.structure, results))) is None or variation.is_stale:
            variation = self._variations[key] = Variation(template, results)
        return variation.outline(template)

    def _evaluated(self, call: Invocation, sizes: Sizes, like: Variation | None) -> Outline | None:
        """Equal sizes share a symbol, and others do not. Sizes 0 and 1 act unlike the rest, and get none."""
        pattern: _Pattern | None = tuple(f"n{sizes.index(size)}" if size > 1 else size for size in sizes)
        if like is not None:
            pattern = next((each for each, variation in self._patterns.items() if variation is like), None)
        if pattern is None:
            return None
        if pattern not in self._patterns or ((known := self._patterns[pattern]) and known.is_stale):
            self._patterns[pattern] = self._with_symbols(call, pattern)
        if (variation := self._patterns[pattern]) is None:
            return None
        return variation.evaluated(dict(zip(map(str, pattern), sizes, strict=True)))

    def _with_symbols(self, call: Invocation, pattern: _Pattern) -> Variation | None:
        try:
            traced = call.traced(jax.export.symbolic_shape(", ".join(map(str, pattern))))
            return Variation(Template(traced.jaxpr), jax.tree.structure(traced.out_info))
        except Exception as error:  # if the true sizes raise it too, the user will see it
            self.doubt = first_line(error)
            return None


def varying_results(call: Invocation, sizes: Sizes) -> set[Place]:
    """The axes of the results that change with the sizes. If no other sizes can be traced, all count."""
    shapes = [x.shape for x in jax.tree.leaves(call.traced(sizes).out_info)]
    for others in (tuple(2 * max(size, 4) for size in sizes), tuple(size // 2 for size in sizes)):
        with contextlib.suppress(Exception):
            pairs = zip(shapes, jax.tree.leaves(call.traced(others).out_info), strict=True)
            return {
                (at, axis) for at, (a, b) in enumerate(pairs) for axis, size in enumerate(a) if size != b.shape[axis]
            }
    return {(at, axis) for at, shape in enumerate(shapes) for axis in range(len(shape))}


def unseen(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same function as a new object. JAX would keep every trace of one that lives on."""
    return functools.wraps(function, updated=())(lambda *args, **kwargs: function(*args, **kwargs))


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).splitlines()), '')}"
