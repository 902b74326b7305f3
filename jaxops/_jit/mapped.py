"""A primitive that runs a jaxpr with symbolic sizes on padded arrays.

Its derivatives are taken of that jaxpr, and padded afterwards. So custom derivatives hold, and padding reaches none.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from jaxops._core.operation import replaced
from jaxops._core.padding import holds, raw
from jaxops._core.size import Dim, Size
from jaxops._core.size_trace import SizeTrace
from jaxops._jit.padding.interpreter import CannotPad, Interpreter
from jaxops._jit.padding.symbols import largest_value, symbols_in, value_of
from jaxops._jit.padding.template import Template
from jaxops._lower.reading import MAPPED

WAY_OUT = "Use the operators of jaxops for that part, or call the function through jaxops.jit with in_axes"
_PRIMES = (1009, 1013, 1019, 1021, 1031, 1033, 1039, 1049)  # sizes that the rules find equal to no other by chance


class _Trace(SizeTrace):
    """It tests its assumptions at the end, since no flag could leave the body of a loop."""

    def __init__(self) -> None:
        super().__init__()
        self._assumed: dict[tuple[int, bool], Size] = {}

    def assume(self, condition: Size, expected: bool) -> None:
        self._assumed[condition.index, expected] = condition

    def reserve(self, size: Size, bound: int | None) -> tuple[Dim, int]:
        return size, size.ceiling

    def has_failed(self) -> Array:
        for (_, expected), condition in self._assumed.items():
            super().assume(condition, expected)
        return jnp.asarray(False if self.failed is None else self.failed)


@dataclasses.dataclass(frozen=True, eq=False)
class Mapped:
    """It takes a scalar for each symbol, and then the arrays at their capacities.

    It gives the results, and last a flag that says whether the sizes were such that they are wrong.

    Attributes:
        levels: for each `vmap` around it, from the innermost, which operands have its axis. All results have.
    """

    function: ClosedJaxpr = dataclasses.field(repr=False)
    capacities: Mapping[str, Any]
    levels: tuple[tuple[bool, ...], ...] = ()

    def __call__(self, *operands: Array, types: Sequence[Any] | None = None) -> list[Array]:
        """Given the results' `types`, it is padded only if it runs. Some tangents can only be transposed."""
        jaxpr = jax.make_jaxpr(lambda *given: self.run(*given))(*operands) if types is None else None
        return _primitive.bind(*operands, jaxpr=jaxpr, mapped=self, types=tuple(types or jaxpr.out_avals))  # type: ignore[union-attr]

    def run(self, *operands: Array) -> list[Array]:
        padded: Callable[..., list[Array]] = self._padded
        for level in self.levels:
            padded = jax.vmap(padded, tuple(0 if each else None for each in level))
        try:
            return padded(*operands)
        except CannotPad as error:
            raise ValueError(f"the function cannot take a run-time size: {error}. {WAY_OUT}") from None

    def _padded(self, *operands: Array) -> list[Array]:
        template, scalars = Template(self.function), dict(zip(self.capacities, operands, strict=False))
        pretended = {name: _PRIMES[at % len(_PRIMES)] for at, name in enumerate(scalars)}
        offsets, roots = set(template.offsets), dict[tuple[str, bool], Dim]()

        def root(at: int, size: Any) -> Dim:
            if symbols_in(size).isdisjoint(scalars):
                return size
            if (key := (str(size), at in offsets)) not in roots:
                room = None if at in offsets else largest_value(size, self.capacities)
                scalar = jnp.asarray(value_of(size, scalars))
                roots[key] = trace.root(scalar, value_of(size, pretended), room, traced=True)
                if room is None and str(size) not in scalars:  # such as n**3, which may not fit its type
                    estimate = value_of(size, {name: each.astype(float) for name, each in scalars.items()})
                    holds(
                        trace.root(jnp.abs(estimate) >= float(jnp.iinfo(scalar.dtype).max), 0, None, traced=True) == 0
                    )
                if room is not None and str(size) not in scalars:
                    holds(roots[key] >= 0)
                    holds(roots[key] <= room)
            return roots[key]

        trace = _Trace()
        with trace.active():
            sizes = [root(at, size) for at, size in enumerate(template.numbers)]
            results = Interpreter(template, sizes, {}, is_batched=bool(self.levels))(*operands[len(scalars) :])
            return [*map(raw, results), trace.has_failed()]

    def derived(
        self,
        function: Callable[..., Any],
        sizes: Sequence[Array],
        arrays: Sequence[tuple[int | None, Any, Array]],
        types: Sequence[Any] | None = None,
    ) -> list[Array]:
        """The results of another function of the same symbols.

        Each of its arrays comes with its symbolic type, and with the position of the operand that is batched as it is,
        or None if it is batched like a result.
        """
        places, symbolic, values = zip(*arrays, strict=True)
        levels = tuple((*each[: len(sizes)], *(at is None or each[at] for at in places)) for each in self.levels)
        return Mapped(jax.make_jaxpr(function)(*symbolic), self.capacities, levels)(*sizes, *values, types=types)[:-1]


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Any], *, mapped: Mapped, types: Sequence[Any], **params: Any
) -> Any:
    first, function = len(mapped.capacities), mapped.function
    moving = [at for at, each in enumerate(tangents[first:]) if type(each) is not ad.Zero]
    floats = [at for at, each in enumerate(function.out_avals) if jnp.issubdtype(each.dtype, jnp.inexact)]

    def linear(*given: Array) -> list[Array]:
        def forward(*own: Array) -> list[Array]:
            results = jaxpr_as_fun(function)(*replaced(given[: len(function.in_avals)], zip(moving, own, strict=True)))
            return [results[at] for at in floats]

        return jax.jvp(forward, [given[at] for at in moving], list(given[len(function.in_avals) :]))[1]

    arrays = [(first + at, aval, primals[first + at]) for at, aval in enumerate(function.in_avals)]
    arrays += [(first + at, function.in_avals[at], tangents[first + at]) for at in moving]
    changes = mapped.derived(linear, primals[:first], arrays, [types[at] for at in (*floats, -1)])
    zeros = [ad.Zero(each.to_tangent_aval()) for each in types]
    results = _primitive.bind(*primals, mapped=mapped, types=types, **params)
    return results, replaced(zeros, zip(floats, changes, strict=True))


def _transpose(cotangents: Sequence[Any], *operands: Any, mapped: Mapped, **_: Any) -> list[Any]:
    first, function = len(mapped.capacities), mapped.function
    linear = [at for at, each in enumerate(operands[first:]) if ad.is_undefined_primal(each)]
    fixed = [at for at in range(len(function.in_avals)) if at not in linear]
    given = [at for at, each in enumerate(cotangents) if type(each) is not ad.Zero]
    if not given:
        return [None] * len(operands)

    def backward(*arrays: Array) -> tuple[Array, ...]:
        def forward(*own: Array) -> list[Array]:
            inputs = dict(zip((*linear, *fixed), (*own, *arrays), strict=False))
            results = jaxpr_as_fun(function)(*map(inputs.get, range(len(inputs))))
            return [results[at] for at in given]

        return jax.linear_transpose(forward, *(function.in_avals[at] for at in linear))(list(arrays[len(fixed) :]))

    arrays: list[Any] = [(first + at, function.in_avals[at], operands[first + at]) for at in fixed]
    arrays += [(None, function.out_avals[at], cotangents[at]) for at in given]
    found = {}
    for at, slope in zip(linear, mapped.derived(backward, operands[:first], arrays), strict=True):
        shared = [axis for axis, level in enumerate(mapped.levels[::-1]) if not level[first + at]]
        found[first + at] = slope.sum(shared, slope.dtype) if shared else slope
    return list(map(found.get, range(len(operands))))


def _batch(
    operands: Sequence[Array],
    axes: Sequence[int | None],
    *,
    jaxpr: ClosedJaxpr | None,
    mapped: Mapped,
    types: Sequence[Any],
) -> Any:
    moved = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(operands, axes, strict=True)]
    level = tuple(axis is not None for axis in axes)
    batched = (
        None
        if jaxpr
        else [each.update(shape=(len(moved[level.index(True)]), *each.shape), sharding=None) for each in types]
    )
    return dataclasses.replace(mapped, levels=(*mapped.levels, level))(*moved, types=batched), [0] * len(types)


def _evaluate(*operands: Array, jaxpr: ClosedJaxpr | None, mapped: Mapped, **_: Any) -> list[Array]:
    return [jnp.asarray(each) for each in (jaxpr_as_fun(jaxpr) if jaxpr else mapped.run)(*operands)]


_primitive = Primitive(MAPPED)
_primitive.multiple_results = True
_primitive.def_impl(_evaluate)
_primitive.def_effectful_abstract_eval(lambda *_, jaxpr, mapped, types: (types, (jaxpr or mapped.function).effects))
mlir.register_lowering(
    _primitive, lambda context, *x, **params: mlir.lower_fun(functools.partial(_evaluate, **params))(context, *x)
)
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
