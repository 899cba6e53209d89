"""Writes the script of a module: what a session would do to load it, size it and run it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial, reduce

import numpy as np

from edgefuse import expr as E
from edgefuse.compiler.c_library.capacity import LIMIT, Capacity
from edgefuse.compiler.c_library.memories import DeviceMemories, HostMemories
from edgefuse.compiler.c_library.script import Failure, Op, Place, Script
from edgefuse.compiler.first_state import zeros_for
from edgefuse.compiler.module import Module
from edgefuse.compiler.schedule import Checkpoint, Compute, Read, Slot, Variable, extent_key
from edgefuse.errors import ModelError
from edgefuse.expr import Expr
from edgefuse.memory.arena import ArenaLayout
from edgefuse.native.formulas import Op as Formula
from edgefuse.native.formulas import Register
from edgefuse.program import Launch, Program, Step, leaves

DYNAMIC = -1
_LEAST_GROWTH = 4096
"""Bytes. Lengths that vary are rounded up, so that a slowly growing one seldom allocates."""


def translate(module: Module) -> Script:
    return _Translator(module).script


def input_slots(module: Module) -> Sequence[Slot]:
    """Those of the inputs that the caller gives."""
    schedule = module.schedule
    return schedule.slots[: len(schedule.feeds) - len(module.interface.state)]


def extents_of(slot: Slot) -> list[int]:
    return [size.value if size.is_const else DYNAMIC for size in slot.shape]


def nbytes_of(slot: Slot, shape: Sequence[Expr] | None = None) -> Expr:
    return math.prod(slot.shape if shape is None else shape, start=E.const(slot.dtype.itemsize))


class _Translator:
    """The entries are written in the order in which they must first be called, because each may
    use the formulas of those before it."""

    def __init__(self, module: Module) -> None:
        self._module, self._schedule = module, module.schedule
        self._slots, self._inputs = module.schedule.slots, input_slots(module)
        ranks = [len(self._slots[n].shape) for n in module.schedule.outputs]
        self.script = script = Script([extents_of(slot) for slot in self._inputs], ranks)
        self._formulas, self._capacity = script.formulas, Capacity(module)
        self._is_sized, self._is_fresh = script.cell(), script.cell(1)
        self._places: dict[int, Place] = {}
        """By slot."""
        self._firsts: dict[int, Place] = {}
        """The first value of each variable that is not one repeated byte."""
        self._spares: dict[Variable, Place] = {}
        self._layouts: dict[int, ArenaLayout] = {}
        self._keys: dict[str, Register] = {}
        self._untested = dict.fromkeys(module.schedule.entry.guards)

        script.entries["create"] = script.here
        script.evaluate()
        self._memories = (DeviceMemories if module.target.has_work_groups else HostMemories)(script)
        self._create()
        for name, write in (("resize", self._resize), ("run", self._run), ("reset", self._reset)):
            script.entries[name] = script.here
            write()
            script.succeed()
        script.close_evaluation()
        if not script.needs_resize:
            script.arena_at_create = int(self._formulas.at([])[self._arena_bytes.number])

    def _register(self, x: Expr) -> Register:
        return self._formulas.register(x)

    def _count(self, x: Expr) -> Register:
        return self._register(E.maximum(x, 0))

    def _require(self, conditions: Iterable[Expr], failure: Failure) -> None:
        for condition in dict.fromkeys(map(self._register, conditions)):
            self.script.require(condition, failure)

    def _create(self) -> None:
        """Places the constants, and goes on into `resize` if that needs nothing from the caller."""
        kept = {variable.before for variable in self._schedule.variables}
        for n, slot in enumerate(self._slots):
            if slot.data is not None:
                (self._firsts if n in kept else self._places)[n] = self._memories.constant(
                    n, slot.data
                )
        for variable in self._capacity.fed_back:
            self._place_first(variable)
        for *_, program in self._module.programs():
            self._constants_of(program)
        is_dynamic = any(DYNAMIC in extents_of(slot) for slot in self._inputs)
        self.script.needs_resize = is_dynamic or self._capacity.needs_limit
        if self.script.needs_resize:
            self.script.succeed()

    def _zero_bytes(self, variable: Variable) -> set[int]:
        """Those that the zero points of an input that is fed back are made of."""
        spec = self._module.interface.state[variable.before - len(self._inputs)]
        points = spec.quantization.zero_point if spec.quantization else 0
        return set(np.asarray(points, spec.dtype).tobytes())

    def _place_first(self, variable: Variable) -> None:
        n, shape = variable.before, self._capacity.first_shapes[variable.before]
        if len(self._zero_bytes(variable)) == 1 or E.ZERO in shape:
            return
        spec = self._module.interface.state[n - len(self._inputs)]
        if not all(size.is_const for size in shape):
            raise ModelError(
                f'the state "{spec.name}" has several zero points, so a C library needs its shape. '
                "Give it with shapes="
            )
        zeros = zeros_for(spec, tuple(size.value for size in shape))
        self._firsts[n] = self._memories.constant(
            n, zeros.transpose(variable.order or range(zeros.ndim))
        )

    def _constants_of(self, program: Program) -> dict[int, Place]:
        assert not any(code.images for code in program.codes), "only the tuner chooses images"
        constants = program.constants.items()
        return {n: self._memories.constant(program.digests[n], data) for n, data in constants}

    def _resize(self) -> None:
        script, formulas, given = self.script, self._formulas, self.script.limit
        script.set(self._is_sized, script.zero)
        script.evaluate()
        script.require(formulas.apply(Formula.LESS, formulas.constant(-1), given), Failure.ARGUMENT)
        is_given = formulas.apply(Formula.LESS, script.zero, given)
        largest = formulas.constant(E.LARGEST_SYMBOL)
        lesser = formulas.apply(Formula.MIN, given, largest)
        formulas.variable(LIMIT, formulas.apply(Formula.SELECT, is_given, lesser, largest))
        self._bind_shapes(dict(enumerate(script.input_shapes.rows)))
        if self._capacity.needs_limit:
            script.require(is_given, Failure.LIMIT)
        self._reserve_arena()
        self._reserve_slots()
        self._first_shapes = {
            n: [*map(self._register, shape)] for n, shape in self._capacity.first_shapes.items()
        }
        self._report_shapes([self._capacity.most(size) for size in self._output_sizes()])
        for cell, n in zip(script.output_bytes, self._schedule.outputs, strict=True):
            script.set(cell, self._count(self._capacity.most(nbytes_of(self._slots[n]))))
        script.set(self._is_sized, script.one)

    def _bind_shapes(self, shapes: Mapping[int, Sequence[Register]]) -> None:
        """Gives some inputs their extents, and tests the guards that need no others."""
        entry = self._schedule.entry
        for n, shape in shapes.items():
            self._keys.update((extent_key(n, axis), size) for axis, size in enumerate(shape))
        self._bind(entry, self._keys)
        known = {*map(E.symbol, self._keys), *(x for x, key in entry.symbols if key in self._keys)}
        ready = [guard for guard in self._untested if known.issuperset(E.variables(guard))]
        self._untested = {guard: None for guard in self._untested if guard not in ready}
        self._require(ready, Failure.SHAPES)

    def _bind(self, checkpoint: Checkpoint, keys: dict[str, Register]) -> None:
        for key, register in keys.items():
            self._formulas.variable(E.symbol(key), register)
        for symbol, key in checkpoint.symbols:
            if key in keys:
                self._formulas.variable(symbol, keys[key])

    def _room(self, nbytes: Expr) -> Register:
        exact = self._count(nbytes)
        return exact if nbytes.is_const else self._formulas.coarsened(exact, _LEAST_GROWTH)

    def _reserve_arena(self) -> None:
        """The stages take turns in it."""
        module, formulas = self._module, self._formulas
        for position, _, program in module.programs():
            layout = ArenaLayout(program, module.target, formulas, self._capacity.most)
            self._layouts[position] = layout
        tops = [layout.top for layout in self._layouts.values()]
        self._arena_bytes = reduce(partial(formulas.apply, Formula.MAX), tops, self.script.zero)
        if self.script.needs_resize:
            self._arena_bytes = formulas.coarsened(self._arena_bytes, _LEAST_GROWTH)
        self._arena = self._memories.block(self._arena_bytes)
        self.script.set(self.script.arena_bytes, Register(self._arena.memory.number + 1))

    def _reserve_slots(self) -> None:
        schedule, memories, capacity = self._schedule, self._memories, self._capacity
        befores = {variable.before for variable in schedule.variables}
        for variable in schedule.variables:
            room = self._count(capacity.room(variable))
            self._places[variable.before] = memories.block(room, keep=True)
            if variable.after in befores and variable.after != variable.before:
                self._spares[variable] = memories.block(room)
        written = [n for _, stage, _ in self._module.programs() for n in stage.outputs]
        ends = (*range(len(self._inputs)), *schedule.outputs)
        pointers = dict(reversed(list(zip(ends, self.script.pointers, strict=True))))
        for n in (*range(len(self._inputs)), *written):
            room = self._room(capacity.most(nbytes_of(self._slots[n])))
            self._places[n] = (
                memories.port(pointers[n], room) if n in pointers else memories.block(room)
            )

    def _output_sizes(self) -> list[Expr]:
        return [size for n in self._schedule.outputs for size in self._slots[n].shape]

    def _report_shapes(self, sizes: Sequence[Expr]) -> None:
        cells = [cell for row in self.script.output_shapes.rows for cell in row]
        for cell, size in zip(cells, sizes, strict=True):
            self.script.set(cell, self._register(size))

    def _reset(self) -> None:
        self.script.set(self._is_fresh, self.script.one)

    def _run(self) -> None:
        script, schedule, memories = self.script, self._schedule, self._memories
        script.require(self._is_sized, Failure.NOT_SIZED)
        script.evaluate()
        lengths = [
            *(self._register(nbytes_of(slot)) for slot in self._inputs),
            *script.output_bytes,
        ]
        for pointer, nbytes in zip(script.pointers, lengths, strict=True):
            with script.when(nbytes):
                script.require(pointer, Failure.ARGUMENT)
        shapes = {n: self._formulas.cells([0] * len(x)) for n, x in self._first_shapes.items()}
        with script.when(self._is_fresh):
            for variable in schedule.variables:
                self._start(variable, shapes.get(variable.before, ()))
        script.evaluate()
        self._bind_shapes(shapes)
        self._require_reserve(schedule.entry)
        for n, pointer in enumerate(script.pointers[: len(self._inputs)]):
            memories.upload(self._places[n], pointer, lengths[n])
        for position, stage in enumerate(schedule.stages):
            if isinstance(stage, Compute):
                self._compute(stage, self._layouts[position])
            else:
                assert isinstance(stage, Read)
                self._read(stage)
        self._deliver()
        self._commit(shapes)

    def _start(self, variable: Variable, cells: Sequence[Register]) -> None:
        """Gives a variable its first value."""
        script, n = self.script, variable.before
        place, shape = self._places[n], self._capacity.first_shapes.get(n, self._slots[n].shape)
        self._require([self._capacity.fits(variable, shape)], Failure.LIMIT)
        for cell, size in zip(cells, self._first_shapes.get(n, ()), strict=True):
            script.set(cell, size)
        if variable.order is not None:  # A run may take its spare room for zeros.
            script.emit(Op.FILL, place.memory, 0, Register(place.memory.number + 1))
        nbytes = self._count(nbytes_of(self._slots[n], shape))
        if n in self._firsts:
            self._memories.copy(self._firsts[n], place, nbytes)
        else:
            script.emit(Op.FILL, place.memory, min(self._zero_bytes(variable)), nbytes)

    def _require_reserve(self, checkpoint: Checkpoint) -> None:
        for symbol, _ in checkpoint.symbols:
            if (check := self._capacity.checks.get(symbol)) is not None:
                self._require([check], Failure.SHAPES if check.op == "eq" else Failure.LIMIT)

    def _require_room(self, variables: Iterable[Variable]) -> None:
        fits = (self._capacity.fits(x, self._slots[x.after].shape) for x in variables)
        self._require(fits, Failure.LIMIT)

    def _read(self, stage: Read) -> None:
        itemsize = self._slots[stage.slot].dtype.itemsize
        found = self._memories.read(self._places[stage.slot], len(stage.keys), itemsize)
        self.script.evaluate()
        self._bind(stage.then, dict(zip(stage.keys, found, strict=True)))
        self._require(stage.then.guards, Failure.SIZES)
        self._require_reserve(stage.then)

    def _compute(self, stage: Compute, layout: ArenaLayout) -> None:
        program = stage.work
        assert isinstance(program, Program)
        self._require(program.conditions, Failure.SHAPES)
        self._require_room(self._schedule.updated_by(stage))
        ends = (*program.inputs, *program.outputs), (*stage.inputs, *stage.outputs)
        places = {n: Place(self._arena.memory, offset) for n, offset in layout.offsets.items()}
        places.update(self._constants_of(program))
        places.update((tensor, self._places[n]) for tensor, n in zip(*ends, strict=True))
        if isinstance(self._memories, DeviceMemories):
            rows = [tuple(map(self._register, x.symbols)) for x in leaves(program.steps)]
            self._memories.send_sizes(rows)
        self._steps(program, program.steps, places)

    def _steps(self, program: Program, steps: Iterable[Step], places: dict[int, Place]) -> None:
        script = self.script
        for step in steps:
            if isinstance(step, Launch):
                buffers = [places[n] for n in step.tensors]
                sizes = self._memories.sizes([*map(self._register, step.symbols)])
                script.launch(
                    program.codes[step.code], [*map(self._count, step.grid)], buffers + sizes
                )
                script.is_parallel |= step.grid[0].hi > 1
                continue
            left = script.cell()
            script.set(
                left, self._formulas.constant(-1) if step.count is None else self._count(step.count)
            )
            start = script.here
            with ExitStack() as stack:
                stack.enter_context(script.when(left))
                if step.condition is not None:
                    stack.enter_context(
                        script.when(*self._memories.read(places[step.condition], 1, 1))
                    )
                self._steps(program, step.steps, places)
                script.emit(Op.SET, left, left, self._formulas.constant(-1))
                script.emit(Op.JUMP_UNLESS, script.zero, start)

    def _deliver(self) -> None:
        script, schedule, memories = self.script, self._schedule, self._memories
        for n, pointer in zip(schedule.outputs, script.pointers[len(self._inputs) :], strict=True):
            memories.download(self._places[n], pointer, self._count(nbytes_of(self._slots[n])))
        if schedule.status is None:
            memories.wait()
            return
        itemsize = self._slots[schedule.status].dtype.itemsize
        (status,) = memories.read(self._places[schedule.status], 1, itemsize)
        with script.when(status):
            script.emit(
                Op.SET, code := script.cell(), status, self._formulas.constant(Failure.DATA - 1)
            )
            script.emit(Op.STOP_UNLESS, script.zero, code)

    def _commit(self, shapes: Mapping[int, Sequence[Register]]) -> None:
        """Only a run that has succeeded changes the state."""
        script, memories, variables = self.script, self._memories, self._schedule.variables
        assigned = [x for x in variables if x.order is None and x.after != x.before]
        self._require_room(assigned)
        lengths = {x: self._count(nbytes_of(self._slots[x.after])) for x in assigned}
        for variable, spare in self._spares.items():
            memories.copy(self._places[variable.after], spare, lengths[variable])
        for variable in assigned:
            source = self._spares.get(variable) or self._places[variable.after]
            memories.copy(source, self._places[variable.before], lengths[variable])
        self._report_shapes(self._output_sizes())
        # One extent may be the next value of another, so all are read before any is written.
        moves = [
            (cell, script.cell(), self._register(size))
            for x in self._capacity.fed_back
            for cell, size in zip(shapes[x.before], self._slots[x.after].shape, strict=True)
        ]
        for _, between, size in moves:
            script.set(between, size)
        for cell, between, _ in moves:
            script.set(cell, between)
        script.set(self._is_fresh, script.zero)
