"""Whole models against ONNX Runtime."""

import wave

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import edgefuse as ef
from benchmarks import networks
from conformance.onnx_models import light, sentence, uniform
from tests.backends import assert_matches
from tests.hub import require_hub
from tests.importers.onnx.builder import check, session


def test_text_direction_classifier(quick_backend, models):
    check(models / "ppocr_cls.onnx", quick_backend, {"x": uniform(2, 3, 48, 100) * 2 - 1})


def test_face_detector(quick_backend, models):
    check(models / "yunet_dynamic.onnx", quick_backend, {"input": uniform(1, 3, 64, 96) * 255})


def with_unsigned_weights(path):
    """An oracle with the same sums. Without VNNI, ONNX Runtime saturates those of uint8 by int8."""
    model = onnx.load(path)
    for x in model.graph.initializer:
        if x.data_type == onnx.TensorProto.INT8:  # Weights and their zero points.
            moved = numpy_helper.to_array(x).view(np.uint8) ^ np.uint8(128)
            x.CopyFrom(numpy_helper.from_array(np.asarray(moved), x.name))
    return session(model.SerializeToString())


def test_quantized_shufflenet_is_exact(quick_backend, models):
    path, image = models / "shufflenet_v2_qlinear.onnx", uniform(1, 3, 224, 224) * 4 - 2
    check(path, quick_backend, {"input": image}, oracle=with_unsigned_weights, tolerance=0)


def test_voice_detector_keeps_its_state_over_a_recording(backend, models):
    with wave.open(str(models / "yes_1000ms.wav")) as file:
        word = np.frombuffer(file.readframes(file.getnframes()), np.int16) / np.float32(32768)
    sound, path = np.concatenate([word, word * 0, word / 4, word]), models / "silero_vad.onnx"
    model, oracle = ef.load(path, backend), session(path)
    for rate, chunk, context in ((16000, 512, 64), (8000, 256, 32)):
        samples = sound[:: 16000 // rate]
        ours = theirs = np.zeros((2, 1, 128), np.float32)
        actual, expected = [], []
        for start in range(0, samples.size - chunk - context, chunk):
            feeds = {"input": samples[None, start : start + context + chunk], "sr": np.array(rate)}
            speech, ours = model.run({**feeds, "state": ours}).values()
            truth, theirs = oracle.run(None, {**feeds, "state": theirs})
            actual.append(speech)
            expected.append(truth)
        assert np.min(expected) < 0.1 < 0.9 < np.max(expected)
        assert_matches(actual, expected)
        assert_matches(ours, theirs)


@pytest.mark.parametrize("name", ["squeezenet", "shufflenet"])
def test_networks_that_come_with_onnx(quick_backend, name):
    source, feeds = light(name)
    check(source, quick_backend, *feeds)


def test_the_benchmarks_mobilenet(quick_backend):
    check(networks.mobilenet_v2(), quick_backend, {"input": uniform(1, 3, 224, 224)})


def test_minilm(quick_backend):
    check(require_hub("hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"), quick_backend, sentence(9))
