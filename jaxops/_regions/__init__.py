"""Pooling boxes of a feature map."""

from jaxops._regions.sampling import roi_align

__all__ = ["roi_align"]
