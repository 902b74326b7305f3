import jax
import jax.numpy as jnp

import jaxops
from tests.ops.padded.entry import Entry, booleans, floats, integers

X = floats("n", "m")
ENTRIES = [
    Entry("elementwise", X, floats("m"), function=lambda x, y: jaxops.elementwise(jnp.arctan2, x, y)),
    # The function has a pole at 1, and closes over something that is differentiated.
    Entry(
        "elementwise",
        floats("n", low=2, high=3),
        floats(),
        function=lambda x, w: jaxops.elementwise(lambda v: w * jnp.log(v - 1), x),
    ),
    *(Entry(name, X) for name in ("isfinite", "isinf", "isnan")),
    Entry("where", booleans("n", 1), X, floats()),
    Entry("softmax", X, axis=0),
    Entry("softmax", X, axis=None),
    Entry("log_softmax", X),
    Entry("reduce_sum", X, axis=0),
    Entry("reduce_prod", X, axis=1, keepdims=True),
    Entry("reduce_mean", X),
    Entry("reduce_mean", integers("n", "m"), axis=1),
    Entry("reduce_max", floats("n", "m", high=-1), axis=0),
    Entry("reduce_min", integers("n", "m", low=1), axis=(0, 1)),
    Entry("logsumexp", X, axis=1),
    Entry("argmax", X),
    Entry("argmax", integers("n", "m", high=2), axis=0, last=True),
    Entry("argmin", X, axis=1, keepdims=True),
    Entry("cumsum", X, axis=0, reverse=True, exclusive=True),
    Entry("cumsum", booleans("n", "m")),
    Entry("cumprod", floats("k", 2), axis=0, reverse=True),
    Entry("matmul", floats("b", "n", "m"), floats("m", "k")),
    Entry("matmul", floats("n", 3), floats(3)),
    Entry("einsum", floats("n", "m"), floats("k", "m"), function=lambda *xs: jaxops.einsum("ij,kj->ki", *xs)),
    Entry("det", floats("b", "k", "k"), rtol=1e-4),
    Entry("nll_loss", X, integers("n", low=-2, high=3), floats("m", low=1), ignore_index=1),
    Entry("softmax_cross_entropy", X, integers("n", high=4), reduction="none"),
    Entry("inv", floats("b", "k", "k"), rtol=1e-3, atol=1e-3),
    Entry("hardmax", X, axis=0, gradient=False),
    Entry("hardmax", X, axis=(0, 1), gradient=False),
    Entry("cumlogsumexp", X, axis=1),
    Entry("euclidean_norm", X, axis=0),
    Entry("cast", X, dtype=jnp.bfloat16),
    Entry("bitcast", X, dtype=jnp.int32, gradient=False),
    Entry("round_to", X, dtype=jnp.float8_e4m3fn),
    Entry("unravel_index", integers("n", high=6), shape=(2, 3)),
    Entry("murmur_hash", integers("n", "m"), seed=3),
    Entry("random_like", X, function=lambda x: jaxops.random_like(jax.random.key(1), x, jax.random.normal)),
    Entry("categorical", floats("n", 3), function=lambda x: jaxops.categorical(jax.random.key(1), x, 4)),
]
