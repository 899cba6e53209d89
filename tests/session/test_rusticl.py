"""Debian 13's rusticl, whose compiler has a known fault. `.ci/rusticl` runs these tests in it."""

import os

import numpy as np
import pytest

import edgefuse as ef
from edgefuse.session import health
from tests.session.test_health import before_the_check

WITHOUT_WORKAROUND = """
from edgefuse.printers.c_dialects import Dialect, OpenCL
OpenCL.chooser, OpenCL.guarded_loader = Dialect.chooser, Dialect.guarded_loader
"""


@pytest.fixture
def device(monkeypatch):
    monkeypatch.setattr(health, "_faults", {})
    if os.environ.get("RUSTICL_ENABLE") != "llvmpipe":
        pytest.skip("it needs rusticl, which .ci/rusticl provides")
    (device,) = (x for x in ef.devices() if "llvmpipe" in x.name)
    return device


def test_the_short_check_catches_the_fault(device, monkeypatch):
    assert {x.verdict for x in health.check(device._driver, None, is_short=True)} == {"ok"}
    before_the_check(monkeypatch, WITHOUT_WORKAROUND)
    monkeypatch.setattr(health, "_PATIENCE", 30)
    assert any(x.is_fault for x in health.check(device._driver, None, is_short=True))


@pytest.mark.parametrize(
    "name",
    [
        "mlperf_resnet8_int8",
        "mlperf_kws_int8",
        "mlperf_anomaly_int8",
        "mlperf_vww_int8",
        "micro_speech_lstm_int8",
        "ds_cnn_kws_int16x8",
        "mobilenet_v1_025_128_uint8",
    ],
)
def test_integer_models_give_litert_s_bits(device, models, name):
    litert = pytest.importorskip("ai_edge_litert.interpreter")
    path = str(models / f"{name}.tflite")
    peer = litert.Interpreter(path, experimental_op_resolver_type=litert.OpResolverType.BUILTIN_REF)
    peer.allocate_tensors()
    (spec,), (result,) = peer.get_input_details(), peer.get_output_details()
    limits = np.iinfo(spec["dtype"])
    x = np.random.default_rng(0).integers(limits.min, limits.max, spec["shape"], spec["dtype"])
    peer.set_tensor(spec["index"], x)
    peer.invoke()
    (y,) = ef.load(path, device, cache=False).run([x]).values()
    np.testing.assert_array_equal(y, peer.get_tensor(result["index"]))
