"""`jaxops.jit`."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, overload

from jaxops._jit.in_axes import InAxes
from jaxops._jit.jitted import Jitted
from jaxops._jit.varying import VaryingJitted

P = ParamSpec("P")
R = TypeVar("R")


@overload
def jit(function: Callable[P, R], /, **options: Any) -> Jitted[P, R]: ...
@overload
def jit(**options: Any) -> Callable[[Callable[P, R]], Jitted[P, R]]: ...
def jit(
    function: Callable[P, R] | None = None,
    /,
    *,
    in_axes: InAxes = None,
    symbolic: bool = False,
    padded: bool = False,
    **options: Any,
) -> Any:
    """`jax.jit`, for sizes that vary, and with our kernels on a CPU. It takes the options of `jax.jit` too.

    The function is ordinary JAX. It sees the true sizes and gives the answers of `jax.jit`, but a few compilations
    serve all sizes. Where padding cannot give that answer, the call is compiled exactly.

    On a CPU it finds the products, convolutions, pools, normalisations, activations and attention in the function, and
    in its gradients. A weight that is a JAX array is packed once, and that copy is kept for as long as the array lives.
    Weights that are donated, trained or often replaced are not packed, nor are any under another transformation.
    The result has a method `explain()`, which lists the buckets and the kernels.

    Args:
        in_axes: the axes of the positional arguments that may vary, as for `bucketed`. By default none does.
        symbolic: trace once with symbolic sizes, and not once for each size. JAX takes a symbolic size to be unequal
            to every number.
        padded: give each result whose shape varies as a `Padded`, which stays on its device.

    >>> centred = jaxops.jit(lambda x: x - x.mean(), in_axes=0)
    >>> centred(jnp.array([1.0, 3.0])), centred(jnp.array([1.0, 2.0, 6.0]))  # one compilation serves both
    (Array([-1.,  1.], dtype=float32), Array([-2., -1.,  3.], dtype=float32))
    """
    if in_axes is None and not (symbolic or padded):
        make: Callable[..., Any] = functools.partial(Jitted, **options)
    else:
        make = functools.partial(VaryingJitted, in_axes=in_axes, symbolic=symbolic, padded=padded, **options)
    return make if function is None else make(function)
