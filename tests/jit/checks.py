"""Holding `jaxops.jit` to `jax.jit`."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from jaxops._core.padding import is_padded
from tests.harness import explained, garbage


def floats(rng, *shape):
    return jnp.asarray(rng.standard_normal(shape, np.float32))


def assert_agree(got, want, tolerance=2e-5, least=0):
    """The tolerance is a share of each array's largest finite element, or of `least` where all has cancelled."""
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(*map(jax.tree.leaves, (got, want)), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.abs(b[np.isfinite(b)]).max(initial=least))


def kernels_checked(function, *args, packed=None, **kwargs):
    """The kernels with their epilogues, once the answer is known to be right."""
    fast = jaxops.jit(function)
    assert_agree(fast(*args, **kwargs), jax.jit(function)(*args, **kwargs))
    assert packed is None or f" {packed} of " in fast.explain()
    kernels = [each for each in explained(fast) if each.kernel]
    return [f"{each.kind} ({each.kernel})" + f": {', '.join(each.steps)}" * bool(each.steps) for each in kernels]


def assert_alike(got, want, tolerance=2e-5):
    """Whole numbers are equal, and NaN and infinities are in the same places."""
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(*map(jax.tree.leaves, (got, want)), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = (np.asarray(x if isinstance(x.dtype, np.dtype) else jax.random.key_data(x)) for x in (a, b))
        if jnp.issubdtype(b.dtype, jnp.inexact):
            a, b = (x.astype(complex if x.dtype.kind == "c" else float) for x in (a, b))
            np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.abs(b[np.isfinite(b)]).max(initial=1))
        elif b.dtype != jax.float0:
            np.testing.assert_array_equal(a, b)


def programs(function):
    """The lines of `explain()` that each stand for one compiled program."""
    return re.findall(r"^  ((?:padded to|exact for) .*)", function.explain(), re.M)


def check_sizes(function, arguments, sizes, in_axes=0, *, edges=(), most=1, tolerance=2e-5, **options):
    """At most `most` programs, all padded, give `jax.jit`'s answers for `sizes`. The `edges` may need more."""
    ours, theirs = jaxops.jit(function, in_axes=in_axes, **options), jax.jit(function)
    for at, size in enumerate((*sizes, *edges), 1):
        assert_alike(ours(*(given := arguments(size))), theirs(*given), tolerance)
        if at == len(sizes):
            assert len(found := programs(ours)) <= most and not any("exact" in each for each in found), found
    return ours


def with_garbage(x, *capacities):
    """`x` as a `Padded` whose first axes have these capacities. None stands for a static axis."""
    rooms = [room or size for size, room in itertools.zip_longest(x.shape, capacities)]
    data = garbage(rooms, x.dtype)
    data[tuple(map(slice, x.shape))] = x
    sizes = [jnp.int32(size) if room else size for size, room in itertools.zip_longest(x.shape, capacities)]
    return jaxops.Padded(jnp.asarray(data), tuple(sizes))


def trimmed(results):
    return jax.tree.map(lambda x: x.trim() if is_padded(x) else x, results, is_leaf=is_padded)
