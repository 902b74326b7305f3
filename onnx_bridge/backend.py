"""The `onnx.backend` interface, on top of `InferenceSession`."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx.backend.base import BackendRep

from onnx_bridge._api.session import InferenceSession
from onnx_bridge._compile.placement import find_device
from onnx_bridge._graph.errors import BridgeError, InputError
from onnx_bridge._graph.inputs import Feed, Value
from onnx_bridge._graph.types import HostArray
from onnx_bridge._loading.files import read_model

__all__ = ["PreparedModel", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_Inputs: TypeAlias = Feed | Sequence[Value] | HostArray


class PreparedModel(BackendRep):
    """A loaded model that takes its inputs in the graph's order, or by name."""

    def __init__(self, session: InferenceSession, order: Sequence[str] = ()) -> None:
        """`order` names the graph's inputs, those with an initializer too. By default these come last."""
        self.session = session
        self._order = list(order) or [*session._inputs, *session._defaults]

    def run(self, inputs: _Inputs, **kwargs: object) -> tuple[Value, ...]:
        if not isinstance(inputs, Mapping):
            inputs = [inputs] if isinstance(inputs, np.ndarray) else list(inputs)
            names = list(self.session._inputs)
            if len(inputs) > len(names):  # so some stand for initializers
                optional = [name for name in self._order if name in self.session._defaults]
                fed = {*names, *optional[: len(inputs) - len(names)]}
                names = [name for name in self._order if name in fed]
            if len(inputs) > len(names):
                raise InputError(f"the model takes the {len(names)} inputs {names}, got {len(inputs)}")
            inputs = dict(zip(names, inputs, strict=False))
        return tuple(self.session.run(None, inputs))


def prepare(model: onnx.ModelProto, device: str = "CPU", **options: Any) -> PreparedModel:
    """Load `model` for "CPU", "CUDA" or "TPU". `options` go to `InferenceSession`."""
    ignored = ("rtol", "atol")  # ONNX's test runner passes a case's tolerances along
    session = InferenceSession(model, device=device, **{k: v for k, v in options.items() if k not in ignored})
    proto = model if isinstance(model, onnx.ModelProto) or not session._defaults else read_model(model).proto
    return PreparedModel(session, [each.name for each in proto.graph.input] if session._defaults else ())


def run_model(model: onnx.ModelProto, inputs: _Inputs, device: str = "CPU", **options: Any) -> tuple[Value, ...]:
    """Load `model` and run it once."""
    return prepare(model, device, **options).run(inputs)


def run_node(
    node: onnx.NodeProto, inputs: Sequence[Value], device: str = "CPU", outputs_info: object = None, **options: Any
) -> tuple[Value, ...]:
    """Run a single node, at `opset_version=` or else at the newest opset."""
    feed = dict(zip(filter(None, node.input), inputs, strict=True))
    fed, results = [[onnx.ValueInfoProto(name=name) for name in names if name] for names in (feed, node.output)]
    version = options.pop("opset_version", 1 if node.domain else onnx.defs.onnx_opset_version())
    opsets = [onnx.helper.make_opsetid(node.domain, version)]
    model = onnx.helper.make_model(onnx.helper.make_graph([node], "node", fed, results), opset_imports=opsets)
    return run_model(model, feed, device, **options)


def supports_device(device: str) -> bool:
    """Whether JAX sees such a device."""
    try:
        find_device(device)
    except BridgeError:
        return False
    return True


def is_compatible(model: onnx.ModelProto, device: str = "CPU", **options: Any) -> bool:
    """Whether `model` loads for `device`."""
    try:
        prepare(model, device, **options)
    except BridgeError:
        return False
    return True
