"""A module's sizes for one run, computed by native code.

The host steps cut a schedule into segments. The inputs' shapes give the sizes of the first segment,
and what each host step finds gives those of the next. A segment's guards are tested as it starts.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain, groupby, islice

import numpy as np

from edgefuse import expr as E
from edgefuse.compiler.schedule import Checkpoint, Compute, HostCall, Read, Schedule
from edgefuse.compiler.sizes import Sizes, extents_by_key, keys_of
from edgefuse.dtypes import Array
from edgefuse.native.formulas import Formulas
from edgefuse.program import Program

Shape = tuple[int, ...]


@cache
def _packer(count: int) -> Callable[..., bytes]:
    """It is several times as fast as NumPy is with a list."""
    return struct.Struct(f"{count}q").pack


@dataclass(slots=True)
class Sized:
    """One segment, with its sizes."""

    stages: list[tuple[int, tuple[int, ...], list[Shape]]]
    """Each one's position, the values of its program's symbols, and its `shapes_after`."""
    end: int | None
    """The position of the host step that follows them."""
    number: int
    registers: Array


@dataclass(frozen=True)
class _Segment:
    keys: list[str]
    inputs: Array
    """The register of each key."""
    marks: tuple[int, int]
    results: Array
    """The registers of its guards, and then for each stage, of its symbols and its shapes."""
    guards: int
    stages: list[tuple[int, int, list[int]]]
    """Each one's position, its number of symbols, and the ranks of its shapes."""
    end: int | None


class SizeSolver:
    def __init__(self, schedule: Schedule) -> None:
        self._schedule, self._formulas = schedule, Formulas()
        self._symbols: dict[E.Expr, int] = {}
        """The register of each."""
        self._shapes: list[Shape] | None = None
        """The inputs' shapes, if they are built in. A comparison then stands for the guards."""
        entry = schedule.entry
        keys = list(extents_by_key([(0,) * rank for rank in schedule.ranks]))
        if not entry.symbols:
            feeds = schedule.slots[: len(schedule.feeds)]
            self._shapes = [tuple([size.value for size in slot.shape]) for slot in feeds]
            entry = Checkpoint()
        self._segments = [self._segment(keys, entry, 0)]
        while (end := self._segments[-1].end) is not None:
            step = schedule.stages[end]
            assert isinstance(step, HostCall | Read)
            self._segments.append(self._segment(keys_of(step), step.then, end + 1))

    def _segment(self, keys: list[str], checkpoint: Checkpoint, first: int) -> _Segment:
        formulas, schedule, start = self._formulas, self._schedule, self._formulas.mark
        inputs = {key: formulas.variable(E.symbol(key)) for key in keys}
        for symbol, key in checkpoint.symbols:
            self._symbols[symbol] = formulas.variable(symbol, inputs[key]).number
        guards, sizes, stages, end = list(checkpoint.guards), list[E.Expr](), [], None
        for position in range(first, len(schedule.stages)):
            stage = schedule.stages[position]
            if not isinstance(stage, Compute):
                end = position
                break
            assert isinstance(stage.work, Program)
            shapes = schedule.shapes_after(stage)
            guards += stage.work.conditions
            sizes += chain(stage.work.symbols, *shapes)
            stages.append((position, len(stage.work.symbols), list(map(len, shapes))))
        results = np.array([formulas.register(x).number for x in (*guards, *sizes)], np.intp)
        places = np.array([x.number for x in inputs.values()], np.intp)
        return _Segment(keys, places, (start, formulas.mark), results, len(guards), stages, end)

    def first(self, names: tuple[str, ...], shapes: Sequence[Shape]) -> Sized | None:
        """The first segment, for inputs of these shapes. None if the module is not for them."""
        schedule = self._schedule
        if names != schedule.feeds or (self._shapes is not None and list(shapes) != self._shapes):
            return None
        ranks, packed = [], []
        for shape, alike in groupby(shapes):  # A cache's layers all have one shape.
            count = len(list(alike))
            ranks += [len(shape)] * count
            packed.append(_packer(len(shape))(*shape) * count)
        if tuple(ranks) != schedule.ranks:
            return None
        found = np.frombuffer(b"".join(packed), np.int64)
        return self._solve(0, self._formulas.blank(), found)

    def following(self, sized: Sized, found: Sequence[int]) -> Sized | None:
        """The next segment, given what the host step found. None if a guard fails."""
        return self._solve(sized.number + 1, sized.registers.copy(), found)

    def _keys_after(self, sized: Sized) -> list[str]:
        """The names of what the host step finds."""
        return self._segments[sized.number + 1].keys

    def furthest(self, sized: Sized | None, seen: Mapping[str, int]) -> Sized | None:
        """The last segment that `seen` gives the sizes of. None if a guard fails on the way."""
        while (
            sized and sized.end is not None and seen.keys() >= set(keys := self._keys_after(sized))
        ):
            sized = self.following(sized, [seen[key] for key in keys])
        return sized

    def seen(self, sized: Sized, found: Sequence[int]) -> dict[str, int]:
        """By key, all that the host steps have found, up to the one that ends this segment."""
        seen = dict(zip(self._keys_after(sized), found, strict=True))
        for segment in self._segments[1 : sized.number + 1]:
            seen.update(zip(segment.keys, sized.registers[segment.inputs].tolist(), strict=True))
        return seen

    def symbols(self, last: Sized) -> Sizes:
        return {symbol: int(last.registers[n]) for symbol, n in self._symbols.items()}

    def _solve(self, number: int, registers: Array, found: Sequence[int] | Array) -> Sized | None:
        segment = self._segments[number]
        registers[segment.inputs] = found
        self._formulas.evaluate(registers, *segment.marks)
        results = registers[segment.results]
        if np.count_nonzero(results[: segment.guards]) < segment.guards:
            return None
        values = iter(results[segment.guards :].tolist())
        stages = [
            (at, tuple(islice(values, count)), [tuple(islice(values, n)) for n in ranks])
            for at, count, ranks in segment.stages
        ]
        return Sized(stages, segment.end, number, registers)
