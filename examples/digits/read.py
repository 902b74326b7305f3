"""Read noisy digits with the bundled model. This is what `make run` runs."""

import time
from pathlib import Path

import numpy as np
from glyphs import SIDE, as_text, draw

import onnx_bridge

rng = np.random.default_rng(1)
session = onnx_bridge.InferenceSession(Path(__file__).with_name("model.onnx"))

images = draw(np.array([2, 7, 1, 8, 4, 5]), rng)
(characters,) = session.run(["character"], {"image": images})
print(as_text(images[:, 0]))
print(" ".join(f"reads {chr(code)}".center(SIDE) for code in characters))

digits = rng.integers(10, size=1000)
feed = {"image": draw(digits, rng)}
session.run(None, feed)
started = time.perf_counter()
(characters,) = session.run(["character"], feed)
elapsed = time.perf_counter() - started
right = np.sum(characters == digits + ord("0"))
print(f"\nA batch of 1000 more: {right} read correctly, in {elapsed * 1e3:.1f} ms on the {onnx_bridge.get_device()}.")
