import jax
import numpy as np
import pytest

import jaxops
import onnx_bridge
from tests.bridge.side_by_side import every_axis, side_by_side
from tests.harness import (
    assert_same,
    check,
    check_gradient,
    check_lowers,
    onnxruntime_outputs,
    reference_outputs,
    run,
    run_padded,
    single,
    with_constants,
)

KINDS = [f"Reduce{name}" for name in ("Sum", "SumSquare", "L1", "L2", "Prod", "Mean", "Max", "Min")]
WITH_LOGS = [*KINDS, "ReduceLogSum", "ReduceLogSumExp"]
SOFTMAXES = ["Softmax", "LogSoftmax", "Hardmax"]


@pytest.mark.parametrize(
    ("axes", "attributes"), [([-1, 0], {}), ([1], {"keepdims": 0}), ([], {}), ([], {"noop_with_empty_axes": 1})]
)
def test_reductions_see_only_real_elements(rng, axes, attributes):
    x = rng.uniform(0.5, 1.5, (3, 5, 2)).astype(np.float32)
    model, feed = side_by_side([(kind, "x axes", attributes) for kind in WITH_LOGS], x=x, axes=np.int64(axes))
    actual = run_padded(*with_constants(model, feed, ["axes"]), every_axis(feed, "x"))
    assert_same(actual, reference_outputs(model, feed))


def test_integers_keep_their_type_and_their_digits():
    model, feed = side_by_side([(kind, "x", {"axes": [1]}) for kind in KINDS], 11, x=np.int32([[-7, 2, 1], [3, 4, 12]]))
    assert_same(run_padded(model, feed, ["x[1]"]), onnxruntime_outputs(model, feed))
    nodes = [(kind, "x", {"keepdims": 0}) for kind in ("ReduceSum", "ReduceMax", "ReduceMean")]
    assert_same(
        run(*side_by_side(nodes, x=[2**60 + 1, 2**60 + 5])),
        [np.int64(each) for each in (2**61 + 6, 2**60 + 5, 2**60 + 3)],
    )


def test_booleans_have_extremes():
    model, feed = side_by_side([("ReduceMax", "no"), ("ReduceMin", "yes")], no=[False] * 3, yes=[True] * 3)
    check(model, feed, [np.array([False]), np.array([True])], vary=["no[0]", "yes[0]"])


def test_an_empty_set_gives_the_identity():
    identities = [0, 0, 0, 0, 1, np.nan, -np.inf, np.inf, -np.inf, -np.inf]
    model, feed = side_by_side([(kind, "x axes") for kind in WITH_LOGS], x=np.zeros((2, 0), np.float32), axes=[1])
    assert_same(run(model, feed), [np.full((2, 1), each, np.float32) for each in identities])


def test_nan_survives_a_long_reduction(rng):
    x = rng.normal(size=(3, 8192)).astype(np.float32)
    x[0, 5000] = x[1, 0] = np.nan
    nodes = [(kind, "x", {"axes": [1], "keepdims": 0}) for kind in ("ReduceMax", "ReduceMin", "ReduceLogSumExp")]
    nodes += [("Softmax", "x"), ("LogSoftmax", "x"), ("ArgMax", "x", {"axis": 1, "keepdims": 0})]
    *results, index = run(*side_by_side(nodes, 13, x=x))
    for result in results:
        assert np.isnan(result[:2]).all() and np.isfinite(result[2]).all()
    assert_same(index, x.argmax(1))


def test_half_precision_accumulates_in_float32():
    model, feed = side_by_side([("ReduceMean", "x"), ("ReduceL2", "x")], x=np.full(10000, 300, np.float16))
    assert_same(run(model, feed), [np.float16([300]), np.float16([30000])])


def test_log_sum_exp_does_not_overflow():
    x = np.float32([[1000, 1000], [-np.inf, -np.inf], [np.inf, 0], [-1000, -np.inf]])
    expected = np.float32([1000 + np.log(2), -np.inf, np.inf, -1000])
    check(*single("ReduceLogSumExp", x, [1], keepdims=0), [expected], vary=["x0[1]"])


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_positions_of_extremes_break_ties_among_real_elements(rng, dtype):
    x = rng.integers(0, 3, (5, 6)).astype(dtype)
    x[:2] = [[-np.inf], [np.inf]] if dtype == np.float32 else [[-(2**63)], [2**63 - 1]]
    options = [{"axis": 1}, {"axis": -1, "select_last_index": 1}, {"keepdims": 0, "select_last_index": 1}]
    model, feed = side_by_side([(kind, "x", each) for kind in ("ArgMax", "ArgMin") for each in options], x=x)
    assert_same(run_padded(model, feed, every_axis(feed, "x")), reference_outputs(model, feed))
    with pytest.raises(onnx_bridge.BridgeError, match="axis 1 is empty"):
        run(model, {"x": x[:, :0]})


@pytest.mark.parametrize("opset", [11, 13])
def test_softmax_has_each_version_s_meaning(rng, opset):
    x = rng.integers(-3, 3, (3, 5, 6)).astype(np.float32)
    nodes = [(kind, "x", each) for kind in SOFTMAXES for each in ({}, {"axis": 0})]
    model, feed = side_by_side(nodes, opset, x=x)
    assert_same(run_padded(model, feed, every_axis(feed, "x")), onnxruntime_outputs(model, feed))
    assert_same(run(model, {"x": x[:, :0]}), [x[:, :0]] * len(nodes))


def test_log_softmax_keeps_the_digits_of_a_near_certain_class():
    expected = np.float32([[-np.exp(-30), -30, -np.inf], [-np.log(2), -np.log(2), -50 - np.log(2)]])
    check(*single("LogSoftmax", np.float32([[30, 0, -np.inf], [50, 50, 0]])), [expected], atol=0)


def test_running_sums_and_products(rng):
    options = [{"exclusive": exclusive, "reverse": reverse} for exclusive in (0, 1) for reverse in (0, 1)]
    nodes = [(kind, f"{name} axis", each) for kind, name in (("CumSum", "x"), ("CumProd", "n")) for each in options]
    x, n = rng.normal(size=(3, 5)).astype(np.float32), rng.integers(-999, 999, (2, 6))
    model, feed = side_by_side([*nodes, ("LogCumSumExp", "x", {"axis": 1})], 29, x=x, n=n, axis=-1)
    actual = run_padded(*with_constants(model, feed, ["axis"]), every_axis(feed, "x", "n"))
    assert_same(actual, reference_outputs(model, feed))
    check(*single("CumSum", np.float32([1, np.inf, 2]), 0, exclusive=1), [np.float32([0, 1, np.inf])])
    check(*single("CumSum", x[:0], 0, exclusive=1, reverse=1), [x[:0]])


def test_gradients_and_other_platforms(rng):
    x = rng.permutation(12).reshape(3, 4).astype(np.float32) / 10 + 0.3
    others = [("Softmax", "x"), ("LogSoftmax", "x"), ("LogCumSumExp", "x"), ("CumSum", "x axes", {"exclusive": 1})]
    for nodes in ([(kind, "x axes") for kind in WITH_LOGS], [*others, ("CumProd", "x axes")]):
        model, feed = side_by_side(nodes, 29, x=x, axes=[1])
        check_gradient(model, feed)
        check_lowers(model, feed, ["axes"])


def test_gradients_at_the_origin_and_under_a_mask():
    nodes = [("ReduceL2", "zero"), ("Softmax", "masked"), ("ReduceLogSumExp", "masked"), ("LogCumSumExp", "masked")]
    model, feed = side_by_side(nodes, 29, zero=np.zeros(3, np.float32), masked=np.float32([-np.inf, 0, 0, -np.inf]))
    fn, params = onnx_bridge.to_jax(model)
    gradient = jax.jit(jax.grad(lambda feed: sum(y[-1] for y in fn(params, feed).values())))(feed)
    assert_same([gradient["zero"], gradient["masked"]], [np.zeros(3, np.float32), np.float32([0, 1, 1, 0])])


def test_ties_share_the_gradient_of_an_extreme():
    x = np.float32([[[1, 5], [5, 2]], [[0, 3], [0, 0]]]).swapaxes(0, 1)
    for reduce, expected in (
        (jaxops.reduce_max, [0, 1 / 2, 1 / 2, 0, 0, 1, 0, 0]),
        (jaxops.reduce_min, [1, 0, 0, 0, 1 / 3, 0, 1 / 3, 1 / 3]),
    ):
        gradient = jax.grad(lambda x, reduce=reduce: reduce(x, (2, 0)).sum())(x)
        np.testing.assert_allclose(gradient.swapaxes(0, 1).ravel(), expected, rtol=1e-6)
