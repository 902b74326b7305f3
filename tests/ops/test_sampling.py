import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


@pytest.mark.parametrize("method", ["linear", "cubic"])
def test_resize_agrees_with_jax_under_vmap(method):
    x = normal(2, 19, 5)
    options = {"method": method, "antialias": True, "exclude_outside": True, "cubic_a": -0.5}
    resized = jax.vmap(functools.partial(jaxops.resize, sizes=[4, 8], **options))(x)
    np.testing.assert_allclose(resized, jax.image.resize(x, (2, 4, 8), method), atol=1e-5)


def test_nearest_is_exact_where_products_overflow_32_bits():
    size, length = 90_000, 70_000
    resized = jaxops.resize(np.arange(size), [length], method="nearest", coordinates="asymmetric", rounding="floor")
    np.testing.assert_array_equal(resized, np.arange(length) * size // length)


def test_resize_keeps_flat_integers_flat_and_saturates():
    assert set(jaxops.resize(np.full((5, 7), 201, np.uint8), [13, 17]).ravel().tolist()) == {201}
    edge = jaxops.resize(np.uint8([0, 0, 255, 255]), [8], method="cubic").tolist()
    assert edge[:3] + edge[5:] == [0, 0, 0, 255, 255, 255]


def test_resize_crops_by_a_traced_region():
    crop = functools.partial(
        jaxops.resize, np.float32([0, 10, 20]), [2], coordinates="tf_crop_and_resize", fill_value=-1
    )
    np.testing.assert_allclose(
        jax.vmap(lambda roi: crop(roi=roi))(np.float32([[0.25, 1], [0.5, 2]])), [[5, 20], [10, -1]]
    )


def test_steps_beyond_a_length_reach_neither_result_nor_gradient():
    x, weights = normal(3, 1, 2), (normal(2, 12), normal(4, 12))

    @jax.jit
    @jax.value_and_grad
    def loss(weights, x, lengths):
        return sum(jnp.sum(each**2) for each in jaxops.gru(x, *weights, lengths=lengths, reverse=True))

    longer = np.concatenate([x, np.full_like(x, np.nan)])
    close = functools.partial(np.testing.assert_allclose, atol=1e-5, equal_nan=False)
    jax.tree.map(close, loss(weights, longer, np.array([3])), loss(weights, x, None))


@pytest.mark.parametrize("onesided", [False, True])
def test_dft_and_its_inverse(onesided):
    x = normal(3, 9, 1)
    restored = jaxops.dft(jaxops.dft(x, onesided=onesided), 9, inverse=True, onesided=onesided)
    np.testing.assert_allclose(restored[..., :1], x, atol=1e-5)


def test_stft_of_a_signal_shorter_than_the_window_has_no_frames():
    assert jaxops.stft(normal(2, 5, 1), np.ones(8, np.float32), step=2).shape == (2, 0, 5, 2)


@pytest.mark.parametrize(("padding", "far"), [("zeros", [0, 0]), ("border", [3, 1])])
def test_grid_sample_at_positions_that_are_not_finite(padding, far):
    grid = np.float32([np.inf, -1e30, np.nan]).reshape(1, 3, 1)
    np.testing.assert_array_equal(
        jaxops.grid_sample(np.float32([[[1, 2, 3]]]), grid, padding=padding)[0, 0], [*far, np.nan]
    )


def test_roi_align_in_many_chunks_under_vmap():
    """On a map that is linear in its coordinates, a box's mean is the value at its centre."""
    rng = np.random.default_rng(0)
    corners = np.sort(rng.uniform(1, 11, (2, 37, 2, 2)), 2).astype(np.float32)
    plane = np.add.outer(10 * np.arange(12), np.arange(12)).astype(np.float32)
    x = np.broadcast_to(plane[None, :, :, None], (1, 12, 12, 4096))
    pool = functools.partial(
        jaxops.roi_align, x, batch_indices=np.zeros(37, int), output_size=(1, 1), channels_last=True
    )
    pooled = jax.vmap(pool)(corners.reshape(2, 37, 4))
    np.testing.assert_allclose(pooled[:, :, 0, 0, -1], (corners.mean(2) - 0.5) @ [1, 10], rtol=1e-5)


def test_roi_align_of_odd_boxes():
    boxes = np.float32([[-1e9, -1e9, 1e9, 1e9], [0, 0, np.nan, 2], [0, 0, 2, 2], [0, 0, 2, 2], [3, 3, 1, 1]])
    pooled = jaxops.roi_align(np.ones((1, 1, 4, 4), np.float32), boxes, np.array([0, 0, 1, 0, 0]), output_size=(1, 1))
    np.testing.assert_allclose(pooled.ravel(), [0, np.nan, np.nan, 1, 0], atol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jaxops.resize(normal(3), [2], rounding="up"), "'up'"),
        (lambda: jaxops.resize(normal(3), [2], roi=normal(2)), "together"),
        (lambda: jaxops.lstm(normal(2, 1, 3), normal(3, 4), normal(2, 8)), r"\(3, 8\), got \(3, 4\)"),
        (lambda: jaxops.dft(normal(4, 3)), r"got \(4, 3\)"),
        (lambda: jaxops.roi_align(normal(1, 1, 2, 2), normal(1, 5), np.array([0]), output_size=(1, 1)), r"\(1, 5\)"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_dft_of_complex_arrays():
    x = (normal(3, 2) + 1j * normal(3, 2)[::-1]).astype(np.complex64)
    np.testing.assert_allclose(jaxops.dft(x), np.fft.fft(x), atol=1e-5)
    np.testing.assert_allclose(jaxops.dft(x, 5, axis=0, inverse=True), np.fft.ifft(x, 5, 0), atol=1e-5)
    np.testing.assert_allclose(jaxops.dft(x, axis=0, inverse=True, onesided=True), np.fft.irfft(x, axis=0), atol=1e-5)
