"""Each application, used as its own manual says. None of this knows of edgefuse.

A function loads the application, and returns its job: a function that gives a list of results.
"""

import os
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from benchmarks.applications import inputs

MINILM = "Xenova/all-MiniLM-L6-v2"
VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def ultralytics(folder):
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=str(folder))
    from ultralytics import YOLO

    # NudeNet's model is a YOLOv8n that ultralytics trained and exported.
    model = YOLO(Path(find_spec("nudenet").origin).with_name("320n.onnx"), task="detect")
    frame = inputs.photo()[..., ::-1].copy()

    def job():
        (found,) = model.predict(frame, imgsz=320, verbose=False)
        boxes = found.boxes.cpu()
        return [boxes.xyxy, boxes.conf, [found.names[int(n)] for n in boxes.cls]]

    return job


def nudenet(folder):
    from nudenet import NudeDetector

    detector, frame = NudeDetector(), inputs.photo()[..., ::-1].copy()
    return lambda: _columns(detector.detect(frame), "class", "score", "box")


def _columns(rows, *keys):
    return [[row[key] for row in rows] for key in keys]


def fastembed(folder):
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    TextEmbedding.add_custom_model(MINILM, PoolingType.MEAN, True, ModelSource(hf=MINILM), 384)
    model = TextEmbedding(MINILM, cache_dir=str(folder / "fastembed"))
    return lambda: list(model.embed(inputs.SENTENCES))


def insightface(folder):
    from insightface.app import FaceAnalysis

    analysis, frame = FaceAnalysis(folder / "models" / "faces"), inputs.photo()[..., ::-1].copy()
    analysis.prepare(0, det_size=(640, 640))
    return lambda: _columns(analysis.get(frame, 2), "bbox", "kps", "det_score", "embedding")


def optimum(folder):
    from optimum.onnxruntime import ORTModelForFeatureExtraction
    from transformers import AutoTokenizer

    model = ORTModelForFeatureExtraction.from_pretrained(
        MINILM, subfolder="onnx", file_name="model.onnx", use_io_binding=True
    )
    tokenize = AutoTokenizer.from_pretrained(MINILM)

    def job():
        tokens = tokenize(list(inputs.SENTENCES), padding=True, return_tensors="pt")
        return [model(**tokens).last_hidden_state.cpu()]

    return job


def sentence_transformers(folder):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(
        MINILM, backend="onnx", model_kwargs={"file_name": "onnx/model.onnx"}
    )
    return lambda: [model.encode(list(inputs.SENTENCES))]


def silero(folder):
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    model, sound = load_silero_vad(onnx=True), torch.from_numpy(inputs.sound())

    def job():
        spans = get_speech_timestamps(sound, model)
        return [*_columns(spans, "start", "end"), model.audio_forward(sound, inputs.RATE)]

    return job


def rapidocr(folder):
    from rapidocr import RapidOCR

    reader, page = RapidOCR(), inputs.page()

    def job():
        found = reader(page)
        return [found.txts, found.scores, found.boxes]

    return job


def piper(folder):
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig

    voice = PiperVoice.load(*(hf_hub_download(VOICE[0], VOICE[1] + x) for x in ("", ".json")))
    settings = SynthesisConfig(noise_scale=0, noise_w_scale=0)  # Runtimes draw different noise.
    return lambda: [x.audio_float_array for x in voice.synthesize(inputs.SENTENCES[0], settings)]


def rembg(folder):
    os.environ["U2NET_HOME"] = str(folder / "models")
    from rembg import new_session, remove

    session = new_session("u2net_custom", model_path=str(folder / "models" / "u2netp.onnx"))
    photo = inputs.photo(320)
    return lambda: [remove(photo, session=session)]


def magika(folder):
    from magika import Magika

    model = Magika()
    files = [Path(os.__file__), *map(inputs.given, ("astronaut.png", "yes_1000ms.wav"))]

    def job():
        found = model.identify_paths(files)
        return [[str(x.output.label) for x in found], [x.score for x in found]]

    return job


def openwakeword(folder):
    from openwakeword import Model

    np.random.seed(0)  # It starts by listening to noise.
    model, speech = Model(vad_threshold=1e-3), inputs.speech()[: 3 * inputs.RATE]

    def job():
        frames = model.predict_clip(speech)
        return [[list(frame.values()) for frame in frames], model.preprocessor.get_features()]

    return job


def faster_whisper(folder):
    """Its filter of silence, which is the part of it that runs on ONNX Runtime."""
    from faster_whisper import vad

    sound = inputs.sound()[: 280 * 512]
    options = vad.VadOptions(min_silence_duration_ms=500)

    def job():
        spans = vad.get_speech_timestamps(sound, options)
        return [*_columns(spans, "start", "end"), vad.get_vad_model()(sound.copy())]

    return job
