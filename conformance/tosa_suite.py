"""Runs Arm's TOSA 1.0 conformance suites on one backend.

    python conformance/tosa_suite.py FOLDER --backend cpu --tools TOSA_TOOLS_ENVIRONMENT/bin

The suites are generated into FOLDER on first use, and the reference model's results are kept there.
The exit status is 1 if an integer test fails, or over 5% of the floating-point ones.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

import edgefuse as ef
from edgefuse.exporters.tosa.writing import serialize
from edgefuse.importers.tosa.parsing import parse


@dataclass(frozen=True)
class Suite:
    profile: str
    extensions: tuple[str, ...]
    exact: bool
    """Whether results must equal the reference's. If not, `tosa_verify` judges them."""
    needed: float
    """The share of tests that must pass."""


SUITES = {
    "int": Suite("int", ("doubleround", "controlflow", "variable", "int16", "int4"), True, 1.0),
    "fp": Suite("fp", ("fft", "controlflow", "variable"), False, 0.95),
}


@dataclass(frozen=True)
class Tools:
    """An environment with `tosa-tools` installed."""

    bin: Path

    @cached_property
    def native(self) -> Path:
        """The programs themselves, and the schema. Those in `bin` start Python first."""
        code = "import tosa_tools; print(*tosa_tools.__path__)"
        return Path(self._check([self.bin / "python", "-c", code]).strip()) / "bin"

    def _check(self, command: list[Any]) -> str:
        path = f"{self.bin}{os.pathsep}{os.environ.get('PATH', '')}"
        done = subprocess.run(
            command, capture_output=True, text=True, env={**os.environ, "PATH": path}
        )
        if done.returncode:
            raise RuntimeError(f"{Path(command[0]).name}: {done.stdout}{done.stderr}".strip())
        return done.stdout

    def run(self, program: str, *arguments: object) -> None:
        """Raises RuntimeError, with the program's output, if it fails."""
        self._check([self.native / program, *map(str, arguments)])

    def generate(self, suite: Suite, folder: Path, jobs: int) -> None:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            self._check([
                self.bin / "tosa_verif_conformance_generator",
                *("--tosa-version", "1.0.2", "--test-type", "both", "--output-type", "binary"),
                *("--profile", f"tosa-pro-{suite.profile}"),
                *("--extension", *(f"tosa-ext-{name}" for name in suite.extensions)),
                *("--build-directory", f"{scratch}/build", "--output-directory", f"{scratch}/out"),
                *("--jobs", str(jobs)),
            ])  # fmt: skip
            shutil.move(f"{scratch}/out", folder)


def with_first_operand_fed(data: bytes) -> tuple[bytes, dict[str, Any]]:
    """A graph of constants alone is worked out while it loads, and would test no backend."""
    blocks = parse(memoryview(data), "the test")
    main = blocks["main"]
    constants = {op.name: op for op in main.operations if op.operator == "CONST"}
    fed = [op.inputs[0] for op in main.operations if op.inputs and op.inputs[0] in constants][:1]
    operations = tuple(op for op in main.operations if op.name not in fed)
    tensors = {**main.tensors, **{x.name: replace(x, data=b"") for x in main.declared(fed)}}
    blocks["main"] = replace(main, operations=operations, tensors=tensors, inputs=tuple(fed))
    named = [replace(block, name=name) for name, block in blocks.items()]
    return serialize(named), {x.name: x.array() for x in main.declared(fed)}


@dataclass(frozen=True)
class Case:
    """One test: a folder with a graph, its inputs and a description."""

    folder: Path

    @cached_property
    def description(self) -> Any:
        return json.loads((self.folder / "desc.json").read_text())

    @property
    def is_invalid(self) -> bool:
        """Whether the graph breaks a rule, and must be refused."""
        return bool(self.description["expected_failure"])

    def files(self, side: str) -> dict[str, Path]:
        """The inputs (`ifm`) or the reference's outputs (`ofm`), by the tensor's name."""
        names, files = self.description[f"{side}_name"], self.description[f"{side}_file"]
        return {name: self.folder / file for name, file in zip(names, files, strict=True)}

    def graph(self) -> tuple[bytes, dict[str, Any]]:
        """The file and its inputs. If it has none, its first operand is made one."""
        data = (self.folder / self.description["tosa_file"]).read_bytes()
        if self.is_invalid:
            return data, {}
        feeds = {name: np.load(file) for name, file in self.files("ifm").items()}
        return (data, feeds) if feeds else with_first_operand_fed(data)

    def run(self, backend: str) -> dict[str, Any]:
        data, feeds = self.graph()
        with ef.load(data, backend, cache=False) as model:
            return {} if self.is_invalid else model.run(feeds)

    def differences(self, outputs: dict[str, Any]) -> str | None:
        for name, file in self.files("ofm").items():
            actual, expected = outputs[name], np.load(file)
            if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
                return (
                    f"{name} is {actual.dtype}{actual.shape}, not {expected.dtype}{expected.shape}"
                )
            if wrong := np.count_nonzero(actual != expected):
                return f"{wrong} of the {expected.size} elements of {name} differ"
        return None

    def bounds(self, result: Path) -> list[Path]:
        """The file of error bounds that goes with a result, if the test has one."""
        required = self.description["test_requirements"]["bounds_file_required"]
        return [result.with_name(f"bounds_{result.name}")] if required else []

    @property
    def has_results(self) -> bool:
        """The reference model writes bounds long after results, and may be stopped in between."""
        results = self.files("ofm").values()
        return all(file.exists() for result in results for file in (result, *self.bounds(result)))

    def verify(self, outputs: dict[str, Any], tools: Tools) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            for name, file in self.files("ofm").items():
                np.save(ours := Path(scratch, file.name), outputs[name])
                tools.run(
                    "tosa_verify",
                    *("--test_desc", self.folder / "desc.json", "--ofm_name", name),
                    *("--imp_result_file", ours, "--ref_result_file", file),
                    *(f"--bnd_result_file={bounds}" for bounds in self.bounds(file)),
                )

    def fault(self, suite: Suite, backend: str, tools: Tools) -> str | None:
        """Why the test fails, if it does."""
        try:
            outputs = self.run(backend)
        except ef.ModelError as error:
            return None if self.is_invalid else str(error)
        if self.is_invalid:
            return f"not refused: {self.description['expected_failure_desc']}"
        if not self.has_results:
            tools.run(
                "tosa_reference_model",
                *("--test_desc", self.folder / "desc.json"),
                f"--precise_mode={int(not suite.exact)}",
            )
        if suite.exact:
            return self.differences(outputs)
        self.verify(outputs, tools)
        return None


def cases_in(folder: Path, pattern: str = "*") -> list[Case]:
    return [Case(path.parent) for path in sorted(folder.glob(f"**/{pattern}/desc.json"))]


def run_suite(name: str, cases: list[Case], backend: str, tools: Tools) -> bool:
    passed: Counter[bool] = Counter()
    for case in cases:
        try:
            fault = case.fault(SUITES[name], backend, tools)
        except Exception as error:  # One test's failure must not hide the others' results.
            fault = f"{type(error).__name__}: {error}"
        passed[case.is_invalid] += fault is None
        if fault is not None:
            print(f"FAILED {case.folder.name}: {' '.join(fault.split())[:300]}", flush=True)
    total = Counter(case.is_invalid for case in cases)
    print(
        f"{name} on {backend}: {passed[False]} of {total[False]} valid graphs pass, "
        f"and {passed[True]} of {total[True]} invalid ones are refused",
        flush=True,
    )
    needed = SUITES[name].needed
    return bool(cases) and all(passed[kind] >= needed * total[kind] for kind in total)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--match", default="*", help="run only tests whose names fit this pattern")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="for the generator")
    parser.add_argument("--tools", type=Path, default=os.environ.get("EDGEFUSE_TOSA_TOOLS"))
    arguments = parser.parse_args()
    if arguments.tools is None:
        parser.error("give --tools, or set EDGEFUSE_TOSA_TOOLS")
    tools, results = Tools(arguments.tools.absolute()), []
    for name in arguments.suites:
        folder = arguments.folder.absolute() / name
        if not folder.exists():
            print(f"Generating {folder}", flush=True)
            tools.generate(SUITES[name], folder, arguments.jobs)
        results.append(run_suite(name, cases_in(folder, arguments.match), arguments.backend, tools))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
