"""A short way through a program of one stage, for a call that is just like one before it.

A small model computes for less time than it takes to check a feed, find its route and take the outputs apart.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Self

import jax
import numpy as np

from onnx_bridge._compile.arguments import Arguments, Outline
from onnx_bridge._compile.executable import Binding
from onnx_bridge._compile.planner import StagePlan
from onnx_bridge._compile.values import taken_from_cpu
from onnx_bridge._graph.inputs import Value
from onnx_bridge._graph.nodes import Graph
from onnx_bridge._serve.executable_cache import Statistics


@dataclasses.dataclass(frozen=True, slots=True)
class Repeat:
    """For NumPy inputs that need no padding, and outputs that are whole results of the device.

    Attributes:
        inputs: the name, shape and type of each operand, and then of each input that the host reads.
        host: the bytes of those last ones.
        places: of the graph's outputs among the device's results.
    """

    binding: Binding
    statistics: Statistics
    inputs: Sequence[tuple[str, tuple[int, ...], np.dtype]]
    host: Sequence[bytes]
    places: Sequence[int]

    @classmethod
    def of(
        cls, graph: Graph, plan: StagePlan, arguments: Arguments, binding: Binding, statistics: Statistics
    ) -> Self | None:
        """For calls with these `arguments`, if `plan` is all of `graph` and is plain enough."""
        metadata, names = binding.executable.metadata, [*plan.inputs, *plan.host_inputs]
        is_flat = arguments.structure == _flat(plan.inputs) and metadata.structure == _flat(plan.outputs)
        if not (is_flat and binding.executable.is_plain and sorted(names) == sorted(graph.inputs)):
            return None
        operands = [*arguments.tensors, *map(Outline.of, arguments.host)]
        if arguments.donated or not all(each.dtype.kind in "fiub" for each in operands):
            return None
        inputs = [(name, each.shape, each.dtype) for name, each in zip(names, operands, strict=True)]
        leaves = zip(plan.outputs, metadata.leaves, strict=True)
        unpadded = {name: leaf.place for name, leaf in leaves if leaf.source == "device" and not leaf.entries}
        if [each.shape for each in arguments.tensors] != list(metadata.shapes) or set(graph.outputs) - unpadded.keys():
            return None
        host = [each.tobytes() for each in arguments.host]
        return cls(binding, statistics, inputs, host, [unpadded[name] for name in graph.outputs])

    def run(self, feed: Mapping[str, Value], positions: Sequence[int] | None) -> list[Value] | None:
        """The outputs at `positions`. It is None for any other feed, and for a fault, which the long way explains."""
        if len(feed) != len(self.inputs):
            return None
        operands = []
        for name, shape, dtype in self.inputs:
            value = feed.get(name)
            if type(value) is not np.ndarray or value.shape != shape or value.dtype is not dtype:
                return None
            operands.append(value)
        for known in reversed(self.host):
            if operands.pop().tobytes() != known:
                return None
        executable, statistics, places = self.binding.executable, self.statistics, self.places
        wanted = places if positions is None else [places[at] for at in positions]
        try:
            if (results := executable.call_plainly(self.binding, operands)) is None:
                return None
            outputs = [taken_from_cpu(results[place]) for place in wanted]
        except (jax.errors.JaxRuntimeError, MemoryError):
            return None
        if len(set(wanted)) < len(wanted):  # each needs memory of its own
            outputs = [each.copy() for each in outputs]
        executable.last_call = statistics.calls = statistics.calls + 1
        return outputs


def _flat(names: Sequence[str]) -> jax.tree_util.PyTreeDef:
    return jax.tree.structure(list(names))
