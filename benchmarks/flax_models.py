"""Flax models under `jaxops.jit`, beside `jax.jit`: `python -m benchmarks.flax_models [NAME ...]`. It needs `flax`."""

import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from onnx_bridge._cli.tools.timing import interleaved

TOLERANCE = 1e-2  # in norm, since rounding flips a few ReLUs, and with them single gradients


class Residual(nn.Module):
    @nn.compact
    def __call__(self, x):
        for width in (64, 128, 256):
            x = nn.Conv(width, (3, 3), 2)(x)
            x = nn.relu(x + nn.Conv(width, (3, 3))(nn.relu(nn.GroupNorm(8)(nn.Conv(width, (3, 3))(x)))))
        return nn.Dense(10)(x.mean((1, 2)))


class Separable(nn.Module):
    @nn.compact
    def __call__(self, x):
        for width in (16, 24, 40, 80):
            wide = nn.relu6(nn.Conv(4 * width, (1, 1))(x))
            x = nn.Conv(width, (1, 1))(nn.silu(nn.Conv(4 * width, (5, 5), 2, feature_group_count=4 * width)(wide)))
        return nn.Dense(10)(x.mean((1, 2)))


class Encoder(nn.Module):
    @nn.compact
    def __call__(self, x):
        for _ in range(4):
            x = x + nn.SelfAttention(6)(nn.LayerNorm()(x))
            x = x + nn.Dense(x.shape[-1])(nn.gelu(nn.Dense(4 * x.shape[-1])(nn.LayerNorm()(x))))
        return x


class Perceptron(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x):
        for _ in range(3):
            x = nn.gelu(nn.Dense(self.width)(x))
        return x


MODELS = {
    "residual": (Residual(), (2, 96, 96, 3)),
    "separable": (Separable(), (2, 96, 96, 3)),
    "encoder": (Encoder(), (4, 128, 384)),
    "perceptron": (Perceptron(512), (128, 512)),
    "tiny_perceptron": (Perceptron(32), (1, 32)),
}


def contest(function, *arguments) -> str:
    jitted = {"ours": jaxops.jit(function), "jax": jax.jit(function)}
    got, want = (np.concatenate([*map(np.ravel, jax.tree.leaves(each(*arguments)))]) for each in jitted.values())
    if not np.linalg.norm(got - want) < TOLERANCE * np.linalg.norm(want):
        sys.exit("the answers differ")
    calls = {key: lambda f=f: jax.block_until_ready(f(*arguments)) for key, f in jitted.items()}
    ours, theirs = (each.median for each in interleaved(calls, rounds=7, burst=0.15).values())
    return f"{ours / theirs:.2f} of {theirs * 1e3:.3g} ms"


def report(name: str) -> None:
    model, shape = MODELS[name]
    x = jax.random.normal(jax.random.key(0), shape)
    params = jax.jit(model.init)(jax.random.key(1), x)
    gradient = jax.grad(lambda params, x: jnp.mean(model.apply(params, x) ** 2))
    print(f"{name}: forward {contest(model.apply, params, x)}, gradient {contest(gradient, params, x)}", flush=True)


if __name__ == "__main__":
    for model_name in sys.argv[1:] or MODELS:
        report(model_name)
