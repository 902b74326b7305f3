"""Treating an input as independent rows of features, as the traditional models do."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxops.extend import Tensor, batched, require_static


def as_rows(x: Array, features: int | None = None) -> Array:
    """`x` as a matrix, in which a vector is one row."""
    if x.ndim not in (1, 2):
        raise ValueError(f"the input must have the shape [rows, features] or [features], got {list(x.shape)}")
    if features is not None and x.shape[-1] != features:
        raise ValueError(f"the model takes {features} features, got {x.shape[-1]}")
    return jnp.atleast_2d(x)


def row_by_row(adapter: Callable[..., object], x: Tensor, *rest: object, **attributes: object) -> object:
    """The padding rule for `as_rows`: the first axis of a vector is not a batch."""
    if x.ndim < 2:
        require_static(x)
    return batched(0)(adapter, x, *rest, **attributes)
