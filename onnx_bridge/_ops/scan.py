"""Scan and SequenceMap, rewritten as Loops so that there is one implementation of iteration."""

from collections.abc import Sequence
from typing import cast

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxops
from jaxops.extend import equal, padded, raw
from onnx_bridge._graph.inputs import Tensor, Value
from onnx_bridge._graph.nodes import Builder, Graph
from onnx_bridge._graph.registry import op, rewrite
from onnx_bridge._graph.traits import Trait


def _loop(b: Builder, trips: str, initial: Sequence[str], number: str, body: Graph) -> list[str]:
    """A Loop without a condition around `body`, whose inputs are the carried values."""
    going = b.name()
    types = [None, *body.output_types] if body.output_types else ()
    graph = Graph([number, going, *body.inputs], [going, *body.outputs], body.nodes, types)  # type: ignore[arg-type]
    return b.add_many("Loop", [trips, "", *initial], len(body.outputs), body=graph)


def _reversed(b: Builder, x: str) -> str:
    return b.add("Slice", x, *(b.constant([each]) for each in (-1, np.iinfo(np.int64).min, 0, -1)))


@rewrite("Scan", since=9)
def scan(
    b: Builder,
    *inputs: str,
    body: Graph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] | None = None,
    scan_input_directions: Sequence[int] | None = None,
    scan_output_axes: Sequence[int] | None = None,
    scan_output_directions: Sequence[int] | None = None,
) -> list[str]:
    states = len(inputs) - num_scan_inputs
    if states < 0 or num_scan_inputs < 1 or len(body.inputs) != len(inputs):
        raise ValueError(f"it has {len(inputs)} inputs, its body {len(body.inputs)}, and it scans {num_scan_inputs}")
    inner, number, sequences = b.nested(), b.name(), []
    zeros = [0] * num_scan_inputs
    scanned = (inputs[states:], body.inputs[states:], scan_input_axes or zeros, scan_input_directions or zeros)
    for x, row, axis, backwards in zip(*scanned, strict=True):
        x = b.add("jaxops::MoveAxis", x, source=axis, destination=0)
        sequences.append(_reversed(b, x) if backwards else x)
        inner.alias(row, inner.add("jaxops::Row", sequences[-1], number))
    graph = Graph(body.inputs[:states], body.outputs, inner.nodes + body.nodes, body.output_types)
    trips = b.add("Gather", b.add("Shape", b.add("jaxops::SameLength", *sequences)), b.constant(0))
    results = _loop(b, trips, inputs[:states], number, graph)
    zeros = [0] * (len(results) - states)
    stacks = zip(results[states:], scan_output_axes or zeros, scan_output_directions or zeros, strict=True)
    return results[:states] + [
        b.add("jaxops::MoveAxis", _reversed(b, x) if backwards else x, source=0, destination=axis)
        for x, axis, backwards in stacks
    ]


@rewrite("Scan", since=8)
def batched_scan(
    b: Builder,
    lengths: str = "",
    *inputs: str,
    body: Graph,
    num_scan_inputs: int,
    directions: Sequence[int] | None = None,
) -> list[str]:
    """In opset 8 every input has a batch axis in front, and each row may have its own length."""
    inner, number, states = b.nested(), b.name(), len(inputs) - num_scan_inputs
    rows = [inner.add("jaxops::Row", x, number) for x in inputs]
    full_length = rows[-1]
    if lengths:
        end = inner.add("Unsqueeze", inner.add("jaxops::Row", lengths, number), b.constant([0]))
        rows[states:] = [inner.add("Slice", x, b.constant([0]), end) for x in rows[states:]]
    results = scan(inner, *rows, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions)
    if lengths:
        results[states:] = [inner.add("jaxops::ExtendLike", x, full_length) for x in results[states:]]
    batch = b.add("Gather", b.add("Shape", b.add("jaxops::SameLength", *inputs)), b.constant(0))
    return _loop(b, batch, [], number, Graph([], results, inner.nodes))


@rewrite("SequenceMap", since=17)
def sequence_map(b: Builder, first: str, *others: str, body: Graph) -> list[str]:
    inner, number = b.nested(), b.name()
    for x, element in zip((first, *others), body.inputs, strict=True):
        inner.alias(element, inner.add("SequenceAt", b.add("jaxops::AsSequence", x, first), number))
    inner.nodes += body.nodes
    gathered = [b.name() for _ in body.outputs]
    outputs = [inner.add("SequenceInsert", *each) for each in zip(gathered, body.outputs, strict=True)]
    empty = [b.add("SequenceEmpty") for _ in gathered]
    return _loop(b, b.add("SequenceLength", first), empty, number, Graph(gathered, outputs, inner.nodes))


@op("jaxops::AsSequence", traits=Trait.EDITS_SEQUENCE | Trait.SPREADS, container=True)
def as_sequence(x: Value, like: Value) -> list[Value]:
    return x if isinstance(x, list) else [x] * len(like)


@op("jaxops::SameLength")
def same_length(*arrays: Tensor) -> Tensor:
    if not all(equal(x.shape[0], arrays[0].shape[0]) for x in arrays):
        raise ValueError("the scanned inputs differ in length")
    return arrays[0]


@op("jaxops::Row")
def row(x: Tensor, number: Array) -> Tensor:
    data = raw(x)
    data = data if data.shape[0] else jnp.zeros((1, *data.shape[1:]), x.dtype)  # a body is traced even for no rows
    return padded(lax.dynamic_index_in_dim(data, number, keepdims=False), x.shape[1:])


@op("jaxops::ExtendLike")
def extend_like(x: Array, like: Array) -> Array:
    return cast(Array, jaxops.pad_like(x, like))
