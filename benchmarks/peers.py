"""Each runtime behind one call, through its own Python API and with its fastest exact settings."""

import math
import os
import sys

import edgefuse as ef

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Importing OpenVINO's converter sends a usage report. The runtime works without it.
sys.modules["openvino.tools.ovc"] = None


def edgefuse(path, feeds, threads, **options):
    shapes = {name: x.shape for name, x in feeds.items()}
    model = ef.load(path, "cpu", threads=threads, shapes=shapes, **options)
    return lambda: list(model.run(feeds).values())


def onnxruntime(path, feeds, threads):
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, feeds)


def openvino(path, feeds, threads):
    import openvino as ov

    core = ov.Core()
    model = core.read_model(path)
    model.reshape({n: list(x.shape) for n, x in enumerate(feeds.values())})
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    arrays = list(feeds.values())
    return lambda: list(request.infer(arrays, share_inputs=True).values())


def litert(path, feeds, threads, resolver="AUTO"):
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    kind = OpResolverType[resolver]
    interpreter = Interpreter(str(path), num_threads=threads, experimental_op_resolver_type=kind)
    interpreter.allocate_tensors()
    inputs = [(d["index"], feeds[d["name"]]) for d in interpreter.get_input_details()]
    outputs = [d["index"] for d in interpreter.get_output_details()]

    def run():
        for index, x in inputs:
            interpreter.set_tensor(index, x)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    return run


def error(actual, expected):
    """The largest difference: in steps for integers, else as a share of the largest magnitude.

    It is infinite for a NaN, a type or a shape that the expected output does not have.
    """
    from edgefuse.cli.compare import difference

    found = [difference(a, b, tolerance=1, steps=1) for a, b in zip(actual, expected, strict=True)]
    return max(x["max_error"] / x["allowed"] if "allowed" in x else math.inf for x in found)
