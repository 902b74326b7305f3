import numpy as np
import pytest
from onnx import numpy_helper

from onnx_bridge import BridgeError, InferenceSession
from tests.harness import (
    assert_same,
    check,
    check_gradient,
    check_lowers,
    onnxruntime_outputs,
    parse,
    run,
    run_padded,
    single,
)

RNG = np.random.default_rng(0)
X = RNG.normal(size=(11, 3)).astype(np.float32)
GAPS = np.float32([[1, np.nan, 0], [0, 0, 0], [-1, -2, -4]])
WORDS = np.array([["b", "?"], ["", "é"]], object)
ROWS, BOTH = ["x0[0]"], ["x0[0]", "x0[1]"]


def ml(op_type, *inputs, version=3, **attributes):
    outputs = 1 + op_type.endswith("Classifier")
    return single(op_type, *inputs, outputs=outputs, domain="ai.onnx.ml", domain_version=version, **attributes)


def floats(count):
    return RNG.normal(size=count).tolist()


def svc(classes, kernel, *, probabilities=False, **others):
    pairs, counts = classes * (classes - 1) // 2, [2, 3, 1, 2][:classes]
    return {
        "classlabels_ints": [9, 4, 7, 1][:classes],
        "vectors_per_class": counts,
        "support_vectors": floats(3 * sum(counts)),
        "coefficients": floats((classes - 1) * sum(counts)),
        "rho": floats(pairs),
        "kernel_type": kernel,
        "kernel_params": [0.3, -0.5, 3.0],
        **({"prob_a": floats(pairs), "prob_b": floats(pairs)} if probabilities else {}),
        **others,
    }


def linear(count, **others):
    return {"coefficients": floats(3 * count), "intercepts": floats(count), **others}


SVR = {"n_supports": 4, "support_vectors": floats(12), "coefficients": floats(4), "rho": [0.2]}
SVR |= {"kernel_type": "RBF", "kernel_params": [0.4, 0.0, 0.0]}
FAR = {**SVR, "support_vectors": [2000 + each for each in SVR["support_vectors"]]}


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "vary"),
    [
        ("Scaler", [X.astype(np.float64) + 1e9], {"offset": [1e9] * 3, "scale": floats(3)}, ROWS),
        ("Scaler", [np.int64(X * 9)], {"offset": [0.5], "scale": [3.0]}, BOTH),
        ("Imputer", [GAPS], {"imputed_value_floats": floats(3), "replaced_value_float": np.nan}, ROWS),
        ("Imputer", [np.int64(X)], {"imputed_value_int64s": [2**40]}, BOTH),
        ("Binarizer", [X], {"threshold": 0.25}, BOTH),
        ("Normalizer", [np.nan_to_num(GAPS)], {"norm": "MAX"}, BOTH),
        ("Normalizer", [np.int32(X * 2)], {"norm": "L1"}, BOTH),
        ("Normalizer", [X[0].astype(np.float64)], {"norm": "L2"}, ROWS),
        ("ArrayFeatureExtractor", [X, [[2, 0], [1, 2]]], {}, [*BOTH, "x1[0]"]),
        ("ArrayFeatureExtractor", [X[0], 1], {}, ROWS),
        ("ArrayFeatureExtractor", [WORDS, [1, 1, 0]], {}, []),
        ("FeatureVectorizer", [X, X], {"inputdimensions": [2, 5]}, [*BOTH, "x1[1]"]),
        ("OneHotEncoder", [GAPS * 1.5], {"cats_int64s": [0, 1, -3]}, BOTH),
        ("OneHotEncoder", [[[3, 90], [0, 7]]], {"cats_int64s": list(range(99, -1, -1)), "zeros": 0}, BOTH),
        ("OneHotEncoder", [WORDS], {"cats_strings": ["é", "", "b"]}, []),
        ("CategoryMapper", [WORDS], {"cats_strings": ["é", "b"], "cats_int64s": [4, 2**40]}, []),
        ("CategoryMapper", [[4, 5]], {"cats_strings": ["é"], "cats_int64s": [4], "default_string": "none"}, []),
        ("LabelEncoder", [WORDS], {"version": 1, "classes_strings": ["é", "b"], "default_int64": 7}, []),
        ("LabelEncoder", [[1, 2, -1]], {"version": 1, "classes_strings": ["é", "b"]}, []),
        ("LabelEncoder", [WORDS], {"keys_strings": ["b", "b", ""], "values_floats": [1.0, 2.0, 3.0]}, []),
        ("LabelEncoder", [WORDS], {"keys_strings": ["b", ""], "values_strings": ["x", "y"]}, []),
        ("LabelEncoder", [[2**60, 2**60 + 1]], {"keys_int64s": [2**60 + 1], "values_strings": ["odd"]}, ROWS),
        ("LabelEncoder", [GAPS], {"version": 4, "keys_floats": [np.nan, -0.0, 1], "values_int64s": [1, 2, 3]}, BOTH),
        ("LinearRegressor", [X], linear(2, targets=2, post_transform="SOFTMAX"), ROWS),
        ("LinearRegressor", [X[0]], linear(1), []),
        ("LinearRegressor", [X], {"coefficients": [0.05] * 3, "intercepts": [0.8], "post_transform": "PROBIT"}, ROWS),
        ("LinearClassifier", [X], linear(1, classlabels_strings=["no", "yes"], post_transform="LOGISTIC"), ROWS),
        ("LinearClassifier", [np.int64(X * 3)], linear(1, classlabels_ints=[5, 7]), ROWS),
        ("LinearClassifier", [X.astype(np.float64)], linear(3, classlabels_ints=[5, 7, 1]), ROWS),
        ("SVMRegressor", [X + 2000], FAR, ROWS),
        ("SVMRegressor", [X], {**SVR, "one_class": 1}, ROWS),
        ("SVMRegressor", [X], {"coefficients": floats(3), "rho": [0.5], "kernel_params": [0.0] * 3}, ROWS),
        ("SVMClassifier", [X], svc(2, "LINEAR"), ROWS),
        ("SVMClassifier", [X], svc(2, "RBF", probabilities=True), ROWS),
        ("SVMClassifier", [X], svc(4, "POLY"), ROWS),
        ("SVMClassifier", [X], svc(4, "SIGMOID", probabilities=True), ROWS),
        ("SVMClassifier", [X], {**svc(2, "RBF"), "vectors_per_class": None, "coefficients": floats(6)}, ROWS),
    ],
)
def test_like_onnxruntime(op_type, inputs, attributes, vary):
    model, feed = ml(op_type, *inputs, **attributes)
    assert_same(run_padded(model, feed, vary), onnxruntime_outputs(model, feed))


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("SVMClassifier", svc(3, "RBF", probabilities=True)),
        ("LinearClassifier", linear(3, classlabels_strings=["a", "b", "c"])),
    ],
)
def test_no_rows(op_type, attributes):
    labels, scores = run(*ml(op_type, X[:0], **attributes))
    assert (labels.shape, scores.shape) == ((0,), (0, 3))


def test_mapped_categories_feed_other_operators():
    model = parse("""
        g (string[N] x) => (int64[N] merged, string[1, N] back) {
            codes = ai.onnx.ml.CategoryMapper <cats_strings=["a", "b"], cats_int64s=[1, 2]> (x)
            merged = ai.onnx.ml.Imputer <imputed_value_int64s=[2], replaced_value_int64=1> (codes)
            names = ai.onnx.ml.CategoryMapper <cats_strings=["two"], cats_int64s=[2]> (merged)
            back = Flatten <axis=0> (names)
        }""")
    check(model, {"x": np.array(["b", "a", "?"], object)})


def test_constant_inputs():
    check(*ml("LinearClassifier", X, **linear(2, classlabels_strings=["a", "b"], post_transform="SOFTMAX")))
    check(*ml("ArrayFeatureExtractor", X, [2, 0]))


def test_the_last_of_equal_keys_counts_from_version_4():
    keys, values = (numpy_helper.from_array(each) for each in (np.int16([3, 1, 3]), np.float64([0.1, 0.2, 0.3])))
    default = numpy_helper.from_array(np.float64([9]))
    case = ml(
        "LabelEncoder", np.int16([3, 2]), version=4, keys_tensor=keys, values_tensor=values, default_tensor=default
    )
    assert_same(run(*case), [np.array([0.3, 9])], rtol=0, atol=0)


@pytest.mark.parametrize("labels", [{"classlabels_int64s": [7, 1, 3]}, {"classlabels_strings": ["b", "é", "a"]}])
@pytest.mark.parametrize("x", [X, X[0], X[:0]])
def test_zip_map(x, labels):
    model, feed = ml("ZipMap", x, **labels)
    assert run(model, feed) == onnxruntime_outputs(model, feed)


@pytest.mark.parametrize(
    ("signature", "node", "given", "expected"),
    [
        ("string, float", 'DictVectorizer<string_vocabulary=["b", "a"]>', {"a": 1.5, "z": 2}, np.float32([0, 1.5])),
        ("int64, double", "DictVectorizer<int64_vocabulary=[4, 2]>", {4: 0.1}, np.float64([0.1, 0])),
        ("string, int64", 'DictVectorizer<string_vocabulary=["a"]>', {"a": 2**60 + 1}, np.int64([2**60 + 1])),
        ("int64, string", "DictVectorizer<int64_vocabulary=[4, 2]>", {2: "x"}, np.array(["", "x"], object)),
        ("int64, float", "CastMap", {5: 1.5, 2: 3.0}, np.float32([3, 1.5])),
        ("int64, float", 'CastMap<cast_to="TO_STRING">', {5: 1.5}, np.array(["1.500000"], object)),
        ("int64, string", 'CastMap<cast_to="TO_INT64", map_form="SPARSE", max_map=3>', {1: "8", 4: "9"}, [0, 8, 0]),
    ],
)
def test_maps_to_rows(signature, node, given, expected):
    model = parse(f"g (map({signature}) x) => (y) {{ row = ai.onnx.ml.{node}(x) y = Transpose(row) }}")
    assert_same(InferenceSession(model).run(None, {"x": given}), [np.asarray(expected)[:, None]], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "message"),
    [
        ("OneHotEncoder", [[1, 8]], {"cats_int64s": [1], "zeros": 0}, "8 is not one of its categories"),
        ("OneHotEncoder", [WORDS], {"cats_strings": ["b"], "zeros": 0}, r"'\?' is not one of its categories"),
        ("ArrayFeatureExtractor", [X, [0, -1]], {}, "index -1 is outside the last axis, which has 3"),
        ("Scaler", [X], {"offset": [1.0, 2.0], "scale": [1.0, 2.0]}, "2 offsets"),
        ("Normalizer", [X], {"norm": "L3"}, "L3"),
        ("LinearRegressor", [X], {"coefficients": [1.0, 2.0]}, "takes 2 features, got 3"),
        ("LabelEncoder", [[1]], {"keys_int64s": [1, 2], "values_int64s": [1]}, "2 keys but 1 values"),
        ("SVMClassifier", [X], svc(3, "RBF", rho=[1.0]), "rho has 1 elements"),
        ("ZipMap", [X], {"classlabels_int64s": [1]}, "1 labels"),
    ],
)
def test_bad_input_is_named(op_type, inputs, attributes, message):
    with pytest.raises(BridgeError, match=message):
        run(*ml(op_type, *inputs, **attributes))


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("Normalizer", {"norm": "L2"}),
        ("LinearClassifier", linear(2, classlabels_ints=[0, 1], post_transform="SOFTMAX")),
        ("SVMClassifier", svc(3, "RBF", probabilities=True)),
    ],
)
def test_gradients_and_accelerators(op_type, attributes):
    check_gradient(*ml(op_type, X, **attributes), step=1e-3)
    check_lowers(*ml(op_type, X, **attributes))
