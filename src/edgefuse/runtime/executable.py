"""A program loaded on a device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from edgefuse import expr as E
from edgefuse import program as plan
from edgefuse.memory.planner import ArenaPlanner, Layout
from edgefuse.program import Launch, Loop, Program
from edgefuse.runtime.driver import Address, Call, Driver, Memory, Port, Step

Sizes = dict[E.Expr, int]


@dataclass(frozen=True)
class Bound:
    """The steps of a program for one set of sizes."""

    calls: tuple[Step, ...]
    groups: tuple[int, ...]
    """The group of each Call, in the order written."""


class Executable:
    def __init__(
        self,
        program: Program,
        driver: Driver,
        binary: bytes,
        threads: int,
        constants: Mapping[int, Memory] | None = None,
    ) -> None:
        """`constants` stands in for the program's own, if they are on the device already."""
        if constants is None:
            constants = {n: driver.upload(data) for n, data in program.constants.items()}
        self.program, self.driver, self.threads = replace(program, constants={}), driver, threads
        self.module = driver.load(binary, program.codes)
        self.constants = {n: Address(memory) for n, memory in constants.items()}
        extents = [size for tensor in program.tensors for size in tensor.shape]
        self.symbols = tuple(E.variables(*extents, *_step_expressions(program.steps)))
        self._planner = ArenaPlanner(program.tensors, driver.target.max_allocation)

    def key(self, sizes: Sizes) -> tuple[int, ...]:
        """All of `sizes` that matters to this program."""
        return tuple([sizes[symbol] for symbol in self.symbols])

    def layout(self, sizes: Sizes) -> Layout:
        return self._planner.plan(sizes)

    def ports(self, sizes: Sizes) -> tuple[Port, ...]:
        program = self.program
        return tuple(
            Port(n, E.evaluate_size(program.tensors[t].nbytes, sizes), n >= len(program.inputs))
            for n, t in enumerate((*program.inputs, *program.outputs))
        )

    def bind(self, sizes: Sizes, layout: Layout, arena: Sequence[Memory]) -> Bound:
        program = self.program
        addresses = {
            t: Address(arena[buffer], offset) for t, (buffer, offset) in layout.places.items()
        }
        places: dict[int, Address | Port] = {**self.constants, **addresses}
        places.update(zip((*program.inputs, *program.outputs), self.ports(sizes), strict=True))
        groups: list[int] = []
        return Bound(_bind_steps(program.steps, sizes, places, groups), tuple(groups))


def _bind_steps(
    steps: Sequence[plan.Step],
    sizes: Sizes,
    places: Mapping[int, Address | Port],
    groups: list[int],
) -> tuple[Step, ...]:
    calls: list[Step] = []
    for step in steps:
        if isinstance(step, Loop):
            count = None if step.count is None else E.evaluate_size(step.count, sizes)
            condition = None if step.condition is None else places[step.condition]
            assert not isinstance(condition, Port)
            if count is None or count > 0:
                body = _bind_steps(step.steps, sizes, places, groups)
                calls.append(Loop(body, count, condition))
            continue
        grid = tuple([E.evaluate_size(size, sizes) for size in step.grid])
        if min(grid) > 0:
            buffers = tuple([places[t] for t in step.tensors])
            calls.append(Call(step.code, buffers, tuple([sizes[s] for s in step.symbols]), grid))
            groups.append(step.group)
    return tuple(calls)


def _step_expressions(steps: Sequence[plan.Step]) -> list[E.Expr]:
    found: list[E.Expr] = []
    for step in steps:
        if isinstance(step, Launch):
            found += [*step.symbols, *step.grid]
        else:
            found += _step_expressions(step.steps) + ([] if step.count is None else [step.count])
    return found
