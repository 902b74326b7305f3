"""A program that is traced when the true sizes equal their capacities is right for them, and for the sizes around."""

import jax
import pytest

import jaxops
from jaxops._core.buckets import bucket
from tests.harness import assert_same
from tests.ops.padded import entries_arithmetic, entries_images, entries_indexing, entries_layers, entries_shapes
from tests.ops.padded.entry import AXES

pytestmark = pytest.mark.unoptimised

FAMILIES = (entries_arithmetic, entries_images, entries_indexing, entries_layers, entries_shapes)
ENTRIES = {entry.name: entry for family in FAMILIES for entry in family.ENTRIES}
# Those that pick a kernel by a shape, or work a new capacity out.
NAMES = ["matmul", "conv", "conv_transpose", "max_pool", "layer_norm", "softmax", "gather", "concatenate", "pad"]


@pytest.mark.parametrize("name", NAMES)
def test_sizes_at_below_and_above_a_capacity(rng, name):
    entry = ENTRIES[name]
    in_axes = [tuple(at for at, size in enumerate(each.shape) if size in AXES) for each in entry.inputs]
    padded, exact = jaxops.bucketed(entry, in_axes), jax.jit(entry)
    for beyond in (0, -1, 1):
        sizes = {letter: bucket(size) + beyond for letter, (size, _) in AXES.items()}
        inputs = [each.draw(rng, tuple(sizes.get(size, size) for size in each.shape)) for each in entry.inputs]
        assert_same(padded(*inputs), exact(*inputs))
