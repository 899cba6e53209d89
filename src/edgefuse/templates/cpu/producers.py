"""Rows of a two-dimensional layer's output, computed from its ring."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

from edgefuse import expr as E
from edgefuse.expr import Dim, Expr
from edgefuse.templates.context import KernelContext
from edgefuse.templates.cpu.formats import OperandFormat, format_in
from edgefuse.templates.cpu.rings import Ring
from edgefuse.templates.layer import Layer, Sink


@dataclass(frozen=True)
class WorkSplit:
    """How a producer's work is cut up."""

    rows: int
    """At a time."""
    parts: int
    """Of the output's channels."""
    tasks: Dim


class RowProducer(ABC):
    """Computes the rows of one layer of a band, for the next layer or for the output."""

    def __init__(self, context: KernelContext, layer: Layer, split: WorkSplit, first: bool) -> None:
        self.context, self.layer, self.rows, self.parts = context, layer, split.rows, split.parts
        self.format, self.part = self._format(), E.ZERO
        self.lanes = self.format.span(context.target)
        self.ring = None
        if not (first and self._reads_in_place()):
            self.ring = Ring(
                context, layer, self.format, self.rows, self._channels(), split.tasks, first
            )

    def _format(self) -> OperandFormat:
        return format_in(self.context, self.layer, packed=True)

    def _reads_in_place(self) -> bool:
        return False

    def _channels(self) -> int:
        """How many of the input's channels one part reads."""
        return int(self.layer.inputs)

    def select(self, part: Expr) -> None:
        self.part = part

    @abstractmethod
    def emit(self, batch: Expr, start: Expr, stop: Expr, sink: Sink) -> None:
        """The selected part of at most `rows` rows."""
