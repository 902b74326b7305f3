"""RNN, GRU and LSTM."""

from collections.abc import Sequence

from jax import Array

import jaxops
from onnx_bridge._graph.inputs import PlainWeight, Tensor
from onnx_bridge._graph.registry import op
from onnx_bridge._ops._recurrence import Floats, activations_by_direction, lstm_cell, run_directions


@op("RNN", heavy=True)
def rnn(
    x: Tensor,
    w: PlainWeight,
    r: PlainWeight,
    b: PlainWeight | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: tuple[str, ...] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    output_sequence: int = 0,  # says only whether the node may leave out its first output
) -> tuple[Tensor, ...]:
    functions = activations_by_direction(activations, ["Tanh"], activation_alpha, activation_beta, direction)

    def cell(
        at: int, data: Tensor, weights: Sequence[Array], hidden: Tensor | None, **order: object
    ) -> tuple[Tensor, ...]:
        return jaxops.rnn(data, *weights, initial_hidden=hidden, activation=functions[at][0], clip=clip, **order)

    return run_directions(cell, 1, x, [w, r, b], sequence_lens, [initial_h], direction, hidden_size, layout)


@op("GRU", heavy=True)
def gru(
    x: Tensor,
    w: PlainWeight,
    r: PlainWeight,
    b: PlainWeight | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: tuple[str, ...] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    linear_before_reset: int = 0,
    output_sequence: int = 0,
) -> tuple[Tensor, ...]:
    functions = activations_by_direction(activations, ["Sigmoid", "Tanh"], activation_alpha, activation_beta, direction)

    def cell(
        at: int, data: Tensor, weights: Sequence[Array], hidden: Tensor | None, **options: object
    ) -> tuple[Tensor, ...]:
        options.update(activations=functions[at], clip=clip, linear_before_reset=bool(linear_before_reset))
        return jaxops.gru(data, *weights, initial_hidden=hidden, **options)

    return run_directions(
        cell,
        3,
        x,
        [w, r, b],
        sequence_lens,
        [initial_h],
        direction,
        hidden_size,
        layout,
    )


@op("LSTM", heavy=True)
def lstm(
    x: Tensor,
    w: PlainWeight,
    r: PlainWeight,
    b: PlainWeight | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    p: PlainWeight | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: tuple[str, ...] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
    output_sequence: int = 0,
) -> tuple[Tensor, ...]:
    functions = activations_by_direction(
        activations, ["Sigmoid", "Tanh", "Tanh"], activation_alpha, activation_beta, direction
    )

    cell = lstm_cell(jaxops.lstm, functions, p, clip=clip, couple_gates=bool(input_forget))
    return run_directions(
        cell,
        4,
        x,
        [w, r, b, p],
        sequence_lens,
        [initial_h, initial_c],
        direction,
        hidden_size,
        layout,
    )
