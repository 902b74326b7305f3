"""Products, attention, Fourier transforms and linear algebra."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core.padded import Tensor
from jaxops._core.padding import fill, is_padded, padded, positions, raw, require_static, valid
from jaxops._core.true_sizes import filled
from jaxops._jit.padding.rules.reductions import zero
from jaxops._jit.padding.site import Rule, Site, are_same, broadcasting, capacity, require
from jaxops._ops.attention import true_sizes

_DECOMPOSITIONS = """cholesky_update eig eigh geqp3 geqrf hessenberg householder_product ormqr qr schur svd
    symmetric_product tridiagonal"""


def _dot(site: Site, *operands: Tensor) -> Array:
    """Both operands need zeros, since zero times garbage may be NaN."""
    each_operand = zip(operands, site.params["dimension_numbers"][0], strict=True)
    return site.bind(*(filled(x, zero(x.dtype), axes) for x, axes in each_operand))


def _ragged_dot(site: Site, a: Tensor, b: Tensor, group_sizes: Tensor) -> Array:
    require_static(group_sizes)
    first, second = site.params["ragged_dot_dimension_numbers"].dot_dimension_numbers[0]
    return site.bind(fill(a, 0, first), fill(b, 0, second), group_sizes)


def _in_batch(site: Site, x: Tensor, data: Array, own: int) -> Array:
    """`data`, which is like `x`, such that all but its `own` last axes broadcast against the result's."""

    return broadcasting(padded(data, x.shape), (*site.shape[:-own], *x.shape[-own:]))


def _product(site: Site, x: Tensor, weights: Tensor, bias: Tensor | None) -> Array:
    rows, matrix = fill(x, 0, [-1]), fill(weights, 0, [site.operation.transposed - 2])
    return site.bind(_in_batch(site, x, rows, 2), _in_batch(site, weights, matrix, 2), bias)


def _product_of_rows(site: Site, x: Tensor, *others: Tensor | None) -> Array:
    require_static(x, [-1])
    for each in others[: 1 if site.primitive.name == "jaxops_integer_product" else None]:
        require_static(each)
    return site.bind(x, *others)


def _attention(site: Site, query: Tensor, key: Tensor, value: Tensor, *others: Any) -> Sequence[Array]:
    (*leading, heads, queries, _), keys = site.shape, key.shape[-2]
    for x in (query, key, value):
        require_static(x, [-3, -1])
    arrays = [_in_batch(site, x, raw(x), 3) for x in (query, key, value)]
    scores = (*leading, heads, queries, keys)
    shapes = (scores, scores, leading, None, leading)  # of the mask, the bias, the offset, the sink and the lengths
    rest = [
        x if x is None or shape is None else broadcasting(x, shape) for x, shape in zip(others, shapes, strict=False)
    ]
    fields = {name: x.shape for name, x in zip(("query", "key", "value"), arrays, strict=True)}
    sizes = true_sizes(leading[0] if leading else 1, queries, keys)
    return site.bind(*arrays, *rest, sizes, leading=tuple(map(capacity, leading)), **fields)


def _fft(site: Site, x: Tensor) -> Array:
    require_static(x, range(-len(site.params["fft_lengths"]), 0))
    return site.bind(x)


def _of_batch(site: Site, *operands: Tensor) -> Sequence[Array]:
    """Only the batch may have padding. An iteration need not converge on garbage."""
    batch = max(x.ndim for x in operands) - 2
    for x in operands:
        require_static(x, range(batch, x.ndim))
    return site.bind(*(fill(x, 0) for x in operands))


def _with_identity(a: Tensor) -> Array:
    """A square matrix as the first block of a larger one, whose other block is the identity."""
    if not is_padded(a, [-2, -1]):
        return fill(a, 0)
    require(are_same(*a.shape[-2:]))
    rows, columns = (positions(raw(a).shape[axis], axis, a.ndim) for axis in (-2, -1))
    return jnp.where(valid(a), raw(a), (rows == columns).astype(a.dtype))


def _tridiagonal_solve(site: Site, lower: Tensor, middle: Tensor, upper: Tensor, b: Tensor) -> Array:
    return site.bind(fill(lower, 0), fill(middle, 1), fill(upper, 0), fill(b, 0))


def _permutation(site: Site, pivots: Tensor) -> Array:
    unmoved = positions(raw(pivots).shape[-1], -1, pivots.ndim).astype(np.int32)
    return site.bind(fill(pivots, unmoved), permutation_size=site.capacities[-1])


RULES: dict[str, Rule] = {
    "dot_general": _dot,
    "ragged_dot_general": _ragged_dot,
    "jaxops_product": _product,
    **dict.fromkeys(("jaxops_block_product", "jaxops_integer_product"), _product_of_rows),
    "jaxops_attention": _attention,
    "fft": _fft,
    **dict.fromkeys(_DECOMPOSITIONS.split(), _of_batch),
    **dict.fromkeys(("cholesky", "lu"), lambda site, a: site.bind(_with_identity(a))),
    "lu_pivots_to_permutation": _permutation,
    "tridiagonal_solve": _tridiagonal_solve,
    "triangular_solve": lambda site, a, b: site.bind(_with_identity(a), fill(b, 0)),
}
