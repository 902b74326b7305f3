"""Operators that cut a piece out of an axis, or make a range, with bounds that may be run-time sizes."""

import numpy as np

import jaxops
from jaxops.extend import Size, raw, reserve, sized_range, with_axis
from onnx_bridge._graph.errors import InputError
from onnx_bridge._graph.inputs import HostValue, Sizes, Tensor
from onnx_bridge._graph.registry import op
from onnx_bridge._graph.traits import Trait
from onnx_bridge._tracing import trace
from onnx_bridge._tracing.resolve import listed


@op("Slice")
def slice_(x: Tensor, starts: Sizes, ends: Sizes, axes: HostValue | None = None, steps: Sizes | None = None) -> Tensor:
    return jaxops.strided_slice(x, listed(starts), listed(ends), listed(steps), axes=listed(axes))


@op("Split")
def split_(
    x: Tensor, split: Sizes | None = None, *, axis: int = 0, num_outputs: int = 0, output_count: int
) -> tuple[Tensor, ...]:
    if num_outputs not in (0, output_count):
        raise ValueError(f"num_outputs is {num_outputs}, but the node has {output_count} outputs")
    return tuple(jaxops.split(x, listed(split) or output_count, axis))


@op("jaxops::Trim", traits=Trait.TRIMS)
def trim(x: Tensor, count: Sizes, *, axis: int) -> Tensor:
    """The first `count` elements of `axis`: the second half of every operator whose result's size depends on data.

    The first half computes the result at a capacity that its inputs bound, and counts it.
    """
    state, size = trace.current(), count.item()
    if isinstance(size, Size) and size.traced and state.capacities is not None:
        name, kind = state.node.origin.name, state.node.origin.op_type
        if name not in state.capacities and state.node not in state.absorbed:
            raise InputError(
                f"{state.node.origin} has a result whose size depends on data. "
                f"Give it a bound: to_jax(..., capacities={{{name!r}: N}}), or {{{kind!r}: N}} for all of its kind"
            )
    return with_axis(x, axis, *reserve(size, raw(x).shape[axis]))


@op("Range", since=11, differentiable=False)
def range_(start: Sizes, limit: Sizes, delta: Sizes, *, stash_type: int = 1) -> Tensor:
    bounds = (each.reshape(()).flat[0] for each in (start, limit, delta))
    least = np.float32 if stash_type == 1 else np.float64
    return sized_range(*bounds, dtype=trace.current().input_dtype(0), least=least)
