"""A program loaded on a device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from edgefuse import expr as E
from edgefuse import program as P
from edgefuse.dtypes import Array
from edgefuse.memory.arena import ArenaLayout
from edgefuse.native.formulas import Formulas, Op, Register
from edgefuse.runtime.driver import Call, Driver, Number, Port, Replay, Slice, Step, Use
from edgefuse.runtime.memory import Address, Memory

_LEAST_GRID_STEP = 16


class Executable:
    """Its calls hold at every size: each number in them that varies is a register."""

    def __init__(
        self,
        program: P.Program,
        driver: Driver,
        kernels: Sequence[Any],
        constants: Mapping[int, Memory],
        threads: int,
    ) -> None:
        """`kernels` are the program's codes, and `constants` its constants, on the device."""
        self.program, self.driver = replace(program, constants={}), driver
        self.kernels, self.threads = kernels, threads
        self.formulas = formulas = Formulas(program.symbols)
        self.arena = ArenaLayout(program, driver.target, formulas)
        ends = (*program.inputs, *program.outputs)
        updated = {t for group in program.groups for t in group.writes} & set(program.inputs)
        self.ports = [
            Port(n, self._number(program.tensors[t].nbytes), n >= len(program.inputs), t in updated)
            for n, t in enumerate(ends)
        ]
        self.places: dict[int, Address | Slice | Port] = {
            **{n: Address(memory) for n, memory in constants.items()},
            **{n: Slice(offset) for n, offset in self.arena.offsets.items()},
            **dict(zip(ends, self.ports, strict=True)),
        }
        """By tensor."""
        self.steps = list(map(self._step, program.steps))
        self.groups = [launch.group for launch in P.leaves(program.steps)]
        """The group of each call, in the order written."""
        lengths = [program.tensors[t].nbytes for t in program.outputs]
        self._output_bytes = formulas.register(sum(lengths, E.ZERO))

    def _number(self, x: E.Expr) -> Number:
        return int(x.value) if x.is_const else self.formulas.register(x)

    def _count(self, x: E.Expr) -> Number:
        number, formulas = self._number(x), self.formulas
        if not isinstance(number, Register):
            return max(number, 0)
        return number if x.lo >= 0 else formulas.apply(Op.MAX, number, formulas.constant(0))

    def _step(self, step: P.Step) -> Step:
        if isinstance(step, P.Launch):
            buffers = tuple([self.places[t] for t in step.tensors])
            symbols = tuple(map(self._number, step.symbols))
            first, *others = map(self._count, step.grid)
            if step.may_overrun and isinstance(first, Register):
                first = self.formulas.coarsened(first, _LEAST_GRID_STEP)
            uses = tuple([self._use(t, step.group) for t in step.tensors])
            return Call(step.code, buffers, symbols, (first, *others), uses)
        count = None if step.count is None else self._count(step.count)
        condition = None if step.condition is None else self.places[step.condition]
        assert not isinstance(condition, Port)
        return P.Loop(list(map(self._step, step.steps)), count, condition)

    def _use(self, tensor: int, group: int) -> Use | None:
        place, record = self.places[tensor], self.program.tensors[tensor]
        if isinstance(place, Address):
            return None
        return Use(
            tensor in self.program.groups[group].writes,
            record.nbytes.value if record.nbytes.is_const else None,
            record.lifetime if isinstance(place, Slice) else None,
        )

    def record(self) -> Replay:
        return self.driver.record(self.kernels, self.steps, self.ports, self.threads)

    def output_bytes(self, registers: Array) -> int:
        return int(registers[self._output_bytes.number])
