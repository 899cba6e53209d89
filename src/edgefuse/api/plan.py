"""What a model was compiled to: kernels, tensors and memory, for one set of sizes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from edgefuse import expr as E
from edgefuse.api.variant import Instance, is_remote
from edgefuse.compiler.schedule import Compute, HostCall, Read
from edgefuse.graph import Graph
from edgefuse.memory.planner import Layout
from edgefuse.program import Program, leaves, link
from edgefuse.runtime.driver import Driver
from edgefuse.runtime.sharing import sharing_of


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


def stage_kernels(instance: Instance, position: int) -> list[PlannedKernel]:
    stage = instance.variant.schedule.stages[position]
    if isinstance(stage, Read):
        return []
    if isinstance(stage, HostCall):
        return [PlannedKernel(stage.name, "host", stage.nodes, "", stage.inputs, stage.outputs)]
    work = stage.work
    if isinstance(work, Graph):
        return [
            PlannedKernel(type(node.op).__name__.lower(), "reference", node.origin, "")
            for node in work.nodes
            if not all(y.is_constant for y in node.outputs)
        ]
    codes: list[dict[int, None]] = [{} for _ in work.groups]
    for launch in leaves(work.steps):
        codes[launch.group][launch.code] = None
    backend = instance.variant.executables[position].driver.backend
    return [
        PlannedKernel(group.name, backend, group.nodes, link(tuple(work.codes[n] for n in used)))
        for group, used in zip(work.groups, codes, strict=True)
    ]


def describe(instance: Instance, notes: Sequence[str]) -> Plan:
    return _Describer(instance).plan(notes)


class _Describer:
    def __init__(self, instance: Instance) -> None:
        self._variant, self._sizes = instance.variant, dict(instance.sizes)
        self._schedule = instance.variant.schedule
        stages = range(len(self._schedule.stages))
        self._kernels = [stage_kernels(instance, position) for position in stages]
        self._firsts = [0, *accumulate(map(len, self._kernels))]
        self._tensors: list[PlannedTensor] = []

    def plan(self, notes: Sequence[str]) -> Plan:
        executables = self._variant.executables
        layouts = {position: each.layout(self._sizes) for position, each in executables.items()}
        starts, arena_bytes, peak = {}, 0, 0
        for driver in dict.fromkeys(each.driver for each in executables.values()):
            own = [layouts[n] for n, each in executables.items() if each.driver is driver]
            count = max(len(layout.buffers) for layout in own)
            lengths = [max(sum(layout.buffers[n : n + 1]) for layout in own) for n in range(count)]
            *starts[driver], arena_bytes = accumulate(lengths, initial=arena_bytes)
            peak += max(layout.peak for layout in own)
        self._add_slots()
        for position, stage in enumerate(self._schedule.stages):
            if isinstance(stage, Compute) and isinstance(stage.work, Program):
                places = starts[executables[position].driver]
                self._add_program(position, stage, stage.work, layouts[position], places)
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
        roles = {n: "state" for pair in schedule.variables for n in pair}
        roles.update(dict.fromkeys((*range(len(schedule.feeds)), *schedule.outputs), "user"))
        names = dict(zip(schedule.outputs, self._variant.names, strict=True))
        names.update(enumerate(schedule.feeds))
        for n, slot in enumerate(schedule.slots):
            count = math.prod(E.evaluate_size(size, self._sizes) for size in slot.shape)
            role = roles.get(n, "boundary" if slot.data is None else "constant")
            name = names.get(n) or ("status" if n == schedule.status else slot.name) or f"slot{n}"
            self._tensors.append(PlannedTensor(n, name, role, count * slot.dtype.itemsize))
        for position, stage in enumerate(schedule.stages):
            if isinstance(stage, HostCall) or position not in self._variant.executables:
                last = self._firsts[position + 1] - 1
                for n in () if isinstance(stage, Read) else (*stage.inputs, *stage.outputs):
                    self._extend(n, (self._firsts[position], last))

    def _extend(self, n: int, lifetime: tuple[int, int]) -> None:
        first, last = self._tensors[n].lifetime or lifetime
        lifetime = (min(first, lifetime[0]), max(last, lifetime[1]))
        self._tensors[n] = replace(self._tensors[n], lifetime=lifetime)

    def _add_program(
        self, position: int, stage: Compute, program: Program, layout: Layout, starts: Sequence[int]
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
        offsets = {n: starts[buffer] + at for n, (buffer, at) in layout.places.items()}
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
        variant = self._variant
        writers: dict[int, Driver | None] = dict(variant.writers)
        readers: dict[int, dict[Driver | None, None]] = {}
        for stage in self._schedule.stages:
            reader = variant.drivers[stage.device] if isinstance(stage, Compute) else None
            for n in [stage.slot] if isinstance(stage, Read) else stage.inputs:
                readers.setdefault(n, {})[reader if is_remote(reader) else None] = None
            if isinstance(stage, HostCall):
                writers.update(dict.fromkeys(stage.outputs))
        for n, writer in writers.items():
            source = writer if is_remote(writer) else None
            for target in readers.get(n, {}).keys() - {source}:
                shared = target is None and source is not None and sharing_of(source).is_unified
                ends = [driver.backend if driver else "the host" for driver in (source, target)]
                verb = "shared by {} with {}" if shared else "copied from {} to {}"
                yield not shared, f'"{self._tensors[n].name}" is {verb.format(*ends)}.'
