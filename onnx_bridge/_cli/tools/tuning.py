"""Finding a model's workloads, and timing each one's candidate lowerings on this device."""

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from onnx_bridge._api.session import InferenceSession
from onnx_bridge._cli.tools.oracle import difference
from onnx_bridge._cli.tools.timing import interleaved
from onnx_bridge._compile.environment import Call, Environment
from onnx_bridge._compile.values import to_device_array
from onnx_bridge._graph.errors import BridgeError
from onnx_bridge._graph.inputs import Feed, Value
from onnx_bridge._graph.nodes import Builder, Graph, Model, Node
from onnx_bridge._graph.types import HostArray
from onnx_bridge._serve.program import main_program
from onnx_bridge._tracing.values import to_numpy

_TOLERANCE = {"float32": 1e-3}
_REDUCED_TOLERANCE = 3e-2
_WORTHWHILE = 0.95  # a candidate must beat the built-in rule by more than the noise


def workload_key(kind: str, params: Mapping[str, object]) -> str:
    return json.dumps([kind, params], sort_keys=True)


@dataclasses.dataclass
class Trial:
    """A workload, and a model and feed in which it occurs: its node alone, or the whole model."""

    workload: jaxops.Workload
    model: Model
    feed: Feed


def find_trials(session: InferenceSession, feed: Feed) -> dict[str, Trial]:
    """The workloads that have a choice when the model runs on `feed`, those of the whole model last."""
    trials: dict[str, Trial] = {}
    full_model = session._environment.model
    seen: dict[str | None, tuple[Node, Sequence[Value]]] = {}

    def note(workload: jaxops.Workload) -> None:
        if len(workload.candidates) > 1 and (key := workload_key(workload.kind, workload.params)) not in trials:
            alone = _alone(*seen[workload.node], is_image="conv" in workload.kind) if workload.node in seen else None
            trials[key] = Trial(workload, *(alone or (full_model, feed)))

    def observe(node: Node, inputs: Sequence[Value]) -> None:
        if node.op.heavy:
            seen[node.origin.name] = node, inputs

    environment = dataclasses.replace(
        session._environment, padding=False, schedule=jaxops.Schedule(note), observer=observe
    )
    _runner(environment, feed)()
    return dict(sorted(trials.items(), key=lambda item: item[1].model is full_model))


def _alone(node: Node, inputs: Sequence[Value], *, is_image: bool) -> tuple[Model, dict[str, HostArray]] | None:
    """A model of just this node, with its weights and random inputs. Images lie channels-last, as in the whole."""
    model = Model(Graph([], [], []), names={*node.inputs, *node.outputs})
    builder, feed, rng = Builder(model, node.origin, model.graph.nodes), {}, np.random.default_rng(0)
    for name, value in dict(zip(node.inputs, inputs, strict=True)).items():
        if isinstance(value, np.ndarray):
            model.constants[name] = value
        elif isinstance(value, jax.Array):
            data = (rng.random(value.shape) + (not jnp.issubdtype(value.dtype, jnp.floating))).astype(value.dtype)
            moves = is_image and name == node.inputs[0]
            feed[source := builder.name()] = np.moveaxis(data, 1, -1).copy() if moves else data
            builder.alias(name, builder.add("jaxops::MoveAxis", source, source=-1, destination=1) if moves else source)
        elif value is not None:
            return None
    builder.nodes.append(node)
    model.graph.inputs, model.graph.outputs = list(feed), list(filter(None, node.outputs))
    if is_image:
        model.graph.outputs = [builder.add("jaxops::MoveAxis", node.outputs[0], source=1, destination=-1)]
    return model, feed


def _runner(environment: Environment, feed: Feed) -> Callable[[], list[Value]]:
    program, placement = main_program(environment), environment.placement
    with jax.enable_x64(True):
        inputs = {name: to_device_array(x, placement) for name, x in feed.items()}

    def run() -> list[Value]:
        with jax.enable_x64(True):
            return jax.block_until_ready(program.run(inputs, Call()))

    return run


def run_trial(trial: Trial, environment: Environment, entries: list[dict[str, Any]]) -> dict[str, Any]:
    """A schedule entry for the fastest candidate that gives the built-in rule's answer."""
    workload, calls, expected = trial.workload, {}, None
    entry: dict[str, Any] = {"kind": workload.kind, "workload": dict(workload.params)}
    for lowering in dict.fromkeys([workload.default, *workload.candidates]):
        schedule = jaxops.Schedule({"entries": [{**entry, "lowering": lowering}, *entries]})
        run = _runner(dataclasses.replace(environment, model=trial.model, schedule=schedule, padding=False), trial.feed)
        try:
            answer = to_numpy(run())
        except (BridgeError, jax.errors.JaxRuntimeError):
            if expected is None:
                raise
            continue
        expected = answer if expected is None else expected
        if difference(answer, expected).share <= _TOLERANCE.get(environment.precision, _REDUCED_TOLERANCE):
            calls[lowering] = run
    times = {name: each.median for name, each in interleaved(calls, rounds=5, burst=0.02, settle=False).items()}
    best = min(times, key=times.__getitem__)
    return entry | {
        "lowering": best if times[best] < _WORTHWHILE * times[workload.default] else workload.default,
        "milliseconds": {name: float(f"{seconds * 1e3:.4g}") for name, seconds in times.items()},
    }
