"""Fine-tune an ONNX classifier with Optax, save it, and serve it with ONNX Runtime.

The bundled model has only seen light digits on a dark ground. Here it learns the opposite too.
"""

import tempfile
from pathlib import Path

import jax
import numpy as np
import onnxruntime
import optax
from digits.glyphs import draw

import jaxops
import onnx_bridge

MODEL = Path(__file__).parent / "digits" / "model.onnx"
rng = np.random.default_rng(0)


def batch(size):
    labels = rng.integers(10, size=size)
    images = draw(labels, rng)
    images[::2] = 1 - images[::2]
    return images, labels


fn, params = onnx_bridge.to_jax(MODEL)
optimiser = optax.adam(0.01)


def loss(params, images, labels):
    return jaxops.softmax_cross_entropy(fn(params, {"image": images})["logits"], labels)


@jax.jit
def step(params, state, images, labels):
    value, gradient = jax.value_and_grad(loss)(params, images, labels)
    updates, state = optimiser.update(gradient, state)
    return optax.apply_updates(params, updates), state, value


state = optimiser.init(params)
for number in range(401):
    params, state, value = step(params, state, *batch(64))
    if number % 100 == 0:
        print(f"step {number:3}: loss {value:.3f}")

images, labels = batch(1000)
with tempfile.TemporaryDirectory() as folder:
    onnx_bridge.save(MODEL, params, tuned := Path(folder, "tuned.onnx"))
    for name, path in (("before", MODEL), ("after", tuned)):
        (logits,) = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(
            ["logits"], {"image": images}
        )
        print(f"ONNX Runtime, {name}: {np.mean(logits.argmax(1) == labels):.0%} correct")
print(f"Largest difference from JAX: {np.abs(logits - fn(params, {'image': images})['logits']).max():.1e}")
