"""The benchmark of changing shapes notices wrong answers and compiles."""

import numpy as np
import pytest

from benchmarks.shapes import graphs, runtimes
from benchmarks.shapes.bench import Bench
from benchmarks.shapes.process import replay


@pytest.mark.parametrize(
    ("actual", "expected", "wrong"),
    [
        ([1.0, 2.0], [1.0, 2.00001], False),
        ([1.0, 2.0], [1.0, 2.01], True),
        ([1.0, np.nan], [1.0, 2.0], True),
        ([1.0], [1.0, 1.0], True),
        ([170_001], [170_000], True),
        (["river"], ["rivet"], True),
    ],
)
def test_a_wrong_answer_in_any_run_is_a_failure(actual, expected, wrong):
    bench, right = Bench(None, None, None, quick=True), [np.ones(2)]
    bench.check("model", [right, [np.array(actual)], right], [right, [np.array(expected)], right])
    assert bool(bench.failures) == wrong


def test_a_run_that_compiles_is_noticed():
    runtime = runtimes.Edgefuse(1, "cpu")
    feed = {"x": np.ones((256, 16), np.float32), "k": np.array([3])}
    runtime.watched(lambda: runtime.load(graphs.tail(), cache=False)(feed))()
    assert "compiling" in runtime.compiles


def test_a_new_process_gives_its_answers(tmp_path):
    x = np.arange(256 * 16, dtype=np.float32).reshape(256, 16)
    feeds = [{"x": x, "k": np.array([3])}] * 2
    record = replay(runtimes.model, runtimes.Edgefuse(1, "cpu"), graphs.tail(), feeds, tmp_path)
    np.testing.assert_array_equal(record.outputs, [[2 * x[-3:]]] * 2)
