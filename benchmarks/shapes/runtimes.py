"""Loads a model or an application in edgefuse or ONNX Runtime, and notices compiles.

Each runtime is imported when it is first used, so that a new process pays for its own alone.
"""

import importlib
import sys
from dataclasses import dataclass, field

import numpy as np

_PROVIDERS = {
    "cpu": "CPUExecutionProvider",
    "opencl": "OpenCLExecutionProvider",
    "cuda": "CUDAExecutionProvider",
}
BACKENDS = list(_PROVIDERS)


@dataclass(frozen=True)
class OnnxRuntime:
    """Always on the processor."""

    threads: int
    name, module, backend, compiles = "ONNX Runtime", "onnxruntime", "cpu", ()

    def load(self, path):
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = self.threads, 3
        session = onnxruntime.InferenceSession(path, options, providers=[_PROVIDERS["cpu"]])
        return lambda feed: session.run(None, feed)

    def watched(self, run):
        return run


@dataclass(frozen=True)
class Edgefuse:
    threads: int
    backend: str
    compiles: list = field(default_factory=list)
    """What the compiler reported during runs."""
    name, module = "edgefuse", "edgefuse.compat.onnxruntime"

    def load(self, path, **options):
        import edgefuse as ef

        model = ef.load(path, self.backend, threads=self.threads, **options)
        return self.watched(lambda feed: list(model.run(feed).values()))

    def watched(self, run):
        from edgefuse import progress

        def watched_run(*arguments):
            with progress.watching(lambda text, *_: self.compiles.append(text)):
                return run(*arguments)

        return watched_run


def _stand_in(runtime):
    """Makes `import onnxruntime` give this runtime, with its backend and its threads."""
    module = sys.modules["onnxruntime"] = importlib.import_module(runtime.module)

    class Session(module.InferenceSession):
        run = runtime.watched(module.InferenceSession.run)

        def __init__(self, path, sess_options, providers):
            sess_options.intra_op_num_threads = runtime.threads
            super().__init__(path, sess_options, providers=[_PROVIDERS[runtime.backend]])

    module.InferenceSession = Session


def model(runtime, path):
    return runtime.load(path)


def rapidocr(runtime, _):
    _stand_in(runtime)
    from rapidocr import RapidOCR

    engine = RapidOCR(params={"Global.log_level": "error"})
    return lambda page: [np.array(engine(page).txts, str)]


def piper(runtime, path):
    _stand_in(runtime)
    from piper import PiperVoice, SynthesisConfig

    voice = PiperVoice.load(path)
    noiseless = SynthesisConfig(noise_scale=0, noise_w_scale=0, normalize_audio=False)
    return lambda text: [chunk.audio_float_array for chunk in voice.synthesize(text, noiseless)]
