"""Train a force field on molecules with any number of atoms and edges.

The forces are the gradient of a learnt energy, so a training step takes second derivatives. Nearly every molecule
has new sizes, which is what `symbolic=True` is for.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxops

CUTOFF, FEATURES = 2.0, 16
rng, optimiser = np.random.default_rng(0), optax.adam(1e-2)


def molecule():
    """Atoms that repel each other, up to the cutoff."""
    atoms = rng.integers(8, 40)
    positions = rng.uniform(0, atoms ** (1 / 3), (atoms, 3))
    vectors = positions[:, None] - positions
    lengths = np.linalg.norm(vectors, axis=-1)
    is_edge = (lengths > 0) & (lengths < CUTOFF)
    forces = (vectors * np.where(is_edge, (CUTOFF - lengths) ** 2, 0)[..., None]).sum(1)
    return positions, *np.nonzero(is_edge), forces


def energy(weights, positions, senders, receivers):
    lengths = jnp.linalg.norm(positions[senders] - positions[receivers], axis=-1, keepdims=True)
    messages = jnp.exp(-4 * (lengths - jnp.linspace(0, CUTOFF, FEATURES)) ** 2) @ weights["filter"]
    state = jax.ops.segment_sum(messages, receivers, positions.shape[0])
    return ((state + jnp.tanh(state @ weights["mix"])) @ weights["head"]).sum()


@jaxops.jit(in_axes=(None, None, 0, 0, 0, 0), symbolic=True)
def train_step(weights, moments, positions, senders, receivers, forces):
    def loss_of(weights):
        return ((jax.grad(energy, 1)(weights, positions, senders, receivers) + forces) ** 2).mean()

    loss, gradients = jax.value_and_grad(loss_of)(weights)
    updates, moments = optimiser.update(gradients, moments)
    return optax.apply_updates(weights, updates), moments, loss


shapes = {"filter": (FEATURES, FEATURES), "mix": (FEATURES, FEATURES), "head": (FEATURES,)}
weights = {name: rng.standard_normal(shape, np.float32) / FEATURES for name, shape in shapes.items()}
moments = optimiser.init(weights)
for step in range(301):
    weights, moments, loss = train_step(weights, moments, *molecule())
    if step % 100 == 0:
        print(f"molecule {step}: error of the forces {loss**0.5:.3f}")
print(*(line.strip() for line in train_step.explain().splitlines() if "padded to" in line), sep="\n")
