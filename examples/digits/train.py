"""Build and train the bundled model, model.onnx. It needs Optax, and takes under a minute."""

from pathlib import Path

import jax
import numpy as np
import onnx
import optax
from glyphs import SIDE, draw

import jaxops
import onnx_bridge

GRAPH = f"""<ir_version: 9, opset_import: ["" : 20], producer_name: "jaxops">
digits (float[batch, 1, {SIDE}, {SIDE}] image) => (float[batch, 10] logits, int64[batch] character) {{
    edges = Conv <pads = [1, 1, 1, 1]> (image, edges_weight, edges_bias)
    active_edges = Relu(edges)
    shapes = Conv(active_edges, shapes_weight, shapes_bias)
    active_shapes = Relu(shapes)
    strongest = GlobalMaxPool(active_shapes)
    features = Flatten(strongest)
    logits = Gemm(features, head_weight, head_bias)
    best = ArgMax <axis = 1, keepdims = 0> (logits)
    character = Gather(alphabet, best)
}}"""


def untrained(rng: np.random.Generator) -> onnx.ModelProto:
    weights = {"alphabet": np.array([ord(digit) for digit in "0123456789"])}
    for name, shape, width in (("edges", (8, 1, 3, 3), 8), ("shapes", (32, 8, 5, 3), 32), ("head", (32, 10), 10)):
        weights[f"{name}_weight"] = rng.normal(0, np.sqrt(2 * width / np.prod(shape)), shape).astype(np.float32)
        weights[f"{name}_bias"] = np.zeros(width, np.float32)
    model = onnx.parser.parse_model(GRAPH)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in weights.items())
    return model


def main() -> None:
    rng = np.random.default_rng(0)
    model, optimiser = untrained(rng), optax.adam(optax.cosine_decay_schedule(0.01, 1500))
    fn, params = onnx_bridge.to_jax(model)

    @jax.jit
    def step(params, state, images, labels):
        loss, gradient = jax.value_and_grad(
            lambda p: jaxops.softmax_cross_entropy(fn(p, {"image": images})["logits"], labels)
        )(params)
        updates, state = optimiser.update(gradient, state)
        return optax.apply_updates(params, updates), state, loss

    state = optimiser.init(params)
    for number in range(1, 1501):
        labels = rng.integers(10, size=64)
        params, state, loss = step(params, state, draw(labels, rng), labels)
        if number % 300 == 0:
            print(f"step {number}: loss {loss:.3f}")
    onnx_bridge.save(model, params, Path(__file__).with_name("model.onnx"))


if __name__ == "__main__":
    main()
