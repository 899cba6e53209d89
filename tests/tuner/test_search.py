"""The tuner, with real kernels and staged clocks."""

from dataclasses import replace

import pytest

from edgefuse import progress
from edgefuse.compiler.pipeline import compile_graph
from edgefuse.errors import DeviceError
from edgefuse.options import Options
from edgefuse.runtime.discovery import drivers
from edgefuse.tuner import search, tune
from edgefuse.tuner.trial import Trial
from tests.gpus import GPU_BACKENDS, driver_of
from tests.graphs import graph_of, noise
from tests.templates.gpu.cases import layer


def two_layers():
    return graph_of(lambda x: layer(layer(x, 4, 1), 8, 1), [noise(1, 3, 4)])


@pytest.fixture(params=GPU_BACKENDS)
def driver(request, monkeypatch):
    """On it there are three rounds, and each round's kernels are faster than the last's."""
    clock = iter(range(9, 0, -1))
    monkeypatch.setattr(search, "MOST_CANDIDATES", 3)
    monkeypatch.setattr(search, "_is_faster", lambda *_: True)
    monkeypatch.setattr(Trial, "group_seconds", lambda _: dict.fromkeys((0, 1), next(clock)))
    return driver_of(request.param)


def spoil_round(monkeypatch, choice, change):
    def compile_spoiled(graph, target, options):
        program = compile_graph(graph, target, options)
        return change(program) if options.choices == (choice, choice) else program

    monkeypatch.setattr(search, "compile_graph", compile_spoiled)


def test_the_fastest_wins_and_progress_is_shown(driver):
    reports = []
    with progress.watching(lambda *report: reports.append(report)):
        assert tune(two_layers(), driver, Options(), {}).choices == (2, 2)
    assert reports == [("tuning", n, 3) for n in range(4)]


def test_a_wrong_candidate_is_rejected_alone(driver, monkeypatch):
    def with_wrong_first_layer(program):
        reads = program.groups[0].reads
        wrong = {n: x * 1.01 if n in reads else x for n, x in program.constants.items()}
        return replace(program, constants=wrong)

    spoil_round(monkeypatch, 2, with_wrong_first_layer)
    assert tune(two_layers(), driver, Options(), {}).choices == (1, 2)


def test_a_round_that_the_driver_refuses_is_passed_over(driver, monkeypatch):
    def refuse(program):
        raise DeviceError("out of resources")

    spoil_round(monkeypatch, 2, refuse)
    assert tune(two_layers(), driver, Options(), {}).choices == (1, 1)


def test_no_round_starts_after_the_time_is_up(driver, monkeypatch):
    monkeypatch.setattr(search, "SECONDS", 0)
    assert tune(two_layers(), driver, Options(), {}) == Options()


def test_choices_that_are_slower_together_are_dropped(driver, monkeypatch):
    monkeypatch.setattr(search, "_is_faster", lambda *_: False)
    assert tune(two_layers(), driver, Options(), {}) == Options()


@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_every_group_is_timed(backend):
    driver = driver_of(backend)
    trial = Trial(compile_graph(two_layers(), driver.target, Options()), driver, {})
    seconds = trial.group_seconds()
    assert list(seconds) == [0, 1]
    assert min(*seconds.values(), trial.run_seconds()) > 0


def test_a_processor_has_nothing_to_tune():
    assert tune(two_layers(), drivers("cpu")[0], Options(), {}) == Options()
