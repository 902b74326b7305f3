"""Normalisations by the CPU's kernels."""

import functools
from collections.abc import Sequence

from jaxops._core.padded import Tensor
from jaxops._core.padding import is_padded, raw
from jaxops._ops.layers.pending import Output, Pending, has_true_sizes, launch, true_sizes
from jaxops._ops.normalization import group_norm, group_steps, normalize_groups, normalize_rows, row_steps


def norm_layer(
    x: Tensor, scale: Tensor | None, bias: Tensor | None, axes: Sequence[int], *, epsilon: float, centred: bool
) -> Output | None:
    """`layer_norm`, or unless `centred` `rms_norm`. It is None where the CPU's kernel cannot do the work."""
    is_open = is_padded(x, axes) or is_padded(scale) or is_padded(bias)
    if is_open or (steps := row_steps(raw(x).shape, x.dtype, raw(scale), raw(bias), axes)) is None:
        return None
    compute = functools.partial(normalize_rows, raw(x), sizes=true_sizes(x), epsilon=epsilon, centred=centred)
    return launch(Pending(compute, raw(x).shape, x.shape, x.dtype, steps))


def group_norm_layer(
    x: Tensor, scale: Tensor, bias: Tensor, *, groups: int, epsilon: float, channels_last: bool
) -> Output:
    """`group_norm`."""
    suits = channels_last and not is_padded(x, [-1]) and (has_true_sizes(x) or not is_padded(x, range(x.ndim)))
    suits = suits and not (is_padded(scale) or is_padded(bias))
    if not suits or (steps := group_steps(raw(x).shape, x.dtype, raw(scale), raw(bias), groups)) is None:
        return group_norm(x, scale, bias, groups=groups, epsilon=epsilon, channels_last=channels_last)
    compute = functools.partial(normalize_groups, raw(x), sizes=true_sizes(x), groups=groups, epsilon=epsilon)
    return launch(Pending(compute, raw(x).shape, x.shape, x.dtype, steps))
