import itertools

import numpy as np
import pytest

from onnx_bridge import BridgeError
from tests.harness import assert_same, check, check_lowers, onnxruntime_outputs, run, run_padded, single

pytestmark = pytest.mark.unoptimised

TEXTS = np.array([["  The quick,,brown  fox ", ""], ["naïve café 12 ab abc", ","], ["a", "x,yy,zzz,"]], object)


def text(*items):
    return np.array(items, object)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("StringConcat", [TEXTS, text("é", "")], {}),
        ("StringConcat", [np.array("a", object), np.array("b", object)], {}),
        ("StringSplit", [TEXTS], {"outputs": 2}),
        ("StringSplit", [TEXTS], {"outputs": 2, "maxsplit": 1}),
        ("StringSplit", [TEXTS], {"outputs": 2, "delimiter": ",", "maxsplit": 2}),
        ("RegexFullMatch", [text("abc", "é", "a\n", "", "1")], {"pattern": r"\w+$"}),
        ("RegexFullMatch", [text("abc", "é", "É1", "")], {"pattern": r"\pL+[[:digit:]]?"}),
        ("RegexFullMatch", [TEXTS[:0]], {"pattern": "a"}),
    ],
)
def test_like_onnxruntime(op_type, inputs, attributes):
    check(*single(op_type, *inputs, **attributes))


@pytest.mark.parametrize(
    ("given", "attributes", "expected"),
    [
        (["Straße", "THE", "é"], {"case_change_action": "UPPER", "stopwords": ["the", "É"]}, ["STRAßE"]),
        (["ΔΣ", "The"], {"case_change_action": "LOWER", "stopwords": ["the"], "is_case_sensitive": 1}, ["δσ", "the"]),
        (["ÉA"], {"case_change_action": "LOWER", "locale": "C"}, ["Éa"]),
        ([["a", "A"]], {"stopwords": ["a"]}, [[""]]),
    ],
)
def test_normalizer(given, attributes, expected):
    check(*single("StringNormalizer", text(*given), **attributes), [text(*expected)])


@pytest.mark.parametrize(
    "attributes",
    [
        {"tokenexp": "[a-zA-Z0-9_]+"},
        {"tokenexp": r"\b\w\w+\b", "mark": 1},
        {"tokenexp": "a|ab|abc|é?", "mincharnum": 2},
        {"tokenexp": r"\pL*"},
        {"tokenexp": "."},
        {"tokenexp": "none", "mark": 1},
        {"separators": [""], "mark": 1},
        {"separators": [" +", ",|,,b"], "mincharnum": 2},
    ],
)
@pytest.mark.parametrize("x", [TEXTS, TEXTS[:, 0], TEXTS[:, :0]])
def test_tokenizer(x, attributes):
    attributes = {"mark": 0, "mincharnum": 1, "pad_value": "#"} | attributes
    model, feed = single("Tokenizer", x, domain="com.microsoft", **attributes)
    assert_same(run(model, feed), onnxruntime_outputs(model, feed))


def vectorizer(rng, shape, spell, **attributes):
    grams = [list(itertools.product(range(4), repeat=length)) for length in (1, 2, 3)]
    grams = [[gram for gram in each if rng.random() < 0.6] for each in grams]
    pools = [[spell(word) for gram in each for word in gram] for each in grams]
    count, x = sum(map(len, grams)), rng.integers(0, 5, shape)
    attributes["pool_strings" if spell is str else "pool_int64s"] = [word for pool in pools for word in pool]
    return single(
        "TfIdfVectorizer",
        x.astype(str).astype(object) if spell is str else x.astype(np.int32),
        ngram_counts=[0, len(pools[0]), len(pools[0]) + len(pools[1])],
        ngram_indexes=rng.permutation(count).tolist(),
        weights=rng.random(count).tolist(),
        **attributes,
    )


@pytest.mark.parametrize(
    ("shape", "spell", "mode", "lengths", "skips", "vary"),
    [
        ((3, 21), int, "TF", (1, 3), 2, ["x0[0]", "x0[1]"]),
        ((21,), int, "IDF", (2, 2), 50, ["x0[0]"]),
        ((3, 21), str, "TFIDF", (2, 3), 0, []),
        ((2, 0), str, "TF", (1, 3), 1, []),
        ((2, 2), int, "TFIDF", (1, 1), 1, []),
    ],
)
def test_n_grams(shape, spell, mode, lengths, skips, vary):
    options = {"min_gram_length": lengths[0], "max_gram_length": lengths[1], "max_skip_count": skips}
    model, feed = vectorizer(np.random.default_rng(skips), shape, spell, mode=mode, **options)
    assert_same(run_padded(model, feed, vary), onnxruntime_outputs(model, feed))


def test_n_grams_lower():
    options = {"min_gram_length": 1, "max_gram_length": 3, "max_skip_count": 1}
    check_lowers(*vectorizer(np.random.default_rng(0), (2, 6), int, mode="TF", **options))


@pytest.mark.parametrize(
    ("op_type", "attributes", "message"),
    [
        ("RegexFullMatch", {"pattern": "(?=a)"}, "not an RE2 regular expression"),
        ("StringNormalizer", {}, r"\[C\] or \[1, C\], got \[3, 2\]"),
        ("StringNormalizer", {"case_change_action": "TITLE"}, "TITLE"),
        ("StringNormalizer", {"locale": "tr_TR.UTF-8"}, "its own rules of case"),
    ],
)
def test_bad_input_is_named(op_type, attributes, message):
    with pytest.raises(BridgeError, match=message):
        run(*single(op_type, TEXTS, **attributes))
