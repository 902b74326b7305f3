"""Inputs made up from a model's signature, for warming up and timing."""

from collections.abc import Iterable, Mapping

import jax.numpy as jnp
import numpy as np

from onnx_bridge._compile.arguments import Outline
from onnx_bridge._graph.errors import InputError
from onnx_bridge._graph.inputs import Value
from onnx_bridge._graph.limits import check_tensor_size
from onnx_bridge._graph.types import ValueType


def open_dimensions(types: Mapping[str, ValueType]) -> list[str]:
    """The names of the inputs' dimensions that have no fixed size."""
    names = (
        declared.dimension_name(name, axis)
        for name, declared in types.items()
        for axis, size in enumerate(declared.shape or ())
        if not isinstance(size, int)
    )
    return list(dict.fromkeys(names))


def check_dimensions(types: Mapping[str, ValueType], names: Iterable[str]) -> None:
    known = open_dimensions(types)
    for name in names:
        if name not in known:
            raise InputError(f"the model has no open dimension named {name!r}; it has {known or 'none'}")


def sample_inputs(
    types: Mapping[str, ValueType], sizes: Mapping[str, int], given: Mapping[str, Value] | None = None
) -> dict[str, Value]:
    """A feed with the dimensions in `sizes`. Inputs in `given` are kept, and repeated or cut to those sizes.

    Other dimensions follow the given inputs, or else `_usual_size`. One named "a + b" is the sum of those two.
    Floats are drawn from [0, 1). Integers are 1, which suits masks, lengths and almost every table.
    """
    feed, rng = dict(given or {}), np.random.default_rng(0)
    for name, shape in _shapes(types, sizes, feed).items():
        if name in feed:
            for axis, (size, wanted) in enumerate(zip(np.shape(feed[name]), shape, strict=True)):
                feed[name] = feed[name] if size == wanted else np.take(feed[name], np.arange(wanted), axis, mode="wrap")
            continue
        try:
            check_tensor_size(shape, 8)
        except ValueError as error:
            raise InputError(f"input '{name}': {error}") from None
        dtype = np.dtype(types[name].dtype)
        if jnp.issubdtype(dtype, jnp.inexact):
            feed[name] = rng.random(shape).astype(dtype)
        else:
            feed[name] = np.full(shape, "a" if dtype.kind == "O" else 1, dtype)
    return feed


def sample_outlines(
    types: Mapping[str, ValueType], sizes: Mapping[str, int], given: Mapping[str, Value] | None = None
) -> dict[str, Outline]:
    """The tensors of `sample_inputs`, without making their data."""
    shapes = _shapes(types, sizes, given or {}).items()
    return {name: Outline(shape, shape, dtype) for name, shape in shapes if (dtype := types[name].dtype) is not None}


def _shapes(
    types: Mapping[str, ValueType], sizes: Mapping[str, int], given: Mapping[str, Value]
) -> dict[str, tuple[int, ...]]:
    check_dimensions(types, sizes)
    known, shapes = dict(sizes), {}
    for name in (name for name in given if name in types and types[name].container is None):
        named = [(types[name].dimension_name(name, axis), size) for axis, size in enumerate(np.shape(given[name]))]
        shapes[name] = tuple(size and sizes.get(dimension, size) for dimension, size in named)
        known = dict(named) | known
    known = _completed(types, known)
    for name, declared in types.items():
        if name in given or declared.container == "optional":
            continue
        if declared.dtype is None or declared.shape is None:
            raise InputError(f"input '{name}' is {declared} of unknown shape, so it cannot be generated; supply it")
        shapes[name] = tuple(
            size if isinstance(size, int) else known[declared.dimension_name(name, axis)]
            for axis, size in enumerate(declared.shape)
        )
    return shapes


def _completed(types: Mapping[str, ValueType], known: Mapping[str, int]) -> dict[str, int]:
    """A size for every dimension, given some."""
    sizes = dict(known)
    for name, declared in types.items():
        for axis in range(len(declared.shape or ())):
            dimension = declared.dimension_name(name, axis)
            sizes.setdefault(dimension, _usual_size(declared, axis, dimension))
    terms = {name: [term.strip() for term in name.split("+")] for name in sizes.keys() - known.keys()}
    return sizes | {name: sum(sizes[term] for term in each) for name, each in terms.items() if sizes.keys() >= {*each}}


def _usual_size(declared: ValueType, axis: int, name: str) -> int:
    shape = declared.shape or ()
    if axis == 0:
        return 1
    if name.startswith("past") and name.isidentifier():  # with an empty cache, a mask is as long as the tokens
        return 0
    is_image = len(shape) == 4 and sum(not isinstance(size, int) for size in shape[1:]) == 2
    return 224 if is_image else 32
