"""From the shapes and options of a convolution to the problem that a kernel gets. No data is touched here."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np

from jaxops._core.padded import TensorLike
from jaxops._core.padding import raw, require_static
from jaxops._core.size import Dim, NeedsExact, Size, resolved
from jaxops._core.sliding import Pads, WindowPlan, checked_window, is_same, place_window, split_pad
from jaxops._core.windows import PerAxis, per_axis
from jaxops._kernels.epilogue import finish
from jaxops._kernels.interface import Kernel
from jaxops._kernels.kinds import CONV, CONV_TRANSPOSE, QUANTIZED_CONV
from jaxops._kernels.problems import Conv


class Shaped(Protocol):
    """A NumPy, JAX or padded array."""

    @property
    def shape(self) -> tuple[Dim, ...]: ...
    @property
    def dtype(self) -> np.dtype: ...


class Images(NamedTuple):
    """What a plan needs to know of an input, [batch, *spatial, channels]."""

    shape: tuple[Dim, ...]
    held: tuple[int, ...]  # the capacities
    dtype: np.dtype


class ConvPlan(NamedTuple):
    """Run `kernel` on `placement.input(x, zero)`, and give its result to `placement.result`."""

    kernel: Kernel[Conv]
    problem: Conv
    placement: WindowPlan


# For problems that have nothing to multiply.
_NOTHING: Kernel[Conv] = Kernel(
    "nothing", lambda x, w, epilogue, sizes, problem: finish(jnp.zeros(problem.result_shape), epilogue, problem.dtype)
)
_NO_SUMS: Kernel[Conv] = Kernel(
    "nothing", lambda *given: jnp.zeros(given[-1].result_shape, np.int32), lambda *_, problem: None
)


def plan_conv(
    x: Images, w: Shaped, *, strides: PerAxis, pads: Pads, dilations: PerAxis, groups: int, constant: bool = False
) -> ConvPlan:
    """The plan for `conv`. Weights that are `constant` are prepared only once."""
    problem, placement = _forward(x, w, strides, pads, dilations, groups, constant)
    return ConvPlan(_NOTHING if problem.is_empty else CONV.choose(problem), problem, placement)


def plan_quantized_conv(
    x: Images,
    w: Shaped,
    x_zero_point: Shaped | None,
    w_zero_point: Shaped | None,
    *,
    strides: PerAxis,
    pads: Pads,
    dilations: PerAxis,
    groups: int,
    constant: bool = False,
) -> ConvPlan:
    """The plan for `quantized_conv`."""
    problem, placement = _forward(x, w, strides, pads, dilations, groups, constant)
    _check_codes("x", x.dtype, x_zero_point, None)
    _check_codes("w", w.dtype, w_zero_point, problem.out_channels)
    return ConvPlan(_NO_SUMS if problem.is_empty else QUANTIZED_CONV.choose(problem), problem, placement)


def plan_conv_transpose(
    x: Images,
    w: Shaped,
    *,
    strides: PerAxis,
    pads: Pads,
    dilations: PerAxis,
    groups: int,
    output_padding: PerAxis,
    output_sizes: Sequence[int] | None = None,
    constant: bool = False,
) -> ConvPlan:
    """The plan for `conv_transpose`. With `output_sizes`, `pads` says only on which side an odd element is cut."""
    inputs, outputs, *kernel = weight_shape(x, w, groups)
    if x.shape[-1] != inputs:
        raise ValueError(f"w expects {inputs} channels, but x has {x.shape[-1]}")
    window, sizes = checked_window(kernel, strides, dilations, pads), list(map(resolved, x.shape[1:-1]))
    extras = per_axis("output_padding", output_padding, len(kernel), least=0)
    amounts = list(window.pads)
    if output_sizes is not None or is_same(pads):
        totals = [span + extra - step for span, extra, step in zip(window.spans, extras, window.strides, strict=True)]
        if output_sizes is not None:
            wanted = per_axis("output_shape", output_sizes, len(kernel), least=0)
            each_axis = zip(totals, _known(*sizes), window.strides, wanted, strict=True)
            totals = [total + size * step - target for total, size, step, target in each_axis]
        # Pads cannot be negative, so a result that is longer than the full one grows at its end.
        befores = [int(split_pad(max(total, 0), odd_after=pads == "SAME")[0]) for total in totals]
        amounts = [(before, total - before) for before, total in zip(befores, totals, strict=True)]
    window = window.with_pads([(before, after - extra) for (before, after), extra in zip(amounts, extras, strict=True)])
    problem = Conv(x.held[0], x.held[1:-1], inputs, outputs * groups, groups, window, x.dtype, True, constant)
    placement = WindowPlan(window, range(1, len(kernel) + 1), x.shape, window.pads, window.transposed_sizes(sizes))
    return ConvPlan(_NOTHING if problem.is_empty else CONV_TRANSPOSE.choose(problem), problem, placement)


def weight_shape(x: Images, w: Shaped, groups: int) -> tuple[int, ...]:
    """The shape of `w`, once its rank and the groups are known to fit."""
    require_static(w)
    shape = _known(*w.shape)
    if len(x.shape) < 3 or len(shape) != len(x.shape):
        raise ValueError(f"x and w must have the same rank, of at least 3, got shapes {x.shape} and {shape}")
    if groups < 1 or shape[0] % groups:
        raise ValueError(f"groups must be a positive divisor of w's first size, {shape[0]}, got {groups}")
    _known(x.shape[-1])
    return shape


def check_bias(bias: TensorLike | None, channels: int) -> None:
    require_static(bias)
    if bias is not None and jnp.shape(raw(bias)) != (channels,):
        raise ValueError(f"bias must have the shape ({channels},), got {jnp.shape(raw(bias))}")


def _known(*sizes: Dim) -> tuple[int, ...]:
    known = tuple(size for size in map(resolved, sizes) if not isinstance(size, Size))
    if len(known) < len(sizes):
        raise NeedsExact(*sizes)
    return known


def _forward(
    x: Images, w: Shaped, strides: PerAxis, pads: Pads, dilations: PerAxis, groups: int, constant: bool
) -> tuple[Conv, WindowPlan]:
    outputs, inputs, *kernel = weight_shape(x, w, groups)
    if (channels := _known(x.shape[-1])[0]) != inputs * groups:
        raise ValueError(f"w expects {inputs * groups} channels, in {groups} groups of {inputs}, but x has {channels}")
    placement = place_window(x.shape, kernel, strides=strides, pads=pads, dilations=dilations, channels_last=True)
    batch, *size, _ = placement.input_shape(x.held)
    return Conv(batch, tuple(size), channels, outputs, groups, placement.window, x.dtype, constant=constant), placement


def _check_codes(name: str, dtype: np.dtype, zero_point: Shaped | None, channels: int | None) -> None:
    if dtype not in (np.int8, np.uint8):
        raise ValueError(f"{name} must be int8 or uint8, got {dtype}")
    if zero_point is None:
        return
    require_static(zero_point)
    if zero_point.dtype != dtype or not (set(zero_point.shape) <= {1} or zero_point.shape == (channels,)):
        counts = "one number" if channels is None else f"one number or {channels}"
        raise ValueError(
            f"the zero point of {name} must be {dtype}, {counts}, got {zero_point.dtype} of shape {zero_point.shape}"
        )
