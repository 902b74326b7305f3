"""Constant weights, which arrive as NumPy arrays. A front end's `SizeTrace` decides where they are kept."""

from collections.abc import Callable, Hashable
from typing import TypeVar, cast

from jaxops._core.size_trace import active_trace, is_tracing_sizes

R = TypeVar("R")


def prepared(function: Callable[..., R], *weights: object, **options: Hashable) -> R:
    """`function(*weights, **options)`. It must be a module-level function that takes NumPy and JAX arrays alike."""
    if not is_tracing_sizes():
        return function(*weights, **options)
    return cast(R, active_trace().prepare(function, *weights, **options))
