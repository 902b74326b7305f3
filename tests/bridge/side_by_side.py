"""Many independent nodes in one model, so that a table of cases costs one compilation."""

import numpy as np
import onnx
from onnx import helper


def side_by_side(nodes, opset=21, domain="", **feed):
    """A model with one output for each of `nodes`, and its feed. A node is (op_type, "inputs", attributes)."""
    feed = {name: np.asarray(x) for name, x in feed.items()}
    protos = [
        helper.make_node(op_type, inputs.split(" "), [f"{op_type}_{at}"], domain=domain, **(more[0] if more else {}))
        for at, (op_type, inputs, *more) in enumerate(nodes)
    ]
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim)
        for name, x in feed.items()
    ]
    graph = helper.make_graph(protos, "g", declared, [onnx.ValueInfoProto(name=each.output[0]) for each in protos])
    opsets = [helper.make_opsetid(*each) for each in ({domain: 1} | {"": opset}).items()]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feed


def every_axis(feed, *names):
    """The `vary` that pads all that it can of the named inputs."""
    return [f"{name}[{axis}]" for name in names for axis, size in enumerate(feed[name].shape) if size > 1]
