import jaxops
from tests.ops.padded.entry import Entry, booleans, floats, integers


def masked(q, k, v, mask, bias):
    return jaxops.attention(q, k, v, mask=mask, bias=bias, causal=True, offset=1)


def cached(q, k, v, keys, values, start, cos, sin):
    return jaxops.cached_attention(q, k, v, (keys, values), start, angles=(cos, sin), window=4)


def gated_delta(q, k, v, state, decay, rate):
    return jaxops.linear_attention(q, k, v, state, decay=decay, rate=rate)


def mixture(x, logits, up, down):
    return jaxops.mixture_of_experts(x, *jaxops.choose_experts(logits, 2), up, down)


HEADS, CACHE = floats("b", "k", 1, 4, low=-0.5, high=0.5), floats("b", 1, "h", 4)
ENTRIES = [
    Entry(
        "attention", floats("b", 2, "m", 4), CACHE, CACHE, booleans("m", "h"), floats("b", 1, 1, "h"), function=masked
    ),
    Entry("rotary_embedding", floats("b", "n", 6), floats("n", 2), floats("n", 2)),
    Entry("cache_append", CACHE, floats("b", 1, "k", 4), integers("b", high=5)),
    Entry(
        "cached_attention",
        floats("b", "k", 2, 4),
        HEADS,
        HEADS,
        CACHE,
        CACHE,
        integers("b", high=5),
        floats(1, "k", 2),
        floats(1, "k", 2),
        function=cached,
    ),
    Entry(
        "linear_attention",
        HEADS,
        HEADS,
        floats("b", "k", 2, 3),
        floats("b", 2, 4, 3),
        floats("b", "k", 2, 1, high=0),
        floats("b", "k", 1),
        function=gated_delta,
    ),
    Entry("causal_conv", floats("b", 2, "k"), floats(2, 3), floats(2), floats("b", 2, 4), dilation=2),
    Entry(
        "block_matmul",
        floats("n", 16),
        integers(3, 1, 8, high=256, dtype="uint8"),
        floats(3, 1),
        block_size=16,
        atol=1e-4,
    ),
    Entry("grouped_matmul", floats("n", 4), floats(3, 4, 2), integers("n", 2, high=3), floats(3, 2)),
    Entry("choose_experts", floats("n", 4), k=2, jitter=0.3),
    Entry("mixture_of_experts", floats("n", 3), floats("n", 4), floats(4, 3, 2), floats(4, 2, 3), function=mixture),
    Entry("causal_conv", floats("b", 2, "k"), floats(2, 3), keep_states=True),
    Entry("rotate_halves", floats("b", "n", 4), floats("n", 4), floats("n", 4)),
    Entry("attention_scores", floats("b", 2, "m", 4), CACHE),
    Entry("attention_average", floats("b", 2, "m", "h"), CACHE),
]
