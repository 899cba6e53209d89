"""Each example, run as a program, against an answer from elsewhere."""

import json
import runpy
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import soundfile
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from PIL import ExifTags, Image

from benchmarks.language.speech import SENTENCE, utterance
from conformance.onnx_models import PIPER
from tests.hub import require_hub

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(monkeypatch, capsys, tmp_path):
    """Runs one, and returns the lines that it prints."""
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    return run


def test_classify(example, models):
    files = ("mobilenet_v2_int8.tflite", "chelsea_cat.png", "imagenet_labels.txt")
    # LiteRT's reference kernels give it 200 of 256.
    assert example("classify.py", *(models / name for name in files))[0] == " 78.1%  Egyptian cat"


def test_detect(example, models):
    """A video of three frames, beside a photo that is stored on its side."""
    av = pytest.importorskip("av")
    with av.open("video.mp4", "w") as video:
        stream = video.add_stream("mpeg4", width=600, height=400, bit_rate=1 << 24)
        frame = av.VideoFrame.from_image(Image.open(models / "coffee.png").convert("RGB"))
        for each in (frame, frame, frame, None):
            video.mux(stream.encode(each))
    cat, exif = Image.open(models / "chelsea_cat.png").convert("RGB"), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    cat.rotate(90, expand=True).save("cat.jpg", exif=exif, quality=95)
    path, labels = models / "ssd_mobilenet_v1_uint8.tflite", models / "coco_labels.txt"
    lines = example("detect.py", path, "video.mp4", "cat.jpg", labels, "boxes.png")

    with av.open("video.mp4") as video:
        coffee = next(video.decode()).to_image()
    peer = Interpreter(str(path), experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    peer.allocate_tensors()
    for name, photo, places in (
        ("cat", cat, ["frame 0 of stream 1"]),
        ("cup", coffee, [f"frame {n} of stream 0" for n in range(3)]),
    ):
        whole = (0, 0, *photo.size)  # Unlike `resize`, this does no antialiasing.
        image = photo.transform((300, 300), Image.EXTENT, whole, Image.Resampling.BILINEAR)
        peer.set_tensor(peer.get_input_details()[0]["index"], np.array([image]))
        peer.invoke()
        expected = peer.get_tensor(peer.get_output_details()[0]["index"])[0, 0, [1, 0, 3, 2]]
        for place in places:
            best = next(line for line in lines if place in line)
            left, top, _, bottom = box = json.loads(best.partition(" at ")[2])
            assert best.startswith(name)
            # The frames differ in their last bits, which moves an 8-bit model's boxes.
            np.testing.assert_allclose(np.divide(box, photo.size * 2), expected, atol=0.05)
    assert Image.open("boxes.png").getpixel((left, (top + bottom) // 2)) == (0x18, 0x66, 0xC9)


@pytest.mark.parametrize(
    ("script", "model", "labels", "more"),
    [
        ("classify.py", "mobilenet_v1_025_128_uint8.tflite", "imagenet_labels.txt", []),
        ("detect.py", "ssd_mobilenet_v1_uint8.tflite", "coco_labels.txt", ["boxes.png"]),
    ],
)
def test_a_label_too_many_is_refused(example, models, capsys, script, model, labels, more):
    if script == "detect.py":
        pytest.importorskip("av")
    Path("shifted.txt").write_text("???\n" + (models / labels).read_text())
    with pytest.raises(SystemExit):
        example(script, models / model, models / "chelsea_cat.png", "shifted.txt", *more)
    assert "lines, and the model" in capsys.readouterr().err


def test_custom_workload(example):
    before = np.full((40, 50, 3), 100, np.uint8)
    after = before.copy()
    after[10:20, 10:30] = 200
    for name, frame in (("before.png", before), ("after.png", after)):
        Image.fromarray(frame).save(name)
    lines = example("custom_workload.py", "before.png", "after.png", "moved.png")

    taps = np.array([1, 4, 6, 4, 1]) / 16
    change = after[..., 0] - 100.0
    for axis in (0, 1):
        change = np.apply_along_axis(np.convolve, axis, change, taps, "same")
    expected = np.where(change[..., None] > 20, (after + np.array([255, 0, 0])) // 2, after)
    np.testing.assert_array_equal(Image.open("moved.png"), expected)
    assert lines[0] == f"{(change > 20).mean():.1%} of the picture has moved."


def test_embed(example):
    tokenizers = pytest.importorskip("tokenizers", "1")
    repository = "hf://Xenova/all-MiniLM-L6-v2"
    session = onnxruntime.InferenceSession(require_hub(f"{repository}/onnx/model.onnx"))
    tokenizer = tokenizers.Tokenizer.from_file(require_hub(f"{repository}/tokenizer.json"))

    def vector(sentence):
        ids = np.array([tokenizer.compile().encode(sentence, padding=None).ids])
        feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        mean = session.run(None, feeds)[0][0].mean(axis=0)
        return mean / np.linalg.norm(mean)

    question, far, near = (
        "What do cats eat?",
        "The train is late again today.",
        "Feed kittens meat.",
    )
    rows = [line.split(maxsplit=1) for line in example("embed.py", question, far, near)]
    assert [sentence for _, sentence in rows] == [near, far]
    for score, sentence in rows:
        assert float(score) == pytest.approx(vector(question) @ vector(sentence), abs=6e-4)


def test_transcribe(example):
    """A synthetic voice says a sentence twice, the second time across the end of a window."""
    pytest.importorskip("tokenizers", "1")
    require_hub("hf://Xenova/whisper-tiny/config.json")
    require_hub(f"hf://{'/'.join(PIPER)}")
    speech, rate = utterance()
    channels = np.zeros((36 * rate, 2))
    for side, second in enumerate((1, 28)):
        channels[second * rate :][: len(speech), side] = speech
    soundfile.write("talk.wav", channels, rate)
    lines = example("transcribe.py", "talk.wav", "--backend", "cpu")
    spoken = SENTENCE.replace(",", "")
    assert [line.replace(",", "") for line in lines] == [spoken] * 2
