"""A program's arena at any sizes.

The planner finds offsets once, for typical sizes. Where sizes vary, native code places the tensors
again for each, by first fit, in the order of those offsets. To move a tensor on a GPU is to set the
arguments of launches again. So lengths are rounded up there, and few of a growing length's steps
move any tensor.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce

import numpy as np

from edgefuse.dtypes import Array
from edgefuse.expr import Expr
from edgefuse.memory.planner import usable, within_cap
from edgefuse.native.formulas import Formulas, Op, Register
from edgefuse.program import Program
from edgefuse.target import Target

_BEYOND_ANY_MEMORY = 1 << 44
"""Bytes. A longer tensor counts as this long, so that no offset overflows."""
_LEAST_STEP = 4096
"""Bytes."""


class ArenaLayout:
    """Offsets count as if the arena's buffers lay `cap` bytes apart."""

    def __init__(
        self,
        program: Program,
        target: Target,
        formulas: Formulas,
        most: Callable[[Expr], Expr] = lambda nbytes: nbytes,
    ) -> None:
        """With `most`, which bounds a length, one placement serves all sizes within the bounds."""
        self.cap, self._tensors = usable(target.max_allocation), program.tensors
        self.offsets: dict[int, Register] = {}
        """By tensor."""
        self._ends: list[Register] = []
        self._rooms, self._marks = np.zeros(0, np.intp), (0, 0)
        """The registers that the offsets follow from, and where the formulas compute those."""
        self._formulas = formulas
        order = sorted(program.offsets, key=program.offsets.__getitem__)
        lengths = [program.tensors[n].nbytes for n in order]
        if all(nbytes.is_const for nbytes in lengths):
            self.offsets = {n: formulas.constant(program.offsets[n]) for n in order}
            ends = [program.offsets[n] + x.value for n, x in zip(order, lengths, strict=True)]
            self._ends = list(map(formulas.constant, ends))
            self.top = formulas.constant(max(ends, default=0))
        else:
            rooms = [self._room(most(nbytes), target, formulas) for nbytes in lengths]
            start = formulas.mark
            self._place(order, rooms, formulas)
            self.top = reduce(partial(formulas.apply, Op.MAX), self._ends)
            self._rooms, self._marks = np.unique([x.number for x in rooms]), (start, formulas.mark)

    def registers_at(self, symbols: Sequence[int], before: Array | None = None) -> Array:
        """All of the formulas' registers. Placing the tensors is most of that work, so they stay
        where they were `before` if each has the same room, as in most steps of a decoder."""
        formulas, (start, stop) = self._formulas, self._marks
        if before is None:
            return formulas.at(symbols)
        registers = before.copy()
        registers[: len(symbols)] = symbols
        formulas.evaluate(registers, 0, start)
        stay = registers[self._rooms].tobytes() == before[self._rooms].tobytes()
        formulas.evaluate(registers, stop if stay else start)
        return registers

    def _room(self, nbytes: Expr, target: Target, formulas: Formulas) -> Register:
        exact = formulas.register(nbytes)
        if nbytes.is_const or not target.has_work_groups:
            return exact
        coarse = formulas.coarsened(exact, _LEAST_STEP)
        capped = formulas.apply(Op.MIN, coarse, formulas.constant(self.cap))
        return formulas.apply(Op.MAX, exact, capped)

    def _place(self, order: list[int], lengths: list[Register], formulas: Formulas) -> None:
        firsts, lasts = np.array([self._tensors[n].lifetime for n in order]).T
        ranges: list[tuple[Register, Register]] = []
        for count, (n, nbytes) in enumerate(zip(order, lengths, strict=True)):
            alive = (firsts[:count] <= lasts[count]) & (lasts[:count] >= firsts[count])
            rivals = [ranges[m] for m in np.flatnonzero(alive).tolist()]
            nbytes = formulas.apply(Op.MIN, nbytes, formulas.constant(_BEYOND_ANY_MEMORY))
            start = self.offsets[n] = formulas.first_fit(nbytes, rivals, self.cap)
            ranges.append((start, formulas.apply(Op.ADD, start, nbytes)))
        self._ends = [end for _, end in ranges]

    def buffers(self, registers: Array) -> list[int]:
        """The length of each allocation."""
        top = int(registers[self.top.number])
        if top <= self.cap:
            return [top] * bool(self.offsets)
        lengths: dict[int, int] = {}
        for (n, start), end in zip(self.offsets.items(), self._ends, strict=True):
            nbytes = int(registers[end.number] - registers[start.number])
            buffer, offset = divmod(int(registers[start.number]), self.cap)
            within_cap(self._tensors[n], nbytes, self.cap)
            lengths[buffer] = max(lengths.get(buffer, 0), offset + nbytes)
        return [lengths.get(n, 0) for n in range(max(lengths) + 1)]
