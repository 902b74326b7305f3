"""A function of one example, on examples of different sizes."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from jaxops._core.buckets import Fit
from jaxops._core.host import corners, resized, stacked
from jaxops._core.padded import Padded
from jaxops._core.padding import Plain, is_padded
from jaxops._jit.in_axes import Place
from jaxops._jit.jitted import is_eager
from jaxops._jit.plans import Plan
from jaxops._jit.streams import Streams
from jaxops._jit.tracing import Invocation, unseen
from jaxops._jit.variation import Outline


def ragged_map(function: Callable[..., Any], *, symbolic: bool = False) -> "RaggedMap":
    """Run a function of one example on a list of examples of different sizes, as one batch.

    The result is a function that takes that list, and gives a list. Each example gets the answer that it would get
    alone. An example may be a pytree. Further positional arguments that are lists have an entry for each example too.
    Other arguments, and all keyword arguments, are shared. `symbolic` and `explain()` are those of `jit`.

    >>> centred = jaxops.ragged_map(lambda x: x - x.mean())
    >>> centred([jnp.array([1.0, 3.0]), jnp.array([1.0, 2.0, 6.0])])
    [Array([-1.,  1.], dtype=float32), Array([-2., -1.,  3.], dtype=float32)]
    """
    if not callable(function):
        raise TypeError(f"ragged_map needs a function, got {type(function).__name__}")
    return RaggedMap(function, symbolic)


class RaggedMap:
    """An axis varies once two examples have differed in it, in one call or in two."""

    def __init__(self, function: Callable[..., Any], symbolic: bool) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._symbolic = function, symbolic
        self._streams = Streams(symbolic=symbolic, shows_padding=False, is_batched=True)
        self._seen: dict[Hashable, tuple[list[tuple[int, ...]], set[Place]]] = {}  # the first shapes, and what varied

    def __call__(self, examples: Sequence[Any], /, *args: Any, **kwargs: Any) -> list[Any]:
        if not isinstance(examples, (list, tuple)):
            raise TypeError(f"ragged_map takes a list of examples, got {type(examples).__name__}")
        lists = {at: x for at, x in enumerate((list(examples), *args)) if isinstance(x, list)}
        if len(lengths := {len(each) for each in lists.values()}) > 1:
            raise ValueError(
                f"each list must have an entry for each example, but their lengths are {sorted(lengths)}; "
                "give a list that all examples share by keyword"
            )
        shared = {at: x for at, x in enumerate(args, 1) if at not in lists}
        given = [{at: each[index] for at, each in lists.items()} for index in range(len(examples))]

        def of_one(own: dict[int, Any], others: dict[int, Any], keywords: dict[str, Any]) -> Any:
            return self._function(*((own | others)[at] for at in range(1 + len(args))), **keywords)

        of_one.__name__ = getattr(self._function, "__name__", "ragged_map")
        if not is_eager():
            return [of_one(each, shared, kwargs) for each in given]
        # Only examples that are alike but for their sizes can share a batch.
        batches: dict[Hashable, dict[int, list[Any]]] = {}
        for index, example in enumerate(given):
            leaves, structure = jax.tree.flatten(jax.tree.map(_as_array, example, is_leaf=is_padded))
            kinds = [((aval := jax.typeof(x)).dtype, aval.weak_type, aval.ndim) for x in leaves]
            devices = [x.sharding for x in leaves if isinstance(x, jax.Array) and x.committed]
            batches.setdefault((structure, *kinds, *devices), {})[index] = leaves
        results: dict[int, Any] = {}
        for key, members in batches.items():
            results |= self._batch(of_one, key, members, *jax.tree.flatten((shared, kwargs)))
        return [results[index] for index in range(len(examples))]

    def _batch(
        self, of_one: Callable[..., Any], key: Any, members: dict[int, list[Any]], shared: list[Any], nesting: PyTreeDef
    ) -> dict[int, Any]:
        leaves = next(iter(members.values()))
        first, varied = self._seen.setdefault(key, (list(map(np.shape, leaves)), set()))
        for each in members.values():
            for at, (x, shape) in enumerate(zip(each, first, strict=True)):
                varied.update((at, axis) for axis, size in enumerate(shape) if x.shape[axis] != size)
        places, count = sorted(varied), len(leaves)

        def trace_with(types: list[Any]) -> jax.stages.Traced:
            return jax.jit(unseen(of_one)).trace(key[0].unflatten(types[:count]), *nesting.unflatten(types[count:]))

        call = Invocation([*leaves, *shared], places, trace_with)
        sizes = {index: tuple(each[at].shape[axis] for at, axis in places) for index, each in members.items()}
        if (stream := self._streams.get((key[0], nesting), call, next(iter(sizes.values())))) is None:
            function = jax.jit(of_one)
            return {at: function(key[0].unflatten(x), *nesting.unflatten(shared)) for at, x in members.items()}
        outlines = {index: stream.outline(call, each) for index, each in sizes.items()}
        results: dict[int, Any] = {}
        for largest in sorted(members, key=lambda index: -math.prod(sizes[index])):
            if largest in results:
                continue
            if not isinstance(plan := stream.route(call, sizes[largest]).program, Plan):
                results[largest] = plan([*members[largest], *shared])
                continue
            found = {index: plan.operands(outlines[index]) for index in members if index not in results}
            served = {index: [*members[index], *operands] for index, operands in found.items() if operands is not None}
            answers = _together(plan, list(served.values()), count, shared, [outlines[index] for index in served])
            results.update(zip(served, answers, strict=True))
        return results

    def explain(self) -> str:
        return "\n".join(self._streams.explain()) or "It has not been called, except under other transformations."

    def __reduce__(self) -> tuple[object, ...]:
        return RaggedMap, (self._function, self._symbolic)


def _as_array(x: Any) -> Any:
    return x.trim() if isinstance(x, Padded) else x


def _together(
    plan: Plan, rows: Sequence[Sequence[Plain]], count: int, shared: Sequence[Any], outlines: Sequence[Outline]
) -> list[Any]:
    """Each row has `count` arrays of an example, and then the plan's operands for it."""
    room = Fit.SMALLER.capacity(len(rows), heavy=True, is_batch=True)
    room = min((each for each in plan.runners if each and len(rows) <= each <= 2 * room), default=room)
    columns, shapes = list(zip(*rows, *[rows[-1]] * (room - len(rows)), strict=True)), plan.padded_arguments
    arrays = [
        stacked([resized(x, shapes[at]) if at in shapes and at < count else x for x in each])
        for at, each in enumerate(columns)
    ]
    arguments = [*arrays[:count], *shared, *arrays[count:]]
    outputs = plan(arguments, [at for at in range(len(arguments)) if not count <= at < count + len(shared)])
    template = plan.variation.template
    parts = corners(
        (x, (row, *map(slice, outline.numbers[template.shapes[at]].tolist())))
        for row, outline in enumerate(outlines)
        for x, at in zip(outputs, template.block.outputs, strict=True)
    )
    return [plan.variation.results.unflatten(parts[row * len(outputs) :][: len(outputs)]) for row in range(len(rows))]
