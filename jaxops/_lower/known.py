"""Arrays that follow from constants alone, as recipes that the host can carry out once."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np

from jaxops._primitives.constant import Constant

_LONGEST = 24  # steps in a recipe


def _broadcast(x: np.ndarray, shape: tuple[int, ...], axes: tuple[int, ...]) -> np.ndarray:
    return np.broadcast_to(np.expand_dims(x, [axis for axis in range(len(shape)) if axis not in axes]), shape)


def _slice(x: np.ndarray, starts: Sequence[int], limits: Sequence[int], strides: Sequence[int] | None) -> np.ndarray:
    return x[tuple(map(slice, starts, limits, strides or [1] * x.ndim))]


# For each primitive that only moves elements: NumPy's function, and the parameters that it takes.
_MOVES: dict[str, tuple[Callable[..., np.ndarray], tuple[str, ...]]] = {
    "reshape": (np.reshape, ("new_sizes",)),
    "transpose": (np.transpose, ("permutation",)),
    "rev": (np.flip, ("dimensions",)),
    "broadcast_in_dim": (_broadcast, ("shape", "broadcast_dimensions")),
    "slice": (_slice, ("start_indices", "limit_indices", "strides")),
}
# These must give floats or booleans.
_ARITHMETIC: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "max": np.maximum,
    "min": np.minimum,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "gt": np.greater,
    "eq": np.equal,
    "convert_element_type": np.asarray,
}


class Recipe(NamedTuple):
    """A primitive applied to other recipes, or else a "literal" or a "constant", which `options` holds."""

    kind: str
    options: tuple[Any, ...]
    parts: tuple["Recipe", ...]
    dtype: np.dtype

    def evaluate(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        """Its constants must be `numbered` by their places among the `arrays`."""
        if self.kind == "constant":
            return arrays[self.options[0]]
        if self.kind == "literal":
            return np.frombuffer(self.options[0], self.dtype).reshape(self.options[1])
        return _applied(self.kind, [each.evaluate(arrays) for each in self.parts], self.options, self.dtype)

    def numbered(self, constants: Sequence[Constant]) -> "Recipe":
        if self.kind == "constant":
            return self._replace(options=(constants.index(*self.options),))
        return self._replace(parts=tuple(each.numbered(constants) for each in self.parts))


def _applied(kind: str, parts: Sequence[np.ndarray], options: tuple[Any, ...], dtype: np.dtype) -> np.ndarray:
    if kind in _MOVES:
        return np.asarray(_MOVES[kind][0](*parts, *options))
    with np.errstate(all="ignore"):
        return np.asarray(_ARITHMETIC[kind](*parts)).astype(dtype, copy=False)


@dataclasses.dataclass(frozen=True, slots=True)
class Known:
    """A recipe, with the constants that it reads. `number` is what all the elements are, if they are one number."""

    recipe: Recipe
    constants: tuple[Constant, ...] = ()
    number: float | None = None
    steps: int = 0

    @classmethod
    def of_constant(cls, constant: Constant) -> "Known":
        return cls(Recipe("constant", (constant,), (), constant.dtype), (constant,))

    @classmethod
    def of_literal(cls, array: np.ndarray) -> "Known":
        number = _as_number(array) if array.size == 1 else None
        return cls(Recipe("literal", (array.tobytes(), array.shape), (), array.dtype), number=number)

    @property
    def has_arguments(self) -> bool:
        """Whether a later call of the program may give it other values."""
        return any(each.is_argument for each in self.constants)


def _as_number(array: np.ndarray) -> float | None:
    return None if array.dtype.kind == "c" or math.isnan(number := float(array.item())) else number


def propagated(kind: str, params: Mapping[str, Any], parts: Sequence[Known], dtype: np.dtype) -> Known | None:
    """What is known of a primitive's result, if all its operands are."""
    is_arithmetic = kind in _ARITHMETIC and (dtype == np.bool_ or jnp.issubdtype(dtype, jnp.floating))
    if not (is_arithmetic or kind in _MOVES) or (steps := 1 + sum(each.steps for each in parts)) > _LONGEST:
        return None
    options = () if is_arithmetic else tuple(params[name] for name in _MOVES[kind][1])
    if not all(isinstance(size, (int, np.integer)) for each in options for size in each or ()):
        return None
    number = parts[0].number
    if is_arithmetic and all(each.number is not None for each in parts):
        number = _as_number(_applied(kind, [np.asarray(x.number).astype(x.recipe.dtype) for x in parts], (), dtype))
    elif is_arithmetic:
        number = None
    constants = tuple(dict.fromkeys(constant for each in parts for constant in each.constants))
    return Known(Recipe(kind, options, tuple(each.recipe for each in parts), dtype), constants, number, steps)


class Prepare(Protocol):
    """Gives `function(*weights, **options)`, with its arrays where the program will read them. It may keep that."""

    def __call__(
        self, function: Callable[..., object], weights: Sequence[np.ndarray], options: Mapping[str, Hashable]
    ) -> Any: ...


def embed(function: Callable[..., object], weights: Sequence[np.ndarray], options: Mapping[str, Hashable]) -> Any:
    """The `Prepare` for a program that holds its constants itself."""
    return function(*weights, **options)


def prepared(
    prepare: Prepare, function: Callable[..., object], weights: Sequence[Known | None], **options: Hashable
) -> Any:
    """`function(*weights, **options)`, for a function that takes NumPy arrays."""
    constants = list(dict.fromkeys(constant for each in weights if each for constant in each.constants))
    recipes = tuple(each and each.recipe.numbered(constants) for each in weights)
    task = {"function": function, "recipes": recipes, "options": tuple(options.items())}
    return (prepare if constants else embed)(_of_recipes, [each.read() for each in constants], task)


def _of_recipes(
    *arrays: np.ndarray,
    function: Callable[..., object],
    recipes: Sequence[Recipe | None],
    options: Sequence[tuple[str, Hashable]],
) -> object:
    return function(*(each and each.evaluate(arrays) for each in recipes), **dict(options))
