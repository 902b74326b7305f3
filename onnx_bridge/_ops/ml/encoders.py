"""Operators that encode categories."""

from collections.abc import Mapping
from typing import TypeAlias

import jax.numpy as jnp
import numpy as np

from onnx_bridge._graph.inputs import Tensor
from onnx_bridge._graph.nodes import Builder
from onnx_bridge._graph.registry import op, rewrite
from onnx_bridge._graph.types import HostArray
from onnx_bridge._ops.ml.lookup import find, translate

_Table: TypeAlias = tuple[str | float, ...] | HostArray
_LIST_TYPES = {"strings": object, "int64s": np.int64, "floats": np.float32}


def _one_table(prefix: str, attributes: Mapping[str, _Table]) -> HostArray:
    """The one attribute among `prefix_strings`, `prefix_int64s` and their like that is set."""
    given = [name for name in attributes if name.startswith(prefix)]
    given = [name for name in given if len(attributes[name])] or given
    if len(given) != 1:
        raise ValueError(f"exactly one of the attributes {prefix}* must be set, got {given}")
    return np.asarray(attributes[given[0]], _LIST_TYPES.get(given[0].removeprefix(prefix))).ravel()


@rewrite("ai.onnx.ml::LabelEncoder", since=2, differentiable=False)
def label_encoder(
    b: Builder,
    x: str,
    *,
    opset: int,
    default_tensor: HostArray | None = None,
    default_string: str = "_Unused",
    default_int64: int = -1,
    default_float: float = -0.0,
    **tables: _Table,
) -> str:
    keys, values = _one_table("keys_", tables), _one_table("values_", tables)
    if opset < 4:  # the first of equal keys counts
        keys, values = keys[::-1], values[::-1]
    if default_tensor is None:
        default = {"O": default_string, "f": default_float}.get(values.dtype.kind, default_int64)
    elif default_tensor.size == 1 and default_tensor.dtype == values.dtype:
        default = default_tensor.item()
    else:
        got = f"{default_tensor.size} of {default_tensor.dtype}"
        raise ValueError(f"default_tensor must hold one element of type {values.dtype}, got {got}")
    return translate(b, x, keys, values, default)


@rewrite("ai.onnx.ml::LabelEncoder", differentiable=False)
def label_encoder_1(
    b: Builder,
    x: str,
    *,
    classes_strings: tuple[str, ...] = (),
    default_string: str = "_Unused",
    default_int64: int = -1,
) -> str:
    numbers = tuple(range(len(classes_strings)))
    return category_mapper(
        b,
        x,
        cats_strings=classes_strings,
        cats_int64s=numbers,
        default_string=default_string,
        default_int64=default_int64,
    )


@rewrite("ai.onnx.ml::CategoryMapper", differentiable=False)
def category_mapper(
    b: Builder,
    x: str,
    *,
    cats_strings: tuple[str, ...] = (),
    cats_int64s: tuple[int, ...] = (),
    default_string: str = "_Unused",
    default_int64: int = -1,
) -> str:
    if len(cats_strings) != len(cats_int64s):
        raise ValueError(f"it has {len(cats_strings)} strings but {len(cats_int64s)} integers")
    to_integer = dict(zip(cats_strings, cats_int64s, strict=True)), default_int64
    to_string = dict(zip(cats_int64s, cats_strings, strict=True)), default_string
    return b.add("jaxops::MapCategories", x, to_integer=to_integer, to_string=to_string)


@op("jaxops::MapCategories", on_host=True, text_outputs=[0], numbers_from_text=True, differentiable=False)
def map_categories(
    x: HostArray, *, to_integer: tuple[dict[str, int], int], to_string: tuple[dict[int, str], str]
) -> HostArray:
    """The input's type decides the direction."""
    (table, default), dtype = (to_integer, np.int64) if x.dtype == object else (to_string, object)
    return np.array([table.get(item, default) for item in x.ravel().tolist()], dtype).reshape(x.shape)


@rewrite("ai.onnx.ml::OneHotEncoder", differentiable=False)
def one_hot_encoder(b: Builder, x: str, *, zeros: int = 1, **tables: _Table) -> str:
    categories = _one_table("cats_", tables)
    return b.add("jaxops::Indicators", find(b, x, categories, required=not zeros), width=len(categories))


@op("jaxops::Indicators", differentiable=False)
def indicators(positions: Tensor, *, width: int) -> Tensor:
    return (positions[..., None] == jnp.arange(width)).astype(np.float32)
