"""Every public operator gives the same answer and gradient on padded inputs, whose padding is NaN, as on exact ones."""

import importlib
import inspect
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops

pytestmark = pytest.mark.unoptimised

FAMILIES = {
    path.stem.removeprefix("entries_"): importlib.import_module(f"tests.ops.padded.{path.stem}").ENTRIES
    for path in sorted(Path(__file__).parent.glob("entries_*.py"))
}
TAKE_NO_ARRAY = {
    "cosine_window",
    "mel_filters",
    "prepare_experts",
    "jit",
    "bucketed",
    "ragged_map",
    "dynamic_operator",
    "dynamic_strided_slice_shape",
}


def is_padded(x):
    return isinstance(x, jaxops.Padded)


def data_of(x):
    return x.data if is_padded(x) else x


def is_float(x):
    return jnp.issubdtype(data_of(x).dtype, jnp.floating)


def score(y):
    """A weighted sum of the real elements, with weights that do not depend on the capacity."""
    data = data_of(y).astype(np.float32)
    angle = sum((axis + 1.5) * index for axis, index in enumerate(jnp.indices(data.shape, np.float32, sparse=True)))
    for axis in range(data.ndim if is_padded(y) else 0):
        data = jnp.where(jnp.expand_dims(y.mask(axis), range(1, data.ndim - axis)), data, 0)
    return jnp.sum(data * jnp.cos(angle))


def outcome(entry, inputs):
    """The results, and the gradients with respect to the float inputs."""

    def loss(floats):
        given = [floats.get(at, data_of(x)) for at, x in enumerate(inputs)]
        results = entry(*(jaxops.Padded(d, x.sizes) if is_padded(x) else d for d, x in zip(given, inputs, strict=True)))
        leaves = jax.tree.leaves(results, is_padded)
        return sum(map(score, filter(is_float, leaves)), 0.0), leaves

    floats = {at: data_of(x) for at, x in enumerate(inputs) if entry.gradient and is_float(x)}
    try:
        return jax.grad(loss, has_aux=True)(floats)[::-1] if floats else (loss({})[1], {})
    except Exception as error:
        error.add_note(f"in the entry {entry}")
        raise


def outcomes(family):
    """For each entry, the exact outcome and the padded one. A whole family is one program, which compiles faster."""
    rng, entries = np.random.default_rng(0), FAMILIES[family]
    exact = [[each.exact(rng) for each in entry.inputs] for entry in entries]
    padded = [
        [each.padded(x) for each, x in zip(entry.inputs, arrays, strict=True)]
        for entry, arrays in zip(entries, exact, strict=True)
    ]

    @jax.jit
    def run(exact, padded):
        return [(outcome(entry, a), outcome(entry, b)) for entry, a, b in zip(entries, exact, padded, strict=True)]

    return run(exact, padded)


@pytest.mark.parametrize("family", FAMILIES)
def test_padding_changes_nothing(family):
    for entry, (exact, padded) in zip(FAMILIES[family], outcomes(family), strict=True):
        try:
            compare(entry, *exact, *padded)
        except Exception as error:
            error.add_note(f"in the entry {entry}")
            raise


def compare(entry, expected, expected_gradients, actual, gradients):
    def assert_close(got, want):
        assert (got.dtype, got.shape) == (want.dtype, want.shape), entry
        got, want = (np.asarray(each).astype(np.complex128) for each in (got, want))
        assert not np.isnan(want).any(), f"NaN in the exact answer of {entry} would hide a leak"
        np.testing.assert_allclose(got, want, entry.rtol, entry.atol, err_msg=repr(entry))

    for got, want in zip(actual, expected, strict=True):
        assert_close(*(each.trim() if is_padded(each) else each for each in (got, want)))
    for position, want in expected_gradients.items():
        room = [(0, held - size) for held, size in zip(gradients[position].shape, want.shape, strict=True)]
        assert_close(gradients[position], np.pad(want, room) if room else want)


def test_every_public_operator_has_an_entry():
    functions = {name for name in jaxops.__all__ if inspect.isfunction(getattr(jaxops, name))}
    operators = {name for name in functions - TAKE_NO_ARRAY if not name.startswith("use_")}
    covered = {
        entry.name
        for entries in FAMILIES.values()
        for entry in entries
        if any(isinstance(size, str) for each in entry.inputs for size in each.shape)
    }
    assert sorted(operators - covered) == []
