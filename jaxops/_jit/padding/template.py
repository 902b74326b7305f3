"""A jaxpr taken apart into its structure, and the numbers and constants that may change with the sizes."""

import itertools
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from jaxops._core.operation import Call
from jaxops._jit.padding.inlining import Inlined, Variable, flattened
from jaxops._jit.padding.parameters import parameters_of
from jaxops._lower.loops import HEAVY

_BODIES = {"scan": ("jaxpr",), "while": ("cond_jaxpr", "body_jaxpr")}


class Instruction(NamedTuple):
    """An equation, with its arrays by their numbers.

    Attributes:
        fixed: the parameters that belong to the structure.
        numbers: the places of its offsets, and then of its counts, among the template's numbers.
    """

    equation: JaxprEqn
    calls: tuple[JaxprEqn, ...]
    fixed: Mapping[str, Any]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    numbers: range
    bodies: tuple["Block", ...]

    def __str__(self) -> str:
        """Its primitive, and the user's line."""
        lines = (source_info_util.summarize(each.source_info) for each in (self.equation, *self.calls[::-1]))
        return " at ".join([self.equation.primitive.name, *itertools.islice(filter(None, lines), 1)])


class Block(NamedTuple):
    """The whole program, or the body of a loop or a branch."""

    inputs: tuple[int, ...]
    instructions: tuple[Instruction, ...]
    outputs: tuple[int, ...]


class Template:
    """Two jaxprs with one `structure` compute the same, given the same numbers and constants.

    Attributes:
        numbers: every dimension, offset and count. Each is an int, or a symbolic size.
        offsets: the places of the numbers that need no capacity.
        parities: the places of the pads that SAME would change from one size to the next.
        types, shapes: for each array, its type in this jaxpr and the places of its dimensions.
        constants: the arrays that the program holds, by their numbers.
        instructions: those of all blocks.
        has_strides: whether a window moves by more than one element.
    """

    def __init__(self, jaxpr: ClosedJaxpr | Jaxpr) -> None:
        self.numbers: list[Any] = []
        self.offsets: list[int] = []
        self.parities: list[int] = []
        self.types: list[Any] = []
        self.shapes: list[range] = []
        self.constants: dict[int, Any] = {}
        self.instructions: list[Instruction] = []
        self.has_strides = False
        self._keys: list[Hashable] = []
        self._numbered: dict[Variable, int] = {}
        self.block = self._block(jaxpr, ())
        kinds = tuple((getattr(x, "dtype", None), len(shape)) for x, shape in zip(self.types, self.shapes, strict=True))
        weak = tuple(getattr(self.types[at], "weak_type", False) for at in self.block.outputs)
        self.structure: Hashable = tuple(self._keys), kinds, tuple(self.constants), self.block.outputs, weak
        self._numbered.clear()

    @property
    def is_heavy(self) -> bool:
        """Whether it has products or convolutions."""
        return self.has_operators or any(each.equation.primitive.name in HEAVY for each in self.instructions)

    @property
    def has_operators(self) -> bool:
        """Whether it has a primitive of ours for which there are kernels."""
        return any(
            isinstance(call := x.fixed.get("call"), Call) and call.operation.has_kernel for x in self.instructions
        )

    def first_difference(self, other: "Template") -> Instruction | None:
        """The place where the structures part."""
        pairs = enumerate(itertools.zip_longest(self._keys, other._keys))
        at = next((at for at, (mine, theirs) in pairs if mine != theirs), len(self._keys))
        return next(iter(self.instructions[at:] or other.instructions[at:]), None)

    def _placed(self, numbers: Iterable[Any]) -> range:
        start = len(self.numbers)
        self.numbers += numbers
        return range(start, len(self.numbers))

    def _array(self, variable: Variable) -> int:
        if (at := self._numbered.get(variable)) is None:
            at = self._numbered[variable] = len(self.types)
            self.types.append(variable.aval)
            self.shapes.append(self._placed(getattr(variable.aval, "shape", ())))
            if variable.constant is not None:
                self.constants[at] = variable.constant
        return at

    def _block(self, jaxpr: ClosedJaxpr | Jaxpr, calls: tuple[JaxprEqn, ...]) -> Block:
        inputs, equations, results = flattened(jaxpr, calls)
        return Block(
            tuple(map(self._array, inputs)), tuple(map(self._instruction, equations)), tuple(map(self._array, results))
        )

    def _instruction(self, inlined: Inlined) -> Instruction:
        equation, name = inlined.equation, inlined.equation.primitive.name
        given, inputs = parameters_of(equation), tuple(map(self._array, inlined.inputs))
        inner = equation.params["branches"] if name == "cond" else [equation.params[x] for x in _BODIES.get(name, ())]
        bodies = tuple(self._block(each, (*inlined.calls, equation)) for each in inner)
        numbers = self._placed([*given.offsets, *given.counts])
        self.offsets += numbers[: len(given.offsets)]
        self.parities += [numbers[at] for at in given.parities]
        self.has_strides |= given.has_strides
        outputs = tuple(map(self._array, inlined.outputs))
        ends = tuple((each.inputs, len(each.instructions), each.outputs) for each in bodies)
        self._keys.append((equation.primitive, inputs, outputs, _comparable(tuple(given.fixed.items())), ends))
        self.instructions.append(Instruction(equation, inlined.calls, given.fixed, inputs, outputs, numbers, bodies))
        return self.instructions[-1]


def _comparable(value: Any) -> Hashable:
    """A parameter, such that it equals another that was traced apart and means the same."""
    if isinstance(value, (tuple, list)):
        return tuple(map(_comparable, value))
    if isinstance(value, (float, complex, np.inexact, np.ndarray)):  # NaN equals itself then, and the zeros differ
        return (array := np.asarray(value)).dtype, array.shape, array.tobytes()
    if isinstance(value, (Jaxpr, ClosedJaxpr)):
        inner = Template(value)
        held = [id(x) if isinstance(x, (jax.Array, jax.Ref)) else np.asarray(x) for x in inner.constants.values()]
        return inner.structure, tuple(inner.numbers), _comparable(held)
    return value
