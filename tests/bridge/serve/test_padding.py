"""Shapes may vary freely, compilations stay few, and padding never changes an answer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import onnx_bridge
from onnx_bridge import InferenceSession, to_jax
from onnx_bridge._serve import executable_cache
from tests.harness import (
    assert_same,
    compilations,
    hostile_padding,
    onnxruntime_outputs,
    padded_session,
    parse,
    with_weights,
)

pytestmark = pytest.mark.unoptimised

SOFTMAX = parse("g (float[n] x) => (y, s) { y = Softmax(x)  s = Shape(y) }")
SELECT = parse("""g (float[n, 2] x) => (y, mean) <int64 zero = {0}, float nil = {0}, int64[1] rows = {0}> {
    first = Gather <axis = 1> (x, zero)
    keep = Greater(first, nil)
    [find] found = NonZero(keep)
    index = Transpose(found)
    picked = GatherND(x, index)
    y = Log(picked)
    mean = ReduceMean <keepdims = 0> (y, rows)
}""")

# Each keeps the form [batch, 4, length]. X is its input, Y its result, and T its own names.
LINKS = {
    "softmax": "Y = Softmax <axis = 2> (X)",
    "centre": "T1 = ReduceMean(X, last)  Y = Sub(X, T1)",
    "peak": "T1 = ReduceMax(X, last)  T2 = Max(T1, minus)  Y = Sub(X, T2)",
    "batch sum": "T1 = ReduceSum(X, zero)  Y = Add(X, T1)",
    "conv": "T1 = Pad(X, margin)  Y = Conv <strides = [2]> (T1, kernel)",
    "pool": "T1 = Pad(X, margin)  Y = AveragePool <kernel_shape = [3], strides = [2], pads = [1, 1]> (T1)",
    "reverse": "Y = Slice(X, last, least, last, last)",
    "drop first": "Y = Slice(X, one, most, last)",
    "join": "T1 = Tanh(X)  Y = Concat <axis = 2> (X, T1)",
    "cumulate": "Y = CumSum <reverse = 1> (X, two)",
    "gram": "T1 = Transpose <perm = [0, 2, 1]> (X)  T2 = MatMul(X, T1)  T3 = Softmax(T2)  Y = MatMul(T3, X)",
    "fold": "T1 = Shape(X)  T2 = Transpose <perm = [2, 1, 0]> (X)  T3 = Reshape(T2, last)  Y = Reshape <allowzero = 1> (T3, T1)",
    "ramp": "T1 = Shape(X)  T2 = Gather(T1, two)  T3 = Range(nought, T2, unit)  T4 = Cast <to = 1> (T3)  T5 = Sin(T4)  Y = Add(X, T5)",
    "count": "T1 = Size(X)  T2 = Cast <to = 1> (T1)  T3 = Cos(T2)  Y = Mul(X, T3)",
    "stretch": 'Y = Resize <mode = "linear"> (X, "", scales)',
    "normalise": "Y = InstanceNormalization(X, gain, gain)",
    "integers": "T1 = Floor(X)  T2 = Cast <to = 7> (T1)  T3 = ReduceSum(T2, last)  T4 = Cast <to = 1> (T3)  Y = Add(X, T4)",
}
CONSTANTS = {
    **{
        name: np.array([value])
        for name, value in {"zero": 0, "one": 1, "last": -1, "most": 2**62, "least": -(2**62)}.items()
    },
    **{name: np.array(value) for name, value in {"nought": 0, "unit": 1, "two": 2}.items()},
    "margin": np.array([0, 0, 2, 0, 0, 1]),
    "minus": np.float32([-1]),
    "scales": np.float32([1, 1, 1.5]),
    "gain": np.float32([1, 2, 3, 4]),
    "kernel": np.random.default_rng(0).standard_normal((4, 4, 3), np.float32) / 3,
}


def chain(names, head="", source="x", signature="float[batch, 4, length] x"):
    lines = [
        LINKS[name]
        .replace("(X", f"(v{at}")
        .replace(" X)", f" v{at})")
        .replace("Y =", f"v{at + 1} =")
        .replace("T1", f"a{at}")
        for at, name in enumerate(names)
    ]
    for number, letter in enumerate("bcde", 2):
        lines = [line.replace(f"T{number}", f"{letter}{at}") for at, line in enumerate(lines)]
    body = "\n".join([head, f"v0 = Identity({source})", *lines, f"y = Identity(v{len(names)})"])
    return with_weights(parse(f"g ({signature}) => (y) {{ {body} }}"), **CONSTANTS)


def random_links(seed):
    rng = np.random.default_rng(seed)
    names = [list(LINKS)[seed % len(LINKS)], *rng.choice(list(LINKS), 3)]
    return [name for at, name in enumerate(names) if name != "integers" or not at]  # Floor would magnify rounding


@pytest.mark.parametrize("seed", range(len(LINKS)))
def test_random_chains_give_the_same_exact_and_padded(seed):
    model, rng = chain(random_links(seed)), np.random.default_rng(seed)
    exact, padded = InferenceSession(model, buckets=False), padded_session(model, ["batch", "length"])
    for batch, length in [(2, 5), (3, 7), (3, 8), (2, 9), (2, 1), (2, 0)]:
        feed = {"x": rng.standard_normal((batch, 4, length), np.float32)}
        with hostile_padding():
            assert_same(padded.run(None, feed), exact.run(None, feed), atol=1e-4)
    assert "padded: length to [8, 16]" in padded.explain()
    assert "exact:" not in padded.explain()


@pytest.mark.parametrize("seed", range(0, len(LINKS), 2))
def test_gradients_through_padding_are_finite_and_exact(seed):
    links, rng = random_links(seed), np.random.default_rng(seed)
    x = rng.uniform(0.5, 2, (2, 4, 12)).astype(np.float32)
    x[..., 7:] = np.nan
    head = "cut = Slice(x, zero, stop, last)  logged = Log(cut)"
    model = chain(links, head, "logged", "float[2, 4, 12] x, int64[1] stop")

    def gradient(static):
        fn, params = to_jax(model, static_inputs=static)

        def loss(params, x):
            y = fn(params, {"x": x} if static else {"x": x, "stop": jnp.array([7])})["y"]
            return jnp.sum(jnp.sin(y if static or isinstance(y, jax.Array) else jnp.where(y.mask(2), y.data, 0)))

        return jax.tree.leaves(jax.grad(loss, (0, 1))(params, x))

    padded = gradient({})
    assert all(np.isfinite(each).all() for each in padded)
    assert_same(padded, gradient({"stop": [7]}), rtol=1e-3, atol=1e-3)


def lengths_run(session, lengths):
    with compilations() as events:
        for length in lengths:
            y, shape = session.run(None, {"x": np.ones(length, np.float32)})
            assert_same([y, shape], [np.full(length, 1 / max(length, 1), np.float32), np.array([length])])
    return len(events)


def test_a_hundred_lengths_cost_a_few_compilations():
    assert lengths_run(InferenceSession(SOFTMAX), np.random.default_rng(0).permutation(100)) <= 3


def test_given_buckets_and_warmup_leave_nothing_to_compile():
    session = InferenceSession(SOFTMAX, buckets={"n": [10, 100]})
    session.warmup()
    assert lengths_run(session, [1, 2, 10, 11, 100] + [7] * 30) == 0
    assert "padded: n to [10, 100]" in session.explain()
    assert lengths_run(session, [101]) == 1
    session = InferenceSession(SOFTMAX)
    session.warmup(n=range(1, 41))
    assert lengths_run(session, range(40, 0, -1)) == 0
    with pytest.raises(onnx_bridge.InputError, match=r"no open dimension named 'm'.*\['n'\]"):
        InferenceSession(SOFTMAX, buckets={"m": [4]})


@pytest.mark.parametrize("buckets", [False, {"n": False}])
def test_padding_can_be_turned_off_and_the_cache_is_bounded(buckets, monkeypatch):
    monkeypatch.setattr(executable_cache, "MOST_EXECUTABLES", 3)
    session = InferenceSession(SOFTMAX, buckets=buckets)
    assert lengths_run(session, [2, 3, 4, 2, 5, 2, 3]) == 5
    assert len(session._program.steps[0].cache.executables) == 3


def test_a_node_without_a_rule_keeps_only_its_own_sizes_exact():
    scope = onnx_bridge.CustomOps()
    onnx_bridge.register_op("Flip", lambda x: x[::-1], domain="com.microsoft", scope=scope)
    model = parse("g (float[n] x, float[m] k) => (y, z) { [flip] y = com.microsoft.Flip(x)  z = Neg(k) }")
    session = InferenceSession(model, custom_ops=scope)
    for x in (np.float32([1, 2]), np.float32([1, 2, 3])):
        assert_same(session.run(None, {"x": x, "k": x}), [x[::-1], -x])
    assert "exact: n, because node 'flip'" in session.explain()
    assert "padded: m" in session.explain()


def test_a_derived_size_that_comes_to_one_broadcasts():
    model = parse("""g (float[n] x, float[m] k) => (y) <int64[1] from = {2}, int64[1] to = {99}> {
        tail = Slice(x, from, to)
        y = Add(tail, k)
    }""")
    session = padded_session(model)
    for n, m in [(6, 4), (3, 4), (7, 5), (3, 5)]:
        feed = {"x": np.arange(n, dtype=np.float32), "k": np.arange(m, dtype=np.float32)}
        assert_same(session.run(None, feed), onnxruntime_outputs(model, feed))
    with pytest.raises(onnx_bridge.ExecutionError, match="Add"):
        session.run(None, {"x": np.ones(6, np.float32), "k": np.ones(5, np.float32)})


def test_a_size_that_depends_on_data_cuts_the_graph(rng):
    session = InferenceSession(SELECT)
    assert "cut because node 'find' (NonZero, opset 21) needs the size of its result" in session.explain()
    with compilations() as events:
        for kept in rng.permutation(np.arange(1, 33)):
            x = rng.uniform(1, 2, (32, 2)).astype(np.float32)
            x[kept:] *= -1
            assert_same(session.run(None, {"x": x}), [np.log(x[:kept]), np.log(x[:kept]).mean(0)])
    assert len(events) <= 6


def test_to_jax_asks_for_a_capacity_and_marks_an_overflow():
    x = np.float32([[1, 2], [-1, -1], [3, 4], [5, 6]])
    fn, params = to_jax(SELECT)
    with pytest.raises(onnx_bridge.InputError, match=r"capacities=\{'find': N\}"):
        fn(params, {"x": x})
    fn, params = to_jax(SELECT, capacities={"find": 3})
    outputs = jax.jit(fn)(params, {"x": x})
    assert_same([outputs["y"].trim(), outputs["mean"]], [np.log(x[[0, 2, 3]]), np.log(x[[0, 2, 3]]).mean(0)])
    assert fn(params, {"x": -np.abs(x)})["y"].trim().shape == (0, 2)
    outputs = fn(params, {"x": np.abs(x)})
    assert outputs["y"].overflowed
    assert np.isnan(outputs["mean"]).all()


def test_an_operators_name_gives_a_capacity_to_all_its_nodes():
    model = parse(
        "g (float[4] x, float[9] k) => (a, b, c) { a = NonZero(x)  b = NonZero(k)  n = Neg(k)  c = NonZero(n) }"
    )
    fn, params = to_jax(model, capacities={"NonZero": 6, "c": 2})
    outputs = fn(params, {"x": np.float32([0, 1, 1, 0]), "k": np.eye(9, dtype=np.float32)[7]})
    assert [outputs[name].data.shape[1] for name in "abc"] == [4, 6, 2]
    assert [outputs[name].trim().tolist() for name in "abc"] == [[[1, 2]], [[7]], [[7]]]


def test_run_time_slice_bounds(rng):
    model = parse(
        "g (float[9] x, int64[1] a, int64[1] b, int64[1] c) => (y) <int64[1] axes = {0}> { y = Slice(x, a, b, axes, c) }"
    )
    session, (fn, params), x = InferenceSession(model), to_jax(model), np.arange(9, dtype=np.float32)
    for _ in range(60):
        feed = {
            "x": x,
            "a": rng.integers(-12, 12, 1),
            "b": rng.integers(-12, 12, 1),
            "c": rng.choice([-3, -1, 1, 2], 1),
        }
        expected = onnxruntime_outputs(model, feed)
        assert_same(session.run(None, feed), expected)
        assert_same([fn(params, feed)["y"].trim()], expected)
    with pytest.raises(onnx_bridge.ExecutionError, match="zero"):
        session.run(None, {**feed, "c": np.array([0])})


def test_sizes_that_grow_together_change_buckets_together():
    model = parse(
        "g (float[past] cache, float[1] new, float[total] mask) => (y) { c = Concat <axis = 0> (cache, new)  y = Mul(c, mask) }"
    )
    session = InferenceSession(model)
    with compilations() as events:
        for past in range(2, 40):
            feed = {"cache": np.ones(past, np.float32), "new": np.float32([2]), "mask": np.ones(past + 1, np.float32)}
            assert session.run(None, feed)[0].tolist() == [1] * past + [2]
    assert len(events) == 2  # for the first call, and for all that outgrow it


def test_a_cache_of_one_token_gets_room_to_grow():
    session = InferenceSession(
        parse("g (float[1, n, 8] past, float[1, 1, 8] new) => (y) { y = Concat <axis = -2> (past, new) }")
    )
    rows = np.arange(80, dtype=np.float32).reshape(1, 10, 8)
    with compilations() as events, hostile_padding():
        for length in range(1, 10):
            feed = {"past": rows[:, :length], "new": rows[:, length : length + 1]}
            assert_same(session.run(None, feed), [rows[:, : length + 1]])
    assert len(events) == 1


def test_dimensions_with_one_name_may_still_differ():
    session = InferenceSession(parse("g (float[n] a, float[n] b) => (y, z) { y = ReduceSum(a)  z = ReduceSum(b) }"))
    with hostile_padding():
        for first, second in ((5, 5), (4, 4), (3, 6), (6, 3), (7, 7)):
            sums = session.run(None, {"a": np.ones(first, np.float32), "b": np.ones(second, np.float32)})
            assert [each.item() for each in sums] == [first, second]
