"""What a model was compiled to: kernels, tensors and memory, for one set of sizes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from edgefuse import expr as E
from edgefuse.compiler.schedule import Compute, HostCall, Read, Schedule, Stage
from edgefuse.compiler.sizes import Sizes
from edgefuse.memory.arena import ArenaLayout
from edgefuse.memory.planner import live_bytes
from edgefuse.native.formulas import Formulas
from edgefuse.program import Program, leaves, link
from edgefuse.target import Target


@dataclass(frozen=True)
class PlannedKernel:
    name: str
    backend: str
    nodes: tuple[str, ...]
    source: str
    reads: tuple[int, ...] = ()
    writes: tuple[int, ...] = ()
    """Ids in `Plan.tensors`, as are `reads`."""


@dataclass(frozen=True)
class PlannedTensor:
    id: int
    name: str
    role: str
    nbytes: int
    offset: int | None = None
    """In the arena, whose buffers count as lying end to end."""
    lifetime: tuple[int, int] | None = None
    """The first and the last of `Plan.kernels` that need its memory."""
    parent: int | None = None
    """The id of the tensor whose memory it is part of."""


@dataclass(frozen=True, repr=False)
class Plan:
    kernels: tuple[PlannedKernel, ...]
    tensors: tuple[PlannedTensor, ...]
    arena_bytes: int
    peak_live_bytes: int
    copies: int
    """How many tensors a run copies from one backend's memory to another's."""
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        return (
            f"Plan({len(self.kernels)} kernels, {len(self.tensors)} tensors, "
            f"arena of {self.arena_bytes:,} bytes, {self.copies} copies)"
        )


@dataclass(frozen=True)
class _Arena:
    buffers: list[int]
    """The length of each allocation."""
    places: dict[int, tuple[int, int]]
    """Buffer and offset, by tensor."""
    peak: int
    """The most bytes that are alive at once: no arena can be smaller."""


def _arena(program: Program, target: Target, sizes: Sizes) -> _Arena:
    formulas = Formulas(program.symbols)
    layout = ArenaLayout(program, target, formulas)
    registers = formulas.at([sizes[symbol] for symbol in program.symbols])
    places = {n: divmod(int(registers[at.number]), layout.cap) for n, at in layout.offsets.items()}
    tensors = [program.tensors[n] for n in places]
    lengths = [E.evaluate_size(tensor.nbytes, sizes) for tensor in tensors]
    peak = max(live_bytes([tensor.lifetime for tensor in tensors if tensor.lifetime], lengths))
    return _Arena(layout.buffers(registers), places, peak)


def stage_kernels(stage: Stage, targets: Sequence[Target]) -> list[PlannedKernel]:
    if isinstance(stage, Read):
        return []
    if isinstance(stage, HostCall):
        return [PlannedKernel(stage.name, "host", stage.nodes, "", stage.inputs, stage.outputs)]
    work = stage.work
    assert isinstance(work, Program)
    codes: list[dict[int, None]] = [{} for _ in work.groups]
    for launch in leaves(work.steps):
        codes[launch.group][launch.code] = None
    backend = targets[stage.device].backend
    return [
        PlannedKernel(group.name, backend, group.nodes, link(tuple(work.codes[n] for n in used)))
        for group, used in zip(work.groups, codes, strict=True)
    ]


def describe(
    schedule: Schedule,
    targets: Sequence[Target],
    names: Sequence[str],
    sizes: Sizes,
    notes: Sequence[str],
) -> Plan:
    """`names` are those of the outputs."""
    return _Describer(schedule, targets, names, sizes).plan(notes)


class _Describer:
    def __init__(
        self, schedule: Schedule, targets: Sequence[Target], names: Sequence[str], sizes: Sizes
    ) -> None:
        self._schedule, self._targets, self._names = schedule, targets, names
        self._sizes = dict(sizes)
        self._kernels = [stage_kernels(stage, targets) for stage in schedule.stages]
        self._firsts = [0, *accumulate(map(len, self._kernels))]
        self._tensors: list[PlannedTensor] = []

    def plan(self, notes: Sequence[str]) -> Plan:
        stages = [
            (position, stage, stage.work, _arena(stage.work, target, self._sizes))
            for position, stage in enumerate(self._schedule.stages)
            if isinstance(stage, Compute) and isinstance(stage.work, Program)
            for target in [self._targets[stage.device]]
        ]
        starts, arena_bytes, peak = {}, 0, 0
        for device in dict.fromkeys(stage.device for _, stage, _, _ in stages):
            own = [arena for _, stage, _, arena in stages if stage.device == device]
            count = max(len(arena.buffers) for arena in own)
            lengths = [max(sum(arena.buffers[n : n + 1]) for arena in own) for n in range(count)]
            *starts[device], arena_bytes = accumulate(lengths, initial=arena_bytes)
            peak += max(arena.peak for arena in own)
        self._add_slots()
        for position, stage, program, arena in stages:
            self._add_program(position, stage, program, arena, starts[stage.device])
        crossings = list(self._crossings())
        return Plan(
            tuple(kernel for kernels in self._kernels for kernel in kernels),
            tuple(self._tensors),
            arena_bytes,
            peak,
            sum(copied for copied, _ in crossings),
            (*notes, *self._schedule.notes, *(note for _, note in crossings)),
        )

    def _add_slots(self) -> None:
        """The tensors that enter or leave a stage. Their ids are their slots' numbers."""
        schedule = self._schedule
        roles = dict.fromkeys(range(len(schedule.feeds)), "user")
        roles.update((n, "state") for x in schedule.variables for n in (x.before, x.after))
        roles.update(dict.fromkeys(schedule.outputs, "user"))
        names = dict(zip(schedule.outputs, self._names, strict=True))
        names.update(enumerate(schedule.feeds))
        for n, slot in enumerate(schedule.slots):
            count = math.prod(E.evaluate_size(size, self._sizes) for size in slot.shape)
            role = roles.get(n, "boundary" if slot.data is None else "constant")
            name = names.get(n) or ("status" if n == schedule.status else slot.name) or f"slot{n}"
            self._tensors.append(PlannedTensor(n, name, role, count * slot.dtype.itemsize))
        for x in schedule.variables:
            if x.order is not None:
                self._tensors[x.after] = replace(self._tensors[x.after], parent=x.before)
        for position, stage in enumerate(schedule.stages):
            if isinstance(stage, HostCall):
                last = self._firsts[position + 1] - 1
                for n in (*stage.inputs, *stage.outputs):
                    self._extend(n, (self._firsts[position], last))

    def _extend(self, n: int, lifetime: tuple[int, int]) -> None:
        first, last = self._tensors[n].lifetime or lifetime
        lifetime = (min(first, lifetime[0]), max(last, lifetime[1]))
        self._tensors[n] = replace(self._tensors[n], lifetime=lifetime)

    def _add_program(
        self, position: int, stage: Compute, program: Program, arena: _Arena, starts: Sequence[int]
    ) -> None:
        ports = (*program.inputs, *program.outputs)
        ids = dict(zip(ports, (*stage.inputs, *stage.outputs), strict=True))
        # A model's tensor is listed once, though views of it that bear its name may be virtual.
        stored = {tensor.name for tensor in self._tensors[: len(self._schedule.slots)]}
        stored |= {tensor.name for tensor in program.tensors if tensor.role != "virtual"}
        inner = [
            n
            for n, tensor in enumerate(program.tensors)
            if n not in ids and not (tensor.role == "virtual" and tensor.name in stored)
        ]
        ids.update((n, len(self._tensors) + k) for k, n in enumerate(inner))
        offsets = {n: starts[buffer] + at for n, (buffer, at) in arena.places.items()}
        shift, kernels = self._firsts[position], self._kernels[position]
        for n, group in enumerate(program.groups):
            reads, writes = (tuple(ids[t] for t in used) for used in (group.reads, group.writes))
            kernels[n] = replace(kernels[n], reads=reads, writes=writes)
        for n in ids:
            tensor = program.tensors[n]
            lifetime = tensor.lifetime and (tensor.lifetime[0] + shift, tensor.lifetime[1] + shift)
            if ids[n] < len(self._schedule.slots):
                if lifetime:
                    self._extend(ids[n], lifetime)
                continue
            role, offset, parent = str(tensor.role), offsets.get(n), None
            if tensor.parent is not None and tensor.start is not None:
                parent = ids[tensor.parent]
                if tensor.parent in offsets:
                    offset = offsets[tensor.parent] + E.evaluate_size(tensor.start, self._sizes)
                elif parent < len(self._tensors):
                    role = self._tensors[parent].role
            nbytes = E.evaluate_size(tensor.nbytes, self._sizes)
            planned = PlannedTensor(ids[n], tensor.name, role, nbytes, offset, lifetime, parent)
            self._tensors.append(planned)

    def _crossings(self) -> Iterator[tuple[bool, str]]:
        """For each tensor that enters or leaves a GPU between stages: is it copied, and a note."""
        writers: dict[int, Target | None] = {}
        readers: dict[int, dict[Target | None, None]] = {}
        for stage in self._schedule.stages:
            target = self._targets[stage.device] if isinstance(stage, Compute) else None
            gpu = target if target and target.has_work_groups else None
            for n in [stage.slot] if isinstance(stage, Read) else stage.inputs:
                readers.setdefault(n, {})[gpu] = None
            writers.update(dict.fromkeys(() if isinstance(stage, Read) else stage.outputs, gpu))
        for n, source in writers.items():
            for reader in readers.get(n, {}).keys() - {source}:
                shared = reader is None and source is not None and source.shares_host_memory
                ends = [each.backend if each else "the host" for each in (source, reader)]
                verb = "shared by {} with {}" if shared else "copied from {} to {}"
                yield not shared, f'"{self._tensors[n].name}" is {verb.format(*ends)}.'
