"""Operators whose result's shape depends on data: a shape pass on the host, then padded compute."""

from jaxops._dynamic.padded import Padded

__all__ = ["Padded"]
