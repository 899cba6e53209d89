"""What a library does around its kernels, as instructions over the registers of `Formulas`.

An instruction is five words: an operation, and four operands. Each operand is the number of a
register, but for those in brackets, which stand for themselves.

| Operation   | Operands                              |                                           |
|-------------|---------------------------------------|-------------------------------------------|
| STOP_UNLESS | condition, code                       | returns the code                          |
| JUMP_UNLESS | condition, [instruction]              |                                           |
| EVALUATE    | [first word], [end]                   | of the formulas                           |
| SET         | result, a, b                          | result = a + b                            |
| RESERVE     | block, bytes, [keep]                  | if it is smaller; kept bytes, then zeros  |
| UPLOAD      | memory, offset, host address, bytes   |                                           |
| DOWNLOAD    | memory, offset, host address, bytes   |                                           |
| FILL        | memory, [byte], bytes                 |                                           |
| LAUNCH      | [kernel], [operands], [count]         | three of the grid, then `count` places    |
| COPY        | memory, memory to read, bytes         | this and WAIT are only for a GPU          |
| WAIT        |                                       | until the downloads have arrived          |

A memory is an address on a processor, and a buffer's handle on a GPU. A block is a memory that the
instance owns, in three registers: the memory, its length, and what to free.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from edgefuse.dtypes import Array
from edgefuse.native.formulas import Formulas, Register
from edgefuse.program import Code

Op = IntEnum(
    "Op",
    "STOP_UNLESS JUMP_UNLESS EVALUATE SET RESERVE UPLOAD DOWNLOAD FILL LAUNCH COPY WAIT",
    start=0,
)
Failure = IntEnum("Failure", "ARGUMENT MEMORY THREADS DEVICE NOT_SIZED SHAPES LIMIT SIZES DATA")
"""The codes of the C API. From DATA on, there is one for each check that the model makes."""
ALIGNMENT = 64
_WORDS = 5


class Place(NamedTuple):
    memory: Register
    offset: Register


@dataclass
class Table:
    """Rows of registers, side by side."""

    rows: list[Sequence[Register]] = field(default_factory=list)

    @property
    def starts(self) -> list[int]:
        """The first register of each row, and the end of the last."""
        starts = [next((row[0].number for row in self.rows if row), 0)]
        for row in self.rows:
            starts.append(starts[-1] + len(row))
        return starts


class Script:
    """A runner gives and takes values through the attributes that are registers."""

    def __init__(self, inputs: Sequence[Sequence[int]], output_ranks: Sequence[int]) -> None:
        """`inputs` are the shapes that hold until the caller gives others."""
        self.formulas = formulas = Formulas()
        self.own_address, self.weights_address, self.limit, self.arena_bytes = formulas.cells(
            [0] * 4
        )
        self.pointers = formulas.cells([0] * (len(inputs) + len(output_ranks)))
        self.output_bytes = formulas.cells([0] * len(output_ranks))
        self.input_shapes = Table([formulas.cells(shape) for shape in inputs])
        self.output_shapes = Table([formulas.cells([0] * rank) for rank in output_ranks])
        self.zero, self.one = formulas.constant(0), formulas.constant(1)

        self.entries: dict[str, int] = {}
        """The first instruction of `create`, `resize`, `run` and `reset`."""
        self.words: list[int] = []
        self.operands: list[int] = []
        self.blocks: list[Register] = []
        self.codes: dict[Code, int] = {}
        self.weights: list[tuple[int, Array]] = []
        """Each at its offset."""
        self.weight_bytes = 0
        self.needs_resize = False
        """Whether `create` leaves the sizes to the caller."""
        self.arena_at_create = 0
        self.is_parallel = False
        """Whether a kernel can have several tasks."""
        self._evaluation: int | None = None

    def fields(self) -> dict[str, int]:
        """For a runner's text: the numbers of the registers above, and of the entries."""
        singles = ("own_address", "weights_address", "limit", "arena_bytes")
        return {
            **{name: getattr(self, name).number for name in singles},
            **self.entries,
            "pointers": self.arena_bytes.number + 1,
            "output_bytes": self.arena_bytes.number + 1 + len(self.pointers),
            "inputs": len(self.input_shapes.rows),
            "outputs": len(self.output_shapes.rows),
        }

    def tables(self) -> dict[str, Sequence[int]]:
        """The arrays that a runner reads. None is empty."""
        return {
            "instructions": self.words,
            "operands": [*self.operands, 0],
            "formulas": [*self.formulas.words, 0],
            "first_values": self.formulas.blank().tolist(),
            "blocks": [*(block.number for block in self.blocks), 0],
            "input_starts": self.input_shapes.starts,
            "output_starts": self.output_shapes.starts,
        }

    @property
    def here(self) -> int:
        return len(self.words) // _WORDS

    def emit(self, op: Op, *operands: Register | int) -> None:
        numbers = [x.number if isinstance(x, Register) else int(x) for x in operands]
        self.words += (op, *numbers, 0, 0, 0, 0)[:_WORDS]

    def evaluate(self) -> None:
        """Every formula that is first asked for from now until the next call is computed here."""
        self.close_evaluation()
        self._evaluation = len(self.words)
        self.emit(Op.EVALUATE, self.formulas.mark)

    def close_evaluation(self) -> None:
        if self._evaluation is not None:
            self.words[self._evaluation + 2] = self.formulas.mark

    def cell(self, value: int = 0) -> Register:
        return self.formulas.cells([value])[0]

    def block(self) -> Register:
        self.blocks.append(self.formulas.cells([0, 0, 0])[0])
        return self.blocks[-1]

    def set(self, result: Register, value: Register) -> None:
        self.emit(Op.SET, result, value, self.zero)

    def require(self, condition: Register, failure: Failure) -> None:
        if condition != self.one:
            self.emit(Op.STOP_UNLESS, condition, self.formulas.constant(int(failure)))

    def succeed(self) -> None:
        self.emit(Op.STOP_UNLESS, self.zero, self.zero)

    @contextmanager
    def when(self, condition: Register) -> Iterator[None]:
        jump = len(self.words)
        self.emit(Op.JUMP_UNLESS, condition)
        yield
        self.words[jump + 2] = self.here

    def launch(self, code: Code, grid: Sequence[Register], places: Sequence[Place]) -> None:
        number = self.codes.setdefault(code, len(self.codes))
        self.emit(Op.LAUNCH, number, len(self.operands), len(places))
        registers = *(*grid, self.one, self.one)[:3], *(x for place in places for x in place)
        self.operands += [x.number for x in registers]

    def add_weights(self, data: Array) -> Register:
        """The offset that these bytes get."""
        start = self.weight_bytes
        self.weights.append((start, data))
        self.weight_bytes += -(-data.nbytes // ALIGNMENT) * ALIGNMENT
        return self.formulas.constant(start)
