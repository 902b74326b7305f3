"""What the recurrent layers share: named activations, and running a cell in each direction."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxops
from jaxops.extend import (
    Dim,
    can_pack_recurrent,
    check_choice,
    fill,
    on_device,
    pack_recurrent,
    padded,
    raw,
    refit,
    require_static,
    static_size,
)
from onnx_bridge._graph.inputs import Tensor, Weight
from onnx_bridge._graph.types import HostArray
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


def _transposed(weights: Stored) -> list[Stored]:
    return [weights[at].T for at in range(weights.shape[0])]


def _packed(weights: HostArray, *, is_recurrent: bool) -> list[object]:
    return [pack_recurrent(each.T, is_recurrent=is_recurrent) for each in weights]


def _biases(bias: Stored, *, summed: bool) -> list[tuple[Stored, ...]]:
    half = bias.shape[1] // 2
    pairs = [(bias[at, :half], bias[at, half:]) for at in range(bias.shape[0])]
    return [(first + second,) for first, second in pairs] if summed else list(pairs)


def _stacked(parts: Sequence[Tensor], axis: int) -> Tensor:
    shape = parts[0].shape
    return padded(jnp.stack(list(map(raw, parts)), axis), (*shape[:axis], len(parts), *shape[axis:]))


def _row(x: Tensor, at: int) -> Tensor:
    return padded(raw(x)[at], x.shape[1:])


def _checked_lengths(lengths: Tensor | None, steps: Dim) -> Tensor | None:
    if lengths is not None:
        given, limit = fill(lengths, 0), on_device(steps)
        trace.require((given >= 0) & (given <= limit), given, "the length {value} is outside 0 to {limit}", limit)
    return lengths


def _zero_if_empty(state: Tensor, lengths: Tensor | None, steps: Dim) -> Tensor:
    """ONNX Runtime gives a row without steps zeros, not its initial state."""
    if lengths is None and isinstance(steps, int) and steps:
        return state
    counts = on_device(steps) if lengths is None else refit(raw(lengths), raw(state).shape[:1])[:, None]
    return padded(jnp.where(counts > 0, raw(state), 0), state.shape)


def run_directions(
    cell: Callable[..., tuple[Tensor, ...]],
    gates: int,
    x: Tensor,
    weights: Sequence[Weight | None],
    lengths: Tensor | None,
    states: Sequence[Tensor | None],
    direction: str,
    hidden_size: int | None,
    layout: int,
    *,
    may_pack: bool = False,
) -> tuple[Tensor, ...]:
    """Run `cell(direction's number, x, weights, *states, lengths=, reverse=)` each way, and lay the results out.

    `may_pack` says that the CPU has a kernel for the whole cell, whose constant weights can then be packed once.
    """
    if layout not in (0, 1):
        raise ValueError(f"layout must be 0 or 1, got {layout}")
    if any(each is not None and each.ndim != 3 for each in (x, *states)):
        raise ValueError("the input and the initial states must have 3 dimensions")
    if layout:
        x = jaxops.transpose(x, (1, 0, 2))
        states = [None if state is None else jaxops.transpose(state, (1, 0, 2)) for state in states]
    require_static(x, [-1])
    count, hidden = len(_REVERSED[direction]), hidden_size or static_size(cast(Weight, weights[1]), -1)
    width = gates * hidden
    shapes = [(count, width, x.shape[-1]), (count, width, hidden), (count, 2 * width), (count, 3 * hidden)]
    for name, weight, shape in zip("WRBP", weights, shapes, strict=False):
        require_static(weight)
        if weight is not None and weight.shape != shape:
            raise ValueError(f"{name} must have shape {shape}, got {weight.shape}")
    for state in states:
        require_static(state, [0])
        if state is not None and state.shape[0] != count:
            raise ValueError(f"an initial state must have {count} directions, got {state.shape[0]}")

    is_constant = all(isinstance(each, np.ndarray) and each.dtype == x.dtype for each in weights[:2])
    if is_constant and may_pack and can_pack_recurrent(x.dtype, *raw(x).shape, hidden):
        w, r = (trace.prepare(_packed, each, is_recurrent=bool(at)) for at, each in enumerate(weights[:2]))
    else:
        w, r = (trace.prepare(_transposed, each) for each in weights[:2])
    biases = [()] * count if weights[2] is None else trace.prepare(_biases, weights[2], summed=gates != 3)
    lengths, runs = _checked_lengths(lengths, x.shape[0]), []
    for at, reverse in enumerate(_REVERSED[direction]):
        initial = [None if state is None else _row(state, at) for state in states]
        outputs, *last = cell(at, x, (w[at], r[at], *biases[at]), *initial, lengths=lengths, reverse=reverse)
        outputs = jaxops.transpose(outputs, (1, 0, 2)) if layout else outputs
        runs.append([outputs, *(_zero_if_empty(state, lengths, x.shape[0]) for state in last)])
    sequences, *finals = zip(*runs, strict=True)
    return _stacked(sequences, 1 + layout), *(_stacked(final, layout) for final in finals)
