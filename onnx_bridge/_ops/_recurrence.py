"""What the recurrent layers share: named activations, and running a cell in each direction."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array

import jaxops
from jaxops.extend import Dim, check_choice, equal
from onnx_bridge._graph.inputs import PlainWeight, Tensor
from onnx_bridge._graph.types import HostArray
from onnx_bridge._ops._indices import check_range
from onnx_bridge._tracing import trace

Floats = tuple[float, ...]
Stored = TypeVar("Stored", Array, HostArray)

# Each function, and the defaults of the parameters that it takes: none, alpha, or alpha and beta.
_ACTIVATIONS: dict[str, tuple[Callable[..., Array], Floats]] = {
    "relu": (jax.nn.relu, ()),
    "tanh": (jnp.tanh, ()),
    "sigmoid": (jax.nn.sigmoid, ()),
    "affine": (lambda x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    "leakyrelu": (jax.nn.leaky_relu, (0.01,)),
    "thresholdedrelu": (lambda x, alpha: jnp.where(x < alpha, 0, x), (1.0,)),
    "scaledtanh": (lambda x, alpha, beta: alpha * jnp.tanh(beta * x), (1.0, 1.0)),
    "hardsigmoid": (lambda x, alpha, beta: jnp.clip(alpha * x + beta, 0, 1), (0.2, 0.5)),
    "elu": (jax.nn.elu, (1.0,)),
    "softsign": (jax.nn.soft_sign, ()),
    "softplus": (jax.nn.softplus, ()),
}
_REVERSED = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


@dataclasses.dataclass(frozen=True)
class Activation:
    """Compares by value, so that equal layers share one trace."""

    name: str
    parameters: Floats

    def __call__(self, x: Array) -> Array:
        return _ACTIVATIONS[self.name][0](x, *self.parameters)


def activations_by_direction(
    names: Sequence[str], defaults: Sequence[str], alphas: Floats, betas: Floats, direction: str
) -> list[list[Callable[[Array], Array]]]:
    """The activations of each direction. Only a function that takes an alpha or a beta uses one up."""
    check_choice("direction", direction, _REVERSED)
    each, count = len(defaults), len(_REVERSED[direction])
    names = names or list(defaults) * count
    if len(names) != each * count and (each, len(names)) != (1, 2):  # RNN's default has two, whatever the direction
        raise ValueError(f"expected {each * count} activations, got {list(names)}")
    supplies, functions = (iter(alphas), iter(betas)), []
    for name in map(str.lower, names):
        check_choice("an activation", name, _ACTIVATIONS)
        function, parameters = _ACTIVATIONS[name]
        functions.append(Activation(name, tuple(map(next, supplies, parameters))) if parameters else function)
    return [functions[at * each : (at + 1) * each] for at in range(count)]


def _biases(bias: Stored, *, summed: bool) -> list[tuple[Stored, ...]]:
    half = bias.shape[1] // 2
    pairs = [(bias[at, :half], bias[at, half:]) for at in range(bias.shape[0])]
    return [(first + second,) for first, second in pairs] if summed else list(pairs)


def _zero_if_empty(state: Tensor, lengths: Tensor | None, steps: Dim) -> Tensor:
    """ONNX Runtime gives a row without steps zeros, not its initial state."""
    if lengths is None and isinstance(steps, int) and steps:
        return state
    return jaxops.where((jnp.asarray(steps) if lengths is None else lengths[:, None]) > 0, state, 0)


def lstm_cell(
    lstm: Callable[..., tuple[Tensor, ...]], functions: Sequence[object], peepholes: PlainWeight | None, **fixed: object
) -> Callable[..., tuple[Tensor, ...]]:
    """The `cell` of `run_directions` for an operator with the arguments of `jaxops.lstm`."""

    def cell(
        at: int, x: Tensor, weights: Sequence[Array], *states: Tensor | None, **options: object
    ) -> tuple[Tensor, ...]:
        options.update(fixed, peepholes=None if peepholes is None else trace.to_device(peepholes)[at])
        return lstm(x, *weights, initial_hidden=states[0], initial_cell=states[1], activations=functions[at], **options)

    return cell


def run_directions(
    cell: Callable[..., tuple[Tensor, ...]],
    gates: int,
    x: Tensor,
    weights: Sequence[PlainWeight | None],
    lengths: Tensor | None,
    states: Sequence[Tensor | None],
    direction: str,
    hidden_size: int | None,
    layout: int,
) -> tuple[Tensor, ...]:
    """Run `cell(direction's number, x, weights, *states, lengths=, reverse=)` each way, and lay the results out."""
    if layout not in (0, 1):
        raise ValueError(f"layout must be 0 or 1, got {layout}")
    if any(each is not None and each.ndim != 3 for each in (x, *states)):
        raise ValueError("the input and the initial states must have 3 dimensions")
    if layout:
        x = jaxops.transpose(x, (1, 0, 2))
        states = [None if state is None else jaxops.transpose(state, (1, 0, 2)) for state in states]
    w, r = (cast(Array, trace.to_device(each)) for each in weights[:2])
    bias = weights[2]
    count, hidden = len(_REVERSED[direction]), hidden_size or r.shape[-1]
    width = gates * hidden
    shapes = [(count, width, x.shape[-1]), (count, width, hidden), (count, 2 * width), (count, 3 * hidden)]
    for name, weight, shape in zip("WRBP", weights, shapes, strict=False):
        if weight is not None and weight.shape != shape:
            raise ValueError(f"{name} must have shape {shape}, got {weight.shape}")
    for state in states:
        if state is not None and not equal(state.shape[0], count):
            raise ValueError(f"an initial state must have {count} directions, got {state.shape[0]}")
    if lengths is not None:
        check_range(lengths, x.shape[0], "the length {value} is outside 0 to {limit}", inclusive=True)

    runs = []
    biases = [()] * count if bias is None else trace.prepare(_biases, bias, summed=gates != 3)
    for at, reverse in enumerate(_REVERSED[direction]):
        initial = [None if state is None else state[at] for state in states]
        outputs, *last = cell(at, x, (w[at].T, r[at].T, *biases[at]), *initial, lengths=lengths, reverse=reverse)
        outputs = jaxops.transpose(outputs, (1, 0, 2)) if layout else outputs
        runs.append([outputs, *(_zero_if_empty(state, lengths, x.shape[0]) for state in last)])
    sequences, *finals = zip(*runs, strict=True)
    return jaxops.stack(sequences, 1 + layout), *(jaxops.stack(final, layout) for final in finals)
