import numpy as np
import pytest

from jaxops._core import host
from jaxops._lower.recognise import products
from tests.harness import garbage


@pytest.fixture(autouse=True)
def small_products_get_kernels(monkeypatch):
    """So that small, quick programs take the path of large ones."""
    monkeypatch.setattr(products, "SMALLEST_UNPACKED", 0)


@pytest.fixture(autouse=True)
def hostile_padding(monkeypatch):
    """Padding holds NaN, and integers at both of their extremes."""

    def blank(shape, dtype, _):
        array = garbage(shape, dtype)
        if dtype.kind == "i":
            array.reshape(-1)[::2] = np.iinfo(dtype).min
        return array

    monkeypatch.setattr(host, "blank", blank)
