"""Primitives that mix no elements, so that the padding may hold anything."""

from jax import Array

from jaxops._core.padded import Tensor
from jaxops._core.padding import fill, on_device, padded
from jaxops._jit.padding.site import Rule, Site, broadcasting
from jaxops._lower.graph import ELEMENTWISE

_AS_IT_IS: Rule = Site.bind
_BROADCASTING = """acospi add_any asinpi atan2pi atanpi bessel_i0e bessel_i1e clz complex conj cospi digamma eq_to
    exp2m1 fma fmuladd imag jaxops_divide le_to lgamma log2 log2p1 lt_to mulhi one_minus_square polygamma polynomial
    population_count random_fold_in real sinpi tanpi threefry2x32 zeta"""
_ITERATIVE = "igamma igamma_grad_a igammac random_gamma_grad regularized_incomplete_beta"
_AS_THEY_ARE = """bitcast_convert_type copy device_put jaxops_look_up jaxops_rounded layout_constraint name
    optimization_barrier pvary random_clone random_seed random_unwrap random_wrap reshard sharding_constraint squeeze
    stack stage stop_gradient transpose unstack"""


def _broadcasting(site: Site, *operands: Tensor | None) -> Array:
    return site.bind(*(None if x is None else broadcasting(x, site.shape) for x in operands))


def _iterative(site: Site, *operands: Tensor) -> Array:
    """These loop until all elements have converged, which garbage need not."""
    return _broadcasting(site, *(padded(fill(x, 1), x.shape) for x in operands))


def _of_no_operands(site: Site) -> Array:
    return site.bind(shape=site.capacities)


def _size_as_value(site: Site) -> Array:
    return on_device(site.numbers[0], int)


RULES: dict[str, Rule] = {
    "empty": _of_no_operands,
    "iota": _of_no_operands,
    **dict.fromkeys((*ELEMENTWISE, *_BROADCASTING.split()), _broadcasting),
    **dict.fromkeys(_ITERATIVE.split(), _iterative),
    **dict.fromkeys(_AS_THEY_ARE.split(), _AS_IT_IS),
    "dim_as_value": _size_as_value,
}
