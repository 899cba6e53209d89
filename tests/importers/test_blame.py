"""An error says who is at fault: the file, the caller's function, or edgefuse."""

import numpy as np
import pytest

import edgefuse as ef
from edgefuse.importers.onnx.tracer import Tracer
from tests.importers.onnx.builder import Graph


def negation():
    g = Graph()
    return g.file(g.Neg(g.input(np.zeros(3, np.float32))))


@pytest.mark.parametrize("kind", [AttributeError, TypeError, KeyError, AssertionError])
def test_a_bug_in_an_importer_is_not_blamed_on_the_file(monkeypatch, kind):
    def buggy(*arguments):
        raise kind("oops")

    monkeypatch.setattr(Tracer, "_attributes", buggy)
    message = rf"\(Neg\): {kind.__name__}: .*oops.* a fault in edgefuse"
    with pytest.raises(ef.InternalError, match=message) as caught:
        ef.load(negation(), "reference")
    assert isinstance(caught.value, ef.Error) and not isinstance(caught.value, ef.ModelError)
    assert isinstance(caught.value.__cause__, kind)


def test_a_bug_in_a_custom_operator_is_not_blamed_on_edgefuse():
    with pytest.raises(ef.ModelError, match=r"\(Neg\): its function in custom_ops raised Attr"):
        ef.load(negation(), "reference", custom_ops={"Neg": lambda x: x.misspelt})
