"""What a later stage will be given, worked out before the stages ahead of it have run.

With it, a first call traces each stage while XLA compiles the one before. A forecast can be wrong only about a count
that depends on data. The stage leaves that open, with room for the most that it can be, and its guards decide as usual.
"""

import dataclasses
from collections.abc import Mapping

import jax
import numpy as np

from jaxops import Padded
from onnx_bridge._compile.arguments import Arguments, Outline
from onnx_bridge._compile.executable import recipes
from onnx_bridge._compile.lowering import LoweredStage
from onnx_bridge._compile.planner import StagePlan
from onnx_bridge._graph.inputs import Value
from onnx_bridge._graph.traits import Trait
from onnx_bridge._graph.types import HostArray

_BOUNDS = range(4, 2**11 + 1)  # for a count that may be larger, room for all would slow every call down
MOST_WORK = 2**24  # padded elements, for the same reason


@dataclasses.dataclass(frozen=True)
class Forecast:
    """The outline of each tensor so far, and the small values that the host has or has guessed. It holds no tensor."""

    outlines: Mapping[str, Outline]
    values: Mapping[str, HostArray] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, values: Mapping[str, Value]) -> "Forecast":
        tensors = {name: x for name, x in values.items() if isinstance(x, (np.ndarray, jax.Array, Padded))}
        small = {name: x.copy() for name, x in values.items() if isinstance(x, np.ndarray) and x.size <= 64}
        return cls({name: Outline.of(x) for name, x in tensors.items()}, small)

    def after(self, plan: StagePlan, lowered: LoweredStage) -> "Forecast":
        """This forecast with the outputs of a stage that has been traced."""
        metadata, outlines, values = lowered.metadata, dict(self.outlines), dict(self.values)
        sizes = metadata.shape_pass([metadata.numbers[at] for at in metadata.capacities])
        assert sizes is not None, "a stage's guards hold for the call that it was traced for"
        made = recipes(metadata, lowered.constants, sizes)
        for name, leaf in zip(plan.outputs, metadata.structure.unflatten(range(len(made))), strict=True):
            if not isinstance(leaf, int):  # a sequence
                continue
            on_device, payload, shape = made[leaf]
            if on_device and lowered.computation is not None:
                result = lowered.computation.out_info[payload]
                outlines[name] = Outline(
                    shape or result.shape, result.shape, result.dtype, shape in (None, result.shape)
                )
            elif isinstance(payload, np.ndarray):
                outlines[name], values[name] = Outline.of(payload), payload
        return Forecast(outlines, values)

    def guessing(self, plan: StagePlan) -> "Forecast":
        """This forecast with a guess at each count that `plan` needs, high enough to get room for its bound."""
        guesses = {}
        for node in plan.nodes:
            if node.has(Trait.TRIMS) and self.outlines.keys() >= {*node.inputs}:
                x, count = (self.outlines[name] for name in node.inputs)
                if (bound := x.padded_shape[node.attributes["axis"]]) in _BOUNDS:
                    guesses[node.inputs[1]] = np.full(count.shape, bound - bound // 4, count.dtype)
        return Forecast(self.outlines, {**guesses, **self.values})

    def arguments(self, plan: StagePlan) -> Arguments | None:
        """Those of `plan`, if they are all known."""
        if not (self.outlines.keys() >= {*plan.inputs} and self.values.keys() >= {*plan.host_inputs}):
            return None
        return Arguments(
            [self.outlines[name] for name in plan.inputs],
            jax.tree.structure(list(plan.inputs)),
            [self.values[name] for name in plan.host_inputs],
            computed=frozenset(at for at, name in enumerate(plan.host_inputs) if self.outlines[name].on_device),
        )
