"""Split a batch over every device. A machine without accelerators gets four CPU devices."""

from pathlib import Path

import jax
import numpy as np
from digits.glyphs import draw

import onnx_bridge

jax.config.update("jax_num_cpu_devices", 4)
MODEL = Path(__file__).parent / "digits" / "model.onnx"

digits = np.array([3, 1, 4, 1, 5, 9, 2, 6, 5, 3])  # ten rows, which four devices do not divide
feed = {"image": draw(digits, np.random.default_rng(0))}

sharded = onnx_bridge.InferenceSession(MODEL, mesh=jax.make_mesh((jax.device_count(),), ("data",)))
logits, characters = sharded.run(None, feed)
alone, _ = onnx_bridge.InferenceSession(MODEL).run(None, feed)

print(f"Drawn: {''.join(map(str, digits))}")
print(f"Read:  {''.join(map(chr, characters))} on {jax.device_count()} devices")
print(f"Largest difference from one device: {np.abs(logits - alone).max():.1e}")
print(sharded.explain())
