"""Drop-ins for other runtimes' Python packages: `litert`, `onnxruntime` and `armnn`."""
