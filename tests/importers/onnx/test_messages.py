"""Reading a file needs ONNX's messages, and not its package."""

import subprocess
import sys

from onnx import onnx_ml_pb2

from edgefuse.importers.onnx.messages import pb
from tests.api.files import perceptron_bytes

PROCESS = """
import sys, edgefuse as ef
ef.load(sys.stdin.buffer.read(), "cpu", cache=False)
assert not {"onnx", "ml_dtypes"} & set(sys.modules)
import onnx
from edgefuse.importers.onnx.messages import pb
assert pb.ModelProto is onnx.ModelProto
"""


def test_compiling_a_float_model_leaves_onnx_to_be_imported_later():
    subprocess.run([sys.executable, "-c", PROCESS], input=perceptron_bytes(4)[0], check=True)


def test_the_messages_are_those_of_the_package():
    assert pb.ModelProto is onnx_ml_pb2.ModelProto
