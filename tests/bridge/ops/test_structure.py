import numpy as np
import pytest

from tests.harness import assert_same, check, check_gradient, check_lowers, parse, reference_outputs, run_padded, single

pytestmark = pytest.mark.unoptimised

X = np.arange(60, dtype=np.float32).reshape(3, 4, 5)
EVERY_AXIS = ["x0[0]", "x0[1]", "x0[2]"]
HUGE = np.iinfo(np.int64).max


@pytest.mark.parametrize(
    ("op_type", "others", "attributes"),
    [
        ("Reshape", [[0, -1]], {}),
        ("Reshape", [[-1]], {}),
        ("Reshape", [[1, 0, 1, -1]], {}),
        ("Flatten", [], {"axis": -1}),
        ("Flatten", [], {"axis": 0}),
        ("Unsqueeze", [[0, -1]], {}),
        ("Transpose", [], {"perm": [2, 0, 1]}),
        ("Expand", [[2, 1, 1, 1]], {}),
        ("Tile", [[2, 1, 3]], {}),
        ("Slice", [[-2, 1], [HUGE, -1], [0, 2]], {}),
        ("Slice", [[-1], [-HUGE], [1], [-2]], {}),
        ("Slice", [[-9], [-20], [2], [-1]], {}),
        ("Slice", [[3], [1], [2]], {}),
        ("Split", [], {"axis": -1, "num_outputs": 2, "outputs": 2}),
        ("Shape", [], {"start": -2}),
        ("Size", [], {}),
    ],
)
def test_rearranging(op_type, others, attributes):
    check(
        *single(op_type, X, *others, **attributes), vary=EVERY_AXIS, weights=[f"x{at + 1}" for at in range(len(others))]
    )
    check(*single(op_type, X, *others, **attributes))


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_concat_starts_each_piece_at_the_true_end_of_the_last(axis):
    check(*single("Concat", X, -X, 2 * X, axis=axis), vary=[*EVERY_AXIS, "x1[1]", "x2[0]"])


def test_reshape_there_and_back_by_computed_shapes():
    model = parse("""g (float[a, b, c] x) => (y, z) {
        s = Shape(x)
        last = Shape <start = -1> (x)
        free = Constant <value_ints = [-1]> ()
        rows = Concat <axis = 0> (free, last)
        y = Reshape(x, rows)
        negated = Neg(y)
        z = Reshape(negated, s)
    }""")
    check(model, {"x": X}, [X.reshape(12, 5), -X], vary=["a", "b", "c"])


@pytest.mark.parametrize("bounds", [(2, 11, 3), (10, -3, -4), (5, 5, 1), (2**40, 2**40 + 3, 1), (0.5, 2.1, 0.25)])
def test_range(bounds):
    model, feed = single(
        "Range", *(np.array(each, np.float32 if isinstance(each, float) else np.int64) for each in bounds)
    )
    check(model, feed, reference_outputs)
    assert_same(run_padded(model, feed), reference_outputs(model, feed))


@pytest.mark.parametrize("op_type", ["Transpose", "Flatten"])
def test_gradients_and_other_platforms(op_type):
    check_gradient(*single(op_type, X))
    check_lowers(*single(op_type, X))


def test_strings_go_through_general_operators():
    words = np.array([["b", "a"], ["", "é"]], object)
    check(*single("Concat", words, words, axis=0), [np.concatenate([words, words])])
    check(*single("Tile", words, [1, 2]), [np.tile(words, [1, 2])])
    check(*single("Equal", words, np.array("a", object)), [words == "a"])
