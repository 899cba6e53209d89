"""The benchmarks notice wrong answers and compiles."""

import numpy as np
import pytest

from benchmarks.language import answers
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


class _Guesser:
    """Gives token 0 a logit of `level`, and some noise that is the same throughout a passage."""

    def __init__(self, level, noise, seed):
        self.level, self.noise, self.random, self.read = (
            level,
            noise,
            np.random.default_rng(seed),
            0,
        )

    def reset(self):
        pass

    def feed(self, tokens):
        self.read += 1
        logit = self.level + self.noise * self.random.standard_normal()
        return np.tile([logit, 10.0], (len(tokens), 1))


@pytest.mark.parametrize(
    ("level", "noise", "passages", "wrong"),
    [
        (0, 0, range(16, 17), False),
        (0.02, 0, range(16, 17), True),
        (0, 0.05, range(300, 500), False),
        (-0.02, 0.05, range(300, 500), True),
        (np.nan, 0, range(16, 17), True),
    ],
)
def test_perplexities_are_read_until_noise_cannot_hide_a_percent(level, noise, passages, wrong):
    ours = _Guesser(level, noise, 0)
    _, faults = answers.perplexities(ours, _Guesser(0, 0, 1), [0] * 256 * 1000)
    assert bool(faults) == wrong
    assert ours.read in passages
