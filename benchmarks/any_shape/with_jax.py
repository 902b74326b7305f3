"""The tasks in JAX. Only padding by hand passes the masks."""

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.any_shape.data import CENTRES, FEATURES, HEADS, LAYERS, RATE


def language_loss(w, ids, real=None):
    batch, length = ids[:, 1:].shape
    x = w["words"][ids[:, :-1]] + w["places"][jnp.arange(length)]
    for at in range(LAYERS):
        parts = (jax.nn.standardize(x) @ w[f"in{at}"]).reshape(batch, length, 3, HEADS, -1)
        x += jax.nn.dot_product_attention(*jnp.unstack(parts, axis=2), is_causal=True).reshape(x.shape) @ w[f"out{at}"]
        x += jax.nn.gelu(jax.nn.standardize(x) @ w[f"up{at}"]) @ w[f"down{at}"]
    return -jnp.take_along_axis(jax.nn.log_softmax(x @ w["head"]), ids[:, 1:, None], -1).mean(where=real)


def force_loss(w, positions, senders, receivers, forces, atoms=None, edges=None):
    def energy(positions):
        vectors = positions[senders] - positions[receivers]
        lengths = jnp.linalg.norm(vectors if edges is None else jnp.where(edges, vectors, 1), axis=-1, keepdims=True)
        basis = jnp.exp(-10 * (lengths - CENTRES) ** 2) * (1 if edges is None else edges)
        state = jnp.ones((positions.shape[0], FEATURES))
        for at in range(3):
            messages = jax.ops.segment_sum(basis @ w[f"filter{at}"] * state[senders], receivers, positions.shape[0])
            state += jnp.tanh(messages @ w[f"mix{at}"] / 16)
        return (state @ w["head"]).sum(where=atoms)

    return ((jax.grad(energy)(positions) + forces) ** 2).mean(where=atoms)


def _extended(x, size, axis=0):
    return np.pad(x, [(0, (size - x.shape[axis]) * (at == axis)) for at in range(x.ndim)])


def _with_mask(size):
    """A power of two, and which of so many rows are real."""
    room = max(1 << (size - 1).bit_length(), 16)
    return room, np.arange(room)[:, None] < size


def padded_sentences(ids):
    room, real = _with_mask(ids.shape[1] - 1)
    return _extended(ids, room + 1, 1), real[None]


def padded_molecule(positions, senders, receivers, forces):
    (rows, atoms), (pairs, edges) = _with_mask(len(positions)), _with_mask(len(senders))
    return *map(_extended, (positions, senders, receivers, forces), (rows, pairs, pairs, rows)), atoms, edges


TASKS = {
    "sentences": (language_loss, (None, 1), padded_sentences),
    "molecules": (force_loss, (None, 0, 0, 0, 0), padded_molecule),
}


def stepper(task, contestant, weights):
    (loss, in_axes, by_hand), weights = TASKS[task], jax.device_put(weights)

    def train_step(w, *example):
        value, slopes = jax.value_and_grad(loss)(w, *example)
        return jax.tree.map(lambda each, slope: each - RATE * slope, w, slopes), value

    if contestant.startswith("jaxops"):
        import jaxops

        jitted = jaxops.jit(train_step, in_axes=in_axes, symbolic="symbolic" in contestant)
    else:
        jitted = jax.jit(train_step)

    def step(*example):
        nonlocal weights
        weights, value = jitted(weights, *(by_hand(*example) if contestant == "padded by hand" else example))
        return float(value)

    return step
