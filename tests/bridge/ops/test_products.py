import numpy as np
import pytest

import onnx_bridge
from tests.bridge.side_by_side import every_axis, side_by_side
from tests.harness import (
    assert_same,
    check,
    check_gradient,
    check_lowers,
    hostile_padding,
    padded_session,
    reference_outputs,
    run,
    run_padded,
    single,
    with_constants,
)


def tensors(rng, **shapes):
    return {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}


def test_matmul_of_vectors_matrices_and_batches(rng):
    feed = tensors(rng, v=(5,), a=(2, 1, 3, 5), b=(6, 5, 7), m=(5, 7))
    pairs = ["v v", "v b", "a v", "a b", "a m", "v m"]
    model, feed = side_by_side([("MatMul", pair) for pair in pairs], **feed)
    assert_same(run_padded(model, feed, every_axis(feed, *feed)), reference_outputs(model, feed))


@pytest.mark.parametrize("rows", [2, 7])
def test_a_few_rows_times_a_large_weight(rng, rows):
    a, b = (rng.integers(-9, 9, shape).astype(np.float32) for shape in [(rows, 256), (256, 1024)])
    model, feed = with_constants(*single("MatMul", a, b), ["x1"])
    assert_same(run(model, feed), [a @ b], rtol=0, atol=0)


def test_a_large_batch_keeps_nan_and_infinity_in_their_columns(rng):
    a, b = (rng.integers(1, 9, (4, 128, 128)).astype(np.float32) for _ in range(2))
    b[1, 2, 3], b[2, 4, 5] = np.nan, np.inf
    with np.errstate(invalid="ignore"):
        assert_same(run(*single("MatMul", a, b)), [a @ b], rtol=0, atol=0)


def test_integer_and_empty_products():
    a, b = np.int64([[2**40 + 1, 1]]), np.int64([[2**20 + 1], [1]])
    feed = {"a": a, "b": b, "wide": np.zeros((2, 0), np.float32), "tall": np.zeros((0, 3), np.float32)}
    nodes = [("MatMul", "a b"), ("Gemm", "a b", {"alpha": 3.0}), ("MatMul", "wide tall")]
    assert_same(run(*side_by_side(nodes, **feed)), [a @ b, 3 * a @ b, np.zeros((2, 3), np.float32)])


def test_gemm(rng):
    feed = tensors(rng, a=(3, 7), at=(7, 3), b=(7, 6), bt=(6, 7), row=(6,), column=(3, 1), deep=(2, 7, 3), v=(7,))
    nodes = [
        ("Gemm", "a b"),
        ("Gemm", "a bt row", {"transB": 1, "alpha": 0.5}),
        ("Gemm", "at bt column", {"transA": 1, "transB": 1, "beta": -2.0}),
        ("Gemm", "deep b row", {"transA": 1}),
        ("Gemm", "v b row", {"transA": 1}),
    ]
    model, feed = side_by_side(nodes, 29, **feed)
    check(model, feed, reference_outputs, weights=["b", "bt", "row"], vary=["a[0]", "at[1]", "column[0]", "deep[0]"])
    check(*single("Gemm", feed["a"], feed["b"], np.float32("nan"), beta=0.0), [feed["a"] @ feed["b"]])
    with pytest.raises(onnx_bridge.BridgeError, match="does not broadcast to the product's"):
        run(*single("Gemm", feed["a"][:1], feed["b"], feed["column"]))


def test_half_precision_products_are_scaled_before_they_are_rounded():
    x, expected = np.full((1, 1), 1024, np.float16), [np.full((1, 1), 1024, np.float16)]
    assert_same(run(*single("Gemm", x, x, alpha=1 / 1024)), expected)
    assert_same(run(*single("FusedMatMul", x, x, alpha=1 / 1024, domain="com.microsoft")), expected)


def test_einsum(rng):
    feed = tensors(rng, a=(2, 3, 5), b=(2, 5, 6), one=(1, 5, 6), square=(5, 5), v=(5,), s=())
    equations = {
        "bij, bjk -> kbi": "a b",
        "...ij,...jk": "a one",
        "...j,j": "a v",
        "ii->i": "square",
        "ii": "square",
        "aB": "square",
        "bij,jk,k->b": "a square v",
        ",i->i": "s v",
    }
    model, feed = side_by_side([("Einsum", names, {"equation": each}) for each, names in equations.items()], **feed)
    expected = [np.einsum(each, *(feed[name] for name in names.split())) for each, names in equations.items()]
    assert_same(run_padded(model, feed, every_axis(feed, *feed)), expected)


@pytest.mark.parametrize("equation", ["i", "ij->k", "ij->ii", "i,j", "i.j", "...ijk"])
def test_a_bad_equation_is_refused(equation):
    with pytest.raises(onnx_bridge.BridgeError, match=f"'{equation}'"):
        run(*single("Einsum", np.ones((2, 2), np.float32), equation=equation))


def test_determinants(rng):
    feed = tensors(rng, batch=(3, 5, 5), small=(2, 2), empty=(2, 0, 0))
    feed["batch"][1, :, 2] = 0
    model, feed = side_by_side([("Det", name) for name in feed], **feed)
    assert_same(run_padded(model, feed, every_axis(feed, "batch", "small")), [np.linalg.det(x) for x in feed.values()])


@pytest.mark.parametrize(("rows", "count"), [(13, 4), (3, 9)])
def test_grouped_matmul_reads_only_the_chosen_groups(rng, rows, count):
    x, weights, bias = tensors(rng, x=(rows, 5), weights=(count, 6, 5), bias=(count, 6)).values()
    groups, weights[0] = rng.integers(1, count, (rows, 2)), np.nan
    model, feed = single("GroupedMatMul", x, weights, groups, bias, transB=1, opset=29)
    expected = np.einsum("mk,msnk->msn", x, weights[groups]) + bias[groups]
    session = padded_session(model, ["x0[0]", "x2[0]", "x2[1]"])
    with hostile_padding():
        assert_same(session.run(None, feed), [expected])
    with pytest.raises(onnx_bridge.BridgeError, match=f"group -1 is not among the {count} groups"):
        session.run(None, {**feed, "x2": np.full_like(groups, -1)})


def test_fused_products(rng):
    feed = tensors(rng, a=(3, 3, 3, 3), b=(3, 3, 3, 3), m=(5, 7), w=(7, 7), c=(7,))
    flags = [{"transA": 1, "alpha": 0.5}, {"transBatchA": 1, "transB": 1}, {"transBatchB": 1, "transB": 1}]
    nodes = [("FusedMatMul", "a b", each) for each in flags] + [("FusedMatMul", "c w", {"transA": 1, "transB": 1})]
    activations = [{"activation": "Tanh"}, {"activation": "LeakyRelu", "activation_alpha": 0.3, "transB": 1}]
    nodes += [("FusedGemm", "m w c", each) for each in activations]
    check(*side_by_side(nodes, domain="com.microsoft", **feed), weights=["w", "c"])
    with pytest.raises(onnx_bridge.UnsupportedError, match="activation 'Softmax'"):
        run(*single("FusedGemm", feed["m"], feed["w"], activation="Softmax", domain="com.microsoft"))


def test_gradients_and_other_platforms(rng):
    feed = tensors(rng, a=(4, 4), b=(4, 4), c=(4,), w=(3, 4, 2))
    nodes = [("MatMul", "a b"), ("Gemm", "a b c", {"transB": 1}), ("Einsum", "a c", {"equation": "ij,i"}), ("Det", "a")]
    model, feed = side_by_side([*nodes, ("GroupedMatMul", "a w g")], 29, g=rng.integers(0, 3, (4, 2)), **feed)
    check_gradient(model, feed)
    check_lowers(model, feed)
