"""The cycle collector rests during a compilation, and is left as it was found."""

import gc
import weakref

import pytest

from edgefuse.compiler.garbage import collect_recent_cycles, paused_collector


@pytest.fixture(autouse=True)
def running_collector():
    yield
    gc.enable()


@pytest.mark.parametrize("was_running", [True, False])
def test_an_error_leaves_the_collector_as_it_was(was_running):
    (gc.enable if was_running else gc.disable)()
    with pytest.raises(KeyError), paused_collector():
        raise KeyError
    assert gc.isenabled() == was_running


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_pauses_that_overlap_end_with_it_running(order):
    pauses = [paused_collector(), paused_collector()]
    for pause in pauses:
        pause.__enter__()
    assert not gc.isenabled()
    for n in order:
        pauses[n].__exit__(None, None, None)
    assert gc.isenabled()


def test_cycles_are_freed_during_a_pause():
    class Cycle:
        def __init__(self):
            self.itself = self

    with paused_collector():
        cycle = weakref.ref(Cycle())
        assert cycle() is not None
        collect_recent_cycles()
        assert cycle() is None
