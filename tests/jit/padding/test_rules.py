"""Each padding rule gives `jax.jit`'s answer with sizes that the host knows or that only the device does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from tests.jit.checks import assert_alike, programs, trimmed, with_garbage

pytestmark = pytest.mark.unoptimised

KEY = jax.random.key(0)
W = np.random.default_rng(1).standard_normal((3, 3, 6, 6), np.float32) / 4
FAR = np.array([-40, -1, 0, 3, 12, 13, 14, 15, 20, 2**31 - 1, -(2**31)], np.int32)


def arguments(n):
    """Two axes of different sizes, and indices of which some are out of range."""
    rng = np.random.default_rng(n)
    return rng.standard_normal((n, n // 2 + 4, 6), np.float32), rng.integers(-n - 3, n + 3, n + 5).astype(np.int32)


def with_gradient(function):
    def both(x, at):
        y, back = jax.vjp(function, x)
        return y, back(jax.tree.map(jnp.cos, y))

    return both


def convolve(x, w=W, strides=(1, 1), pads="SAME", **options):
    return lax.conv_general_dilated(x[None], w, strides, pads, dimension_numbers=("NHWC", "HWIO", "NHWC"), **options)


def pool(x, initial, combine, pads="SAME", window=(3, 2, 1), strides=(2, 2, 1), **options):
    return lax.reduce_window(x, initial, combine, window, strides, pads, **options)


def gram(x):
    return x[:, 0] @ x[:, 0].T + 3 * jnp.eye(x.shape[0])


def cell(h, row):
    return (h := jnp.tanh(h @ W[0, 0] + row)), h * 2


@jax.custom_vjp
def reversed_gradient(x):
    return x


reversed_gradient.defvjp(lambda x: (x, x), lambda x, slope: (-slope * x.mean(),))

SYMBOLIC = {
    "sums": lambda x, at: (
        x.sum(),
        x.mean(1),
        jnp.tanh(x + 2).prod(0),
        x.var((0, 2)),
        jax.nn.logsumexp(x, 1),
        at.sum(),
    ),
    "extremes": lambda x, at: (x.max(0), (x + 9).min(), x.argmax(1), (-x).argmin(0), (at - 99).max(), at.argmin()),
    "logic": lambda x, at: ((x > -9).all(), jnp.isnan(x).any(1), lax.reduce_and(at | 6, [0]), lax.reduce_xor(at, [0])),
    "a reduction of one's own": lambda x, at: (
        lax.reduce(x, 5.0, lambda a, b: a + b * 1, [0, 1]),
        lax.reduce((at, -at), (0, 0), lambda a, b: (jnp.maximum(a[0], b[0]), a[1] + b[1]), [0]),
    ),
    "cumulative": lambda x, at: [
        each(jnp.tanh(x), axis, reverse=reverse)
        for each in (lax.cumsum, lax.cumprod, lax.cummax, lax.cummin, lax.cumlogsumexp)
        for axis, reverse in ((0, False), (1, True))
    ],
    "sorts": lambda x, at: (
        jnp.argsort(jnp.where(x > 1, jnp.nan, x.round()), 0),
        jnp.sort(x, 1, descending=True),
        jnp.lexsort([at, jnp.where(at > 0, 2**31 - 1, at % 2)]),
        jnp.sort(at > 0),
    ),
    "products": with_gradient(
        lambda x: (jnp.einsum("abc,abd->cd", x, x), jnp.einsum("abc,dbc->bad", x, x), x @ W[0, 0])
    ),
    "reshapes": with_gradient(
        lambda x: (x.ravel(), x.reshape(-1, 6), x.T.reshape(6, -1), x.reshape(x.shape[1], -1, 2), x.ravel("F"))
    ),
    "joins": with_gradient(
        lambda x: (jnp.concatenate([x, x[:1], x]), jnp.stack([x, x], 1), jnp.tile(x, (2, 1, 2)), jnp.repeat(x, 2, 1))
    ),
    "slices": with_gradient(lambda x: (x[1:, :-1], x[::-1], x[::2, 1::3], x[-1], jnp.flip(x), jnp.diff(x, axis=1))),
    "pads": with_gradient(lambda x: (jnp.pad(x, 2), lax.pad(x, 7.0, [(-1, 2, 0), (1, 0, 2), (0, 0, 0)]))),
    "gathers": lambda x, at: [
        x.at[key].get(mode=mode)
        for mode in ("clip", "fill", "promise_in_bounds")
        for key in (at, (at, at), (..., FAR, 0))
    ],
    "narrow and unsigned indices": lambda x, at: [jnp.take(x, at.astype(each), 0) for each in ("b", "B", "I")],
    "scatters": lambda x, at: [
        getattr(x.at[at], name)(x[at] + 1, mode=mode)
        for name, mode in (("set", "drop"), ("add", "clip"), ("multiply", None), ("min", "clip"), ("max", None))
    ],
    "segments": lambda x, at: (
        jax.ops.segment_sum(x[at, 0], at, x.shape[0]),
        jax.ops.segment_max(at, at, 4),
        x.at[at, 0].subtract(2),
        x.at[:, FAR].apply(jnp.sin),
    ),
    "updates of slices": with_gradient(
        lambda x: (x.at[1:].add(x[:-1]), x.at[:, :-1, 2].set(x[:, 1:, 0]), x.at[::2].set(1))
    ),
    "updates of slices in many rows": lambda x, at: x.at[at, 1:].add(x[at, :-1]),
    "batches of indices": lambda x, at: (
        jnp.take_along_axis(x, x.argsort(1), 1),
        jax.vmap(lambda a: a.at[at].add(a[at]))(x),
        jax.vmap(lambda a, b: a.at[b, 1:].max(a[b, :-1]), (2, None))(x, at),
    ),
    "dynamic slices": lambda x, at: [
        (lax.dynamic_slice_in_dim(x, start, x.shape[0] - 1), lax.dynamic_update_slice_in_dim(x, piece, start, 0))
        for start in (at[0], jnp.int32(99), jnp.int32(-2))
        for piece in (x[:1] * 0, x[1:] * 2)
    ],
    "convolutions": lambda x, at: (convolve(x, strides=(2, 3)), with_gradient(convolve)(x, at)),
    "pools": with_gradient(lambda x: (pool(x - 9, -np.inf, lax.max), pool(x, np.inf, lax.min), pool(x, 0.0, lax.add))),
    "other pools": lambda x, at: (
        jax.jvp(lambda a: pool(a, -np.inf, lax.max), [x], [x * x]),
        pool(x, 2.0, lax.mul),
        pool(x, 0.0, lax.add, [(1, 1)] * 3, base_dilation=(2, 1, 1), window_dilation=(1, 2, 1)),
    ),
    "random numbers": lambda x, at: (
        jax.random.normal(KEY, x.shape),
        jax.random.randint(KEY, (3, *at.shape, 2), 0, 9),
        jax.random.categorical(KEY, x, 0),
        jax.random.split(KEY, (2, x.shape[0])),
        jax.vmap(lambda key: jax.random.bernoulli(key, 0.5, at.shape))(jax.random.split(KEY, x.shape[0])),
        jax.vmap(jax.random.fold_in, (None, 0))(KEY, at),
    ),
    "scans": with_gradient(lambda x: [lax.scan(cell, x[0] * 0, x, reverse=each) for each in (False, True)]),
    "loops and branches": lambda x, at: (
        lax.while_loop(lambda a: jnp.abs(a).max() > 0.5, lambda a: a / 2 + a.mean() / 9, x),
        jax.vmap(lambda a: lax.while_loop(lambda b: ~(b.sum() > 9), lambda b: b + 1, a))(x[:, 0]),
        lax.fori_loop(0, x.shape[0], lambda i, a: a.at[i].add(a[i - 1]), x),
        [lax.cond(at[0] > each, lambda: x - x.mean(0), lambda: x[::-1]) for each in (-99, 99)],
        lax.platform_dependent(x, cpu=jnp.sum, default=jnp.max),
    ),
    "custom derivatives and checkpoints": with_gradient(
        jax.checkpoint(lambda x: jax.nn.softmax(jax.nn.relu(reversed_gradient(x)), 0) * lax.stop_gradient(x))
    ),
    "second derivatives": lambda x, at: jax.grad(lambda a: jnp.sin(jax.grad(jnp.linalg.norm)(a)).sum())(x),
    "attention": with_gradient(
        lambda x: jax.nn.dot_product_attention(*[x.reshape(*x.shape[:2], 2, 3)] * 3, is_causal=True)
    ),
    "batches of matrices": lambda x, at: (jnp.linalg.eigvalsh(x[..., None] * x[..., None, :]), jnp.fft.rfft(x)),
    "triangles": lambda x, at: jax.scipy.linalg.cho_solve((jnp.linalg.cholesky(gram(x)), True), x[:, 1]),
    "special functions": lambda x, at: (
        jax.scipy.special.gammainc(x * x + 1, 2.0),
        x.view(np.uint8),
        lax.complex(x, x),
    ),
    "our operators": lambda x, at: (
        jaxops.softmax(x, 0),
        jaxops.layer_norm(x, axis=(1, 2)),
        jaxops.matmul(x[:, 0].T, x[:, 1]),
        jaxops.reduce_mean(x, axis=(0, 1)),
        jaxops.attention(*[x.transpose(2, 0, 1)[..., :1]] * 3, causal=True),
        jaxops.conv(x.T[None], W.T, pads=1, strides=2),
        jaxops.max_pool(x.T[None], (3, 3), pads=1, strides=2),
    ),
}
# These read a size as a number, or JAX has no symbolic form of them.
CONCRETE = {
    "gradients of convolutions": with_gradient(
        lambda x: (convolve(x), convolve(x, strides=(2, 3)), convolve(x, rhs_dilation=(2, 1)))
    ),
    "other convolutions": with_gradient(
        lambda x: (
            convolve(x, W[:, :, :2], (2, 2), [(1, 1), (2, 2)], feature_group_count=3),
            convolve(x, W, (1, 1), [(2, 1), (1, 2)], lhs_dilation=(2, 2)),
        )
    ),
    "gradients of kernels": lambda x, at: [
        jax.grad(lambda w, each=each: jnp.sin(convolve(x, w, each)).sum())(W) for each in ((1, 1), (2, 2))
    ],
    "a scan without inputs": lambda x, at: lax.scan(lambda a, _: (a + 1, None), 0, length=len(x)),
    "ranks": lambda x, at: (
        jnp.median(x, 0),
        lax.top_k(x[:, :, 0].T, len(x) // 2),
        jnp.searchsorted(jnp.sort(at), FAR),
    ),
    "the lowest NaN": lambda x, at: lax.top_k(jnp.where(at > 3, -np.nan, jnp.where(at < 0, -np.inf, at)), len(at)),
    "pieces": with_gradient(
        lambda x: (jnp.array_split(x, 3), jnp.roll(x, 2, 0), x[len(x) // 3 :: len(x) // 4], jnp.tril(x.T))
    ),
    "other pads": lambda x, at: [
        jnp.pad(x, ((len(x) // 5, 2), (1, 1), (0, 0)), each) for each in ("constant", "reflect", "wrap")
    ],
    "constants": lambda x, at: (
        x.T * np.cos(np.arange(len(x))) * len(x) ** -0.5,
        np.eye(len(x), dtype="f") @ x[:, 0],
        len(at),
    ),
    "whole pools": lambda x, at: pool(x, 0.0, lax.add, "VALID", (*x.shape[:2], 1), (*x.shape[:2], 1)),
    "correlations": lambda x, at: (
        jnp.convolve(x[:, 0, 0], x[0, :, 0]),
        jnp.convolve(x[:, 0, 0].at[1].set(np.inf), x[0, :, 0]),
    ),
    "solving": with_gradient(lambda x: (jnp.linalg.solve(gram(x) - 5, x[:, 1]), jnp.linalg.slogdet(gram(x))[1])),
    "shuffles": lambda x, at: (
        jax.random.permutation(KEY, x),
        jax.random.choice(KEY, at, (4,)),
        jax.random.gamma(KEY, x * x + 1),
    ),
    "infinities beyond a kernel's reach": lambda x, at: jax.grad(
        lambda w: convolve(x.at[-1, 2].set(np.inf), w, pads="VALID").sum()
    )(W),
    "odd pools": lambda x, at: (
        pool(x, 0.0, lax.add, "VALID", (1, 1, 6), (1, 1, 3), base_dilation=(1, 1, 2)),
        pool(x, 0.0, lax.add, [(-1, 1), (0, 0), (0, 0)], (1, 1, 1), (1, 1, 1)),
    ),
    "groups of rows": with_gradient(
        lambda x: lax.ragged_dot(x[:, 0], jnp.asarray(W[0]) * x[0, 0], jnp.array([4, 0, len(x) - 5]))
    ),
    "three diagonals": lambda x, at: lax.linalg.tridiagonal_solve(
        x[:, 0, 0].at[0].set(0), x[:, 0, 1] + 9, x[:, 0, 2].at[-1].set(0), x[:, 1]
    ),
    "counts": lambda x, at: jax.random.poisson(KEY, 9 * x * x),
    "sets": lambda x, at: (
        jnp.unique(at, size=len(at)),
        jnp.nonzero(at > 0, size=len(x)),
        jnp.bincount(at, length=len(x)),
    ),
    "resizing": with_gradient(
        lambda x: [jax.image.resize(x, (2 * len(x), 5, 6), each) for each in ("nearest", "linear")]
    ),
    "our dynamic operators": lambda x, at: jaxops.reduce_sum(jaxops.compress(x, x[:, 0, 0] > 0, axis=0), axis=0),
}


@pytest.mark.parametrize("name", [*SYMBOLIC, *CONCRETE])
def test_a_rule(name):
    function, (x, at) = (SYMBOLIC | CONCRETE)[name], arguments(14)
    ours, want = jaxops.jit(function, in_axes=((0, 1), 0)), jax.jit(function)(x, at)
    ours(*arguments(21))
    assert_alike(ours(x, at), want, 1e-4)
    assert len(found := programs(ours)) <= 2 and not any("exact" in each for each in found), found
    if name in SYMBOLIC:
        got = jax.jit(lambda a, b: a.map(function, b))(with_garbage(x, 16, 16), with_garbage(at, 24))
        assert_alike(trimmed(got), want, 1e-4)
