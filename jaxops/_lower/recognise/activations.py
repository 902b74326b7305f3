"""Activations that are spelled out in several nodes."""

import contextlib
import math
from collections.abc import Callable, Iterator

import numpy as np

from jaxops._lower.building import Builder
from jaxops._lower.graph import ELEMENTWISE, Node, Readers, Value, is_private, note_sizes, replace, sole_reader
from jaxops._lower.recognise.formulas import Formula, NoMatch, Reading, X, function
from jaxops._primitives.epilogue import Activation

_LONGEST_TAIL = 6  # nodes from an activation's function to its last product
_CUBIC = math.sqrt(2 / math.pi) * (X + 0.044715 * X * X * X)
_EXP = function("exp", X)
_SOFTPLUS = function("max", X, 0) + function("log1p", function("exp", function("abs", X) * -1))
_Candidate = tuple[Activation, Formula]


def _swish(found: Formula) -> _Candidate:
    slope = found.arguments("logistic")[0].slope
    return Activation("swish", (slope,)), X * function("logistic", slope * X)


def _hard_gate(found: Formula) -> _Candidate:
    inner, high = found.arguments("min")
    line, low = inner.arguments("max")
    gate = function("min", function("max", line.slope * X + line.constant, low.constant), high.constant)
    return Activation("gate", (line.slope, line.constant, low.constant, high.constant)), X * gate


def _fixed(kind: str, formula: Formula) -> Callable[[Formula], _Candidate]:
    return lambda found: (Activation(kind, ()), formula)


# Each guesses an activation's numbers from a formula, and gives the formula that the activation then has.
_GATES: tuple[Callable[[Formula], _Candidate], ...] = (
    _swish,
    _hard_gate,
    _fixed("gelu", 0.5 * X * (1 + function("erf", math.sqrt(0.5) * X))),
    _fixed("gelu", 0.5 * X * function("erfc", -math.sqrt(0.5) * X)),
    _fixed("gelu_tanh", 0.5 * X * (1 + function("tanh", _CUBIC))),
    _fixed("gelu_tanh", X * function("logistic", 2 * _CUBIC)),
    _fixed("mish", X * function("tanh", function("select_n", function("ne", X, X), _SOFTPLUS, X))),
    _fixed("mish", X * function("tanh", function("log1p", _EXP))),
    _fixed("mish", X * function("tanh", function("log", 1 + _EXP))),
)


def gate(node: Node, readers: Readers) -> bool:
    """`x` times a function of `x`, of which `node` is a part."""
    matches = []
    for _ in range(_LONGEST_TAIL):
        if (reader := sole_reader(readers, node.output)) is None or reader.kind not in ELEMENTWISE:
            break
        node = reader
        matches += [(node, *each) for each in _gates(node, readers)] if node.kind in ("mul", "div") else []
    if not matches:
        return False
    last, x, activation, factor = min(matches, key=lambda each: each[-1] != 1)
    builder = Builder(last.origin)
    y = note_sizes(builder.apply(activation, x, None), last.sizes)
    replace(last.output, y if factor == 1 else builder.arithmetic("mul", y, factor))
    return True


def _factors(value: Value, depth: int = 3) -> Iterator[Value]:
    if value.number is None:
        yield value
    if depth and (node := value.made_by("mul", "div")):
        for each in node.inputs:
            yield from _factors(each, depth - 1)


def _gates(last: Node, readers: Readers) -> Iterator[tuple[Value, Activation, float]]:
    for x in _factors(last.output):
        if x.shape != last.output.shape or x.dtype != np.float32 or len(readers[x]) < 2:
            continue
        with contextlib.suppress(NoMatch):
            found = (reading := Reading(x)).formula(last.output)
            for guess in _GATES if is_private(readers, reading.nodes, last) else ():
                with contextlib.suppress(NoMatch):
                    activation, formula = guess(found)
                    if (factor := found.ratio(formula)) is not None:
                        yield x, activation, factor


def rectifier(node: Node, readers: Readers) -> bool:
    """`x` where it is positive, and elsewhere a multiple of `x` or of `expm1(x)`."""
    test = node.inputs[0].made_by("gt", "ge", "lt", "le")
    if test is None or len(node.inputs) != 3 or test.inputs[1].number != 0 or node.output.dtype != np.float32:
        return False
    x, (negative, positive) = test.inputs[0], node.inputs[1:][:: 1 if test.kind in ("gt", "ge") else -1]
    if positive is not x or sole_reader(readers, negative) is not node:
        return False
    builder = Builder(node.origin)
    if (product := negative.made_by("mul")) and product.inputs.count(x) == 1:
        slope = next(each for each in product.inputs if each is not x)
        replace(node.output, builder.apply(Activation("leaky", ()), x, slope))
        return True
    with contextlib.suppress(NoMatch):
        found = (reading := Reading(x)).formula(negative)
        guarded = function("select_n", function("gt", X, 0), X, 0)
        for formula in (function("expm1", guarded), function("expm1", X), _EXP - 1):
            if (scale := found.ratio(formula)) is not None and is_private(readers, {*reading.nodes, test, node}, node):
                replace(node.output, builder.apply(Activation("elu", (scale,)), x, None))
                return True
    return False
