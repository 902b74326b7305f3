from tests.kernels.conftest import _on_the_cpu  # noqa: F401
