"""Convolutions and pools. Beyond its true size, the input holds what its pads would."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._core.padded import Tensor
from jaxops._core.padding import fill, holds, is_padded, padded, raw, refit, replace, require_static
from jaxops._core.rules import Neutral
from jaxops._core.size import Dim, hint
from jaxops._core.size_trace import skips_padding
from jaxops._core.slices import shifted
from jaxops._core.sliding import Delay, delayed
from jaxops._core.true_sizes import filled, true_sizes
from jaxops._core.windows import Window
from jaxops._jit.padding.parameters import WHOLE
from jaxops._jit.padding.rules.reductions import skipping, zero
from jaxops._jit.padding.site import Rule, Site, are_same, capacity, is_open, require
from jaxops._ops.reductions import greatest_value, least_value

_Pads = tuple[tuple[int, int], ...]


class _Slide(NamedTuple):
    """How a window moves along one axis of the input.

    Attributes:
        low: the pad before the axis.
        total: how many places the window has.
        room: for how many places it is computed.
        spread: the distance between the input's elements.
    """

    axis: int
    low: Dim
    kernel: Dim
    dilation: int
    stride: int
    total: Dim
    room: int
    spread: int = 1

    @property
    def span(self) -> int:
        return (capacity(self.kernel) - 1) * self.dilation + 1

    def places(self, size: Dim, high: int) -> Dim:
        return ((size - 1) * self.spread + 1 + self.low + high - self.span) // self.stride + 1


def _slides(site: Site, axes: Sequence[int], counts: Sequence[Dim], *fields: Sequence[Any]) -> list[_Slide]:
    """`fields` are the kernel, the dilations and the strides, and may end in the spreads."""
    return list(map(_Slide, axes, site.numbers, *fields[:3], counts, map(capacity, counts), *fields[3:]))


class _Layout(NamedTuple):
    """Static pads that give each window its room, once the open ones have become `delays` of the input."""

    slides: Sequence[_Slide]
    delays: Sequence[Delay]
    pads: _Pads

    @classmethod
    def of(cls, x: Tensor, slides: Sequence[_Slide], *, ample: bool = False) -> "_Layout":
        """`ample` pads are the longest that do so."""
        delays, pads = [], []
        for each in slides:
            low, length = each.low, raw(x).shape[each.axis]
            if is_open(low):
                forward_span = (each.room - 1) * each.stride + 1 if is_open(each.kernel) else each.span
                most = max((forward_span - 1) // 2, hint(low))  # as SAME would have it
                for condition in (each.spread == 1, low >= 0, low <= most):
                    require(condition)
                delays.append(Delay(each.axis, low, most))
                low, length = 0, length + most
            high = (each.room - 1) * each.stride + each.span - int(low) - ((length - 1) * each.spread + 1)
            longest = high + each.stride - 1
            pads.append((int(low), longest if ample and is_open(x.shape[each.axis]) else min(max(high, 0), longest)))
        return cls(slides, delays, tuple(pads))

    def input(self, data: Array, value: ArrayLike) -> tuple[Array, _Pads]:
        """What the window slides over, if `data` has `value` in its padding, and the pads for that."""
        data, pads = delayed(data, value, self.delays), list(self.pads)
        for at, (each, (low, high)) in enumerate(zip(self.slides, self.pads, strict=True)):
            if high < 0 and each.spread == 1:
                data, pads[at] = refit(data, replace(data.shape, each.axis, data.shape[each.axis] + high)), (low, 0)
        return data, tuple(pads)

    def may_skip(self, x: Tensor) -> bool:
        """Whether a kernel that is told where `x` ends will compute all the true results."""
        if not skips_padding() or any(is_open(each.kernel) for each in self.slides):
            return False
        pairs = zip(self.slides, self.pads, strict=True)
        reached = (each.total <= each.places(x.shape[each.axis], max(high, 0)) for each, (_, high) in pairs)
        return all(hint(each) and holds(each) for each in reached)


def _input(x: Tensor, slides: Sequence[_Slide], summed: int) -> tuple[Array, _Pads]:
    """That of a convolution, which also sums along the axis `summed`."""
    layout, value = _Layout.of(x, slides, ample=skips_padding()), zero(x.dtype)
    if layout.may_skip(x) and not is_padded(x, [summed]):
        return layout.input(filled(x, value), value)
    return layout.input(fill(x, value, [summed, *(each.axis for each in slides)]), value)


def _convolution(site: Site, x: Tensor, kernel: Tensor) -> Array:
    given = site.params
    (batch, features, *axes), (outputs, inputs, *taps), (_, _, *places) = given["dimension_numbers"]
    for groups, grouped in ((given["feature_group_count"], features), (given["batch_group_count"], batch)):
        require_static(x, [grouped] * (groups > 1))
        require_static(kernel, [outputs] * (groups > 1))
    sizes, counts = [kernel.shape[axis] for axis in taps], [site.shape[axis] for axis in places]
    slides = _slides(site, axes, counts, sizes, given["rhs_dilation"], given["window_strides"], given["lhs_dilation"])
    # A spread input cannot be moved by less than its spread, so the result is.
    late = {at: each for at, each in enumerate(slides) if is_open(each.low) and each.spread > 1 == each.stride}
    for at, each in late.items():
        require(each.low >= 0)
        require(each.low < each.span)
        most = each.span - 1
        slides[at] = each._replace(low=most, total=each.total + (most - each.low), room=each.room + most)
    data, pads = _input(x, slides, features)
    convolve = functools.partial(site.bind, padding=pads)
    y = convolve(data, weights := fill(kernel, 0, [inputs, *taps]))
    if jnp.issubdtype(x.dtype, jnp.inexact) and is_padded(kernel, taps):

        def mended() -> Array:
            """The zeros in the kernel's padding carry a NaN or an infinity to results that it does not reach."""
            is_finite, real = jnp.isfinite(data), fill(padded(jnp.ones_like(weights), kernel.shape), 0)
            is_reached = convolve((~is_finite).astype(x.dtype), real) != 0
            return jnp.where(is_reached, y, convolve(jnp.where(is_finite, data, 0), weights))

        y = lax.cond(jnp.isnan(y).any(), mended, lambda: y)
    for at, each in late.items():
        y = shifted(y, places[at], each.span - 1 - each.low, each.room, reach=(0, 0))
    return y


def _own_slides(site: Site, first: int) -> list[_Slide]:
    window: Window = site.operation.window
    axes = range(first, first + len(window.kernel))
    return _slides(site, axes, [site.shape[axis] for axis in axes], window.kernel, window.dilations, window.strides)


def _own_convolution(site: Site, x: Tensor, weights: Tensor, bias: Tensor | None, *_: None) -> Array:
    require_static(weights)
    data, pads = _input(x, _own_slides(site, 1), x.ndim - 1)
    return site.bind(data, weights, bias, window=site.operation.window.with_pads(pads))


def _integer_convolution(site: Site, x: Tensor, weights: Tensor, *zero_points: Array | None) -> Array:
    require_static(weights)
    slides, value = _own_slides(site, 1), zero(x.dtype) if zero_points[0] is None else zero_points[0]
    layout = _Layout.of(x, slides, ample=skips_padding())
    is_plain = not layout.delays and all(high >= 0 for _, high in layout.pads)
    sizes = true_sizes(x.shape) if is_plain and layout.may_skip(x) else ()
    data, pads = layout.input(raw(x) if sizes else fill(x, value, range(1, x.ndim)), value)
    return site.bind(data, weights, *zero_points[:2], *sizes, window=site.operation.window.with_pads(pads))


def _pooled(x: Tensor, value: ArrayLike, slides: Sequence[_Slide]) -> tuple[Array, _Pads]:
    def is_still(each: _Slide) -> bool:
        own = each.low, each.kernel, each.stride, each.spread, each.total
        return all(map(are_same, own, (0, 1, 1, 1, x.shape[each.axis])))

    moving = [each.axis for each in slides if not is_still(each)]
    return _Layout.of(x, slides).input(fill(x, value, moving), value)


def _pool_input(site: Site, x: Tensor, value: ArrayLike, counts: Sequence[Dim]) -> tuple[Array, dict[str, Any]]:
    """`x` as one of JAX's pools must see it, and that pool's parameters."""
    given, ones = site.params, (1,) * x.ndim
    kernel = [
        size if window == WHOLE else window for window, size in zip(given["window_dimensions"], x.shape, strict=True)
    ]
    fields = kernel, given.get("window_dilation", ones), given["window_strides"], given.get("base_dilation", ones)
    data, pads = _pooled(x, value, _slides(site, range(x.ndim), counts, *fields))
    return data, {"padding": pads, "window_dimensions": tuple(map(capacity, kernel))}


def _pool(neutral: Neutral) -> Rule:
    def rule(site: Site, x: Tensor) -> Array:
        data, params = _pool_input(site, x, neutral(x.dtype), site.shape)
        return site.bind(data, **params)

    return rule


def _pool_by_function(site: Site, *operands: Any) -> Sequence[Array]:
    arrays, initial, given = operands[: len(site.shapes)], operands[len(site.shapes) :], site.params
    counts = padded(jnp.ones(raw(arrays[0]).shape, bool), arrays[0].shape)
    inputs = [_pool_input(site, x, zero(x.dtype), site.shape) for x in (*arrays, counts)]
    options = {name: given[name] for name in ("window_strides", "base_dilation", "window_dilation")} | inputs[0][1]
    return lax.reduce_window(tuple(x for x, _ in inputs), (*initial, True), skipping(given["jaxpr"]), **options)[:-1]


def _never_selected(site: Site, x: Tensor) -> ArrayLike:
    return (least_value if site.params["select_prim"] is lax.ge_p else greatest_value)(x.dtype)


def _pool_tangent(site: Site, tangent: Tensor, x: Tensor) -> Array:
    data, params = _pool_input(site, x, _never_selected(site, x), site.shape)
    return site.bind(_pool_input(site, tangent, zero(tangent.dtype), site.shape)[0], data, **params)


def _pool_cotangent(site: Site, cotangent: Tensor, x: Tensor) -> Array:
    data, params = _pool_input(site, x, _never_selected(site, x), cotangent.shape)
    y = site.bind(fill(cotangent, 0), data, **params)
    for axis, low in enumerate(site.numbers):
        y = shifted(y, axis, low, site.capacities[axis], reach=(0, site.capacities[axis])) if is_open(low) else y
    return y


def _own_pool(site: Site, x: Tensor) -> Array:
    data, pads = _pooled(x, (least_value if site.operation.maximum else zero)(x.dtype), _own_slides(site, 0))
    return site.bind(data, window=site.operation.window.with_pads(pads))


RULES: dict[str, Rule] = {
    "conv_general_dilated": _convolution,
    "reduce_window": _pool_by_function,
    "reduce_window_max": _pool(least_value),
    "reduce_window_min": _pool(greatest_value),
    "reduce_window_sum": _pool(zero),
    "select_and_gather_add": _pool_tangent,
    "select_and_scatter_add": _pool_cotangent,
    "jaxops_convolution": _own_convolution,
    "jaxops_integer_convolution": _integer_convolution,
    "jaxops_pool": _own_pool,
}
