"""Convolution, its transpose, and its form for 8-bit codes."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._core.jit import operator
from jaxops._core.operation import Operation
from jaxops._core.padded import Tensor, TensorLike
from jaxops._core.padding import as_tensor, raw, require_static, static_size
from jaxops._core.rules import aware
from jaxops._core.size import resolved
from jaxops._core.sliding import Pads, WindowPlan, checked_window, is_same, place_window, split_pad
from jaxops._core.true_sizes import true_sizes
from jaxops._core.windows import PerAxis, per_axis, spatial_axes
from jaxops._lower.deferred import lowered
from jaxops._primitives.convolutions import Convolution, IntegerConvolution
from jaxops._primitives.epilogue import CODES

_OPTIONS = ("strides", "pads", "dilations", "groups", "channels_last")


@operator(*_OPTIONS, padding=aware)
def conv(
    x: TensorLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    strides: PerAxis = 1,
    pads: Pads = 0,
    dilations: PerAxis = 1,
    groups: int = 1,
    channels_last: bool = False,
) -> Tensor:
    """Convolve `x`, [batch, channels, *spatial], with `w`, [outputs, channels / groups, *kernel].

    The kernel is not flipped. The lowering depends on the shapes and the device, and `use_schedule` can override it.

    Args:
        strides, dilations: one number, or one for each spatial axis.
        pads: one number, or the zeros to put before each axis followed by those to put after each. "SAME" pads so that
            an axis gets `ceil(size / stride)` results, with an odd zero at the end. "SAME_LOWER" puts that one at the
            start, and "VALID" is no padding.
        channels_last: `x` and the result are [batch, *spatial, channels], which is faster on a CPU. `w` stays as it is.

    >>> jaxops.conv(jnp.array([[[1., 2., 3., 4.]]]), jnp.array([[[1., 10.]]]), pads=(1, 0))
    Array([[[10., 21., 32., 43.]]], dtype=float32)
    >>> jaxops.conv(jnp.array([[[1., 2., 3., 4.]]]), jnp.array([[[1., 10.]]]), pads="SAME")
    Array([[[21., 32., 43.,  4.]]], dtype=float32)
    """
    images, weights = _floats(x, w)
    plan = _forward(images, weights, strides, pads, dilations, groups, channels_last)
    return _convolved(Convolution(plan.window, groups), plan, images, [weights, checked_bias(bias, len(weights))])


@operator(*_OPTIONS, "output_padding", "output_sizes", padding=aware)
def conv_transpose(
    x: TensorLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    strides: PerAxis = 1,
    pads: Pads = 0,
    dilations: PerAxis = 1,
    groups: int = 1,
    output_padding: PerAxis = 0,
    output_sizes: Sequence[int] | None = None,
    channels_last: bool = False,
) -> Tensor:
    """The transpose of `conv` with the same options, so `w` is [channels, outputs / groups, *kernel].

    Each element of `x` adds a copy of the kernel to the result, `strides` apart. `pads` are then cut off, and
    `output_padding` elements are added at the end of each axis. With "SAME", an axis gets `size * stride` results.
    With `output_sizes` the result has those sizes, and `pads` only says which end loses an odd element: the last with
    "SAME", and else the first.

    >>> jaxops.conv_transpose(jnp.array([[[1., 2.]]]), jnp.array([[[1., 10., 100.]]]), strides=2)
    Array([[[  1.,  10., 102.,  20., 200.]]], dtype=float32)
    """
    images, weights = _floats(x, w)
    inputs, outputs, *kernel = weight_shape(images, weights, groups)
    if (channels := static_size(images, -1 if channels_last else 1)) != inputs:
        raise ValueError(f"w expects {inputs} channels, but x has {channels}")
    axes, window = spatial_axes(images.ndim, channels_last), checked_window(kernel, strides, dilations, pads)
    extras, amounts = per_axis("output_padding", output_padding, len(kernel), least=0), list(window.pads)
    if output_sizes is not None or is_same(pads):
        totals = [span + extra - step for span, extra, step in zip(window.spans, extras, window.strides, strict=True)]
        if output_sizes is not None:
            require_static(images, axes)
            wanted = per_axis("output_shape", output_sizes, len(kernel), least=0)
            each_axis = zip(totals, axes, window.strides, wanted, strict=True)
            totals = [total + static_size(images, axis) * step - target for total, axis, step, target in each_axis]
        # Pads cannot be negative, so a result that is longer than the full one grows at its end.
        befores = [int(split_pad(max(total, 0), odd_after=pads == "SAME")[0]) for total in totals]
        amounts = [(before, total - before) for before, total in zip(befores, totals, strict=True)]
    window = window.with_pads([(before, after - extra) for (before, after), extra in zip(amounts, extras, strict=True)])
    sizes = window.transposed_sizes([resolved(images.shape[axis]) for axis in axes])
    plan, operation = WindowPlan(window, axes, images.shape, window.pads, sizes), Convolution(window, groups, True)
    return _convolved(operation, plan, images, [weights, checked_bias(bias, outputs * groups)])


def quantized_conv(
    x: TensorLike,
    w: ArrayLike,
    x_zero_point: ArrayLike | None = None,
    w_zero_point: ArrayLike | None = None,
    *,
    strides: PerAxis = 1,
    pads: Pads = 0,
    dilations: PerAxis = 1,
    groups: int = 1,
    channels_last: bool = False,
) -> Tensor:
    """`conv(x - x_zero_point, w - w_zero_point)` for int8 or uint8 operands, exactly, as int32.

    A zero point is one number of its operand's type; that of `w` may also be one for each output channel. Multiply
    the result by both scales to get real numbers.

    >>> jaxops.quantized_conv(jnp.array([[[255, 0, 9]]], jnp.uint8), jnp.array([[[-128, 127]]], jnp.int8), 1)
    Array([[[-32639,   1144]]], dtype=int32)
    """
    zero_points = (_as_code(*each) for each in ((x_zero_point, x), (w_zero_point, w)))
    options = {"strides": strides, "pads": pads, "dilations": dilations, "groups": groups}
    return _quantized_conv(x, w, *zero_points, channels_last=channels_last, **options)


def _as_code(zero_point: ArrayLike | None, codes: TensorLike) -> Tensor | None:
    if isinstance(zero_point, int):
        return jnp.asarray(np.array(zero_point, as_tensor(codes).dtype))
    return None if zero_point is None else as_tensor(zero_point)


@operator(*_OPTIONS, padding=aware)
def _quantized_conv(
    x: TensorLike,
    w: TensorLike,
    x_zero_point: Tensor | None,
    w_zero_point: Tensor | None,
    *,
    strides: PerAxis,
    pads: Pads,
    dilations: PerAxis,
    groups: int,
    channels_last: bool,
) -> Tensor:
    require_static(w)
    images, weights = as_tensor(x), raw(as_tensor(w))
    plan = _forward(images, weights, strides, pads, dilations, groups, channels_last)
    zero = _checked_zero_point("x", images.dtype, x_zero_point, None)
    operands = [weights, zero, _checked_zero_point("w", weights.dtype, w_zero_point, len(weights))]
    return _convolved(IntegerConvolution(plan.window, groups), plan, images, operands, 0 if zero is None else zero)


def _floats(x: TensorLike, w: TensorLike) -> tuple[Tensor, Array]:
    require_static(w)
    dtype = jnp.result_type(raw(x), raw(w))
    return as_tensor(x).astype(dtype), jnp.asarray(raw(w), dtype)


def weight_shape(x: Tensor, w: Array, groups: int) -> tuple[int, ...]:
    """The shape of `w`, once its rank and the groups are known to fit."""
    if x.ndim < 3 or w.ndim != x.ndim:
        raise ValueError(f"x and w must have the same rank, of at least 3, got shapes {x.shape} and {w.shape}")
    if groups < 1 or len(w) % groups:
        raise ValueError(f"groups must be a positive divisor of w's first size, {len(w)}, got {groups}")
    return w.shape


def _forward(
    x: Tensor, w: Array, strides: PerAxis, pads: Pads, dilations: PerAxis, groups: int, channels_last: bool
) -> WindowPlan:
    _, inputs, *kernel = weight_shape(x, w, groups)
    if (channels := static_size(x, -1 if channels_last else 1)) != inputs * groups:
        raise ValueError(f"w expects {inputs * groups} channels, in {groups} groups of {inputs}, but x has {channels}")
    return place_window(x.shape, kernel, strides=strides, pads=pads, dilations=dilations, channels_last=channels_last)


def checked_bias(bias: TensorLike | None, channels: int) -> Array | None:
    require_static(bias)
    if bias is not None and jnp.shape(raw(bias)) != (channels,):
        raise ValueError(f"bias must have the shape ({channels},), got {jnp.shape(raw(bias))}")
    return None if bias is None else jnp.asarray(raw(bias))


def _checked_zero_point(name: str, dtype: np.dtype, zero_point: Tensor | None, channels: int | None) -> Array | None:
    """It as a scalar or a vector."""
    if dtype not in CODES:
        raise ValueError(f"{name} must be int8 or uint8, got {dtype}")
    if zero_point is None:
        return None
    require_static(zero_point)
    if zero_point.dtype != dtype or not (set(zero_point.shape) <= {1} or zero_point.shape == (channels,)):
        counts = "one number" if channels is None else f"one number or {channels}"
        raise ValueError(
            f"the zero point of {name} must be {dtype}, {counts}, got {zero_point.dtype} of shape {zero_point.shape}"
        )
    return raw(zero_point).squeeze()


def _convolved(
    operation: Operation, plan: WindowPlan, x: Tensor, operands: list[Array | None], zero: ArrayLike = 0
) -> Tensor:
    """A kernel is told where `x` ends, if it can be. Otherwise it must meet `zero` in the padding."""
    channels = 1 if plan.axes[0] == 2 else x.ndim - 1
    sizes = () if plan.delays else true_sizes([x.shape[0], *(x.shape[axis] for axis in plan.axes), 1])
    data = raw(x) if sizes else plan.input(x, zero)
    return plan.result(_with_channels_last(data, *operands, *sizes, operation=operation, channels=channels))


@operator("operation", "channels", padding=aware)
@lowered
def _with_channels_last(x: Array, *operands: Array | None, operation: Operation, channels: int) -> Array:
    if channels == x.ndim - 1:
        return operation(x, *operands)
    y = operation(lax.transpose(x, (0, *range(2, x.ndim), 1)), *operands)
    return lax.transpose(y, (0, x.ndim - 1, *range(1, x.ndim - 1)))
