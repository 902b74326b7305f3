"""A masked loss, a slice with run-time bounds and padded non-maximum suppression, all under one `jit`."""

import jax
import jax.numpy as jnp

import jaxops


@jax.jit
def step(logits, labels, start, stop, boxes, scores):
    loss, gradient = jax.value_and_grad(jaxops.softmax_cross_entropy)(logits, labels, ignore_index=-100)
    window = jaxops.dynamic_strided_slice(labels, [start], [stop], [1])
    kept = jaxops.non_max_suppression(boxes, scores, iou_threshold=0.5, capacity=3)
    return loss, gradient, window, kept


logits = jnp.array([[4.0, 0.0], [jnp.nan, jnp.nan], [0.0, 4.0]])  # the middle row is ignored, NaN and all
labels = jnp.array([0, -100, 1])
boxes = jnp.array([[0, 0, 2, 2], [0, 0, 2, 2.2], [5, 5, 7, 7], [5, 5, 7.1, 7]])  # two pairs that overlap

for start, stop in ((0, 2), (-1, 99)):  # the second call compiles nothing
    loss, gradient, window, kept = step(logits, labels, start, stop, boxes, jnp.array([0.9, 0.8, 0.7, 0.6]))
    print(f"labels[{start}:{stop}]: {window.trim().tolist()}, at a capacity of {len(window.data)}")
print(f"loss: {loss:.4f}; gradient of the ignored row: {gradient[1].tolist()}")
print(f"kept boxes: {kept.trim().tolist()}")
