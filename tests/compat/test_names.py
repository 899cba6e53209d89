"""Each public name of the real packages is in the drop-in, or in the docs' list of what is not."""

import inspect
import re
from fnmatch import fnmatchcase
from importlib import import_module
from pathlib import Path

import onnxruntime
import pytest

PAGE = (Path(__file__).parents[2] / "docs" / "migrating.md").read_text("utf-8")
TABLE = PAGE.partition("## Names that are missing")[2].partition("|---")[2].partition("\n\n")[0]
ABSENT = re.findall(r"`([\w*.]+)`", TABLE)
MODULES = {
    "onnxruntime": "onnxruntime",
    "onnxruntime.capi.onnxruntime_pybind11_state": "onnxruntime.capi.onnxruntime_pybind11_state",
    "ai_edge_litert.interpreter": "litert.interpreter",
}


def public(thing):
    return {name: getattr(thing, name) for name in dir(thing) if not name.startswith("_")}


def members(kind):
    """With the attributes that instances get."""
    sources = [inspect.getsource(x) for x in kind.__mro__ if x.__module__.startswith("edgefuse")]
    assigned = re.findall(r"self\.(\w+) =", "".join(sources))
    tables = [getattr(kind, name, ()) for name in ("__dataclass_fields__", "__members__")]
    return {*dir(kind), *assigned, "name", "value"}.union(*tables)


def missing(theirs, ours):
    """Of the native module, applications use the exceptions and what the package itself has."""
    real, drop_in = import_module(theirs), import_module(f"edgefuse.compat.{ours}")
    for name, thing in public(real).items():
        is_error = inspect.isclass(thing) and issubclass(thing, Exception)
        if "capi" in theirs and not (is_error or inspect.isclass(getattr(onnxruntime, name, 0))):
            continue
        if not hasattr(drop_in, name):
            yield from [name] * (not inspect.ismodule(thing))
        elif inspect.isclass(thing) and "capi" not in theirs:
            known = members(getattr(drop_in, name))
            yield from (f"{name}.{member}" for member in public(thing) if member not in known)


@pytest.mark.parametrize(("theirs", "ours"), MODULES.items())
def test_every_name_is_there_or_listed(theirs, ours):
    names = missing(theirs, ours)
    assert [x for x in names if not any(fnmatchcase(x, pattern) for pattern in ABSENT)] == []


def test_nothing_that_is_listed_is_there():
    names = [name for pair in MODULES.items() for name in missing(*pair)]
    assert [x for x in ABSENT if not any(fnmatchcase(name, x) for name in names)] == []
