"""Rows of a two-dimensional layer's output, computed from its ring."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

from edgefuse import expr as E
from edgefuse.expr import Expr
from edgefuse.templates.cpu.forms import choose_form
from edgefuse.templates.cpu.layer import Layer, Sink
from edgefuse.templates.cpu.rings import Ring
from edgefuse.templates.site import Site


@dataclass(frozen=True)
class Division:
    """How a stage's work is cut up."""

    rows: int
    """At a time."""
    parts: int
    """Of the output's channels."""
    tasks: int


class Stage(ABC):
    """One layer of a band."""

    def __init__(self, site: Site, layer: Layer, division: Division, first: bool) -> None:
        self.site, self.layer, self.rows, self.parts = site, layer, division.rows, division.parts
        self.form, self.part = choose_form(layer, site.target, packed=True), E.ZERO
        self.lanes = site.target.lanes
        self.ring = None
        if not (first and self._reads_in_place()):
            self.ring = Ring(
                site, layer, self.form, self.rows, self._channels(), division.tasks, first
            )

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
