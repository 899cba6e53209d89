"""One compilation of a graph, which can be timed, and checked a group at a time."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import closing
from itertools import groupby

import numpy as np

from edgefuse import expr as E
from edgefuse.cache.code import Builds
from edgefuse.compiler.sizes import Sizes
from edgefuse.dtypes import F16, Array
from edgefuse.program import Program, leaves
from edgefuse.runtime.driver import Call, Driver, Number, Port, Slice
from edgefuse.runtime.executable import Executable
from edgefuse.runtime.memory import Address

Answers = dict[int, list[Array]]
"""For each group, the tensors that it writes to, as they are after it."""
_REPEATS = 5


def _agree(actual: Array, expected: Array, tolerance: float) -> bool:
    if expected.dtype.kind != "f":
        return actual.tobytes() == expected.tobytes()
    if expected.dtype == F16.numpy:
        actual, expected = actual.astype(np.float32), expected.astype(np.float32)
        tolerance = max(tolerance, 2.0**-9)
    reach = tolerance * np.abs(expected).max(initial=0.01, where=np.isfinite(expected))
    return bool(np.allclose(actual, expected, rtol=0, atol=reach, equal_nan=True))


class Trial:
    """It runs on seeded inputs, and runs the body of each loop once."""

    def __init__(self, program: Program, driver: Driver, sizes: Sizes) -> None:
        with closing(Builds(driver, None)) as builds:
            self._kernels = driver.load(builds.binaries(program.codes), program.codes)
        constants = {n: driver.upload(data) for n, data in program.constants.items()}
        executable = Executable(program, driver, self._kernels, constants, 1)
        self.program, self._driver, self._sizes = executable.program, driver, sizes
        registers = executable.formulas.at([sizes[symbol] for symbol in program.symbols])
        layout = executable.arena
        arena = [driver.allocate(length) for length in layout.buffers(registers)]

        def number(x: Number) -> int:
            return x if isinstance(x, int) else int(registers[x.number])

        def placed(buffer: Address | Slice | Port) -> Address:
            if isinstance(buffer, Slice):
                n, offset = divmod(number(buffer.offset), layout.cap)
                return Address(arena[n], offset)
            return self._places[users[buffer.position]] if isinstance(buffer, Port) else buffer

        self._places = {t: placed(Slice(offset)) for t, offset in layout.offsets.items()}
        users = (*program.inputs, *program.outputs)
        random = np.random.default_rng(0)
        for tensor in users:
            data = self._blank(tensor)
            if tensor in program.inputs:
                # Wide integers are mostly indices, for which 0 and 1 are always in range.
                is_byte = data.dtype.kind in "iu" and data.itemsize == 1
                data = (random.random(data.size) * (127 if is_byte else 2)).astype(data.dtype)
            self._places[tensor] = Address(driver.upload(data))
        self._calls: list[Call] = []
        self._groups: list[int] = []
        for call, group in zip(leaves(executable.steps), executable.groups, strict=True):
            buffers, grid = tuple(map(placed, call.buffers)), tuple(map(number, call.grid))
            if all(grid):
                self._calls.append(Call(call.code, buffers, tuple(map(number, call.symbols)), grid))
                self._groups.append(group)
        self._whole = driver.record(self._kernels, self._calls, (), 1)

    def _blank(self, tensor: int) -> Array:
        record = self.program.tensors[tensor]
        count = E.evaluate_size(record.nbytes, self._sizes) // record.dtype.itemsize
        return np.zeros(count, record.dtype.numpy)

    def _write(self, tensor: int, data: Array) -> None:
        self._places[tensor].memory.write(self._places[tensor].offset, data)

    def kernels(self) -> dict[int, tuple[str, ...]]:
        """The names of each group's kernels. They are digests, so equal groups have equal names."""
        return {
            group: tuple(self.program.codes[call.code].name for call in calls)
            for group, calls in self._by_group()
        }

    def _by_group(self) -> Iterator[tuple[int, list[Call]]]:
        for group, pairs in groupby(zip(self._groups, self._calls, strict=True), lambda x: x[0]):
            yield group, [call for _, call in pairs]

    def _steps(self) -> Iterator[tuple[int, list[Array]]]:
        """Runs each group in turn, and gives what it wrote."""
        seen: set[int] = set()
        for group, calls in self._by_group():
            written = self.program.groups[group].writes
            for tensor in set(written) - seen:  # A part that is left unwritten must show.
                self._write(tensor, self._blank(tensor))
            seen.update(written)
            self._driver.record(self._kernels, calls, (), 1).run(())
            results = [self._blank(tensor) for tensor in written]
            for tensor, result in zip(written, results, strict=True):
                self._places[tensor].memory.read(self._places[tensor].offset, result)
            yield group, results

    def answers(self) -> Answers:
        return dict(self._steps())

    def right_groups(self, expected: Answers, tolerance: float) -> set[int]:
        """Each group is given the expected inputs, so that a wrong one spoils no other."""
        right = set()
        for group, results in self._steps():
            pairs = list(zip(results, expected[group], strict=True))
            if all(_agree(*pair, tolerance) for pair in pairs):
                right.add(group)
            for tensor, (_, data) in zip(self.program.groups[group].writes, pairs, strict=True):
                self._write(tensor, data)
        return right

    def group_seconds(self) -> dict[int, float]:
        each = np.median([self._whole.profile(()) for _ in range(_REPEATS)], axis=0)
        seconds = dict.fromkeys(self._groups, 0.0)
        for group, spent in zip(self._groups, each.tolist(), strict=True):
            seconds[group] += spent
        return seconds

    def run_seconds(self) -> float:
        start = time.perf_counter()
        self._whole.run(())
        return time.perf_counter() - start
