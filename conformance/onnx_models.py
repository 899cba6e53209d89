"""Holds whole models against ONNX Runtime, and prints the largest error of each.

    python conformance/onnx_models.py cpu --exports FOLDER
    python conformance/onnx_models.py opencl --only light

It runs the networks that come with `onnx`, MiniLM and a Piper voice from the Hugging Face hub, and
the files that `onnx_export.py` wrote to FOLDER. An error is a share of the output's largest
magnitude. The exit status is 1 if one is over 1e-4, and also over the difference that ONNX
Runtime's own optimizer makes on the same inputs.
"""

import argparse
import math
import sys
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download
from onnx import numpy_helper

import edgefuse as ef
from edgefuse.cli.compare import difference

LIGHT = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"
MINILM = "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"
PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
TOLERANCE = 1e-4


def uniform(*shape):
    return np.random.default_rng(shape).random(shape, np.float32)


def _seeded(shape, reader, position, random):
    """Weights that keep the activations near unit size, for this input of the node `reader`."""
    if reader.op_type in ("Conv", "Gemm") and position == 1:
        deviation = math.sqrt(1.5 * shape[0] / math.prod(shape))
        return random.standard_normal(shape, np.float32) * deviation
    is_factor = reader.op_type == "Mul" or (
        reader.op_type == "BatchNormalization" and position in (1, 4)
    )
    return random.uniform(-0.1, 0.1, shape).astype(np.float32) + is_factor


def light(name):
    """One of onnx's networks. Its weights are seeded, and it ends before its softmax."""
    model, random = onnx.load(LIGHT / f"light_{name}.onnx"), np.random.default_rng(0)
    graph = model.graph
    constants = {x.name: x for x in graph.initializer}
    readers = {x: (node, n) for node in graph.node for n, x in enumerate(node.input)}
    for node in list(graph.node):
        if node.op_type == "ConstantOfShape":
            shape, (weight,) = numpy_helper.to_array(constants[node.input[0]]), node.output
            reader, position = readers[weight]
            if reader.op_type in ("Reshape", "Unsqueeze"):
                reader, position = readers[reader.output[0]]
            data = _seeded(shape[np.argmax(shape > 1) :].tolist(), reader, position, random)
            graph.initializer.append(numpy_helper.from_array(data.reshape(shape), weight))
            graph.node.remove(node)
        elif node.op_type == "Softmax":
            node.op_type = "Identity"
    model.ir_version = max(model.ir_version, 4)  # Before it, initializers must be inputs too.
    (image,) = (x.name for x in graph.input if x.name not in constants)
    return model.SerializeToString(), [{image: uniform(1, 3, 224, 224) * 2 - 1}]


def sentence(length):
    ids = np.random.default_rng(length).integers(1000, 20_000, (1, length))
    mask = (np.arange(length)[None] < length - 2).astype(np.int64)
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def minilm():
    return hf_hub_download(*MINILM), map(sentence, (7, 16, 61, 128))


def phonemes(length):
    ids = np.random.default_rng(length).integers(14, 60, (1, length))
    scales = np.array([0, 1, 0], np.float32)  # Noise, length, and noise in the lengths.
    return {"input": ids, "input_lengths": np.array([length]), "scales": scales}


def piper():
    return hf_hub_download(*PIPER), [phonemes(length) for length in range(11, 51)]


def decoding(steps, prompt=(464, 2068, 7586, 21831), heads=12):
    """Feeds for a prompt and then `steps` single tokens. Send it each run's outputs."""
    names = [f"{layer}.{part}" for layer in range(6) for part in ("key", "value")]
    past = {f"past.{name}": np.zeros((1, heads, 0, 64), np.float32) for name in names}
    tokens = np.array([prompt])
    for _ in range(steps + 1):
        mask = np.ones((1, past["past.0.key"].shape[2] + tokens.size), np.int64)
        outputs = yield {"input_ids": tokens, "attention_mask": mask, **past}
        tokens = outputs["logits"][:, -1:].argmax(-1)
        past = {f"past.{name}": outputs[f"present.{name}"] for name in names}


def _spectrogram():
    """Whisper's features for a second of sound: the rest of its thirty is silence."""
    return np.pad(uniform(1, 80, 100), [(0, 0), (0, 0), (0, 2900)], constant_values=-0.5)


EXPORTED = {
    "vit": lambda: [{"pixel_values": uniform(1, 3, 224, 224)}],
    "detr": lambda: [
        {"pixel_values": uniform(1, 3, *size)} for size in ((96, 128), (130, 171), (201, 150))
    ],
    "whisper": lambda: [{"input_features": _spectrogram()}],
    "distilgpt2": partial(decoding, 200),
}


def error(actual, expected):
    """As a share of the largest magnitude. It is infinite for another shape, or for a NaN."""
    if actual.shape != expected.shape:
        return math.inf
    found = difference(actual.astype(np.float64), expected.astype(np.float64), tolerance=1, steps=1)
    return found["max_error"] / found["allowed"]


def session(source, *, optimized):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # Its idle threads spin.
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    made = onnxruntime.InferenceSession(source, options)
    names = [y.name for y in made.get_outputs()]
    return lambda feed: dict(zip(names, made.run(None, feed), strict=True))


def compare(case, load):
    """The largest error, over all the feeds, of the function that `load` makes from the model."""
    source, feeds = case()
    run, oracle = load(source), session(source, optimized=True)
    errors, outputs = [], None
    feeds = feeds if hasattr(feeds, "send") else (feed for feed in feeds)
    while True:
        try:
            feed = feeds.send(outputs)
        except StopIteration:
            return np.max(errors)
        outputs = run(feed)
        errors += map(error, outputs.values(), oracle(feed).values())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("backend")
    parser.add_argument("--only", default="", help="run the models whose names contain this")
    parser.add_argument("--exports", type=Path, help="the folder that onnx_export.py wrote")
    arguments = parser.parse_args()
    onnxruntime.set_default_logger_severity(3)
    cases = {x.stem: partial(light, x.stem[6:]) for x in sorted(LIGHT.glob("*.onnx"))}
    cases |= {"minilm": minilm, "piper": piper}
    for path in sorted(arguments.exports.glob("*.onnx")) if arguments.exports else ():
        cases[path.stem] = lambda path=path: (path, EXPORTED[path.stem.split("_")[0]]())
    failed = False
    for name, case in cases.items():
        if arguments.only in name:
            largest = compare(case, lambda x: ef.load(x, arguments.backend, cache=False).run)
            print(f"{name}: error {largest:.1e}", flush=True)
            if not largest <= TOLERANCE:
                own = compare(case, partial(session, optimized=False))
                print(f"{name}: ONNX Runtime without its optimizer: {own:.1e}", flush=True)
                failed |= not largest <= own < math.inf
    return failed


if __name__ == "__main__":
    sys.exit(main())
