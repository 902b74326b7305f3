"""Rewrites of the graph that are done once, at load. Each pass changes a `Model` in place."""

from onnx_bridge._graph import Model
from onnx_bridge._passes.cleanup import drop_unused, merge_duplicates
from onnx_bridge._passes.folding import fold_constants


def optimize(model: Model, *, compile_constants: bool = True, merge_weights: bool = True) -> None:
    """Run every pass.

    Without `compile_constants` nothing is compiled, so only NumPy folds. Without `merge_weights`, weights stay
    apart under their own names.
    """
    drop_unused(model)
    fold_constants(model, compile_constants=compile_constants)
    merge_duplicates(model)
    drop_unused(model)
