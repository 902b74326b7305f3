"""Running a model with NumPy in and NumPy out."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax

import jaxops
from onnx_bridge._feeds import check_names, checked_value
from onnx_bridge._import import Imported
from onnx_bridge._loading.files import read_model
from onnx_bridge._passes import optimize
from onnx_bridge._runtime.environment import Call, Environment
from onnx_bridge._runtime.placement import Placement, find_device
from onnx_bridge._runtime.planner import Facts
from onnx_bridge._runtime.program import Program
from onnx_bridge._runtime.values import to_owned_numpy


class InferenceSession:
    def __init__(
        self, source: Any, *, device: Any = None, precision: str = "float32", schedule: Any = None, outputs: Any = None
    ) -> None:
        imported = Imported(read_model(source), outputs)
        self._inputs, model = imported.inputs, imported.model
        optimize(model)
        self._environment = Environment(
            model, Placement(find_device(device)), precision=precision, schedule=schedule and jaxops.Schedule(schedule)
        )
        self._program = Program(model.graph, self._environment, Facts.declared(model, model.graph.inputs))

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Any]:
        check_names(input_feed, self._inputs)
        with jax.enable_x64(True):
            inputs = {name: checked_value(name, each, input_feed.get(name)) for name, each in self._inputs.items()}
            return [to_owned_numpy(value) for value in self._program.run(inputs, Call())]
