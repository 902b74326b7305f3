"""Loads and runs models that ask for too much, with memory and CPU time capped. See test_loading.py."""

import resource

import jax
import onnx

import onnx_bridge
from tests.harness import parse, run

HEADER = '<domain: "com.microsoft", opset_import: ["" : 21, "com.microsoft" : 1]>\n'


def calls(depth, body):
    functions = [
        f"{HEADER}f{at} (a) => (b) {{ {body.replace('NEXT', f'com.microsoft.f{at + 1}')} }}" for at in range(depth)
    ]
    return parse(
        "g () => (y) <float x = {1}> { y = com.microsoft.f0(x) }"
        + "".join(functions)
        + f"{HEADER}f{depth} (a) => (b) {{ b = Neg(a) }}"
    )


def huge_initializer():
    model = parse("g () => (w) {}")
    model.graph.initializer.append(onnx.TensorProto(name="w", dims=[2**40], data_type=onnx.TensorProto.FLOAT))
    return model


def main():
    jax.config.update("jax_platforms", "cpu")
    run(parse("g (float x) => (y) { y = Neg(x) }"), {"x": 1.0})
    resource.setrlimit(resource.RLIMIT_DATA, (2**32, 2**32))
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
    for model, feed in [
        (parse("g () => (y) <int64[2] s = {1000000, 1000000}> { y = ConstantOfShape(s) }"), {}),
        (parse("g (int64[2] s) => (y) { y = ConstantOfShape(s) }"), {"s": [10**6, 10**6]}),
        (parse("g () => (y) <int64 a = {0}, int64 b = {1000000000000}, int64 c = {1}> { y = Range(a, b, c) }"), {}),
        (parse('g () => (y) <string[1] x = {"a"}, int64[1] s = {1000000000000}> { y = Expand(x, s) }'), {}),
        (calls(40, "c = NEXT(a)  b = NEXT(c)"), {}),
        (calls(500, "b = NEXT(a)"), {}),
        (huge_initializer(), {}),
    ]:
        try:
            run(model, feed)
        except onnx_bridge.BridgeError as error:
            print(error)


if __name__ == "__main__":
    main()
