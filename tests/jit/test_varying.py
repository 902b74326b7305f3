"""`jaxops.jit` with `in_axes`: its buckets, what it compiles exactly, and how it fits in with the rest of JAX."""

import concurrent.futures
import gc
import pickle
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxops
from jaxops._jit import streams
from tests.jit.checks import assert_alike, check_sizes, floats, programs, trimmed, with_garbage
from tests.kernels.cases import needs_kernels

pytestmark = pytest.mark.unoptimised


def rows(n):
    return (np.random.default_rng(n).standard_normal((n, 3), np.float32),)


def centred(x):
    return x - x.mean(0)


def test_a_call_that_outgrows_its_bucket_gets_a_wide_one():
    ours = check_sizes(centred, rows, (20, 24, 3, 25, 64, 40), most=2, edges=(0, 1))
    assert programs(ours)[:2] == ["padded to [24, 3], 5 calls", "padded to [64, 3], 3 calls"]


def test_a_size_is_traced_once_and_python_sees_it():
    seen = []
    ours = jaxops.jit(lambda x: (seen.append(len(x)), x * len(x))[1], in_axes=0)
    for n in (20, 17, 20, 17):
        assert_alike(ours(*rows(n)), rows(n)[0] * n)
    assert seen.count(20) == seen.count(17) == 1


def test_symbolic_sizes_are_traced_once_for_all():
    seen = []

    def outer(x, y):
        seen.append(x.shape[0])
        return (x @ y.T).mean(0) + y[::2].sum()

    ours = jaxops.jit(outer, in_axes=0, symbolic=True)
    for n, m in ((9, 12), (15, 16), (3, 2), (40, 11)):
        assert_alike(ours(*rows(n), *rows(m)), (rows(n)[0] @ rows(m)[0].T).mean(0) + rows(m)[0][::2].sum())
    assert len(seen) == 1 and len(programs(ours)) == 2


def test_symbols_are_equal_just_where_the_sizes_are():
    ours = jaxops.jit(lambda x, y: x.sum() * (1 if x.shape == y.shape else -1), in_axes=0, symbolic=True)
    assert [ours(np.ones(n), np.ones(m)) for n, m in ((5, 5), (5, 6), (6, 6))] == [5, -5, 6]


def test_a_symbolic_size_does_not_wrap():
    with jax.enable_x64(True):
        check_sizes(lambda x: x / x.shape[0] ** 3 * 1e9, rows, (1000,), symbolic=True, edges=(2000,))


def test_padding_does_not_trip_the_search_for_nan():
    with jax.debug_nans():
        assert_alike(jaxops.jit(lambda x: x / x, in_axes=0)(*rows(5)), np.ones((5, 3), "f"))


def test_an_array_that_it_closed_over_may_be_donated_and_replaced():
    held = [jnp.ones(40)]
    ours = jaxops.jit(lambda x: x.sum() * held[0], in_axes=0)
    ours(*rows(20))
    held[0] = jax.jit(lambda x: x * 2, donate_argnums=0)(held[0])
    assert_alike(ours(*rows(19)), rows(19)[0].sum() * held[0])


def test_a_padded_result_of_the_function_itself_is_not_padded_again():
    ours = jaxops.jit(lambda x: (jaxops.compress(x, x[:, 0] > 0, axis=0), -x), in_axes=0, padded=True)
    for (x,) in map(rows, (1, 20)):
        assert_alike(trimmed(ours(x)), (x[x[:, 0] > 0], -x))


@needs_kernels
def test_statistics_of_a_prefix_serve_the_whole_array(rng):
    z, w = floats(rng, 8, 16), floats(rng, 16, 24)

    def function(x):
        scores = z @ w
        weights = jnp.exp(scores - lax.slice_in_dim(scores, 0, len(x), axis=1).max(1, keepdims=True))
        return weights / lax.slice_in_dim(weights, 0, len(x), axis=1).sum(1, keepdims=True)

    check_sizes(function, rows, (20, 17))


def test_a_function_that_refuses_symbols_is_traced_for_each_size():
    ours = check_sizes(lambda x: x / len(x), rows, (20, 17), symbolic=True, edges=(1, 0))
    assert "each size is traced" in ours.explain()


def test_without_a_rule_it_is_exact_and_says_where():
    ours = jaxops.jit(lambda x: jnp.linalg.svd(x, compute_uv=False), in_axes=0)
    assert_alike(ours(*rows(20)), np.linalg.svd(*rows(20), compute_uv=False))
    assert programs(ours)[0].startswith(f"exact for 20, 1 call: svd at {__file__}:")


def test_a_program_that_changes_with_the_size_is_exact_only_there():
    def function(x):
        return jnp.sin(x) if len(x) in (13, 24) else jnp.cos(x)

    ours = check_sizes(function, rows, (20, 18), edges=(24, 13, 12))
    assert f"it differs first in sin at {__file__}:" in ours.explain()


@pytest.mark.parametrize(
    ("function", "arguments", "sizes", "most"),
    [
        (
            lambda x: x + jnp.arange(101.0)[: len(x), None],
            rows,
            (98, 50, 100, 77),
            2,
        ),  # the table ends before the bucket
        (lambda x: x[::2].mean(0) / (len(x) // 2), rows, (63, 50, 64, 55), 1),  # the half equals its twin's by chance
        (lambda x: jnp.concatenate([x, jnp.zeros((-len(x) % 16, 3))]).reshape(-1, 16, 3), rows, (61, 50, 55, 49), 2),
        (lambda x: jnp.concatenate([x, jnp.ones((64 - len(x), 3))]), rows, (50, 20, 9, 33), 2),
        (lambda x: x.reshape(-1, 7, 3).sum(0), rows, (70, 49, 63, 35), 1),
        (lambda x, ends: x[:, 0] * jnp.diff(ends), lambda n: (*rows(n), np.arange(n + 1.0, dtype="f")), (24, 20, 9), 1),
        (lambda x, y: x @ y.T, lambda n: (*rows(n), *rows(20)), (20, 17, 11, 22), 2),  # equal by chance at first
    ],
)
def test_sizes_that_depend_on_each_other(function, arguments, sizes, most):
    check_sizes(function, arguments, sizes, most=most)


def test_an_axis_that_is_declared_may_turn_out_to_be_fixed():
    ours = jaxops.jit(jnp.dot, in_axes=0)
    for n in (20, 17, 23, 9):
        assert_alike(ours(*rows(n), *rows(3)), rows(n)[0] @ rows(3)[0])
    assert len(programs(ours)) <= 2


def test_it_raises_what_the_true_sizes_do():
    ours = check_sizes(lambda x: lax.top_k(x.T, 4), rows, (20, 4))
    with pytest.raises(ValueError, match="k argument"):
        ours(*rows(3))


def test_a_numpy_array_that_changes_between_traces_is_read_as_jax_would():
    table = np.ones(40, np.float32)

    def function(x):
        return x.sum() * table

    ours = jaxops.jit(function, in_axes=0)
    ours(*rows(20))
    table *= 2
    assert_alike(ours(*rows(19)), jax.jit(function)(*rows(19)))


def test_static_donated_and_keyword_arguments():
    def step(state, mode, batch, *, scale, flip):
        return state + getattr(batch["x"], mode)(0) * scale, batch["x"][:: -1 if flip else 1], 1

    ours = jaxops.jit(step, in_axes=(None, 0, {"x": -2}), static_argnames=("mode", "flip"), donate_argnums=0)
    for n, mode in ((20, "sum"), (17, "sum"), (17, "max")):
        state, batch = jnp.ones(3), {"x": jnp.asarray(*rows(n))}
        got = ours(state, mode, batch, scale=2, flip=True)
        assert state.is_deleted() and got[2].weak_type
        assert_alike(got, jax.tree.map(jnp.asarray, step(jnp.ones(3), mode, batch, scale=2, flip=True)))
    assert len(programs(ours)) == 2


def test_keys_effects_and_gradients_of_integers(capsys):
    def function(keys, x, at):
        jax.debug.print("sum {}", at.sum())
        slopes = jax.grad(lambda a, b: a[b].sum(), (0, 1), allow_int=True)(x, at)
        return jax.vmap(jax.random.split)(keys)[::-1], slopes

    check_sizes(function, lambda n: (jax.random.split(jax.random.key(n), n), *rows(n), np.arange(n)), (13, 10))
    jax.effects_barrier()
    assert capsys.readouterr().out.split("\n") == ["sum 78"] * 2 + ["sum 45"] * 2 + [""]


def test_padded_results_stay_padded_and_can_be_passed_on():
    first = jaxops.jit(lambda x: (centred(x), x.sum(0)), in_axes=0, padded=True)
    second = jaxops.jit(jnp.sort, in_axes=0, padded=True)
    for n in (1, 20, 17, 24):
        y, total = first(*rows(n))
        assert isinstance(y, jaxops.Padded) and isinstance(total, jax.Array)
        assert_alike(second(y).trim(), np.sort(centred(*rows(n))))
    assert_alike(jaxops.jit(centred, in_axes=0)(with_garbage(*rows(5), 32)), centred(*rows(5)))
    with pytest.raises(OverflowError):
        second(jaxops.Padded(y.data, y.sizes, True))


def test_under_other_transformations():
    ours, (x,) = jaxops.jit(centred, in_axes=0), rows(6)
    for transform in (jax.jit, jax.jacrev, jax.vmap):
        assert_alike(transform(ours)(x), transform(centred)(x))
    assert_alike(trimmed(jax.jit(ours)(with_garbage(x, 8))), centred(x))
    assert_alike(jax.jit(jaxops.jit(centred, in_axes=0, padded=True))(x).trim(), centred(x))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_batch_may_be_split_over_devices(kind):
    mesh = jax.make_mesh((4,), ("data",), (kind,))

    def arguments(n):
        return (jax.device_put(np.float32(np.arange(8 * n).reshape(8, n)), NamedSharding(mesh, PartitionSpec("data"))),)

    with jax.set_mesh(mesh):
        check_sizes(lambda x: (x.mean(), jax.nn.softmax(x / 99)), arguments, (20, 17), 1)
        assert_alike(jaxops.jit(centred, in_axes=0)(*arguments(5)), centred(*arguments(5)))


def test_calls_that_waste_time_earn_better_programs(monkeypatch):
    monkeypatch.setattr("jaxops._core.regret._PRICE_OF_A_NODE", 100)
    ours = jaxops.jit(centred, in_axes=0)
    for n in (2000, *[100, 101, 102, 103, 104] * 6, *[77] * 40):
        assert_alike(ours(*rows(n)), centred(*rows(n)))
    found = [each.split(",")[0] for each in programs(ours)]
    assert found[:2] == ["padded to [2048", "padded to [128"] and found[-1] == "exact for 77"
    for n in [*range(1026, 1060)] * 3:
        ours(*rows(n))
    assert programs(ours)[-1].startswith("padded to [1152")


def test_programs_are_bounded_in_number_and_then_freed(monkeypatch):
    monkeypatch.setattr(streams, "MOST_PROGRAMS", 3)
    made = []
    ours = jaxops.jit(lambda x: sum(x), in_axes=0)
    for n in (2, 3, 4, 5, 6, 2):
        assert_alike(ours(*rows(n)), rows(n)[0].sum(0))
        made += [weakref.ref(each) for each in ours._streams._last[2]._programs]
    gc.collect()
    assert len(programs(ours)) == len({each() for each in made} - {None}) == 3


def test_threads_may_call_at_once():
    ours, sizes = jaxops.jit(lambda x: centred(x) @ x.T, in_axes=0), [*range(2, 40)] * 3
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        for n, got in zip(sizes, pool.map(lambda n: ours(*rows(n)), sizes), strict=True):
            assert_alike(got, centred(*rows(n)) @ rows(n)[0].T)
    assert len(programs(ours)) <= 5


def test_it_can_be_pickled_and_cleared():
    ours = pickle.loads(pickle.dumps(jaxops.jit(centred, in_axes=0, padded=True)))
    assert_alike(ours(*rows(5)).trim(), centred(*rows(5)))
    ours.clear_cache()
    assert not programs(ours)


def test_bad_in_axes_are_named():
    with pytest.raises(ValueError, match="in_axes has 2 entries, but the call has 3"):
        jaxops.jit(jnp.where, in_axes=(0, 0))(*rows(3) * 3)
    with pytest.raises(ValueError, match="axis 2 is outside"):
        jaxops.jit(centred, in_axes=2)(*rows(3))


@needs_kernels
def test_the_padding_of_a_slice_is_real_to_the_array_that_it_came_from():
    def function(x):
        wide = jnp.sin(x @ np.ones((3, 64), "f"))
        return wide[:-1].T @ wide[:-1], wide.T @ wide, wide * 2

    check_sizes(function, rows, (131, 100))


@needs_kernels
@pytest.mark.parametrize(("spatial", "groups"), [(1, 1), (2, 1), (2, 32)])
def test_the_kernels_take_pads_that_change_with_the_size(rng, spatial, groups):
    first, second = floats(rng, *[5] * spatial, 32 // groups, 32), floats(rng, *[1] * spatial, 32, 16)
    numbers = ("NHWC", "HWIO", "NHWC") if spatial == 2 else ("NWC", "WIO", "NWC")

    def function(x):
        x = lax.conv_general_dilated(x, first, [3, 2][:spatial], "SAME", None, None, numbers, groups)
        return lax.conv_general_dilated(x, second, [1] * spatial, "SAME", None, None, numbers)

    axes = tuple(range(1, 1 + spatial))
    ours = check_sizes(
        function, lambda n: (floats(rng, 1, *[n, n + 9][:spatial], 32),), (170, 101, 42, 7), (axes,), most=2
    )
    assert "delayed" not in ours.explain()


@needs_kernels
def test_padding_keeps_no_kernel_from_its_work(rng):
    w, kernel = floats(rng, 32, 32) / 6, floats(rng, 3, 3, 16, 16) / 12

    def block(x):
        heads = jax.nn.gelu(jax.nn.standardize(x) @ w).reshape(2, -1, 2, 16)
        y = jax.nn.dot_product_attention(heads, heads, heads, is_causal=True)
        for strides in ((2, 1), (1, 1), (1, 1)):
            y = jax.nn.relu(
                lax.conv_general_dilated(y, kernel, strides, "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
            )
        return y, jax.nn.softmax(x.mT)

    def kernels(function):
        lines = (line.strip().split("  [")[0] for line in function.explain().splitlines())
        return [line for line in lines if "(native" in line or "(winograd" in line]

    ours = check_sizes(block, lambda n: (floats(rng, 2, n, 32),), (131, 90, 77), 1, tolerance=1e-4)
    (exact := jaxops.jit(block))(floats(rng, 2, 136, 32))
    assert kernels(ours) == kernels(exact) and "attention (native)" in kernels(ours)


@needs_kernels
@pytest.mark.parametrize("symbolic", [False, True])
def test_a_normalisation_over_a_padded_axis_is_one_kernel(rng, symbolic):
    w = floats(rng, 32, 32)

    def function(x):
        groups = (x @ w).reshape(*x.shape[:2], 4, 8)
        return jax.nn.standardize(groups, (1, 3)).reshape(x.shape)

    ours = check_sizes(function, lambda n: (floats(rng, 2, n, 32) + 1,), (90, 41, 2), 1, symbolic=symbolic)
    assert "normalize_groups (native)" in ours.explain()


@needs_kernels
def test_a_divisor_that_is_the_count_only_for_some_sizes(rng):
    w = floats(rng, 32, 32)

    def function(x):
        x = x @ w
        mean, square = (each.sum(1, keepdims=True) / max(x.shape[1], 50) for each in (x, x * x))
        return (x - mean) * lax.rsqrt(square - mean**2 + 0.1)

    check_sizes(function, lambda n: (floats(rng, 2, n, 32) + 1,), (90, 60, 20), 1, most=2)
