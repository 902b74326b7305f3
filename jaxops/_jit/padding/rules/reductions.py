"""Primitives that combine or order the elements along some axes. They must meet something neutral in the padding."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.padded import Tensor
from jaxops._core.padding import fill, is_padded, on_device, raw, require_static, valid
from jaxops._core.rules import Neutral
from jaxops._core.true_sizes import filled
from jaxops._jit.padding.site import Rule, Site, broadcasting, is_open, require_on_device
from jaxops._ops.reductions import greatest_value, least_value


def zero(dtype: np.dtype) -> np.ndarray:
    return np.zeros((), dtype)


def _one(dtype: np.dtype) -> np.ndarray:
    return np.ones((), dtype)


def _all_bits(dtype: np.dtype) -> np.ndarray:
    return ~zero(dtype)


def _reduce(neutral: Neutral) -> Rule:
    return lambda site, x: site.bind(filled(x, neutral(x.dtype), site.params["axes"]))


def _accumulate(neutral: Neutral) -> Rule:
    """Going forwards, the padding comes too late to matter."""
    return lambda site, x: site.bind(fill(x, neutral(x.dtype), [site.params["axis"]] * site.params["reverse"]))


def skipping(combine: Any) -> Callable[[Sequence[Array], Sequence[Array]], tuple[Array, ...]]:
    """The jaxpr that combines two tuples, for tuples that end in a flag that says whether they count.

    The initial value would do as padding only if it were neutral, and JAX does not insist on that.
    """

    def combined(a: Sequence[Array], b: Sequence[Array]) -> tuple[Array, ...]:
        both = jax.core.eval_jaxpr(getattr(combine, "jaxpr", combine), getattr(combine, "consts", ()), *a[:-1], *b[:-1])
        picks = zip(both, a, b, strict=False)
        return *(lax.select(a[-1] & b[-1], z, lax.select(a[-1], x, y)) for z, x, y in picks), a[-1] | b[-1]

    return combined


def _reduce_by_function(site: Site, *operands: Any) -> Sequence[Array]:
    arrays, initial = operands[: len(site.shapes)], operands[len(site.shapes) :]
    axes = site.params["dimensions"]
    counts = jnp.broadcast_to(valid(arrays[0], axes), raw(arrays[0]).shape)
    return lax.reduce((*map(raw, arrays), counts), (*initial, True), skipping(site.params["jaxpr"]), axes)[:-1]


def _last_in_order(dtype: np.dtype) -> np.ndarray:
    if jnp.issubdtype(dtype, jnp.inexact):
        return np.array(complex(np.nan, np.nan) if dtype.kind == "c" else np.nan, dtype)
    return greatest_value(dtype)


def _sort(site: Site, *arrays: Tensor) -> Sequence[Array]:
    """A stable sort leaves the padding behind the real elements that equal it."""
    axis, count = site.params["dimension"], site.params["num_keys"]
    keys = [fill(x, _last_in_order(x.dtype), [axis]) for x in arrays[:count]]
    return site.bind(*keys, *arrays[count:], is_stable=site.params["is_stable"] or is_padded(arrays[0], [axis]))


def _top_k(site: Site, x: Tensor) -> Sequence[Array]:
    axis, least = site.params["axis"], least_value(x.dtype)
    require_on_device(site.shape[axis] <= x.shape[axis])
    if jnp.issubdtype(x.dtype, jnp.floating) and is_padded(x, [axis]):  # a NaN with its sign set ranks below -inf
        is_lower = jnp.isnan(raw(x)) & jnp.signbit(raw(x)) & valid(x, [axis])
        lowest = np.full(x.dtype.itemsize, 255, np.uint8).view(x.dtype)[0]
        least = jnp.where(is_lower.any(axis, keepdims=True), lowest, least)  # type: ignore[assignment]
    data, k = fill(x, least, [axis]), site.capacities[axis]
    return site.bind(data, k=min(k, data.shape[axis]))


def _approximate_top_k(site: Site, x: Tensor) -> Sequence[Array]:
    require_static(x, [site.params["reduction_dimension"]])
    return site.bind(x)


def _normalize(site: Site, x: Tensor, *weights: Tensor | None) -> Array:
    sizes = [on_device(size) if is_open(size) else None for size in x.shape] * is_padded(x, site.operation.axes)
    return site.bind(x, *(None if each is None else broadcasting(each, x.shape) for each in weights[:2]), *sizes)


RULES: dict[str, Rule] = {
    **dict.fromkeys(("reduce_or", "reduce_sum", "reduce_xor"), _reduce(zero)),
    **dict.fromkeys(("argmax", "reduce_max"), _reduce(least_value)),
    **dict.fromkeys(("argmin", "reduce_min"), _reduce(greatest_value)),
    "reduce_and": _reduce(_all_bits),
    "reduce_prod": _reduce(_one),
    "reduce": _reduce_by_function,
    **dict.fromkeys(("cumlogsumexp", "cummax"), _accumulate(least_value)),
    "cummin": _accumulate(greatest_value),
    "cumprod": _accumulate(_one),
    "cumsum": _accumulate(zero),
    "sort": _sort,
    "top_k": _top_k,
    "approx_top_k": _approximate_top_k,
    "jaxops_normalize": _normalize,
    "jaxops_softmax": lambda site, x: site.bind(filled(x, least_value(x.dtype), site.operation.axes)),
    "jaxops_sum": lambda site, x, *_: site.bind(filled(x, zero(x.dtype), site.operation.axes)),
    "jaxops_value_range": lambda site, x, *_: site.bind(filled(x, zero(x.dtype))),
}
