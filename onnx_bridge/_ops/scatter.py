"""Operators that write elements by index."""

import jaxops
from jaxops.extend import check_choice, fill, normalize_axis, on_device, scatter_steps, tuple_depth
from onnx_bridge._graph.inputs import Tensor, Weight
from onnx_bridge._graph.registry import op
from onnx_bridge._graph.traits import Trait
from onnx_bridge._ops._indices import checked_indices, checked_tuples
from onnx_bridge._tracing import trace


@op("Scatter", since=9)
@op("ScatterElements", since=11, traits=Trait.SCATTERS)
def scatter_elements(
    data: Tensor, indices: Weight, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    axis = normalize_axis(axis, data.ndim)
    picks = checked_indices(indices, data.shape[axis], axis)
    return jaxops.scatter_elements(data, picks, updates, axis=axis, reduction=reduction)


@op("ScatterND", since=11, traits=Trait.SCATTERS)
def scatter_nd(data: Tensor, indices: Weight, updates: Tensor, *, reduction: str = "none") -> Tensor:
    picks = checked_tuples(indices, data.shape, range(tuple_depth(indices.shape, data.shape)))
    return jaxops.scatter_nd(data, picks, updates, reduction=reduction)


@op("TensorScatter", since=24)
def tensor_scatter(
    cache: Tensor, update: Tensor, write_indices: Tensor | None = None, *, axis: int = -2, mode: str = "linear"
) -> Tensor:
    check_choice("mode", mode, ("linear", "circular"))
    if (axis := normalize_axis(axis, cache.ndim)) == 0:
        raise ValueError("axis cannot be 0, which is the batch")
    result = scatter_steps(cache, update, write_indices, axis=axis, circular=mode == "circular")
    if mode == "linear" and write_indices is not None:
        starts, last = fill(write_indices, 0), on_device(cache.shape[axis] - update.shape[axis], int)
        trace.require((starts >= 0) & (starts <= last), starts, "write index {value} is outside 0 to {limit}", last)
    return result
