"""Support vector machines, in libsvm's layout."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxops
from jaxops.extend import check_choice
from onnx_bridge._graph.nodes import Builder
from onnx_bridge._graph.registry import op, rewrite
from onnx_bridge._ops.ml.lookup import take
from onnx_bridge._ops.ml.rows import as_rows, row_by_row
from onnx_bridge._ops.ml.scores import TRANSFORMS, both_classes, class_labels, top_class, transformed

Floats = tuple[float, ...]


class _Kernel(NamedTuple):
    kernel: str
    gamma: float
    coef0: float
    degree: float


def _kernel(kind: str, parameters: Floats) -> _Kernel:
    check_choice("kernel_type", kind, ("LINEAR", "POLY", "RBF", "SIGMOID"))
    if len(parameters) not in (0, 3):
        raise ValueError(f"kernel_params must hold gamma, coef0 and the degree, got {parameters}")
    return _Kernel(kind.lower(), *parameters or (0.0, 0.0, 0.0))


def _columns(b: Builder, name: str, values: Floats, count: int, length: int | None = None) -> str:
    """A constant with `count` columns, from an attribute that lists one after another. Products are fastest so."""
    if count < 1 or not values or len(values) != count * (length or len(values) // count):
        raise ValueError(f"{name} has {len(values)} elements, but needs {count} times {length or 'the features'}")
    return b.constant(np.array(values, np.float32).reshape(count, -1).T.copy())


def _similarities(x: Array, vectors: Array, kernel: _Kernel) -> Array:
    return jaxops.svm_kernel(as_rows(x, vectors.shape[0]), vectors.T, **kernel._asdict())


@rewrite("ai.onnx.ml::SVMRegressor")
def svm_regressor(
    b: Builder,
    x: str,
    *,
    coefficients: Floats,
    rho: Floats,
    support_vectors: Floats = (),
    n_supports: int = 0,
    one_class: int = 0,
    kernel_type: str = "LINEAR",
    kernel_params: Floats = (),
    post_transform: str = "NONE",
) -> str:
    check_choice("post_transform", post_transform, TRANSFORMS)
    kernel = _kernel(kernel_type, kernel_params)
    if not n_supports:  # the coefficients are then the one vector
        support_vectors, coefficients, n_supports, kernel = coefficients, (1.0,), 1, _kernel("LINEAR", ())
    tables = [
        _columns(b, "support_vectors", support_vectors, n_supports),
        _columns(b, "coefficients", coefficients, 1, n_supports),
        _columns(b, "rho", rho[:1], 1, 1),
    ]
    return b.add("jaxops::SVMRegress", x, *tables, kernel=kernel, sign=bool(one_class), transform=post_transform)


@op("jaxops::SVMRegress", padding=row_by_row, heavy=True)
def svm_regress(
    x: Array, vectors: Array, coefficients: Array, rho: Array, *, kernel: _Kernel, sign: bool, transform: str
) -> Array:
    scores = jaxops.matmul(_similarities(x, vectors, kernel), coefficients) + rho
    return jnp.where(scores > 0, 1, -1).astype(np.float32) if sign else transformed(scores, transform)


@rewrite("ai.onnx.ml::SVMClassifier")
def svm_classifier(
    b: Builder,
    x: str,
    *,
    coefficients: Floats,
    rho: Floats,
    support_vectors: Floats = (),
    vectors_per_class: tuple[int, ...] = (),
    prob_a: Floats = (),
    prob_b: Floats = (),
    classlabels_ints: tuple[int, ...] = (),
    classlabels_strings: tuple[str, ...] = (),
    kernel_type: str = "LINEAR",
    kernel_params: Floats = (),
    post_transform: str = "NONE",
) -> tuple[str, str]:
    check_choice("post_transform", post_transform, TRANSFORMS)
    labels, kernel = class_labels(classlabels_ints, classlabels_strings), _kernel(kernel_type, kernel_params)
    classes, pairs = len(labels), len(labels) * (len(labels) - 1) // 2
    if not any(vectors_per_class):
        inputs = [x, _columns(b, "coefficients", coefficients, classes), _columns(b, "rho", rho[:1], 1, 1)]
        threshold = 0.5 if min(coefficients) >= 0 else 0.0
        chosen, scores = b.add_many(
            "jaxops::LinearSVMClassify", inputs, 2, threshold=threshold, transform=post_transform
        )
        return take(b, chosen, labels), scores
    if len(vectors_per_class) != classes or min(vectors_per_class) < 0:
        raise ValueError(f"vectors_per_class must hold a count for each of {classes} classes, got {vectors_per_class}")
    inputs = [
        x,
        _columns(b, "support_vectors", support_vectors, sum(vectors_per_class)),
        _columns(b, "coefficients", coefficients, classes - 1, sum(vectors_per_class)),
        _columns(b, "rho", rho, pairs, 1),
    ]
    if prob_a or prob_b:
        inputs += [_columns(b, "prob_a", prob_a, pairs, 1), _columns(b, "prob_b", prob_b, pairs, 1)]
    attributes = {"counts": vectors_per_class, "kernel": kernel, "transform": post_transform}
    chosen, scores = b.add_many("jaxops::SVMClassify", inputs, 2, **attributes)
    return take(b, chosen, labels), scores


@op("jaxops::LinearSVMClassify", padding=row_by_row)
def linear_svm_classify(
    x: Array, weights: Array, rho: Array, *, threshold: float, transform: str
) -> tuple[Array, Array]:
    scores = _similarities(x, weights, _kernel("LINEAR", ())) + rho
    chosen = top_class(scores)
    if scores.shape[1] == 2:  # in ONNX Runtime, either score can vote for the second class
        best = scores.max(1)
        chosen = jnp.where(best >= threshold if threshold else best > 0, 1, chosen)
    return chosen, transformed(scores, transform)


@op("jaxops::SVMClassify", padding=row_by_row, heavy=True)
def svm_classify(
    x: Array,
    vectors: Array,
    coefficients: Array,
    rho: Array,
    slopes: Array | None = None,
    offsets: Array | None = None,
    *,
    counts: tuple[int, ...],
    kernel: _Kernel,
    transform: str,
) -> tuple[Array, Array]:
    """One classifier for each pair of classes, and a vote among them."""
    decisions, votes = jaxops.svm_decisions(_similarities(x, vectors, kernel), coefficients.T, rho.ravel(), counts)
    chosen = top_class(votes)
    if slopes is not None and offsets is not None:
        return chosen, transformed(jaxops.svm_probabilities(decisions, slopes.ravel(), offsets.ravel()), transform)
    if len(counts) == 2:
        return chosen, both_classes(decisions, transform, margin=transform == "NONE")
    return chosen, transformed(decisions, transform)
