"""Operators that read elements by index."""

import numpy as np

import jaxops
from jaxops.extend import normalize_axis
from onnx_bridge._graph.inputs import Tensor, Weight
from onnx_bridge._graph.registry import op
from onnx_bridge._ops._indices import check_range, checked_indices, checked_tuples, gather_as_slice


@op("Gather")
def gather(data: Tensor, indices: Weight, *, axis: int = 0) -> Tensor:
    axis = normalize_axis(axis, data.ndim)
    if isinstance(indices, np.ndarray) and (piece := gather_as_slice(data, indices, axis)) is not None:
        return piece
    return jaxops.gather(data, checked_indices(indices, data.shape[axis], axis), axis=axis)


@op("GatherElements", since=11)
def gather_elements(data: Tensor, indices: Weight, *, axis: int = 0) -> Tensor:
    axis = normalize_axis(axis, data.ndim)
    return jaxops.gather_elements(data, checked_indices(indices, data.shape[axis], axis), axis=axis)


@op("GatherND", since=11)
def gather_nd(data: Tensor, indices: Weight, *, batch_dims: int = 0) -> Tensor:
    return jaxops.gather_nd(data, checked_tuples(indices, data.shape, batch_dims), batch_dims=batch_dims)


@op("ReverseSequence", since=10)
def reverse_sequence(x: Tensor, sequence_lens: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    result = jaxops.reverse_sequence(x, sequence_lens, batch_axis=batch_axis, time_axis=time_axis)
    check_range(sequence_lens, x.shape[time_axis], "length {value} is outside 0 to {limit}", inclusive=True)
    return result
