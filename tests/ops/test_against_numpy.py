"""The operators that NumPy can spell in a line, on seeded shapes and options."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.harness import assert_same

pytestmark = pytest.mark.unoptimised


@pytest.fixture(params=range(3))
def case(request):
    """An array of three dimensions, one of its axes, and a generator."""
    rng = np.random.default_rng(request.param)
    return rng.standard_normal(rng.integers(2, 6, 3), np.float32), int(rng.integers(-3, 3)), rng


def test_rearranging(case):
    x, axis, rng = case
    length, k = x.shape[axis], int(rng.integers(-2, 3))
    room = [(0, 0)] * 3
    room[axis] = (2, 0)
    assert_same(jaxops.stack([x, -x], axis), np.stack([x, -x], axis))
    assert_same(jaxops.split(x, (1, length - 1), axis), np.split(x, [1], axis))
    assert_same(jaxops.expand(x[:, :1], (2, 1, 4, 1)), np.broadcast_to(x[:, :1], (2, len(x), 4, x.shape[2])))
    assert_same(jaxops.take_last(x, 1, axis), x.take([-1], axis))
    assert_same(jaxops.take_last(x, length + 2, axis), np.pad(x, room))
    assert_same(jaxops.pad_like(x, np.pad(x, room), axis), np.pad(x, np.flip(room, 1)))
    assert_same(jaxops.pad_like(np.pad(x, np.flip(room, 1)), x, axis), x)
    assert_same(jaxops.arange_like(x, axis), np.arange(length, dtype=np.int32))
    assert_same([jaxops.triu(x, k), jaxops.tril(x, k)], [np.triu(x, k), np.tril(x, k)])


def test_along_an_axis(case):
    x, axis, rng = case
    indices = rng.integers(0, x.shape[axis], (2, 3))
    assert_same(jaxops.look_up(x, indices, axis=axis), x.take(indices, axis))
    assert np.isnan(jaxops.look_up(x, [-1, x.shape[axis], 2**32], axis=axis)).all()
    assert_same(jaxops.hardmax(x, axis), (x == x.max(axis, keepdims=True)).astype(np.float32))
    assert_same(jaxops.cumlogsumexp(x, axis), np.logaddexp.accumulate(x, axis))
    assert_same(jaxops.euclidean_norm(x, axis), np.linalg.norm(x, axis=axis))


def test_the_two_products_are_attention(rng):
    query, key, value = (rng.standard_normal((2, heads, 5, 4), np.float32) for heads in (4, 2, 2))
    scores = jaxops.attention_scores(query, key)
    assert_same(scores, query @ key.repeat(2, 1).mT / 2)
    assert_same(jaxops.attention_average(jaxops.softmax(scores), value), jaxops.attention(query, key, value))


@pytest.mark.parametrize("options", [{"bits": 3}, {"bits": 4}, {"radix": 3, "group_size": 5}])
def test_codes_come_back_from_their_words(options, rng):
    codes = rng.integers(0, options.get("radix") or 2 ** options["bits"], (11, 2), np.uint8)
    words = jaxops.pack_codes(codes, dtype=np.uint32, axis=0, **options)
    assert_same(jaxops.unpack_codes(words, 11, axis=0, **options), codes)


def test_a_number_hashes_as_its_bytes(rng):
    numbers = rng.integers(0, 2**32, 9, np.uint32)
    assert_same(jaxops.murmur_hash(numbers, 7), jaxops.murmur_hash([each.tobytes() for each in numbers], 7))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: jaxops.split(x, (1, 2)), "do not add up to 2"),
        (lambda x: jaxops.split(x, 0), "must be positive"),
        (lambda x: jaxops.stack([x, x[0]]), "of one shape"),
        (lambda x: jaxops.hardmax(x, (0, 2)), "must be adjacent"),
        (lambda x: jaxops.take_last(x, -1), "cannot be negative"),
        (lambda x: jaxops.center_crop_or_pad(x, (1, 1), axes=[0]), "a size for each"),
        (lambda x: jaxops.rotate_halves(x, x[..., :2], x[..., :2]), "one even size"),
        (lambda x: jaxops.attention_scores(x[None], x[None, ..., :2]), "one size on their last axis"),
        (lambda x: jaxops.categorical(jax.random.key(0), x), r"\[batch, classes\]"),
        (lambda x: jaxops.murmur_hash(np.zeros(2, np.int64)), "jax_enable_x64"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(jnp.ones((2, 3, 4)))
