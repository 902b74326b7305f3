"""Settings for the tests and the doctests."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
import onnx_bridge
from tests.harness import unoptimised


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", choices=["cpu", "gpu", "tpu"], help="the device to test on")


def pytest_configure(config):
    jax.config.update("jax_num_cpu_devices", 4)
    if config.getoption("--device") == "cpu":
        jax.config.update("jax_platforms", "cpu")
    elif jax.default_backend() != config.getoption("--device"):
        raise pytest.UsageError(f"JAX sees no {config.getoption('--device')}")


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, np=np, jaxops=jaxops, onnx_bridge=onnx_bridge)


@pytest.fixture(autouse=True)
def _optimisation(request):
    with unoptimised() if request.node.get_closest_marker("unoptimised") else contextlib.nullcontext():
        yield


def pytest_collection_modifyitems(items):
    for item in items:
        if isinstance(item, pytest.DoctestItem):
            item.add_marker("unoptimised")


@pytest.fixture(autouse=True, scope="module")
def _free_executables():
    """Each executable holds memory mappings, of which a process may have only so many."""
    yield
    jax.clear_caches()


@pytest.fixture
def rng():
    return np.random.default_rng(0)
