"""Fourier transforms, complex numbers and audio features."""

import numpy as np
import pytest
from flatbuffers import flexbuffers

import edgefuse as ef
from tests.importers.tflite.builder import GraphBuilder, options
from tests.importers.tflite.cases import assert_cases_equal_litert
from tests.importers.tflite.oracle import assert_equals_litert


def test_transforms(backend):
    g = GraphBuilder()
    for shape, lengths in (((2, 1, 1500), [1, 2048]), ((5, 9), [4, 16]), ((2, 3, 11), [8, 8])):
        z = g.add("RFFT2D", [g.input(g.random(shape)), g.constant(lengths)], g.tensor("complex64"))
        for part in ("REAL", "IMAG", "COMPLEX_ABS"):
            g.case(part, [z], "float32", label=str(lengths))
    assert_cases_equal_litert(g, backend)


def test_a_complex_tensor_moves_by_its_own_axes(backend):
    g = GraphBuilder()
    x = g.input(g.random((3, 1, 14)) * np.float32(1e25))  # Its squares would overflow.
    z = g.add("RFFT2D", [x, g.constant([1, 16])], g.tensor("complex64"))
    z = g.add("SQUEEZE", [z], g.tensor("complex64"), options("Squeeze", squeeze_dims=[-2]))
    z = g.add("TRANSPOSE", [z, g.constant([1, 0])], g.tensor("complex64"))
    g.case("COMPLEX_ABS", [z], "float32")
    assert_equals_litert(g, backend)


def audio_features(g, window, stride, high=4000):
    audio = g.input(g.random((700, 2)))
    for squared in (False, True):
        settings = {"window_size": window, "stride": stride, "magnitude_squared": squared}
        power = g.tensor("float32", name=f"AudioSpectrogram {window} {squared}")
        g.output(g.add("AudioSpectrogram", [audio], power, custom=flexbuffers.Dumps(settings)))
    settings = {
        "lower_frequency_limit": 20,
        "upper_frequency_limit": high,
        "filterbank_channel_count": 20,
        "dct_coefficient_count": 13,
    }
    inputs, result = [power, g.input(np.array([16000], np.int32))], f"Mfcc {window}"
    result = g.tensor("float32", name=result)
    g.output(g.add("Mfcc", inputs, result, custom=flexbuffers.Dumps(settings)))


def test_audio_features(backend):
    g = GraphBuilder()
    audio_features(g, 480, 110)
    audio_features(g, 64, 100, high=7600)
    assert_cases_equal_litert(g, backend)


def test_bands_above_half_the_sample_rate_are_refused():
    g = GraphBuilder()
    audio_features(g, 64, 100, high=9000)
    with pytest.raises(ef.ModelError, match="sample rate of 16000"):
        ef.load(g.build(), "reference").run(g.feeds)
