"""A typical PyArmNN program. It prints what it saw as JSON.

usage: armnn_script.py PACKAGE MODEL BACKEND
"""

import importlib
import json
import sys

import numpy as np

package, path, backend = sys.argv[1:]
ann = importlib.import_module(package)


def failure(call, *arguments):
    try:
        call(*arguments)
    except (RuntimeError, ValueError, TypeError) as error:
        return next(
            k.__name__ for k in (RuntimeError, ValueError, TypeError) if isinstance(error, k)
        )


parser = ann.ITfLiteParser()
network = parser.CreateNetworkFromBinaryFile(path)
graph = parser.GetSubgraphCount() - 1
names = parser.GetSubgraphInputTensorNames(graph), parser.GetSubgraphOutputTensorNames(graph)
inputs = [parser.GetNetworkInputBindingInfo(graph, name) for name in names[0]]
outputs = [parser.GetNetworkOutputBindingInfo(graph, name) for name in names[1]]

runtime = ann.IRuntime(ann.CreationOptions())
optimized, messages = ann.Optimize(
    network, [ann.BackendId(backend)], runtime.GetDeviceSpec(), ann.OptimizerOptions()
)
network_id, _ = runtime.LoadNetwork(optimized)

data = np.arange(inputs[0][1].GetNumElements(), dtype=np.uint8).reshape(4, 4, 2) * 7
results = ann.make_output_tensors(outputs)
runtime.EnqueueWorkload(0, ann.make_input_tensors(inputs, [data]), results)

seen = {
    "names": names,
    "bindings": [
        [number, str(info), str(info.GetShape()), info.GetShape()[1], info.GetNumBytes()]
        for number, info in inputs + outputs
    ],
    "loaded": [network_id, messages, str(runtime.GetInputTensorInfo(network_id, inputs[0][0]))],
    "has CpuRef": "CpuRef" in map(str, runtime.GetDeviceSpec().GetSupportedBackends()),
    "results": [[y.dtype.name, y.tolist()] for y in ann.workload_tensors_to_ndarray(results)],
    "quantize": [ann.quantize(x, 0.5, 3, "int8") for x in (-0.25, 0.25, 0.75, 1.3, 900, -900)],
    "dequantize": ann.dequantize(200, 0.1, 128, "uint8"),
    "failures": [
        failure(parser.GetNetworkInputBindingInfo, graph, "other"),
        failure(ann.ITfLiteParser().CreateNetworkFromBinaryFile, "absent.tflite"),
        failure(ann.make_input_tensors, inputs, [data[:1]]),
        failure(ann.make_input_tensors, inputs, [data.astype(np.float32)]),
        failure(
            ann.Optimize,
            network,
            [ann.BackendId("Other")],
            runtime.GetDeviceSpec(),
            ann.OptimizerOptions(),
        ),
    ],
}
print(json.dumps(seen))
