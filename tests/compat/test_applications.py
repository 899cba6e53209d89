"""The light part of `python -m benchmarks.applications`, and that it notices wrong results."""

from importlib.util import find_spec

import numpy as np
import pytest

from benchmarks.applications.__main__ import main
from benchmarks.applications.runs import Failure, difference


@pytest.mark.parametrize("name", ["silero_script", "frigate_onnx", "immich", "magika"])
def test_an_application_gives_the_same_results(name, models, monkeypatch):
    if name == "magika" and not find_spec(name):
        pytest.skip("magika is not installed")
    monkeypatch.setenv("EDGEFUSE_MODELS", str(models))
    assert main([name, "--here", "--seconds", "0"]) == 0


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        ([1.0, 2.01], [1.0, 2.0]),
        ([1.0, np.nan], [1.0, 2.0]),
        ([1.0], [1.0, 1.0]),
        ([170_001], [170_000]),
        (["river"], ["rivet"]),
        ([], []),
    ],
)
def test_a_wrong_or_empty_result_fails(actual, expected):
    assert difference([[1.0, 2.0001]], [[1.0, 2.0]]) == pytest.approx(5e-5)
    with pytest.raises(Failure):
        difference([[1.0], actual], [[1.0], expected])
