"""Times Whisper on an utterance, and Kokoro on a sentence, in turns with ONNX Runtime."""

import json
import statistics
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download

import edgefuse as ef
from benchmarks.cpu import PAUSE_SECONDS
from benchmarks.language.decoders import present, session
from benchmarks.shapes.bench import heading, row
from benchmarks.shapes.models import require
from conformance.onnx_models import PIPER, TOLERANCE, error

SENTENCE = (
    "The train to London starts at noon, and the next one will come in the middle of the night."
)
_PHONEMES = (
    "ðə tɹˈeɪn tə lˈʌndən stˈɑːɹts æt nˈuːn, "  # noqa: RUF001
    "ænd ðə nˈɛkst wˈʌn wɪl kˈʌm ɪnðə mˈɪdəl ʌvðə nˈaɪt."  # noqa: RUF001
)
_KOKORO_CUTS = (
    "/decoder/decoder/generator/m_source/l_sin_gen/Transpose_3_output_0",
    "/decoder/decoder/generator/Concat_3_output_0",
)
"""The angles of the voice's harmonics, which are so large that their last bits show in their sines;
and the spectrum of those sines, whose phases jump by a turn."""


def utterance():
    """The samples of a Piper voice that says the sentence, and their rate."""
    repository, voice = PIPER
    settings = json.loads(Path(hf_hub_download(repository, f"{voice}.json")).read_text("utf-8"))
    symbols = f"^_{'_'.join(_PHONEMES)}_$"
    ids = np.array([[settings["phoneme_id_map"][symbol][0] for symbol in symbols]])
    feeds = {"input": ids, "input_lengths": np.array([ids.size]), "scales": np.float32([0, 1, 0])}
    (wave,) = session(hf_hub_download(repository, voice), 1).run(None, feeds)
    return wave.ravel(), settings["audio"]["sample_rate"]


class Peer:
    """ONNX Runtime, with what the example uses of `ef.Model`."""

    def __init__(self, path, threads, outputs=None, state=None):
        self._session = session(path, threads)
        self._names = outputs or [x.name for x in self._session.get_outputs()]
        inputs = self._session.get_inputs()
        self._past = [x for x in inputs if state and ".decoder." in x.name]
        self.inputs = [_Spec(x) for x in inputs if x not in self._past]
        self.reset()

    def reset(self):
        self._cache = {
            x.name: np.empty((1, x.shape[1], 0, x.shape[3]), np.float32) for x in self._past
        }

    def run(self, feeds):
        if isinstance(feeds, list):
            feeds = {x.name: feed for x, feed in zip(self.inputs, feeds, strict=True)}
        arrays = self._session.run(self._names, feeds | self._cache)
        results = dict(zip(self._names, arrays, strict=True))
        self._cache = {name: results.pop(present(name)) for name in self._cache}
        return results


class _Spec:
    def __init__(self, argument):
        self.name, self.shape, self.dtype = argument.name, argument.shape, np.float32


def _race(bench, name, threads, runs, found):
    times = [[] for _ in runs]
    for _ in range(min(bench.rounds, 5)):
        for run, turns in zip(runs, times, strict=True):
            time.sleep(PAUSE_SECONDS)
            start = time.perf_counter()
            run()
            turns.append(1e3 * (time.perf_counter() - start))
    ours, theirs = map(statistics.median, times)
    row(name, threads, f"{ours:.0f}", f"{theirs:.0f}", f"{ours / theirs:.2f}", found)


def whisper(bench, threads):
    require("tokenizers")
    from examples.transcribe import RATE, Whisper, features

    wave, rate = utterance()
    length = len(wave) * RATE // rate
    spectrogram = features(np.fft.irfft(np.fft.rfft(wave), length) * (length / len(wave)), 80)
    loads = partial(ef.load, backend=bench.backend, threads=threads), partial(Peer, threads=threads)
    models = [Whisper(bench.files["whisper-tiny"], load) for load in loads]
    encoders = [partial(model.encoder.run, [spectrogram]) for model in models]
    found = error(*(run()["last_hidden_state"] for run in encoders))
    if not found <= TOLERANCE:
        bench.failures.append(f"whisper: the encoder is {found:.1e} from ONNX Runtime's")
    runs = [partial(model.tokens, spectrogram) for model in models]
    ours, theirs = (run() for run in runs)
    if ours != theirs:
        bench.failures.append("whisper: the tokens are not ONNX Runtime's")
    name = f"Whisper-tiny, {len(wave) / rate:.1f} s in {len(theirs)} tokens"
    _race(bench, name, threads, runs, "equal tokens" if ours == theirs else "WRONG")
    _race(bench, "Its encoder alone", threads, encoders, f"{found:.0e}")


def _with_inputs(path, names):
    """The model, which takes these tensors as inputs and returns its own as `NAME.own`."""
    model = onnx.load(path)
    for node in model.graph.node:
        node.output[:] = [f"{name}.own" if name in names else name for name in node.output]
    floats = partial(
        onnx.helper.make_tensor_value_info, elem_type=onnx.TensorProto.FLOAT, shape=None
    )
    model.graph.input.extend(floats(name) for name in names)
    model.graph.output.extend(floats(f"{name}.own") for name in names)
    return model.SerializeToString()


def _complex_parts(spectrum):
    """Of magnitudes and phases. A phase that is a whole turn further changes neither part."""
    sizes, phases = np.split(spectrum, 2, axis=1)
    return sizes * np.stack([np.cos(phases), np.sin(phases)])


def kokoro_feeds(folder, quick):
    """The style is seeded, and no real voice."""
    vocabulary = json.loads((folder / "tokenizer.json").read_text("utf-8"))["model"]["vocab"]
    symbols = _PHONEMES[:20] if quick else _PHONEMES.partition(",")[0]
    return {
        "input_ids": np.array([[0, *(vocabulary[symbol] for symbol in symbols), 0]]),
        "style": np.random.default_rng(0).standard_normal((1, 256), np.float32) / 10,
        "speed": np.float32([1]),
    }


def kokoro(bench, threads):
    """Its samples turn on the sign of rounding noise: see docs/onnx.md. So it is checked in three
    parts, and ONNX Runtime starts each from edgefuse's result of the one before."""
    folder = bench.files["kokoro"]
    path, feeds = folder / "onnx/model.onnx", kokoro_feeds(folder, bench.quick)
    angles, spectrum = _KOKORO_CUTS
    model = ef.load(path, bench.backend, threads=threads, outputs=["waveform", angles, spectrum])
    ours = model.run(feeds)
    given = {name: ours[name] for name in (angles, spectrum)}
    theirs = Peer(_with_inputs(path, given), threads).run(feeds | given)
    errors = {
        "angles": error(ours[angles], theirs[f"{angles}.own"]),
        "spectrum": error(*map(_complex_parts, (ours[spectrum], theirs[f"{spectrum}.own"]))),
        "sound": error(ours["waveform"], theirs["waveform"]),
    }
    for part, found in errors.items():
        if not found <= TOLERANCE:
            bench.failures.append(f"kokoro: {found:.1e} from ONNX Runtime in the {part}")
    runs = [partial(each.run, feeds) for each in (model, Peer(path, threads))]
    name = f"Kokoro, {ours['waveform'].size / 24_000:.1f} s"
    _race(bench, name, threads, runs, ", ".join(f"{x} {y:.0e}" for x, y in errors.items()))


MODELS = {"whisper": whisper, "kokoro": kokoro}


def measure(bench, names):
    heading("Speech, in ms.", "Model", "Threads", "edgefuse", "ONNX Runtime", "Share", "Error")
    for name in names:
        for threads in bench.threads:
            with bench.measuring(name):
                MODELS[name](bench, threads)
