"""What some nodes compute from one array, in a normal form, so that one pattern matches every way to write it.

A formula is a polynomial whose variables are that array, `X`, and functions of other formulas.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from jaxops._lower.building import long_axes
from jaxops._lower.graph import Node, Value, uncleared

_DEEPEST, _MOST_TERMS = 24, 12
_LARGEST_SHIFT = 1e3  # a larger one may be there for the sake of its rounding
_OPEN_COUNT = (
    100 * math.pi
)  # it stands for one that is known only at run time, and is no number that a program divides by
_FUNCTIONS = ("abs", "erf", "erfc", "exp", "expm1", "log", "log1p", "logistic", "tanh", "select_n", "gt", "ge", "ne")


class NoMatch(Exception):
    """The nodes are no formula of the array."""


@dataclasses.dataclass(frozen=True, order=True)
class Atom:
    """`X`, or a function of formulas. `is_flat` says that it does not vary along the axes that are reduced."""

    key: str
    name: str = dataclasses.field(compare=False)
    arguments: tuple["Formula", ...] = dataclasses.field(default=(), compare=False)
    is_flat: bool = dataclasses.field(default=False, compare=False)


@dataclasses.dataclass(frozen=True, eq=False)
class Formula:
    """From each product of atoms to its coefficient."""

    terms: Mapping[tuple[Atom, ...], float]

    @functools.cached_property
    def key(self) -> str:
        """It is the same for formulas that differ only in how their numbers were rounded to float32."""
        return "+".join(f"{self.terms[each]:.6g}" + "".join(x.key for x in each) for each in sorted(self.terms))

    def __add__(self, other: "Formula | float") -> "Formula":
        terms = dict(self.terms)
        for atoms, coefficient in _formula(other).terms.items():
            terms[atoms] = terms.get(atoms, 0) + coefficient
            if abs(terms[atoms]) < 1e-3 * abs(coefficient) or (not atoms and abs(coefficient) > _LARGEST_SHIFT):
                raise NoMatch  # what cancels in a formula need not cancel in floats
        return Formula(terms)

    def __mul__(self, other: "Formula | float") -> "Formula":
        pairs = [(a, b) for a in self.terms.items() for b in _formula(other).terms.items()]
        if len(pairs) > _MOST_TERMS:
            raise NoMatch
        terms: dict[tuple[Atom, ...], float] = {}
        for (first, a), (second, b) in pairs:
            atoms = tuple(sorted(first + second))
            terms[atoms] = terms.get(atoms, 0) + a * b
        return Formula(terms)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: "Formula | float") -> "Formula":
        return self + _formula(other) * -1

    @property
    def constant(self) -> float:
        return self.terms.get((), 0.0)

    @property
    def slope(self) -> float:
        return self.terms.get((_X,), 0.0)

    @property
    def atoms(self) -> Iterator[Atom]:
        return (atom for atoms in self.terms for atom in atoms)

    def arguments(self, name: str) -> tuple["Formula", ...]:
        """Those of its first function of that name."""
        if (found := next((atom for atom in self.atoms if atom.name == name), None)) is None:
            raise NoMatch
        return found.arguments

    def ratio(self, other: "Formula") -> float | None:
        """The number by which `other` must be multiplied to give this formula, if there is one."""
        if not other.terms or self.terms.keys() != other.terms.keys():
            return None
        first, *more = (self.terms[atoms] / coefficient for atoms, coefficient in other.terms.items())
        if not (all(math.isclose(first, each, rel_tol=1e-6) for each in more) and 2**-16 <= abs(first) <= 2**16):
            return None
        return 1.0 if math.isclose(first, 1, rel_tol=1e-6) else first


_X = Atom("x", "x")
X = Formula({(_X,): 1.0})


def _formula(value: Formula | float) -> Formula:
    return value if isinstance(value, Formula) else Formula({(): float(value)} if value else {})


def function(name: str, *given: Formula | float, is_flat: bool = False) -> Formula:
    arguments = tuple(map(_formula, given))
    if name in ("max", "min"):  # with a number last
        arguments = tuple(sorted(arguments, key=lambda each: (not any(each.terms), each.key)))
    is_flat = is_flat or all(atom.is_flat for each in arguments for atom in each.atoms)
    return Formula({(Atom(f"{name}({','.join(each.key for each in arguments)})", name, arguments, is_flat),): 1.0})


def power(base: Formula, exponent: float) -> Formula:
    if exponent in (1, 2, 3):
        return functools.reduce(Formula.__mul__, [base] * int(exponent))
    (atoms, coefficient), *more = base.terms.items() or [((), 0.0)]
    if not more and coefficient > 0 and not atoms:
        return _formula(coefficient**exponent)
    if not more and coefficient > 0 and [atom.name for atom in atoms] == ["power"] and exponent == -1:
        inner, own = atoms[0].arguments
        return function("power", inner, -own.constant) * (1 / coefficient)
    return function("power", base, exponent)


def total(summed: Formula, count: float) -> Formula:
    """The sum over the reduced axes, which hold `count` elements."""
    result = _formula(0)
    for atoms, coefficient in summed.terms.items():
        flat, varying = (tuple(atom for atom in atoms if atom.is_flat == which) for which in (True, False))
        result += Formula({flat: coefficient}) * (
            function("sum", Formula({varying: 1}), is_flat=True) if varying else count
        )
    return result


_Axes: TypeAlias = tuple[tuple[int, ...], ...]  # for each axis of a value, the frame's axes that it runs over


class Reading:
    """Reads values as formulas of `x`. `frame` is the shape in which `x` is reduced, if it is.

    Attributes:
        nodes: all that it has read through.
        reduced: the frame's axes that are reduced.
        sizes: the true sizes beyond which the reductions count nothing, if there are any.
    """

    def __init__(self, x: Value, frame: Sequence[int] | None = None) -> None:
        self.nodes: set[Node] = set()
        self.reduced: tuple[int, ...] | None = None
        self.sizes: Sequence[Value | None] = ()
        self._x, self._frame = x, tuple(x.shape if frame is None else frame)
        self._all = long_axes(self._frame, range(len(self._frame)))
        self._known: dict[tuple[Value, _Axes], Formula] = {}

    @property
    def count(self) -> float:
        return _OPEN_COUNT if self.sizes else math.prod(self._frame[axis] for axis in self.reduced or ())

    def formula(self, value: Value, shape: Sequence[int] | None = None) -> Formula:
        """That of `value`, as it broadcasts to `shape`, which is by default its own and must have all the elements."""
        axes = self._spread(self._all, value.shape if shape is None else shape)
        return self._read(value, _narrowed(axes, value), 0)

    def _spread(self, axes: Iterable[int], shape: Sequence[int]) -> _Axes:
        remaining, result = list(axes), []
        for size in shape:
            taken: list[int] = []
            while remaining and math.prod(self._frame[axis] for axis in taken) < size:
                taken.append(remaining.pop(0))
            if math.prod(self._frame[axis] for axis in taken) != size:
                raise NoMatch
            result.append(tuple(taken))
        if remaining:
            raise NoMatch
        return tuple(result)

    def _read(self, value: Value, axes: _Axes, depth: int) -> Formula:
        if value.number is not None:
            return _formula(value.number)
        if value is self._x and [axis for each in axes for axis in each] == self._all:
            return X
        if value.node is None or depth > _DEEPEST or value.dtype not in (np.float32, np.bool_):
            raise NoMatch
        if (value, axes) not in self._known:
            self.nodes.add(value.node)
            self._known[value, axes] = self._of_node(value.node, axes, depth + 1)
        return self._known[value, axes]

    def _of_node(self, node: Node, axes: _Axes, depth: int) -> Formula:
        kind, inputs = node.kind, node.reads
        if kind == "reshape":
            return self._read(inputs[0], self._spread([at for each in axes for at in each], inputs[0].shape), depth)
        if kind == "broadcast_in_dim":
            own = tuple(axes[axis] for axis in node.params["broadcast_dimensions"])
            return self._read(inputs[0], _narrowed(own, inputs[0]), depth)
        if kind in ("reduce_sum", "reduce_max") or (kind == "jaxops_sum" and len(node.inputs) == 1):
            return self._of_reduction(node, axes, depth)
        if kind == "jaxops_count":
            return _formula(_OPEN_COUNT)
        if kind == "select_n" and inputs[0].number is not None:
            return self._read(inputs[1 + int(inputs[0].number)], axes, depth)
        if kind == "jaxops_activation":
            kind = node.params["operation"].kind
        if kind not in _FUNCTIONS and kind not in _ARITHMETIC:
            raise NoMatch
        parts = [self._read(each, _narrowed(axes, each), depth) for each in inputs]
        if kind == "integer_pow":
            return power(parts[0], node.params["y"])
        return function(kind, *parts) if kind in _FUNCTIONS else _ARITHMETIC[kind](*parts)

    def _of_reduction(self, node: Node, axes: _Axes, depth: int) -> Formula:
        (x,), keeps = node.inputs, node.kind == "jaxops_sum"
        reduced = tuple(sorted(map(int, node.params["operation"].axes if keeps else node.params["axes"])))
        x, sizes = uncleared(x, -math.inf if node.kind == "reduce_max" else 0)
        if self.reduced is not None and sizes != self.sizes:
            raise NoMatch
        self.sizes = sizes
        self.nodes.update([node.inputs[0].node] if sizes else ())
        kept = [axis for axis in self._all if axis not in reduced]
        if (
            x.shape != self._frame
            or self.reduced not in (None, reduced)
            or [*filter(None, axes)] != [(at,) for at in kept]
        ):
            raise NoMatch
        self.reduced = reduced
        inner = self._read(x, self._spread(self._all, x.shape), depth)
        return function("top", inner, is_flat=True) if node.kind == "reduce_max" else total(inner, self.count)


def _narrowed(axes: _Axes, value: Value) -> _Axes:
    """Those of an operand that may be a scalar, or may have axes of size 1."""
    return tuple(() if size == 1 else each for size, each in zip(value.shape, axes, strict=False))


def _larger(a: Formula, b: Formula) -> Formula:
    """A maximum starts from minus infinity, and a variance is kept from going below zero by rounding."""
    for bound, other in ((a, b), (b, a)):
        is_statistic = any(other.terms) and all(atom.name == "sum" for atom in other.atoms)
        if bound.constant == -math.inf or (not bound.terms and is_statistic):
            return other
    return function("max", a, b)


def _raised(base: Formula, exponent: Formula) -> Formula:
    if any(exponent.terms):
        raise NoMatch
    return power(base, exponent.constant)


_ARITHMETIC: dict[str, Callable[..., Formula]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a * power(b, -1),
    "neg": lambda a: a * -1,
    "square": lambda a: a * a,
    "sqrt": lambda a: power(a, 0.5),
    "rsqrt": lambda a: power(a, -0.5),
    "pow": _raised,
    "integer_pow": power,
    "max": _larger,
    "min": lambda a, b: function("min", a, b),
    "clamp": lambda low, a, high: function("min", function("max", a, low), high),
    "lt": lambda a, b: function("gt", b, a),
    "le": lambda a, b: function("ge", b, a),
}
