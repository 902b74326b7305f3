"""Tracing a wrong or non-finite value to its node. A node inside an If or a Loop is reported as that If or Loop."""

import copy
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnx

from onnx_bridge._api.session import InferenceSession
from onnx_bridge._cli.tools.options import OptionsWithDevice
from onnx_bridge._cli.tools.oracle import Oracle, difference, inline_data
from onnx_bridge._graph.inputs import Feed, Value
from onnx_bridge._loading.files import read_model
from onnx_bridge._loading.structure import node_name, reads, sorted_nodes

_PLACES = {"TopK": 1, "ArgMax": 0, "ArgMin": 0}  # the output in which each gives places along an axis of its input
_OWN = "/by itself"


def _named(node: onnx.NodeProto) -> str:
    return f"node '{node_name(node)}' ({node.op_type})"


def _every_value(
    path: Path, feed: Feed, options: OptionsWithDevice
) -> tuple[dict[str, onnx.NodeProto], dict[str, Value]]:
    """The node and the value of each result in the main graph, by name and in order."""
    nodes = [node for node in sorted_nodes(read_model(path).proto.graph.node) if node.op_type != "Constant"]
    makers = {name: node for node in nodes for name in node.output if name}
    values = InferenceSession(path, outputs=list(makers), **options).run(None, feed) if makers else []
    return makers, dict(zip(makers, values, strict=True))


def first_difference(
    path: Path, feed: Feed, options: OptionsWithDevice, oracle: Oracle, tolerance: float
) -> str | None:
    """The first node that differs even when it gets the oracle's inputs, by more than a tie or one code."""
    makers, ours = _every_value(path, feed, options)
    theirs = dict(zip(makers, oracle.run(feed, list(makers)), strict=True))
    suspects = [name for name in makers if difference(ours[name], theirs[name]).share > tolerance]
    if not suspects:
        return None
    known = {**feed, **theirs}
    ours |= _by_themselves(path, [makers[name] for name in suspects], known, options)
    excuses = []
    for name in suspects:
        if (error := difference(ours[name], theirs[name])).share > tolerance:
            excuses.append(excuse := _excuse(makers[name], name, ours[name], known, tolerance))
            if excuse is None:
                return f"The first node that differs is {_named(makers[name])}, in '{name}': {error}"
    grown = f"Rounding adds up, and first passes the tolerance at {_named(makers[suspects[0]])}."
    return f"No node is wrong when it gets {oracle.name}'s inputs. {excuses[0] if excuses else grown}"


def _by_themselves(
    path: Path, nodes: Sequence[onnx.NodeProto], known: Feed, options: OptionsWithDevice
) -> dict[str, Value]:
    """The results of the nodes that read only tensors, each computed from the values in `known`."""
    inline_data(proto := read_model(path).proto, path)
    others = {name for name, value in known.items() if not isinstance(value, np.ndarray)}
    chosen = {id(node): node for node in nodes if others.isdisjoint(reads(node))}
    feed = {name: known[name] for node in chosen.values() for name in reads(node) & known.keys()}
    kept = [copy.deepcopy(node) for node in proto.graph.node if node.op_type == "Constant"]
    results = [name for node in chosen.values() for name in node.output if name]
    for node in map(copy.deepcopy, chosen.values()):
        node.output[:] = [name and name + _OWN for name in node.output]
        kept.append(node)
    for field in (proto.graph.node, proto.graph.input, proto.graph.output, proto.graph.value_info):
        del field[:]
    proto.graph.node.extend(kept)
    proto.graph.input.extend(onnx.ValueInfoProto(name=name) for name in feed)
    proto.graph.output.extend(onnx.ValueInfoProto(name=name + _OWN) for name in results)
    return dict(zip(results, InferenceSession(proto, **options).run(None, feed) if results else [], strict=True))


def _excuse(node: onnx.NodeProto, name: str, ours: Value, known: Feed, tolerance: float) -> str | None:
    theirs = known[name]
    if not isinstance(ours, np.ndarray) or (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        return None
    if "Quantize" in node.op_type or node.op_type.startswith(("QLinear", "QGemm")):
        is_near = jnp.issubdtype(ours.dtype, jnp.integer) and np.abs(ours.astype(int) - theirs.astype(int)).max() == 1
        return f"At {_named(node)}, some values round to the next code." if is_near else None
    if _PLACES.get(node.op_type) != list(node.output).index(name) or (x := known.get(node.input[0])) is None:
        return None
    axis = next((each.i for each in node.attribute if each.name == "axis"), -(node.op_type == "TopK"))
    if ours.min() < 0 or ours.max() >= x.shape[axis]:
        return None
    picked = [
        np.take_along_axis(x, at if at.ndim == x.ndim else np.expand_dims(at, axis), axis) for at in (ours, theirs)
    ]
    return f"At {_named(node)}, a tie is broken in another way." if difference(*picked).share <= tolerance else None


def first_non_finite(path: Path, feed: Feed, options: OptionsWithDevice) -> list[str]:
    """Where the first infinity and the first NaN appear. Masks hold infinities on purpose, so both are told."""
    found: dict[str, str] = {}
    makers, values = _every_value(path, feed, options)
    for name, value in {**feed, **values}.items():
        place = _named(makers[name]) if name in makers else "the input"
        floats = [
            x for x in jax.tree.leaves(value) if isinstance(x, np.ndarray) and jnp.issubdtype(x.dtype, jnp.floating)
        ]
        for what, test in (("NaN", np.isnan), ("infinity", np.isinf)):
            if what not in found and (count := sum(int(test(x).sum()) for x in floats)):
                found[what] = f"The first {what} comes from {place}, in {count} of the elements of '{name}'"
    return list(found.values())
