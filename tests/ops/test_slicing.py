import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.harness import assert_same, onnxruntime_outputs, single

X = np.arange(60, dtype=np.float32).reshape(3, 4, 5)


@pytest.mark.parametrize("x64", [False, True])
def test_strided_slice_clamps_as_onnx_does(rng, x64):
    for _ in range(15):
        axes = rng.permutation(3)[: rng.integers(1, 4)] - 3 * rng.integers(2)
        begin, end = rng.choice([*range(-7, 8), 2**62, -(2**62)], (2, len(axes)))
        strides = rng.choice([-3, -1, 1, 2], len(axes))
        with jax.enable_x64(x64):
            actual = jaxops.strided_slice(X, begin, end, strides, axes=axes)
        assert_same([actual], onnxruntime_outputs(*single("Slice", X, begin, end, axes, strides)))


def test_transformations_scalars_and_empty_arrays():
    def backwards(x):
        return jaxops.strided_slice(x, [-1], [-9], [-2])

    assert_same(jax.vmap(backwards)(X), X[:, ::-2])
    assert jax.grad(lambda x: backwards(x).sum())(jnp.ones(4)).tolist() == [0, 1, 0, 1]
    assert backwards(X[:0]).shape == (0, 4, 5)
    assert jaxops.slice_like(2.0, X) == 2


def test_slice_like_and_the_crops():
    assert_same(jax.jit(jaxops.slice_like)(X, np.zeros((2, 1))), X[:2, :1])
    assert_same(jaxops.slice_like(X, np.zeros((9, 9, 2)), axes=[-1]), X[..., :2])
    assert_same(jaxops.crop(X, [-3, 1], [2, 0], axes=[2, 0]), X[1:1, :, 2:4])
    assert_same(jaxops.center_crop(X, [1, 2], axes=[1, 2]), X[:, 1:2, 1:3])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jaxops.slice_like(X, np.zeros((3, 6))), "6 elements .* axis 1, which has 4"),
        (lambda: jaxops.slice_like(X, np.zeros(2), axes=[1]), r"axis 1 .*\(2,\)"),
        (lambda: jaxops.slice_like(X, X, axes=[3]), "axis 3 .* 3 dimensions"),
        (lambda: jaxops.center_crop(X, [4]), "4 elements .* has 3"),
        (lambda: jaxops.strided_slice(X, [0], [1], [0]), "zero"),
        (lambda: jaxops.strided_slice(X, [0, 0], [1, 1], axes=[0, -3]), "twice"),
        (lambda: jaxops.strided_slice(X, [0, 0], [1]), "equally long"),
    ],
)
def test_errors_give_the_numbers(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_reversing_a_symbolic_axis():
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4, 5"), np.float32)
    exported = jax.export.export(jax.jit(lambda x: jaxops.strided_slice(x, [-1], [-(2**63)], [-1])))(rows)
    assert_same(exported.call(X), X[::-1])


def test_an_option_given_by_position_is_refused_not_dropped():
    with pytest.raises(TypeError, match="positional"):
        jaxops.strided_slice(np.zeros((2, 3)), [0], [1], [1], [1])
