"""Finding the lengths at which a decoder changes how it computes every token, as Phi-3 changes its rotary table."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

_CARRIERS = ("Cast", "Gather", "Identity", "Reshape", "Slice", "Squeeze", "Unsqueeze")
_OVER_EQUAL = {"Greater": 0, "LessOrEqual": 0, "GreaterOrEqual": 1, "Less": 1}  # 1 if the answer changes at equality


def switch_lengths(
    graph: onnx.GraphProto, mask: str | None, positions: str | None, settings: Mapping[str, Any]
) -> tuple[int, ...]:
    """Each length beyond which the cache of a shorter sequence is stale. `mask` and `positions` name inputs.

    They are the constants that the graph compares the sequence's length with, and the configuration's.
    """
    lengths, found = _Lengths(graph, mask, positions), set(_configured(settings))
    for node in graph.node:
        if node.op_type not in _OVER_EQUAL:
            continue
        early = _OVER_EQUAL[node.op_type]
        for (length, limit), sooner in ((node.input, early), (node.input[::-1], 1 - early)):
            if (bound := lengths.constant(limit)) is not None and (offset := lengths.offset(length)) is not None:
                found.add(bound - offset - sooner)
    return tuple(sorted(length for length in found if length > 1))  # an export may ask whether it has a cache yet


def _configured(settings: Mapping[str, Any]) -> list[int]:
    rotary = settings.get("rope_parameters") or settings.get("rope_scaling")
    if not isinstance(rotary, Mapping) or "long_factor" not in rotary:
        return []
    length = {**rotary, **settings}.get("original_max_position_embeddings")
    return [length] if isinstance(length, int) else []


class _Lengths:
    """The scalars of a graph that are constant, or that follow the length of the whole sequence."""

    def __init__(self, graph: onnx.GraphProto, mask: str | None, positions: str | None) -> None:
        self._mask, self._positions = mask, positions
        self._producers = {name: node for node in graph.node for name in node.output}
        self._stored = {tensor.name: tensor for tensor in graph.initializer}

    def _origin(self, name: str) -> str:
        while (node := self._producers.get(name)) is not None and node.op_type in _CARRIERS:
            name = node.input[0]
        return name

    def constant(self, name: str) -> int | None:
        value = self._stored.get(name := self._origin(name))
        if (node := self._producers.get(name)) is not None and node.op_type == "Constant":
            value = onnx.helper.get_attribute_value(node.attribute[0])
        if isinstance(value, onnx.TensorProto):
            if np.prod(value.dims) != 1 or value.data_location == onnx.TensorProto.EXTERNAL:
                return None
            value = onnx.numpy_helper.to_array(value).item()
        return int(value) if isinstance(value, (int, float)) and float(value).is_integer() else None

    def offset(self, name: str) -> int | None:
        """By how much the value exceeds the sequence's length, if it follows that."""
        if (node := self._producers.get(self._origin(name))) is None or not node.input:
            return None
        if node.op_type in ("Add", "Sub"):
            for length, term in (node.input, node.input[::-1])[: 2 if node.op_type == "Add" else 1]:
                if (step := self.constant(term)) is not None and (offset := self.offset(length)) is not None:
                    return offset + (step if node.op_type == "Add" else -step)
            return None
        source = self._origin(node.input[0])
        if node.op_type in ("Shape", "ReduceSum"):
            return 0 if source == self._mask else None
        if node.op_type == "ReduceMax":
            return -1 if source == self._positions else self.offset(source)
        return None
