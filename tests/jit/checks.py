"""Holding `jaxops.jit` to `jax.jit`."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from tests.harness import explained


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
