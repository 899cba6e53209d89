"""A traced model as plain data, which the cache can restore with no graph behind it.

Stages pass tensors to one another through numbered slots. Most models are one stage.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from edgefuse.dtypes import Array, DType
from edgefuse.expr import Expr
from edgefuse.program import Program

if TYPE_CHECKING:
    from edgefuse.graph import Graph


@dataclass(frozen=True)
class Checkpoint:
    """What follows once some keys have values: symbols get theirs, and guards must hold."""

    symbols: tuple[tuple[Expr, str], ...] = ()
    guards: tuple[Expr, ...] = ()


@dataclass(frozen=True)
class Compute:
    """Work for one device: a graph, and once compiled for a device with kernels, a program."""

    work: Graph | Program
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    device: int = 0
    """A position in the model's list of devices."""


@dataclass(frozen=True)
class HostCall:
    name: str
    function: Callable[..., Sequence[Array]]
    nodes: tuple[str, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    keys: tuple[tuple[str | None, ...], ...]
    then: Checkpoint


@dataclass(frozen=True)
class Read:
    """Gives the elements of a tensor to `keys`."""

    slot: int
    keys: tuple[str, ...]
    then: Checkpoint


Stage = Compute | HostCall | Read


@dataclass(frozen=True)
class Slot:
    name: str
    dtype: DType
    shape: tuple[Expr, ...]
    data: Array | None = None
    """A constant's data, or a variable's first."""


@dataclass(frozen=True)
class Variable:
    before: int
    after: int
    """The slots of its value before and after a run. `before` is a feed's, if it is fed back."""
    order: tuple[int, ...] | None = None
    """If it is updated in place, its axes from the outermost in memory. Only that one may grow.
    `before` is then among the last inputs of one stage, and no stage gives `after`."""


@dataclass(frozen=True)
class Schedule:
    """A model, traced for the inputs that satisfy its guards."""

    feeds: tuple[str, ...]
    """The names of the inputs, which are the first slots. Those that are fed back come last."""
    ranks: tuple[int, ...]
    entry: Checkpoint
    stages: tuple[Stage, ...]
    slots: tuple[Slot, ...]
    outputs: tuple[int, ...]
    variables: tuple[Variable, ...]
    status: int | None
    messages: tuple[str, ...]
    notes: tuple[str, ...] = ()
    typical: dict[str, int] = field(default_factory=dict)
    """A value for every key, at which all guards hold. Tiles are chosen for these sizes."""

    @property
    def has_symbols(self) -> bool:
        """Whether a run has sizes to compute."""
        hosted = (stage for stage in self.stages if not isinstance(stage, Compute))
        return bool(self.entry.symbols) or any(hosted)

    def updated_by(self, stage: Compute) -> list[Variable]:
        """The variables that a stage updates in place, in the order of its inputs."""
        return [x for x in self.variables if x.order is not None and x.before in stage.inputs]

    def shapes_after(self, stage: Compute) -> list[tuple[Expr, ...]]:
        """Those of a stage's outputs, and then the distinct ones of the variables it updates."""
        updated = dict.fromkeys(self.slots[x.after].shape for x in self.updated_by(stage))
        return [*(self.slots[n].shape for n in stage.outputs), *updated]


@dataclass(frozen=True)
class Sample:
    """What a trace is made from."""

    types: Mapping[str, tuple[DType, tuple[int, ...]]]
    data: Mapping[str, Array] | None = None
    state: Mapping[str, Array] = field(default_factory=dict)
    seen: Mapping[str, int] = field(default_factory=dict)


def extent_key(position: int, axis: int) -> str:
    return f"feed{position}.{axis}"
