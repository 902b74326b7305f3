"""Operators outside today's standard that are rewritten to standard ones."""

import numpy as np
import pytest

from tests.bridge.side_by_side import side_by_side
from tests.harness import check, onnxruntime_outputs, parse, single


def tensors(rng, **shapes):
    return {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}


def test_withdrawn_operators(rng):
    pair = {"alpha": 0.7, "beta": -1.3}
    nodes = [(kind, "x", pair) for kind in ("Affine", "ScaledTanh", "ParametricSoftplus")]
    nodes += [
        ("Scale", "x", {"scale": 3.0}),
        ("ImageScaler", "x", {"scale": 0.5, "bias": [1.0, 2.0, 3.0]}),
        ("ThresholdedRelu", "x", {"alpha": 0.2}),
        ("Crop", "x", {"border": [1, 2, 3, 0]}),
        ("Crop", "x", {"border": [1, 2, 0, 0], "scale": [2, 4]}),
        ("DynamicSlice", "x starts ends axes"),
        ("MeanVarianceNormalization", "x"),
        ("MeanVarianceNormalization", "x", {"across_channels": 1, "normalize_variance": 0}),
    ]
    check(*side_by_side(nodes, 8, **tensors(rng, x=(2, 3, 5, 6)), starts=[1], ends=[-1], axes=[3]), vary=["x[2]"])


def test_stand_ins_for_standard_operators(rng):
    feed = tensors(rng, x=(3, 2, 4, 4), grid=(3, 2, 5, 2), a=(5, 3), b=(6, 3))
    nodes = [
        ("Trilu", "x one", {"upper": 0}),
        ("GridSample", "x grid", {"padding_mode": "border"}),
        ("GatherND", "x picks"),
        ("Range", "one nine"),
        ("Inverse", "x"),
        (
            "FusedGemm",
            "a b",
            {"transB": 1, "activation": "ScaledTanh", "activation_alpha": 3.0, "activation_beta": 0.2},
        ),
        ("CDist", "a b", {"metric": "euclidean"}),
        ("CDist", "b a", {"metric": "sqeuclidean"}),
    ]
    model, feed = side_by_side(nodes, domain="com.microsoft", one=1, nine=9, picks=[[2, 1], [0, -1]], **feed)
    check(model, feed, vary=["x[0]", "a[0]"])


# ONNX Runtime has no CPU kernels for these, so each is compared with the nodes that its optimiser replaces.
TO_FIRST, TO_LAST = "Transpose <perm = [0, 3, 1, 2]>", "Transpose <perm = [0, 2, 3, 1]>"
NORMALISED = f"f = {TO_FIRST} (total) n = GroupNormalization <num_groups = 2> (f, x1, x2) y = {TO_LAST} (n)"
FUSED = [
    (
        "NhwcConv",
        [(2, 5, 6, 4), (6, 3, 2, 2), (6,)],
        {"group": 2, "pads": [1, 0, 1, 1]},
        f"x = {TO_FIRST} (x0) w = {TO_FIRST} (x1) c = Conv <group = 2, pads = [1, 0, 1, 1]> (x, w, x2) y = {TO_LAST} (c)",
    ),
    (
        "GroupNorm",
        [(2, 4, 5, 6), (4,), (4,)],
        {"groups": 2, "activation": 1, "channels_last": 0},
        "n = GroupNormalization <num_groups = 2> (x0, x1, x2) s = Sigmoid(n) y = Mul(n, s)",
    ),
    (
        "SkipGroupNorm",
        [(2, 2, 2, 4), (4,), (4,), (2, 4), (4,)],
        {"groups": 2, "activation": 0},
        f"axes = Constant <value_ints = [1, 2]> () s = Unsqueeze(x3, axes) total = Sum(x0, s, x4) {NORMALISED}",
    ),
    ("BiasAdd", [(2, 5, 4), (4,), (2, 5, 4)], {}, "y = Sum(x0, x1, x2)"),
    (
        "BiasSplitGelu",
        [(2, 5, 6), (6,)],
        {},
        "s = Add(x0, x1) a, b = Split <axis = 2, num_outputs = 2> (s) g = Gelu(b) y = Mul(a, g)",
    ),
]


@pytest.mark.parametrize(("kind", "shapes", "attributes", "spelled"), FUSED, ids=[case[0] for case in FUSED])
def test_layers_of_diffusion_models(rng, kind, shapes, attributes, spelled):
    inputs = [rng.normal(size=shape).astype(np.float32) for shape in shapes]
    model, feed = single(kind, *inputs, domain="com.microsoft", **attributes)
    declared = ", ".join(f"float{list(x.shape)} {name}" for name, x in feed.items())
    check(model, feed, onnxruntime_outputs(parse(f"g ({declared}) => (y) {{ {spelled} }}"), feed), vary=["x0[0]"])
