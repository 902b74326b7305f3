"""The values of JAX's symbolic sizes. Their text is the one public way to read them."""

import ast
import functools
import itertools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core.size import maximum, minimum

_NEAR, _MOST_PLACES = 64, 2**18


def _extremum(name: str, of_sizes: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def function(*pair: Any) -> Any:
        for kind, library in ((jax.Array, jnp), (np.ndarray, np)):
            if any(isinstance(each, kind) for each in pair):
                return getattr(library, name)(*pair)
        return of_sizes(*pair)

    return function


_OPERATIONS: dict[object, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.USub: operator.neg,
    ast.Pow: lambda base, exponent: math.prod([base] * exponent),
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "max": _extremum("maximum", maximum),
    "min": _extremum("minimum", minimum),
}


@functools.lru_cache(1024)
def _parsed(text: str) -> ast.expr:
    return ast.parse(text.replace("^", "**"), mode="eval").body


def value_of(size: Any, symbols: Mapping[str, Any]) -> Any:
    """`size` for these values of its symbols, which are numbers, `Size`s or arrays. Other symbols stay."""

    def value(node: Any) -> Any:
        match node:
            case ast.Name(name):
                return symbols[name] if name in symbols else jax.export.symbolic_shape(name, scope=size.scope)[0]
            case ast.BinOp(left, op, right):
                return _OPERATIONS[type(op)](value(left), value(right))
            case ast.UnaryOp(op, operand):
                return _OPERATIONS[type(op)](value(operand))
            case ast.Call(ast.Name(name), arguments):
                return _OPERATIONS[name](*map(value, arguments))
        return node.value

    return value(_parsed(str(size))) if jax.export.is_symbolic_dim(size) else size


def symbols_in(size: Any) -> set[str]:
    nodes = ast.walk(_parsed(str(size))) if jax.export.is_symbolic_dim(size) else ()
    return {each.id for each in nodes if isinstance(each, ast.Name) and each.id not in _OPERATIONS}


def largest_value(size: Any, capacities: Mapping[str, Any]) -> Any:
    """The most that `size` can be. One that does not simply grow, such as a remainder, peaks near an end."""
    names = sorted(symbols_in(size))
    if not names or str(size) in names or not all(isinstance(capacities.get(name), int) for name in names):
        return value_of(size, capacities)
    near = min(_NEAR, int(_MOST_PLACES ** (1 / len(names))) // 2)
    ends = (itertools.chain(range(1, near + 1), range(capacities[x] - near, capacities[x] + 1)) for x in names)
    axes = [np.clip(list(each), 1, capacities[name]) for name, each in zip(names, ends, strict=True)]
    with np.errstate(all="ignore"):
        return max(int(np.max(value_of(size, dict(zip(names, np.ix_(*axes), strict=True))))), 0)
