"""Train a Flax NNX transformer on sentences of any length, with no masks and no padding in the code.

The sentences count upwards in steps of one, two or three, so the model must look back to find the step.
"""

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxops

WORDS, WIDTH, LONGEST = 16, 32, 64


class Transformer(nnx.Module):
    def __init__(self, rngs):
        self.words, self.places = nnx.Embed(WORDS, WIDTH, rngs=rngs), nnx.Embed(LONGEST, WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, WIDTH, decode=False, rngs=rngs)
        self.norm, self.dropout = nnx.LayerNorm(WIDTH, rngs=rngs), nnx.Dropout(0.05, rngs=rngs)
        self.up, self.down = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs), nnx.Linear(4 * WIDTH, WORDS, rngs=rngs)

    def __call__(self, ids):
        x = self.words(ids) + self.places(jnp.arange(ids.shape[1]))
        x += self.attention(x, mask=nnx.make_causal_mask(ids))
        return self.down(self.dropout(nnx.gelu(self.up(self.norm(x)))))


model = Transformer(nnx.Rngs(0))
graph, state = nnx.split((model, nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)))


@jaxops.jit(in_axes=(None, 1))  # axis 1 of `ids` varies
def train_step(state, ids):
    def loss_of(model):
        return optax.softmax_cross_entropy_with_integer_labels(model(ids[:, :-1]), ids[:, 1:]).mean()

    model, optimiser = nnx.merge(graph, state)
    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimiser.update(model, gradients)
    return nnx.state((model, optimiser)), loss


rng = np.random.default_rng(0)
for step in range(301):
    starts, strides = rng.integers(WORDS, size=(16, 1)), rng.integers(1, 4, (16, 1))
    state, loss = train_step(state, (starts + strides * np.arange(rng.integers(12, 21))) % WORDS)
    if step % 100 == 0:
        print(f"step {step}: loss {loss:.2f}")
print(*(line.strip() for line in train_step.explain().splitlines() if "padded to" in line), sep="\n")
