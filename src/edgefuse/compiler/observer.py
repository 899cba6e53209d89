"""How a caller follows the pipeline, without changing what it makes."""

from __future__ import annotations

from edgefuse.compiler.weights import WeightPool
from edgefuse.fusion import Storage
from edgefuse.graph import Graph
from edgefuse.kernel import ir
from edgefuse.program import Code
from edgefuse.target import Target


class Observer:
    """Is shown each step's result. A session builds kernels as they come; a dump prints them."""

    def __init__(self, weights: WeightPool | None = None) -> None:
        self.weights = weights or WeightPool()
        self.codes: dict[tuple[ir.Kernel, Target], Code] = {}
        """The kernels printed so far, in any stage."""

    def simplified(self, graph: Graph) -> None:
        """Called for each stage."""

    def fused(self, storage: Storage) -> None:
        """Called for each stage that has kernels."""

    def printed(self, kernel: ir.Kernel, code: Code, target: Target) -> None:
        """Called for each distinct kernel of a stage."""
