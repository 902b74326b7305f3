"""The forms that looping operators take on an accelerator give the CPU's answers. Here they run on any device."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._ops.dynamic import wide_suppression


def on_both(function, *arguments):
    results = []
    for platform in ("cpu", "gpu"):
        with jaxops.use_platform(platform):
            results.append(jax.jit(function)(*arguments))
    return results


@pytest.mark.parametrize("tile", [16, 4096])
def test_suppression(rng, monkeypatch, tile):
    monkeypatch.setattr(wide_suppression, "_LARGEST_TILE", tile)
    size = 70 + tile % 5  # another shape for each tile, so that neither finds the other's trace
    starts = rng.uniform(0, 10, (2, size, 2)).astype(np.float32)
    boxes = np.concatenate([starts, starts + rng.uniform(1, 4, starts.shape).astype(np.float32)], -1)
    boxes[1] = np.float32([0, 0, 1, 1]) + np.float32([0, 0.4, 0, 0.4]) * np.arange(size, dtype=np.float32)[:, None]
    scores = rng.choice(np.float32([-0.0, 0.0, 0.2, 0.5, 0.9, np.nan, -np.inf]), (2, 3, size))
    scores[1, 0] = -np.arange(size)  # a chain, in which each box's fate depends on the one before
    cases = np.float32([[0.3, -np.inf, size], [0.1, 0.1, size], [0.3, -100, 5], [0.5, 2, size], [1, -1, 0]])

    def suppress(cases):
        def one(case):
            limit = case[2].astype(np.int32)
            options = {"iou_threshold": case[0], "score_threshold": case[1], "max_per_class": limit}
            kept = jaxops.non_max_suppression(boxes, scores, **options)
            return jnp.where(kept.mask(0)[:, None], kept.data, -1)

        return jax.lax.map(one, cases)

    expected, actual = on_both(suppress, cases)
    assert (expected[0] >= 0).sum() > size
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("options", [{"sampling_ratio": 2}, {"reduction": "max"}])
def test_pooling_boxes(rng, options):
    x, boxes = rng.standard_normal((1, 2, 9, 9), np.float32), np.float32([[0, 0, 9, 6], [2, 3, 4, 4]])

    def total(x):
        return jnp.sum(jaxops.roi_align(x, boxes, np.zeros(2, np.int32), output_size=(2, 2), **options) ** 2)

    for expected, actual in zip(*on_both(jax.value_and_grad(total), x), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


def test_coupling_probabilities(rng):
    decisions = 3 * rng.standard_normal((20, 6), np.float32)
    expected, actual = on_both(
        lambda x: jaxops.svm_probabilities(x, np.full(6, -1, np.float32), np.zeros(6, np.float32)), decisions
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-7)
