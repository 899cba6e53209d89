"""A decoder in each runtime, behind one interface.

`feed(tokens)` appends to the sequence, and returns the logits of each position, which are valid
until the next call. `reset()` starts a new sequence. Each runtime is imported when it is first
used, so that a new process pays for its own alone.
"""

import ctypes

import numpy as np

CAPACITY = 2304
"""The positions that a peer reserves in its cache."""


def session(path, threads, optimized=True):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def present(name):
    return name.replace("past_key_values", "present")


def _empty_cache(inputs, length=0):
    past = [x for x in inputs if x.name.startswith("past_key_values")]
    return {x.name: np.zeros((1, x.shape[1], length, x.shape[3]), np.float32) for x in past}


class _Onnx:
    def __init__(self, inputs, outputs):
        self.inputs, self.positions = inputs, any(x.name == "position_ids" for x in inputs)
        self._logits = np.empty((1, 0, outputs[0].shape[-1]), np.float32)
        self.reset()

    def reset(self):
        self.length = 0

    def feed(self, tokens):
        start, self.length = self.length, self.length + len(tokens)
        feeds = {
            "input_ids": np.array([tokens], np.int64),
            "attention_mask": np.ones((1, self.length), np.int64),
        }
        if self.positions:
            feeds["position_ids"] = np.arange(start, self.length)[None]
        return self._run(feeds)[0]

    def _room_for_logits(self, feeds):
        rows = feeds["input_ids"].size
        if rows > self._logits.shape[1]:
            self._logits = np.empty((1, rows, self._logits.shape[2]), np.float32)
        return self._logits[:, :rows]


class _Plain(_Onnx):
    """The caller takes the cache from the results, and passes it to the next run."""

    def reset(self):
        super().reset()
        self._cache = _empty_cache(self.inputs)

    def _run(self, feeds):
        results = self._results(feeds | self._cache)
        self._cache = {name: results[present(name)] for name in self._cache}
        return results["logits"]


class Edgefuse(_Onnx):
    name = "edgefuse"

    def __init__(self, folder, threads, backend="cpu"):
        import edgefuse as ef

        self.model = ef.load(folder / "model.onnx", backend, threads=threads, state="auto")
        super().__init__(self.model.inputs, self.model.outputs)

    def reset(self):
        super().reset()
        self.model.reset()

    def _run(self, feeds):
        return self.model.run(feeds, {"logits": self._room_for_logits(feeds)})["logits"]


class PlainEdgefuse(_Plain):
    name = "edgefuse"

    def __init__(self, folder, threads, backend="cpu"):
        import edgefuse as ef

        self.model = ef.load(folder / "model.onnx", backend, threads=threads)
        self._results = self.model.run
        super().__init__(self.model.inputs, self.model.outputs)


class PlainOnnxRuntime(_Plain):
    name = "ONNX Runtime"

    def __init__(self, folder, threads):
        self._session = session(folder / "model.onnx", threads)
        self._names = [x.name for x in self._session.get_outputs()]
        super().__init__(self._session.get_inputs(), self._session.get_outputs())

    def _results(self, feeds):
        return dict(zip(self._names, self._session.run(self._names, feeds), strict=True))


class BoundOnnxRuntime(_Onnx):
    """As onnxruntime-genai runs `GroupQueryAttention`: past and present are one buffer."""

    name = "ONNX Runtime"

    def __init__(self, folder, threads):
        self._session = session(folder / "model.onnx", threads)
        super().__init__(self._session.get_inputs(), self._session.get_outputs())
        self._binding = self._session.io_binding()
        self._cache = _empty_cache(self.inputs, CAPACITY)
        for name, array in self._cache.items():
            self._bind(self._binding.bind_input, name, array)
            self._bind(self._binding.bind_output, present(name), array)

    @staticmethod
    def _bind(bind, name, array):
        bind(name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)

    def _run(self, feeds):
        logits = self._room_for_logits(feeds)
        for name, array in feeds.items():
            self._bind(self._binding.bind_input, name, array)
        self._bind(self._binding.bind_output, "logits", logits)
        self._session.run_with_iobinding(self._binding)
        return logits


class LlamaCpp:
    """With its defaults: a cache of halves, and the logits of a prompt's last position alone."""

    name = "llama.cpp"

    def __init__(self, folder, threads):
        import llama_cpp as llama

        llama._logger.set_verbose(False)
        llama.llama_backend_init()
        path, settings = bytes(folder / "model.gguf"), llama.llama_context_default_params()
        model = llama.llama_model_load_from_file(path, llama.llama_model_default_params())
        settings.n_ctx, settings.n_threads, settings.n_threads_batch = CAPACITY, threads, threads
        self._llama, self._context = llama, llama.llama_init_from_model(model, settings)
        self._vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
        self.length = 0

    def reset(self):
        self._llama.llama_memory_clear(self._llama.llama_get_memory(self._context), False)
        self.length = 0

    def feed(self, tokens):
        self.length += len(tokens)
        ids = (ctypes.c_int32 * len(tokens))(*tokens)
        if self._llama.llama_decode(self._context, self._llama.llama_batch_get_one(ids, len(ids))):
            raise RuntimeError("llama.cpp failed to decode")
        logits = self._llama.llama_get_logits_ith(self._context, -1)
        return np.ctypeslib.as_array(logits, (1, self._vocabulary))


def fill(decoder, tokens, piece=500):
    """Starts a sequence with these tokens."""
    decoder.reset()
    for start in range(0, len(tokens), piece):
        decoder.feed(tokens[start : start + piece])
