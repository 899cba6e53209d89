"""Compiles a model, and has each kernel built as soon as it is printed."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from edgefuse.cache.code import Builds
from edgefuse.compiler.module import Module
from edgefuse.compiler.observer import Observer
from edgefuse.compiler.pipeline import Choices, compile_model
from edgefuse.compiler.schedule import Sample
from edgefuse.compiler.weights import WeightPool
from edgefuse.dtypes import Array
from edgefuse.kernel import ir
from edgefuse.options import Options
from edgefuse.program import Code
from edgefuse.source.origin import Origin
from edgefuse.target import Target


class _Starter(Observer):
    def __init__(self, builds: Mapping[Target, Builds | None], weights: WeightPool) -> None:
        super().__init__(weights)
        self._builds = builds

    def printed(self, kernel: ir.Kernel, code: Code, target: Target) -> None:
        if builds := self._builds[target]:
            builds.start(code)


def compile_and_build(
    origin: Origin,
    builds: Mapping[Target, Builds | None],
    options: Options,
    sample: Sample | None,
    *,
    fixed: bool,
    choices: Choices | None = None,
    known: Callable[[str], Array | None] = lambda digest: None,
) -> Module:
    """`builds` has the targets in order. `known` gives packed weights that are already loaded."""
    observer = _Starter(builds, WeightPool(known, origin.drop_pages))
    return compile_model(
        origin.open(), [*builds], options, sample, fixed=fixed, choices=choices, observer=observer
    )
