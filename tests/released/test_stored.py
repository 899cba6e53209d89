"""What users stored with a release opens, whole, in this one. `store.py` says what each file is."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import edgefuse as ef
from tests.api.files import WIDTH, perceptron_bytes
from tests.backends import assert_matches
from tests.graphs import noise
from tests.importers.tflite.oracle import LiteRT, assert_all_match
from tests.released.store import FIRST_FEEDS, accumulator

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/stateful.pickle"))
PERCEPTRON = perceptron_bytes()[1]


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request):
    return request.param


def unpickled(release, name):
    return pickle.loads((release / f"{name}.pickle").read_bytes())


def test_a_model_with_variables_continues(release):
    model, oracle = unpickled(release, "stateful"), LiteRT(accumulator())
    for x in FIRST_FEEDS:
        oracle.run({"x": x})
    for seed in range(2):
        feeds = {"x": noise(3, seed=seed)}
        assert_all_match(model.run(feeds), oracle.run(feeds))
    model.reset()
    assert_all_match(model.run(feeds), LiteRT(accumulator()).run(feeds))


def test_a_sketch_continues(release):
    x = noise(7, WIDTH)
    results = unpickled(release, "sketch").run([x])
    assert_matches(results["y"], np.flipud(PERCEPTRON(np.maximum(-x, 0) * 2)[:, :5] + 1))
    assert_matches(results["total"], np.float32([102, 202, 302]) + x.sum(0)[:3])


def test_custom_operators_come_along(release):
    x = np.float32([1, 2, 3, 4])
    assert_matches(unpickled(release, "custom").run([x])["y"], -x[::-1])


def test_an_exported_file_runs(release):
    x = noise(4, WIDTH)
    (y,) = ef.load(release / "perceptron.tosa", "cpu").run([x]).values()
    assert_matches(y, PERCEPTRON(x))
