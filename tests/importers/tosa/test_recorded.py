"""Files from Arm's tools give the outputs recorded beside them."""

import tarfile

import numpy as np
import pytest

import edgefuse as ef
from conformance.tosa_suite import cases_in
from tests.backends import assert_matches

SHARDS = 10


@pytest.mark.parametrize("name", ["mlperf_kws_int8", "mlperf_resnet8_int8", "mlperf_resnet8_f32"])
def test_converted_model(name, models, backend):
    model = ef.load(models / "tosa" / f"{name}.tosa", backend)
    recorded = np.load(models / "tosa" / f"{name}.npz")
    outputs = model.run({spec.name: recorded[f"in_{spec.name}"] for spec in model.inputs})
    assert {f"out_{name}" for name in outputs} == {k for k in recorded if k.startswith("out_")}
    for name, actual in outputs.items():
        assert_matches(actual, recorded[f"out_{name}"])


@pytest.fixture(scope="module")
def conformance(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("conformance")
    with tarfile.open(models / "tosa" / "conformance_int.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    cases = cases_in(folder)
    assert len(cases) == 1050
    return cases


@pytest.mark.parametrize("shard", range(SHARDS))
@pytest.mark.parametrize("name", ["reference", "cpu"])
def test_integer_conformance(name, shard, conformance):
    faults = {
        case.folder.name: case.differences(case.run(name)) for case in conformance[shard::SHARDS]
    }
    assert not {test: fault for test, fault in faults.items() if fault}
