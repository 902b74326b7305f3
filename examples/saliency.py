"""Which pixels does an image model rely on? The gradient of its answer shows them. Pass a file name for a picture."""

import sys
from pathlib import Path

import jax
import numpy as np
from digits.glyphs import as_text, draw
from PIL import Image

import onnx_bridge

fn, params = onnx_bridge.to_jax(Path(__file__).parent / "digits" / "model.onnx")
images = draw(np.array([0, 3, 4, 6, 7, 9]), np.random.default_rng(0))


def best_logit(image):
    return fn(params, {"image": image[None]})["logits"].max()


gradients = jax.jit(jax.vmap(jax.grad(best_logit)))(images)
saliency = np.maximum(np.asarray(gradients * images), 0)[:, 0]
saliency /= np.quantile(saliency, 0.97, axis=(1, 2), keepdims=True)
print(f"Images:\n{as_text(images[:, 0])}\n")
print(f"Gradient times input, which keeps strokes and drops noise:\n{as_text(saliency)}")

if len(sys.argv) > 1:
    picture = np.clip(np.vstack([np.hstack(images[:, 0]), np.hstack(saliency)]), 0, 1)
    Image.fromarray(np.uint8(255 * np.kron(picture, np.ones((12, 12))))).save(sys.argv[1])
