"""Treating an input as independent rows of features, as the traditional models do."""

from collections.abc import Callable
from typing import TypeVar, cast

from jaxops.extend import batched
from onnx_bridge._graph.inputs import Tensor, Value

Rows = TypeVar("Rows", bound=Tensor)


def as_rows(x: Rows, features: int | None = None) -> Rows:
    """`x` as a matrix, in which a vector is one row."""
    if x.ndim not in (1, 2):
        raise ValueError(f"the input must have the shape [rows, features] or [features], got {list(x.shape)}")
    if features is not None and x.shape[-1] != features:
        raise ValueError(f"the model takes {features} features, got {x.shape[-1]}")
    return cast(Rows, x[None]) if x.ndim == 1 else x


def row_by_row(adapter: Callable[..., object], x: Tensor, *rest: object, **attributes: object) -> Value:
    """The padding rule for `as_rows`: the first axis of a vector is not a batch."""
    return batched(0)(adapter, as_rows(x), *rest, **attributes)
