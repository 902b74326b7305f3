import _thread
import signal
import threading

import jax
import numpy as np
import pytest

import onnx_bridge
from onnx_bridge import InferenceSession, to_jax
from tests.harness import (
    assert_same,
    check,
    check_gradient,
    check_lowers,
    compilations,
    onnxruntime_outputs,
    parse,
    reference_outputs,
)

pytestmark = pytest.mark.unoptimised

X = np.float32([[1, -2], [3, 4], [0.5, 6]])

BRANCH = parse("""g (float[n, 2] x) => (y) <float zero = {0}> {
    total = ReduceSum <keepdims = 0> (x)
    positive = Greater(total, zero)
    y = If(positive) <then_branch = a () => (t) { t = Mul(x, x) }, else_branch = b () => (e) { e = Neg(x) }>
}""")
RANKS = parse("""g (float[n, 2] x) => (y) <float zero = {0}, int64[1] flat = {-1}> {
    total = ReduceSum <keepdims = 0> (x)
    positive = Greater(total, zero)
    [choice] y = If(positive) <then_branch = a () => (t) { t = Reshape(x, flat) }, else_branch = b () => (e) { e = Neg(x) }>
}""")
COUNTED = parse("""g (int64 trips, float[n, 2] x) => (y, rows) {
    [loop] y, rows = Loop(trips, "", x) <body = b (int64 i, bool go, float[?, 2] s) => (bool more, float[?, 2] t, float[?, 2] row) {
        more = Identity(go)
        f = Cast <to = 1> (i)
        row = Mul(x, f)
        u = Tanh(s)
        t = Add(u, row)
    }>
}""")
WHILE = parse("""g (float x, float limit) => (y) <bool yes = {1}, float rate = {1.01}> {
    [grow] y = Loop("", yes, x) <body = b (int64 i, bool go, float s) => (bool more, float t) {
        t = Mul(s, rate)
        more = Less(t, limit)
    }>
}""")
GROWING = parse("""g (int64 trips, float[n] x) => (y) {
    y = Loop(trips, "", x) <body = b (int64 i, bool go, float[?] s) => (bool more, float[?] t) {
        more = Identity(go)
        mean = ReduceMean(s)
        t = Concat <axis = 0> (s, mean)
    }>
}""")
SCAN = parse("""g (float[2] first, float[n, 2] x) => (last, rows) {
    last, rows = Scan(first, x) <num_scan_inputs = 1, scan_input_directions = [1], scan_output_axes = [1],
        body = b (float[2] s, float[2] row) => (float[2] t, float[2] out) { u = Add(s, row)  t = Tanh(u)  out = Neg(t) }>
}""")


def test_an_if_on_data_is_compiled_whole():
    session = InferenceSession(BRANCH)
    with compilations() as events:
        assert_same(session.run(None, {"x": X}), [X * X])
        assert_same(session.run(None, {"x": -X}), [X])
    assert len(events) == 1
    check(BRANCH, {"x": -X}, vary=["n"])
    check_gradient(BRANCH, {"x": X})
    check_lowers(BRANCH, {"x": X})


def test_branches_of_different_rank_are_driven_from_the_host():
    session = InferenceSession(RANKS)
    assert_same(session.run(None, {"x": X}), [X.ravel()])
    assert_same(session.run(None, {"x": -X}), [X])
    assert "host: node 'choice' (If, opset 21), because its branches' results differ" in session.explain()
    fn, params = to_jax(RANKS)
    with pytest.raises(onnx_bridge.InputError, match=r"'choice'.*static_inputs"):
        fn(params, {"x": X})


def test_a_branch_that_cannot_run_matters_only_when_taken():
    model = parse("""g (float[3, 2] x, float c) => (y) <float zero = {0}, int64[1] five = {5}, int64 far = {9}> {
        take = Greater(c, zero)
        y = If(take) <then_branch = a () => (t) { [bad] t = Reshape(x, five) }, else_branch = b () => (e) { e = Neg(x) }>
    }""")
    session = InferenceSession(model)
    assert_same(session.run(None, {"x": X, "c": -1.0}), [-X])
    with pytest.raises(onnx_bridge.ExecutionError, match="'bad'"):
        session.run(None, {"x": X, "c": 1.0})


def test_an_index_is_checked_only_in_iterations_that_run():
    model = parse("""g (int64 trips, float[3, 2] x) => (rows) {
        rows = Loop(trips, "") <body = b (int64 i, bool go) => (bool more, float[2] row) { more = Identity(go)  [pick] row = Gather(x, i) }>
    }""")
    session = InferenceSession(model)
    for trips in (0, 2, 3):
        assert_same(session.run(None, {"trips": trips, "x": X}), [X[:trips]])
    with pytest.raises(onnx_bridge.IndexOutOfRangeError, match=r"'pick'.*index 3"):
        session.run(None, {"trips": 5, "x": X})


def test_a_counted_loop_shares_executables_between_trip_counts():
    session = InferenceSession(COUNTED)
    with compilations() as events:
        for trips in range(2, 17):
            feed = {"trips": np.array(trips), "x": X}
            assert_same(session.run(None, feed), onnxruntime_outputs(COUNTED, feed))
    assert len(events) <= 3
    check(COUNTED, feed, vary=["n"])
    check_gradient(COUNTED, {"trips": np.array(3), "x": X})


def test_a_while_loop_runs_many_iterations_for_each_call():
    session, feed = InferenceSession(WHILE), {"x": np.array(1, np.float32), "limit": np.array(1e6, np.float32)}
    assert_same(session.run(None, feed), onnxruntime_outputs(WHILE, feed))
    assert "compiled iterations:\n    stage 1: 1 node, 1 compiled" in session.explain()


def test_reverse_mode_through_a_while_loop_names_it_and_a_capacity_allows_it():
    def slope(transform, **options):
        fn, params = to_jax(WHILE, **options)
        return transform(lambda x: fn(params, {"x": x, "limit": 1.025})["y"])(1.0)

    np.testing.assert_allclose(slope(jax.jacfwd), 1.01**3, 1e-5)
    with pytest.raises(onnx_bridge.UnsupportedError, match=r"'grow'.*capacities"):
        slope(jax.grad)
    np.testing.assert_allclose(slope(jax.grad, capacities={"grow": 8}), 1.01**3, 1e-5)
    fn, params = to_jax(WHILE, capacities={"grow": 2})
    assert np.isnan(fn(params, {"x": 1.0, "limit": 1.025})["y"])


def test_a_run_time_trip_count_under_to_jax_gives_padded_rows():
    fn, params = to_jax(COUNTED)
    with pytest.raises(onnx_bridge.InputError, match=r"'loop'.*capacities"):
        fn(params, {"trips": 3, "x": X})
    fn, params = to_jax(COUNTED, capacities={"rows": 4})
    outputs = jax.jit(fn)(params, {"trips": 3, "x": X})
    assert_same([outputs["y"], outputs["rows"].trim()], onnxruntime_outputs(COUNTED, {"trips": np.array(3), "x": X}))
    assert fn(params, {"trips": 5, "x": X})["rows"].overflowed


def test_a_growing_carry_is_padded_on_the_host_and_unrolled_under_to_jax():
    feed = {"trips": np.array(40), "x": np.float32([1, 2])}
    with compilations() as events:
        assert_same(InferenceSession(GROWING).run(None, feed), onnxruntime_outputs(GROWING, feed))
    assert len(events) <= 6
    check_gradient(GROWING, {**feed, "trips": np.array(3)})


def test_scan():
    feed = {"first": np.float32([1, 0]), "x": X}
    check(SCAN, feed, vary=["n"])
    check(SCAN, {**feed, "x": X[:0]}, [feed["first"], X[:0].T])
    check_gradient(SCAN, feed)
    check_lowers(SCAN, feed)


def test_scan_8_with_lengths():
    model = parse(
        """g (int64[2] lengths, float[2, 1] first, float[2, 3, 1] x) => (last, rows) {
        last, rows = Scan(lengths, first, x) <num_scan_inputs = 1,
            body = b (float[1] s, float[1] row) => (float[1] t, float[1] out) { t = Add(s, row)  out = Identity(t) }>
    }""",
        opset=8,
    )
    feed = {"lengths": np.array([3, 1]), "first": np.zeros((2, 1), np.float32), "x": np.ones((2, 3, 1), np.float32)}
    check(model, feed, [np.float32([[3], [1]]), np.float32([[1, 2, 3], [1, 0, 0]])[..., None]], weights=["lengths"])


def test_sequences_inside_a_stage_and_between_stages():
    model = parse("""g (float[3, 2] x, int64 at) => (y, z, s) {
        parts = SplitToSequence <keepdims = 0> (x)
        y = SequenceAt(parts, at)
        s = SequenceMap(parts, y) <body = b (float[2] a, float[2] c) => (float[2] d) { d = Sub(a, c) }>
        z = ConcatFromSequence <axis = -1, new_axis = 1> (s)
    }""")
    check(model, {"x": X, "at": np.array(-1)}, reference_outputs)
    check_gradient(model, {"x": X, "at": np.array(-1)})


@pytest.mark.parametrize("how", ["terminate", "interrupt"])
@pytest.mark.parametrize("limit", ['""', "most"])
def test_an_endless_loop_can_be_stopped(how, limit, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    model = parse(f"""g (float x) => (y) <int64 most = {{{2**62}}}> {{
        y = Loop({limit}, "", x) <body = b (int64 i, bool go, float s) => (bool more, float t) {{ more = Identity(go)  t = Sin(s) }}>
    }}""")
    session, options = InferenceSession(model), onnx_bridge.RunOptions()
    threading.Timer(
        0.5, _thread.interrupt_main if how == "interrupt" else lambda: setattr(options, "terminate", True)
    ).start()
    with pytest.raises(KeyboardInterrupt if how == "interrupt" else onnx_bridge.ExecutionError):
        session.run(None, {"x": 1.0}, options)


def test_a_body_may_declare_its_iteration_number_as_a_vector():
    model = parse("""g (float[3, 2] x) => (y) <int64 n = {3}, bool yes = {1}> {
        y = Loop(n, yes) <body = b (int64[1] i, bool go) => (bool more, float[1, 2] row) { more = Identity(go)  row = Gather(x, i) }>
    }""")
    check(model, {"x": X}, [X[:, None]])


@pytest.mark.parametrize("trips", ["trips", '""'])
@pytest.mark.parametrize("rows", [False, True])
def test_a_loop_without_a_condition_input_obeys_its_body(trips, rows):
    outer, inner = (", rows", ", float row") if rows else ("", "")
    model = parse(f"""g (int64 trips, float x) => (y{outer}) <float three = {{3}}, float limit = {{20}}> {{
        [loop] y{outer} = Loop({trips}, "", x) <body = b (int64 i, bool go, float s) => (bool more, float t{inner}) {{
            t = Mul(s, three)
            row = Neg(t)
            more = Less(t, limit)
        }}>
    }}""")
    feed, expected = {"trips": np.array(8), "x": np.float32(1)}, [np.float32(27), -np.float32([3, 9, 27])]
    check(model, feed, expected[: 1 + rows])
    fn, params = to_jax(model, capacities={"loop": 8} if rows else None)
    assert jax.jit(fn)(params, feed)["y"] == 27
