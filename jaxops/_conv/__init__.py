"""Convolution and its transpose.

Each lowering of `conv` has `fits(problem)`; `prepare(weights, groups)`, which takes NumPy and JAX arrays alike so
that it can run once ahead of time; and `apply(x, prepared, problem)`, whose input and result are channels-last.
"""

from jaxops._conv.forward import conv
from jaxops._conv.transpose import conv_transpose

__all__ = ["conv", "conv_transpose"]
