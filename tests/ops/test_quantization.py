import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops


def same(actual, expected):
    np.testing.assert_array_equal(np.asarray(actual), expected, strict=True)


def test_ties_go_to_even_before_the_zero_point_is_added():
    # 1 / 41 is inexact, so a product with the reciprocal would miss some of these ties.
    halves = np.arange(-60, 60, dtype=np.float32) + 0.5
    codes = jax.jit(lambda x: jaxops.quantize(x, 41.0, np.int8(3)))(halves * 41)
    same(codes, (np.rint(halves) + 3).astype(np.int8))


@pytest.mark.parametrize("dtype", [jnp.uint8, jnp.int16, jnp.int4, jnp.uint2])
def test_far_values_saturate(dtype):
    low, high = jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
    codes = jaxops.quantize(np.array([-np.inf, -1e30, np.nan, 0, 3e9, np.inf], np.float32), 0.5, 1, dtype=dtype)
    same(codes, np.array([low, low, low, 1, high, high]).astype(dtype))


def test_a_round_trip_in_uneven_blocks_is_within_half_a_step():
    rng = np.random.default_rng(0)
    x, scale = rng.uniform(-1, 1, (2, 7, 3)).astype(np.float32), rng.uniform(0.01, 0.1, (2, 3, 3)).astype(np.float32)
    zero, options = rng.integers(-9, 9, scale.shape).astype(np.int8), {"axis": 0, "block_size": 3}
    back = jax.vmap(lambda x, *p: jaxops.dequantize(jaxops.quantize(x, *p, **options), *p, **options))(x, scale, zero)
    assert (np.abs(back - x) <= scale.repeat(3, 1)[:, :7] * 0.501).all()


def test_the_scale_of_dequantize_has_a_gradient():
    codes = np.array([[1, 2], [3, 9]], np.uint8)
    same(jax.grad(lambda scale: jaxops.dequantize(codes, scale, 1).sum())(jnp.ones(2)), np.float32([2, 9]))


@pytest.mark.parametrize("size", [0, 3])
def test_an_empty_range_has_scale_one(size):
    codes, scale, zero_point = jaxops.dynamic_quantize(np.zeros(size, np.float32))
    same(codes, np.zeros(size, np.uint8))
    assert (scale, zero_point) == (1, 0)


@pytest.mark.parametrize("lowering", ["int8", "native", "float32"])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_products_are_exact_beyond_float32(lowering, precision):
    rng = np.random.default_rng(1)
    a, b = rng.integers(250, 256, (4, 3001)).astype(np.uint8), rng.integers(-128, -120, (3001, 16)).astype(np.int8)
    zero = rng.integers(100, 128, 16).astype(np.int8)
    with jaxops.use_schedule(lambda workload: lowering), jaxops.use_precision(precision):
        same(jaxops.quantized_matmul(a, b, 3, zero), (a.astype(np.int32) - 3) @ (b.astype(np.int32) - zero))


@pytest.mark.parametrize(
    ("a_shape", "b_shape", "a_zero", "b_zero"),
    [
        ((5,), (5,), (), ()),
        ((5,), (2, 5, 3), (), (2, 1, 3)),
        ((2, 1, 4, 5), (3, 5, 2), (2, 1, 4, 1), (2,)),
        ((2, 4, 5), (5,), (4,), ()),
        ((2, 0), (0, 3), (), ()),
    ],
)
def test_products_broadcast_like_matmul(a_shape, b_shape, a_zero, b_zero):
    rng = np.random.default_rng(2)
    a, b, za, zb = (rng.integers(0, 256, shape, np.int32) for shape in (a_shape, b_shape, a_zero, b_zero))
    with jax.numpy_rank_promotion("raise"):
        product = jaxops.quantized_matmul(*(x.astype(np.uint8) for x in (a, b, za, zb)))
    same(product, (a - (za[:, None] if za.ndim == 1 else za)) @ (b - zb))


@pytest.mark.parametrize("lowering", ["int8", "native"])
def test_integer_kernels_are_exact_at_any_size_and_sign(lowering):
    rng = np.random.default_rng(3)
    for m, k, n in [(1, 130, 70), (2, 1, 9), (9, 7, 1), *rng.integers(1, 100, (5, 3))]:
        a, b = (rng.integers(0, 256, size).astype(rng.choice(["u1", "i1"])) for size in ((m, k), (k, n)))
        with jaxops.use_schedule(lambda workload: lowering):
            same(jaxops.quantized_matmul(a, b, 5, 7), (a.astype(np.int32) - 5) @ (b.astype(np.int32) - 7))


@pytest.mark.parametrize("lowering", ["int8", "native"])
def test_integer_products_between_transposes(lowering):
    rng = np.random.default_rng(5)
    a, b = rng.integers(0, 256, (40, 9)).astype(np.uint8), rng.integers(-128, 128, (33, 40)).astype(np.int8)
    with jaxops.use_schedule(lambda workload: lowering):
        same(jax.jit(lambda a, b: jaxops.quantized_matmul(a.T, b.T).T)(a, b), b.astype(np.int32) @ a)


@pytest.mark.parametrize("axes", [(1, None), (None, 0), (0, 0)])
def test_mixed_signs_under_vmap(axes):
    rng = np.random.default_rng(4)
    a, b = rng.integers(0, 256, (9, 9, 9)).astype(np.uint8), rng.integers(-128, 128, (9, 9, 9)).astype(np.int8)
    a, b = (x[0] if axis is None else x for x, axis in zip((a, b), axes, strict=True))
    with jaxops.use_schedule(lambda workload: "native"):
        product = jax.vmap(jaxops.quantized_matmul, axes)(a, b)
    same(product, np.moveaxis(a, axes[0] or 0, 0).astype(np.int32) @ b.astype(np.int32))


def test_mixed_signs_export_with_open_rows_for_any_platform():
    a, b = np.full((3, 16), 255, np.uint8), np.full((16, 8), -128, np.int8)
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("m, 16"), np.uint8)
    with jaxops.use_platform("cpu"), jaxops.use_schedule(lambda workload: "native"):
        exported = jax.export.export(jax.jit(jaxops.quantized_matmul), platforms=["cpu", "cuda", "tpu"])(rows, b)
    same(exported.call(a, b), np.full((3, 8), -255 * 128 * 16, np.int32))


CODES = np.zeros((2, 3), np.int8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jaxops.quantize(np.zeros((2, 3)), np.ones(2)), r"or 3 for axis 1 of \(2, 3\), got shape \(2,\)"),
        (lambda: jaxops.dequantize(CODES, np.ones((2, 3)), block_size=2), r"must have shape \(2, 2\)"),
        (lambda: jaxops.quantize(1.0, 1.0, dtype=np.int32), "at most 16 bits, got int32"),
        (lambda: jaxops.quantized_matmul(CODES, CODES), "a has 3 columns, but b has 2 rows"),
        (lambda: jaxops.quantized_matmul(CODES, np.zeros((3, 1), np.int32)), "b must be int8 or uint8, got int32"),
        (lambda: jaxops.quantized_matmul(CODES, CODES.T, CODES), "one for each row"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
