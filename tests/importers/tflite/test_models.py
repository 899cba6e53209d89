"""Real models, against LiteRT's reference kernels."""

import numpy as np
import pytest
from PIL import Image

import edgefuse as ef
from edgefuse.importers import Request, open_model
from tests.importers.tflite.oracle import LiteRT, assert_all_match
from tests.importers.tflite.variations import sample_on_opencl

MODELS = """
    blazeface_short_fp16 deeplabv3_mnv2_05_uint8 ds_cnn_kws_int16x8 dtln_stage1_hybrid
    esrgan_distilled_hybrid micro_speech_lstm_int8 mlperf_anomaly_int8 mlperf_kws_int8
    mlperf_resnet8_f32 mlperf_resnet8_int8 mlperf_vww_int8 mnist_lstm_f32
    mobilenet_v1_025_128_uint8 mobilenet_v2_int8 mobilenet_v2_uint8 movenet_lightning_int8
    selfie_segmentation_fp16 ssd_mobilenet_v1_uint8
""".split()  # noqa: SIM905
QUICK_TO_BUILD = "ds_cnn_kws_int16x8", "micro_speech_lstm_int8", "mlperf_resnet8_int8"
PHOTOS = "astronaut.png", "chelsea_cat.png"
SATURATING = "SOFTMAX", "LOGISTIC", "ARG_MAX", "TFLite_Detection_PostProcess"


def photo(path, shape, dtype):
    """The picture as a tensor of any shape: whole if that is an image's, else its first pixels."""
    image = Image.open(path).convert("RGB")
    if len(shape) == 4 and shape[3] == 3:
        image = image.resize((shape[2], shape[1]))
    pixels = np.resize(np.asarray(image), shape)
    if dtype.kind == "f":
        return (pixels / 255).astype(dtype)
    info = np.iinfo(dtype)
    return (pixels.astype(np.int32) * ((info.max - info.min) // 255) + info.min).astype(dtype)


def noise(rng, shape, dtype):
    if dtype.kind == "f":
        return rng.random(shape, dtype)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def telling_tensors(data):
    """The outputs, and what goes into each operator whose saturation could hide a wrong value."""
    file = open_model(memoryview(data), Request())
    hidden = [
        tensor.name
        for operation in file.contents.subgraphs[0].operations
        if operation.operator in SATURATING
        for tensor in operation.inputs
        if tensor.data is None
    ]
    return list(dict.fromkeys([*(spec.name for spec in file.outputs), *hidden[-2:]]))


def test_every_model_is_listed(models):
    assert sorted(path.stem for path in models.glob("*.tflite")) == MODELS


@pytest.mark.every_backend
@pytest.mark.parametrize("name", MODELS)
def test_model_equals_litert(models, name, backend):
    """One model takes the runs in turn, so the recurrent ones carry their state through them."""
    sample_on_opencl(backend, name in QUICK_TO_BUILD, slow=("opencl", "vulkan"))
    data = (models / f"{name}.tflite").read_bytes()
    if b"Convolution2DTransposeBias" in data:
        names, oracle = None, LiteRT(data, xnnpack=True)
    else:
        names, oracle = telling_tensors(data), LiteRT(data, every_layer=True)
    inputs = [
        (detail["name"], tuple(detail["shape"]), np.dtype(detail["dtype"]))
        for detail in oracle.interpreter.get_input_details()
    ]
    rng = np.random.default_rng(0)
    runs = [{key: photo(models / file, *kind) for key, *kind in inputs} for file in PHOTOS]
    runs.append({key: noise(rng, *kind) for key, *kind in inputs})
    model = ef.load(data, backend, outputs=names)
    for feeds in runs:
        tolerance = 5e-2 if "hybrid" in name else 1e-4
        assert_all_match(model.run(feeds), oracle.run(feeds, names), tolerance)
    if backend != "reference":
        assert {kernel.backend for kernel in model.plan.kernels} == {backend}
