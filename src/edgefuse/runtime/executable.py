"""A program loaded on a device, and the arena that it runs in."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from edgefuse import expr as E
from edgefuse.memory.planner import Layout, plan_arena
from edgefuse.program import Launch, Program, Repeat
from edgefuse.runtime.driver import Address, Call, Cycle, Driver, Memory, Port, Replay

Sizes = dict[E.Expr, int]
_REPLAYS_KEPT = 64
"""For each program and arena. A shape that has dropped out is planned again, never compiled."""


@dataclass(frozen=True)
class Bound:
    """The steps of a program for one set of sizes."""

    calls: tuple[Call | Cycle, ...]
    ports: tuple[Port, ...]
    groups: tuple[int, ...]
    """The group of each Call, in the order written."""


class Executable:
    def __init__(self, program: Program, driver: Driver, binary: bytes, threads: int) -> None:
        self.program, self.driver, self.threads = program, driver, threads
        self.module = driver.load(binary, program.codes)
        self.constants = {n: Address(driver.upload(data)) for n, data in program.constants.items()}
        self.symbols = tuple(E.variables(*(size for t in program.tensors for size in t.shape),
                                         *_step_expressions(program.steps)))  # fmt: skip

    def layout(self, sizes: Sizes) -> Layout:
        return plan_arena(self.program, sizes, self.driver.target.max_allocation)

    def bind(self, sizes: Sizes, layout: Layout, arena: Sequence[Memory]) -> Bound:
        program = self.program
        users = (*program.inputs, *program.outputs)
        ports = tuple(
            Port(n, E.evaluate_size(program.tensors[t].nbytes, sizes), n >= len(program.inputs))
            for n, t in enumerate(users)
        )
        addresses = {
            t: Address(arena[buffer], offset) for t, (buffer, offset) in layout.places.items()
        }
        places: dict[int, Address | Port] = {**self.constants, **addresses}
        places.update(zip(users, ports, strict=True))
        groups: list[int] = []

        def bind_steps(steps: Sequence[Launch | Repeat]) -> tuple[Call | Cycle, ...]:
            calls: list[Call | Cycle] = []
            for step in steps:
                if isinstance(step, Repeat):
                    count = None if step.count is None else E.evaluate_size(step.count, sizes)
                    condition = None if step.condition is None else addresses[step.condition]
                    if count is None or count > 0:
                        calls.append(Cycle(bind_steps(step.steps), count, condition))
                    continue
                grid = tuple([E.evaluate_size(size, sizes) for size in step.grid])
                if min(grid) > 0:
                    buffers = tuple([places[t] for t in step.tensors])
                    calls.append(
                        Call(step.code, buffers, tuple([sizes[s] for s in step.symbols]), grid)
                    )
                    groups.append(step.group)
            return tuple(calls)

        return Bound(bind_steps(program.steps), ports, tuple(groups))


def _step_expressions(steps: Sequence[Launch | Repeat]) -> list[E.Expr]:
    found: list[E.Expr] = []
    for step in steps:
        if isinstance(step, Launch):
            found += [*step.symbols, *step.grid]
        else:
            found += _step_expressions(step.steps) + ([] if step.count is None else [step.count])
    return found


class Workspace:
    """An arena that only grows, and the launches bound to it. It serves one run at a time."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.buffers: list[Memory] = []
        self._replays: WeakKeyDictionary[Executable, OrderedDict[tuple[int, ...], Replay]]
        self._replays = WeakKeyDictionary()

    def reserve(self, lengths: Sequence[int]) -> None:
        for n, length in enumerate(lengths):
            if n == len(self.buffers):
                self.buffers.append(self.driver.allocate(length))
            elif self.buffers[n].nbytes < length:
                self._replays.clear()
                self.buffers[n] = self.driver.allocate(length)

    def replay(self, executable: Executable, sizes: Sizes) -> Replay:
        key = tuple([sizes[symbol] for symbol in executable.symbols])
        replays = self._replays.get(executable)
        if replays is not None and key in replays:
            replays.move_to_end(key)
            return replays[key]
        layout = executable.layout(sizes)
        self.reserve(layout.buffers)
        bound = executable.bind(sizes, layout, self.buffers)
        replays = self._replays.setdefault(executable, OrderedDict())
        replays[key] = self.driver.record(
            executable.module, bound.calls, bound.ports, executable.threads
        )
        if len(replays) > _REPLAYS_KEPT:
            replays.popitem(last=False)
        return replays[key]
