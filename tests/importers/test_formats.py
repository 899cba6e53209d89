"""Files that people bring by mistake."""

import gzip
import io
import pickle
import tarfile
import zipfile

import numpy as np
import onnx.parser
import pytest

import edgefuse as ef
from edgefuse.importers.labels import decode, parse_labels


def zipped(member):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr(zipfile.ZipInfo(member), b"content")
    return stream.getvalue()


def tarred():
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("model.tflite"))
    return stream.getvalue()


_TORCH_MAGIC = 0x1950A86A20F9469CFC6C
WRONG_FILES = {
    "is empty": b"",
    "cut short": b"\x1c\0\0\0TF",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n",
    "an HTML": "\ufeff\n<!DOCTYPE html><title>404 \N{EN DASH} Not Found</title>".encode(),
    "XML page": b'<?xml version="1.0"?><Error><Code>AccessDenied</Code></Error>',
    "is text": b'{"error": "Invalid username or password."}\n',
    "zip archive": zipped("model.tflite"),
    "PyTorch checkpoint": zipped("resnet/data.pkl"),
    "torch.onnx.export": pickle.dumps(_TORCH_MAGIC, 2),
    "pickle": pickle.dumps({"weights": [1.0]}),
    "Keras": zipped("metadata.json"),
    "HDF5": b"\x89HDF\r\n\x1a\n" + bytes(20),
    "compressed": gzip.compress(b"model", mtime=0),
    "archive": tarred(),
    "safetensors": (40).to_bytes(8, "little") + b'{"w":{"dtype":"F32"',
    "image": b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR",
    "unfinished download": bytes(4096),
}


@pytest.mark.parametrize("cause", WRONG_FILES)
def test_the_error_names_the_file_and_what_it_is(tmp_path, cause):
    path = tmp_path / "net.tflite"
    path.write_bytes(WRONG_FILES[cause])
    with pytest.raises(ef.ModelError, match=f"^net.tflite .*{cause}"):
        ef.load(path, "reference")


@pytest.mark.parametrize("producer", ["TOSA tools", "ORTModule"])
def test_the_producer_of_an_onnx_file_is_no_identifier(producer):
    header = f'<ir_version: 9, producer_name: "{producer}", opset_import: ["" : 19]>'
    model = onnx.parser.parse_model(header + "g (float[1] x) => (float[1] y) { y = Neg (x) }")
    assert ef.load(model.SerializeToString(), "reference").run([np.float32([2])])["y"] == -2


@pytest.mark.parametrize(
    "name",
    [
        "mlperf_kws_int8.tflite",
        "ppocr_cls.onnx",
        "tosa/mlperf_kws_int8.tosa",
        "circle/tico_cnn_f32.circle",
    ],
)
def test_a_cut_download_says_so(models, name):
    data = (models / name).read_bytes()
    for size in np.linspace(9, len(data) - 16, 12).astype(int):
        with pytest.raises(ef.ModelError, match="cut short"):
            ef.load(data[:size], "reference")


@pytest.mark.parametrize(
    ("data", "labels"),
    [
        (b"cat\ndog\n", ["cat", "dog"]),
        (b"\xef\xbb\xbfcat\r\n\r\nhot dog\r\n\r\n", ["cat", "", "hot dog"]),
        (b"0  person\n1  bicycle\n3  stop sign\n", ["person", "bicycle", "", "stop sign"]),
        (b"1:tench, Tinca tinca\n0:background", ["background", "tench, Tinca tinca"]),
        (b"1. cat\n2. dog", ["", "cat", "dog"]),
        (b"0\n1\n2\n", ["0", "1", "2"]),
        (b"20 km/h\n30 km/h\n", ["20 km/h", "30 km/h"]),
        (b"1 euro\n2 euro\n1 cent\n", ["1 euro", "2 euro", "1 cent"]),
        (b'[PAD]\n#\n##ing\n"\n,\n', ["[PAD]", "#", "##ing", '"', ","]),
        (b"#cats\n#dogs\n", ["#cats", "#dogs"]),
        (b"", []),
    ],
)
def test_label_files(data, labels):
    assert parse_labels(decode(data)) == labels
