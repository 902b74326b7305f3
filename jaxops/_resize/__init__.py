"""Resizing, one axis at a time."""

from jaxops._resize.resample import resize

__all__ = ["resize"]
