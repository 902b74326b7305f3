import pytest

from jaxops._lower.recognise import products


@pytest.fixture(autouse=True)
def small_products_get_kernels(monkeypatch):
    """So that small, quick programs take the path of large ones."""
    monkeypatch.setattr(products, "SMALLEST_UNPACKED", 0)
