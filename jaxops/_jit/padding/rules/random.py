"""Random numbers. With JAX's default generator, each depends only on its key and on its flat index."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.padded import Tensor
from jaxops._core.padding import fill, on_device, padded, positions, raw
from jaxops._core.reshape import reshape_padded
from jaxops._jit.padding.site import Rule, Site, is_open

DEFAULT_KEY = "key<fry>"


def _require_default(site: Site, keys: Tensor) -> None:
    is_default = str(keys.dtype) == DEFAULT_KEY and site.params.get("order") is None
    if not (is_default and jax.config.jax_threefry_partitionable):  # type: ignore[attr-defined]
        raise NotImplementedError("this generator's numbers depend on how many are drawn")


def _draw(site: Site, keys: Tensor) -> Array | list[Array]:
    _require_default(site, keys)
    shape, capacities = site.shape[keys.ndim :], site.capacities[keys.ndim :]
    last = max((axis for axis, size in enumerate(shape) if is_open(size)), default=0)
    if not last:
        return site.bind(keys, shape=capacities)
    # From the last open axis on, the real numbers of a row follow each other in the flat stream.
    flat, row = site.bind(keys, shape=(math.prod(capacities),)), math.prod(capacities[last:])
    starts = sum(
        positions(capacities[axis], axis, last) * on_device(math.prod(shape[axis + 1 :])) for axis in range(last)
    )
    rows = jax.vmap(lambda x, start: lax.dynamic_slice_in_dim(x, start, row, keys.ndim), (None, 0), keys.ndim)
    return jax.tree.map(lambda x: rows(x, jnp.ravel(starts).astype("I")).reshape(site.capacities), flat)


def _by_rejection(site: Site, keys: Tensor, parameters: Tensor) -> Array:
    """Each element loops until it accepts a draw, which it need never do for garbage."""
    _require_default(site, keys)
    flat = reshape_padded(parameters, (*site.shape[: keys.ndim], math.prod(site.shape[keys.ndim :])))
    return raw(reshape_padded(padded(site.bind(keys, fill(flat, 1)), flat.shape), site.shape))


RULES: dict[str, Rule] = {"random_bits": _draw, "random_gamma": _by_rejection, "random_split": _draw}
if jax.__version_info__ >= (0, 12):  # before, an element could draw again for as long as any other did
    RULES["random_poisson"] = _by_rejection
