"""Support vector machines, as libsvm defines them."""

import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxops._core import control
from jaxops._core.choices import check_choice
from jaxops._core.jit import operator
from jaxops._core.padding import raw
from jaxops._core.rules import batched
from jaxops._core.settings import current_platform
from jaxops._ops.contraction import matmul
from jaxops._ops.row_blocks import in_blocks

# libsvm's settings for pairwise coupling. It stops well short of convergence, so they shape the answer.
_COUPLING_SWEEPS, _COUPLING_TOLERANCE, _LEAST_PROBABILITY = 100, 0.005, 1e-7
_SWEEPS_A_TURN = 10  # on an accelerator, where each test of whether to go on waits for the host


@operator("kernel", "gamma", "coef0", "degree", padding=batched())
def svm_kernel(
    x: ArrayLike, vectors: ArrayLike, *, kernel: str = "rbf", gamma: float = 1.0, coef0: float = 0.0, degree: float = 3
) -> Array:
    """How alike each row of `x`, [rows, features], is to each support vector, as float32 of [rows, vectors].

    `vectors` is [vectors, features]. `kernel` is "linear", "poly", "rbf" or "sigmoid". It and the other options mean
    what they do in scikit-learn. A regression is this result times the dual coefficients, plus the intercept.

    >>> jaxops.svm_kernel(jnp.array([[1.0, 2.0]]), jnp.array([[1.0, 0.0], [0.0, 1.0]]), kernel="poly", degree=2)
    Array([[1., 4.]], dtype=float32)
    """
    check_choice("kernel", kernel, ("linear", "poly", "rbf", "sigmoid"))
    x, columns = jnp.asarray(x, np.float32), jnp.asarray(vectors, np.float32).T
    if (x.ndim, columns.ndim) != (2, 2) or x.shape[1] != len(columns):
        raise ValueError(
            f"x and vectors must be matrices with equally many columns, got {x.shape} and {columns.T.shape}"
        )
    if kernel == "rbf":
        # As a matrix product, the distance would cancel to noise on features that are not scaled.
        distances = in_blocks(lambda rows: jnp.square(rows[:, :, None] - columns[None]).sum(1), x, columns.size)
        return jnp.exp(-gamma * distances)
    products = raw(matmul(x, columns))
    if kernel == "poly":
        return (gamma * products + coef0) ** (int(degree) if float(degree).is_integer() else degree)
    return jnp.tanh(gamma * products + coef0) if kernel == "sigmoid" else products


@operator("counts", padding=batched())
def svm_decisions(
    similarities: ArrayLike, coefficients: ArrayLike, intercepts: ArrayLike, counts: Sequence[int]
) -> tuple[Array, Array]:
    """A classifier's decision between each pair of classes, [rows, pairs], and the votes for each, [rows, classes].

    The pairs are (0, 1), (0, 2) and so on, and a positive decision is a vote for the first of the two.

    Args:
        similarities: the result of `svm_kernel`, whose vectors are ordered by class.
        coefficients: libsvm's dual coefficients, [classes - 1, vectors].
        intercepts: one for each pair.
        counts: how many support vectors each class has.

    >>> jaxops.svm_decisions(jnp.array([[3.0, 1.0]]), jnp.array([[1.0, -1.0]]), jnp.array([0.5]), [1, 1])
    (Array([[2.5]], dtype=float32), Array([[1, 0]], dtype=int32))
    """
    similar, columns, classes = jnp.asarray(similarities), jnp.asarray(coefficients).T, len(counts)
    first, second = (each.astype(np.int32) for each in np.triu_indices(classes, 1))
    expected = (sum(counts),), (classes - 1, sum(counts)), first.shape
    if (got := (similar.shape[1:], columns.T.shape, jnp.shape(intercepts))) != expected:
        raise ValueError(
            f"for the counts {list(counts)}, a row of similarities, the coefficients and the intercepts must have "
            f"the shapes {expected}, got {got}"
        )
    bounds = itertools.pairwise(itertools.accumulate(counts, initial=0))
    # against[row, i, k] is what the vectors of class i add to its contest with the k-th of the other classes.
    against = jnp.stack([raw(matmul(similar[:, a:z], columns[a:z])) for a, z in bounds], 1)
    decisions = against[:, first, second - 1] + against[:, second, first] + jnp.asarray(intercepts)[None]
    return decisions, _pair_matrix((decisions > 0).astype(np.int32), classes).sum(2, dtype=np.int32)


@operator(padding=batched())
def svm_probabilities(decisions: ArrayLike, slopes: ArrayLike, offsets: ArrayLike) -> Array:
    """The probability of each class, [rows, classes], from the decisions of `svm_decisions`, as libsvm finds them.

    `slopes` and `offsets` are Platt's A and B, one of each for each pair of classes.

    >>> jaxops.svm_probabilities(jnp.zeros((1, 3)), -jnp.ones(3), jnp.zeros(3))
    Array([[0.333..., 0.333..., 0.333...]], dtype=float32)
    """
    decisions, slopes, offsets = map(jnp.asarray, (decisions, slopes, offsets))
    classes = math.isqrt(2 * slopes.size) + 1
    if not decisions.shape[1:] == slopes.shape == offsets.shape == (math.comb(classes, 2),):
        raise ValueError(
            "a row of decisions, the slopes and the offsets must each have a number for every pair of classes, "
            f"got the shapes {decisions.shape}, {slopes.shape} and {offsets.shape}"
        )
    pairwise = jax.nn.sigmoid(-(decisions * slopes[None] + offsets[None]))
    return _couple(_pair_matrix(jnp.clip(pairwise, _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY), classes))


def _pair_matrix(shares: Array, classes: int) -> Array:
    """[row, i, j]: the share of class i in its contest with j, from that of the first class in each pair."""
    first, second = np.triu_indices(classes, 1)
    source = np.full((classes, classes), 2 * len(first), np.int32)
    source[first, second], source[second, first] = np.arange(2 * len(first)).reshape(2, -1)
    return jnp.concatenate([shares, 1 - shares, jnp.zeros_like(shares[:, :1])], 1)[:, source]


def _couple(pairwise: Array) -> Array:
    """Class probabilities from pairwise ones, by the second method of Wu, Lin and Weng (2004)."""
    rows, classes, _ = pairwise.shape
    diagonal = jnp.square(pairwise).sum(1)
    form = jnp.where(jnp.eye(classes, dtype=bool)[None], diagonal[:, None], -pairwise * pairwise.mT)

    def residuals(p: Array) -> Array:
        pulled = (form * p[:, None]).sum(2)
        return pulled - (p * pulled).sum(1, keepdims=True)

    def unsettled(p: Array) -> Array:
        return abs(residuals(p)).max(1, keepdims=True) >= _COUPLING_TOLERANCE / classes

    def adjust(at: Array, p: Array) -> Array:
        p = p.at[:, at].add(-residuals(p)[:, at] / diagonal[:, at])
        return p / p.sum(1, keepdims=True)

    def sweep(p: Array, active: Array) -> tuple[Array, Array]:
        p = jnp.where(active, control.fori_loop(0, classes, adjust, p), p)
        return p, active & unsettled(p)

    at_once = 1 if current_platform() == "cpu" else _SWEEPS_A_TURN

    def sweeps(p: Array, active: Array) -> tuple[Array, Array]:
        if at_once == 1:
            return sweep(p, active)
        return control.fori_loop(0, at_once, lambda _, state: sweep(*state), (p, active))

    def step(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        return control.cond(state[1].any(), sweeps, lambda *settled: settled, *state)

    start = jnp.full((rows, classes), 1 / classes, pairwise.dtype)
    # A counted loop, because reverse mode cannot pass through a while loop.
    p, _ = control.fori_loop(0, _COUPLING_SWEEPS // at_once, step, (start, unsettled(start)))
    return jnp.where(jnp.isnan(diagonal).any(1, keepdims=True), np.nan, p)
