"""Arrays, sounds, folders and seeded data, and which input each goes to."""

import wave
from pathlib import Path

import numpy as np
import pytest
import soundfile
from numpy.testing import assert_allclose, assert_array_equal

from tests.graphs import noise

A, B = noise(1, 3), noise(1, 3, seed=1)


def tone(rate):
    return 0.5 * np.sin(2 * np.pi * 400 * np.arange(rate // 100) / rate)


def test_seeded_data_is_announced_and_repeats(edgefuse, echo):
    echo(x="float[batch,length]", ids="int64[batch,length]")
    result = edgefuse("run", "echo.onnx", "-b", "reference")
    assert "seeded random data for x [1, 32], ids [1, 32]" in result.err
    x, ids = edgefuse.fed()
    assert set(ids.ravel()) == {0, 1}
    assert_array_equal(edgefuse.fed()[0], x)
    assert not np.array_equal(edgefuse.fed("--seed", 1)[0], x)
    shapes = [y.shape for y in edgefuse.fed("--shape", "ids=1x7", "--shape", "2,5")]
    assert shapes == [(2, 5), (1, 7)]


@pytest.mark.parametrize(
    "arguments",
    [
        ["a.npy", "b.npy"],
        ["b=b.npy", "a=a.npy"],
        ["b.npy", "--seed", "3", "a=a.npy"],
        ["named.npz"],
        ["numbered.npz"],
        ["case.npz"],
        ["a.npy", f"b={B.tolist()}"],
    ],
)
def test_ways_to_feed_two_inputs(edgefuse, echo, arguments):
    echo(a="float[1,3]", b="float[1,3]")
    np.save("a.npy", A)
    np.save("b.npy", B)
    np.savez_compressed("named.npz", b=B, a=A)
    np.savez("numbered.npz", A, B)
    np.savez("case.npz", out_a=B, in_b=B, in_a=A)
    assert_array_equal(edgefuse.fed(*arguments), [A, B])


@pytest.mark.parametrize("stored", [A.astype(np.float64), A.astype(">f4"), A[0]])
def test_arrays_take_the_type_and_batch_axis(edgefuse, echo, stored):
    echo(x="float[1,3]")
    np.save("x.npy", stored)
    assert_array_equal(edgefuse.fed("x.npy"), A, strict=True)


def test_a_number_fills_an_input(edgefuse, echo):
    echo(state="float[2,3]", rate="int64")
    state, rate = edgefuse.fed("state=0", "rate=16000")
    assert_array_equal(state, np.zeros((2, 3), np.float32), strict=True)
    assert_array_equal(rate, np.array(16000), strict=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["floats.npy", "b=0"], "values that input"),
        (["a=300", "b=0"], "cannot represent"),
        (["a=nowhere.npy"], "is not a file, a number"),
        (["c=1"], 'no input "c"'),
        (["bytes.npy"], 'input "b" (float32 [1, 3]) has no data'),
        (["objects.npy", "b=0"], "cannot read the arrays"),
        (["cut.npy", "b=0"], "cannot read the arrays"),
        (["header.npy", "b=0"], "cannot read the arrays"),
        (["long" * 100], "cannot read longlong"),
        (["others.npz"], "none is named for"),
        (["absent.npy"], "No such file"),
        (["empty"], "has no images"),
        (["--shape", "1,2,3"], "the rank of none"),
        (["a=0", "b=0", "bytes.npy"], "no input of the model is left"),
    ],
)
def test_bad_inputs_are_named(edgefuse, echo, arguments, message):
    echo(a="uint8[1,3]", b="float[1,3]")
    np.save("floats.npy", A)
    np.save("bytes.npy", np.ones((1, 3), np.uint8))
    np.save("objects.npy", np.array([{}, {}, {}]))
    np.savez("others.npz", c=A)
    Path("cut.npy").write_bytes(Path("bytes.npy").read_bytes()[:-1])
    Path("header.npy").write_bytes(Path("bytes.npy").read_bytes().replace(b"}", b"("))
    Path("empty").mkdir()
    assert message in edgefuse.error("run", "echo.onnx", *arguments, "-b", "reference")


def test_a_folder_runs_past_a_damaged_file(edgefuse, echo):
    echo(x="float[1,3]")
    Path("in/deeper").mkdir(parents=True)
    np.save("in/a.npy", A)
    np.save("in/deeper/a.npy", B)
    for name in ("broken.png", "._a.npy", "notes.txt"):
        Path("in", name).write_text("?")
    report = edgefuse.json("run", "echo.onnx", "in", "--save", "out", status=2)
    inputs = [Path(entry["input"]).as_posix() for entry in report["results"]]
    assert inputs == ["in/a.npy", "in/broken.png", "in/deeper/a.npy"]
    assert "broken.png is not an image" in report["results"][1]["error"]
    assert_array_equal(np.load("out/a.npy.npz")["x_out"], A)
    assert_array_equal(np.load("out/deeper/a.npy.npz")["x_out"], B)


@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT"])
def test_sounds_become_one_channel(edgefuse, echo, subtype):
    echo(x="float[batch,time]")
    soundfile.write("tone.wav", tone(16000)[:, None] * [0.5, 1.5], 16000, subtype)
    step = 2**-7 if subtype == "PCM_U8" else 2**-15
    assert_allclose(edgefuse.fed("tone.wav"), tone(16000)[None], atol=step)


def test_sounds_are_resampled(edgefuse, echo):
    echo(x="float[time]")
    soundfile.write("tone.wav", tone(44100), 44100, "FLOAT")
    assert_allclose(edgefuse.fed("tone.wav", "--sample-rate", 16000), tone(16000), atol=1e-5)


def test_sounds_fit_the_input(edgefuse, echo):
    samples = np.array([-32768, -1, 7, 32767], "<i2")
    with wave.open("short.wav", "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(samples.tobytes())
    echo(x="int16[1,6,1]")
    assert_array_equal(edgefuse.fed("short.wav").ravel(), [*samples, 0, 0])
    echo(x="int16[1,3]")
    assert "is cut to the model's 3" in edgefuse("run", "echo.onnx", "short.wav").err
    echo(x="float[1,49,10,1]")
    assert "is not a waveform" in edgefuse.error("run", "echo.onnx", "short.wav")
