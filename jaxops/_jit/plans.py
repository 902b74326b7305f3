"""The padded program for one bucket."""

import threading
from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import jaxpr_as_fun

from jaxops._core.host import resized
from jaxops._core.padded import Padded
from jaxops._core.padding import Plain, fill, raw
from jaxops._core.shape_pass import ShapePass
from jaxops._core.size import Dim, Size
from jaxops._core.size_trace import SizeTrace
from jaxops._jit.compiling import Runner, named, runner_for
from jaxops._jit.padding.counts import Counts
from jaxops._jit.padding.interpreter import Interpreter, require_batchable
from jaxops._jit.variation import Outline, are_equal


def resized_type(aval: Any, shape: Sequence[Any]) -> jax.ShapeDtypeStruct:
    sharding = None if aval.sharding.mesh.empty else aval.sharding
    return jax.ShapeDtypeStruct(shape, aval.dtype, weak_type=aval.weak_type, sharding=sharding)


class Plan:
    """It takes the padded arguments, and then `operands`. It raises `CannotPad`, or else serves `outline`.

    Args:
        capacities: one for each number.
        arguments: those of the call at hand, which give the types of the ones that are not padded.
        skips_padding: whether kernels may leave the padding of their results unwritten.
        shows_padding: whether the user gets the results at their capacities.

    Attributes:
        padded_arguments: the shapes at which it takes those that have padding, by their positions.
        padded_results: for each result that has padding, the places of its dimensions among the numbers.
        open_results: those of their axes that have it.
        work: about how long a call takes, in elements.
    """

    def __init__(
        self,
        outline: Outline,
        capacities: np.ndarray,
        arguments: Sequence[Any],
        *,
        name: str,
        donated: Collection[int],
        skips_padding: bool,
        shows_padding: bool,
        is_batched: bool,
    ) -> None:
        self.variation = variation = outline.variation
        self._name, self._capacities, self._is_open = name, capacities, variation.is_open.copy()
        self._roots, self._leaders = variation.roots()
        self._bounded = np.setdiff1d(self._roots, variation.template.offsets)
        self._sources = variation.sources()
        self._constants = sorted(set(self._sources.values()))
        inputs, outputs = map(self._with_padding, (variation.template.block.inputs, variation.template.block.outputs))
        self.padded_arguments = {at: tuple(capacities[shape].tolist()) for at, shape in inputs.items()}
        self.padded_results = outputs
        self.open_results = {
            (at, axis) for at, x in outputs.items() for axis in range(len(x)) if self._is_open[x[axis]]
        }
        self._inputs = [at for shape in inputs.values() for at in shape if self._is_open[at]]
        self.work = 0
        self._shape_pass: ShapePass
        self._counts: list[int]  # the constants that must equal its results
        if is_batched:
            require_batchable(variation.template)

        def run(*flat: Array) -> list[Array]:
            trace = SizeTrace()
            trace.keeps_small_sizes, trace.skips_padding = True, skips_padding
            with trace.active(for_lowering=True):
                results = self._interpreted(trace, outline, flat[: len(arguments)], flat[len(arguments) :], is_batched)
                return [fill(x, 0) if shows_padding and _is_numeric(x) else raw(x) for x in results]

        types = [
            resized_type(jax.typeof(raw(x)), self.padded_arguments[at]) if at in inputs else x
            for at, x in enumerate(arguments)
        ]
        jitted = jax.jit(
            named(run, name), donate_argnums=[] if is_batched else [at for at in donated if at not in inputs]
        )
        self._traced = jitted.trace(*types, *self._operands(outline))
        self.runners: dict[int | None, Runner] = {}
        self._lock = threading.Lock()

    def _with_padding(self, arrays: Sequence[int]) -> dict[int, range]:
        shapes = map(self.variation.template.shapes.__getitem__, arrays)
        return {at: shape for at, shape in enumerate(shapes) if self._is_open[shape].any()}

    def _interpreted(
        self, trace: SizeTrace, outline: Outline, inputs: Sequence[Array], operands: Sequence[Array], is_batched: bool
    ) -> list[Any]:
        bounded, roots = set(self._bounded.tolist()), dict[int, Size]()
        for at, scalar in zip(self._roots.tolist(), operands, strict=False):
            roots[at] = trace.root(
                scalar, int(outline.numbers[at]), int(self._capacities[at]) if at in bounded else None
            )
        pairs = zip(self._leaders.tolist(), outline.numbers.tolist(), strict=True)
        sizes: list[Dim] = [roots.get(leader, number) for leader, number in pairs]
        given = dict(zip(self._constants, operands[len(roots) :], strict=True))
        constants = {at: given[source] for at, source in self._sources.items()}
        counts = Counts({at: x for at in constants if not (x := outline.constant(at)).ndim})
        finds = counts if trace.skips_padding else None
        interpreter = Interpreter(self.variation.template, sizes, constants, counts=finds, is_batched=is_batched)
        results = interpreter(*inputs)
        self.work, self._counts = interpreter.work, [at for at, _ in counts.assumed]
        self._shape_pass = ShapePass.recorded(trace.tape, list(roots.values()), [size for _, size in counts.assumed])
        return results

    def operands(self, outline: Outline) -> list[Plain] | None:
        """All that tells the program about one trace, or None if it cannot serve that."""
        numbers = outline.numbers
        serves = (
            outline.variation is self.variation
            and outline.constants.keys() <= self._sources.keys()
            and all(
                at == to or are_equal(outline.constant(at), outline.constant(to)) for at, to in self._sources.items()
            )
            and np.array_equal(numbers, np.where(self._is_open, numbers[self._leaders], self.variation.first))
            and (numbers[self._bounded] <= self._capacities[self._bounded]).all()
            and (np.abs(numbers[self._roots]) <= np.iinfo(np.int32).max).all()
            and self._shape_pass(numbers[self._roots].tolist()) == [outline.constant(at).item() for at in self._counts]
        )
        return self._operands(outline) if serves else None

    def _operands(self, outline: Outline) -> list[Plain]:
        shapes = self.variation.template.shapes
        constants = (
            resized(outline.constant(at), tuple(self._capacities[shapes[at]].tolist())) for at in self._constants
        )
        return [*map(np.array, outline.numbers[self._roots].astype(np.int32)), *constants]

    def extents(self, outline: Outline) -> list[tuple[int, int]]:
        """The true size and the capacity of each axis of the arguments that has padding."""
        return list(zip(outline.numbers[self._inputs].tolist(), self._capacities[self._inputs].tolist(), strict=True))

    def __call__(self, arguments: Sequence[Any], batched: Collection[int] = ()) -> list[Array]:
        """The flat results at their capacities. The arguments at `batched`, and then the results, have a batch."""
        count = len(arguments[min(batched)]) if batched else None
        if count not in self.runners:
            with self._lock:
                self.runners[count] = self.runners.get(count) or self._runner(arguments, batched)
        return self.runners[count](arguments)

    def _runner(self, arguments: Sequence[Any], batched: Collection[int]) -> Runner:
        traced = self._traced
        if batched:
            axes = tuple(0 if at in batched else None for at in range(len(arguments)))
            traced = jax.jit(named(jax.vmap(jaxpr_as_fun(traced.jaxpr), axes), self._name)).trace(*arguments)
        return runner_for(traced, arguments, has_operators=self.variation.template.has_operators)


def _is_numeric(x: Array | Padded) -> bool:
    return isinstance(x.dtype, np.dtype) and x.dtype != jax.float0
