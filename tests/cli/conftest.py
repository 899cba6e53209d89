"""Runs the command line in this process, in a scratch folder, on small models built here."""

import json
from typing import NamedTuple

import numpy as np
import onnx
import pytest

from edgefuse.cli import main


class Result(NamedTuple):
    status: int
    out: str
    err: str


class Command:
    def __init__(self, capsys):
        self._capsys = capsys

    def __call__(self, *arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return Result(status, *self._capsys.readouterr())

    def json(self, *arguments, status=0):
        result = self(*arguments, "--json")
        assert result.status == status, result.err
        return json.loads(result.out, parse_constant=pytest.fail)

    def error(self, *arguments):
        """The one message of a command that must fail."""
        status, out, err = self(*arguments)
        assert (status, out) == (2, "")
        assert "Traceback" not in err
        return err.splitlines()[-1]

    def fed(self, *arguments):
        """What `echo.onnx` was fed."""
        self.json("run", "echo.onnx", *arguments, "-b", "reference", "--save", "fed.npz")
        with np.load("fed.npz") as saved:
            arrays = list(saved.values())
        return arrays[0] if len(arrays) == 1 else arrays


@pytest.fixture
def edgefuse(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Command(capsys)


@pytest.fixture
def write_model(edgefuse):
    """Writes a graph in ONNX's text form."""

    def write(text, name="model.onnx"):
        onnx.save(onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 19]> {text}'), name)
        return name

    return write


@pytest.fixture
def echo(write_model):
    """Writes `echo.onnx`, which returns its inputs: `echo(x="float[1,3]")`."""

    def write(**types):
        inputs = ", ".join(f"{kind} {name}" for name, kind in types.items())
        outputs = ", ".join(f"{kind} {name}_out" for name, kind in types.items())
        nodes = " ".join(f"{name}_out = Identity({name})" for name in types)
        write_model(f"echo ({inputs}) => ({outputs}) {{ {nodes} }}", "echo.onnx")

    return write
