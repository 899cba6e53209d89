"""Measures what a device can do at best, with kernels that do nothing else."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Literal, NamedTuple

import numpy as np

from edgefuse import expr as E
from edgefuse.dtypes import F32, I32, DType
from edgefuse.kernel import ir
from edgefuse.kernel.builder import Builder
from edgefuse.kernel.legalize import legalize
from edgefuse.printers import print_kernel
from edgefuse.runtime.driver import Call, Driver
from edgefuse.runtime.memory import Address
from edgefuse.target import gpus
from edgefuse.target.capabilities import MatrixShape
from edgefuse.templates.gpu.instructions import multiply_matrices

_ROUNDS = 1 << 14
_TRIALS = 7
_COPY_BYTES = 128 << 20
"""More than the caches hold."""
_WARP = 32
_MATRICES = {"mma.f16": gpus.MMA_FLOAT16, "mma.tf32": gpus.MMA_TF32, "mma.s8": gpus.MMA_INT8}


class Peak(NamedTuple):
    key: str
    unit: str


PEAKS = {
    "float": Peak("float_gflops", "GFLOP/s in fp32"),
    "integer": Peak("integer_gops", "GOP/s in int8"),
    "mma.f16": Peak("tensor_fp16_gflops", "GFLOP/s on tensor cores in fp16"),
    "mma.tf32": Peak("tensor_tf32_gflops", "GFLOP/s on tensor cores in TF32"),
    "mma.s8": Peak("tensor_int8_gops", "GOP/s on tensor cores in int8"),
}
"""For each arithmetic that a kernel can have: its peak's key in a report, and its unit."""


def measure_peak(driver: Driver, threads: int, used: Collection[str]) -> dict[str, float]:
    """Billions a second: of operations on the vector units, of operations in each tensor-core
    arithmetic that is `used`, and of bytes."""
    meter = _Meter(driver, threads)
    multiply_add = E.fma if driver.target.has_fma else lambda a, b, c: a * b + c
    target = driver.target
    kind: Literal["s8s8", "u8s8", "s16s16"] = "u8s8" if target.dot4 == "u8s8" else "s8s8"
    if not target.has_dot4 and not target.has_work_groups:
        kind = "s16s16"
    # The total is a factor too, or the compiler would multiply once, before the loop.
    dots = meter.steps(I32, lambda x, y: ir.dot(x, x, y, kind))
    return {
        "float_gflops": 2e-9 * meter.steps(F32, lambda x, y: multiply_add(x, y, y)),
        "integer_gops": 2e-9 * dots * (2 if kind == "s16s16" else 4),
        **{
            PEAKS[name].key: 2e-9 * meter.matrix_steps(name, shape)
            for name, shape in _MATRICES.items()
            if name in used
        },
        "gbytes_per_second": 1e-9 * meter.bandwidth(),
    }


class _Meter:
    def __init__(self, driver: Driver, threads: int) -> None:
        self._driver, self._threads = driver, threads
        target = driver.target
        self._lanes = target.vector_bytes // 4
        if target.has_work_groups:
            self._items = min(128, target.max_group_size, target.max_group_shape[0])
            self._groups, self._chains, self._rounds = 16 * target.compute_units, 4, _ROUNDS // 16
        else:
            self._items, self._groups = 1, 8 * threads
            self._chains, self._rounds = target.vector_registers * 5 // 8, _ROUNDS

    def steps(self, dtype: DType, step: Callable[[E.Expr, E.Expr], E.Expr]) -> float:
        """Lanes a second of `x = step(x, y)`, in enough chains at once to hide its latency."""
        builder = Builder()
        source, result = ir.Buffer("source", dtype), ir.Buffer("result", dtype, writable=True)
        width = self._groups * self._items * self._lanes
        places = [chain * width + self._place(self._groups, 1) for chain in range(self._chains)]
        y = builder.let("y", ir.load(source, places[0]))
        chains = [builder.register("x", ir.load(source, place)) for place in places]
        with builder.loop("round", self._rounds):
            for x in chains:
                builder.assign(x, step(x, y))
        for x, place in zip(chains, places, strict=True):
            builder.store(result, place, x)
        count = width * self._chains
        seconds = self._seconds(builder, (source, result), self._groups, 4 * count)
        return count * self._rounds / seconds

    def matrix_steps(self, instruction: str, shape: MatrixShape) -> float:
        """Multiply-adds a second of a tensor core's instruction."""
        builder, dtype = Builder(), I32 if shape.element == "int8" else F32
        source, result = ir.Buffer("source", I32), ir.Buffer("result", dtype, writable=True)
        width = self._groups * self._items * self._lanes
        places = [chain * width + self._place(self._groups, 1) for chain in range(self._chains)]
        # Each chain has operands of its own, or the compiler could merge them.
        operands = [builder.let("a", ir.load(source, place)) for place in places]
        totals = [builder.register("total", E.const(0, dtype), self._lanes) for _ in places]
        with builder.loop("round", self._rounds):
            for total, a in zip(totals, operands, strict=True):
                multiply_matrices(builder, instruction, total, a, ir.shuffle(a, [0, 1]))
        for total, place in zip(totals, places, strict=True):
            builder.store(result, place, total)
        seconds = self._seconds(builder, (source, result), self._groups, 4 * width * self._chains)
        products = self._groups * self._items // _WARP * self._chains * self._rounds
        return products * shape.rows * shape.columns * shape.depth / seconds

    def bandwidth(self) -> float:
        """Bytes read and written in a second, by a copy."""
        builder = Builder()
        source, result = ir.Buffer("source", F32), ir.Buffer("result", F32, writable=True)
        rounds = 1 if self._driver.target.has_work_groups else 4096
        group_bytes = 4 * rounds * self._items * self._lanes
        groups = min(_COPY_BYTES, self._driver.target.max_allocation) // group_bytes
        groups = min(groups, self._driver.target.longest_grid or groups)
        with builder.loop("round", rounds) as n:
            place = self._place(groups, rounds) + n * self._lanes
            builder.store(result, place, ir.load(source, place))
        nbytes = groups * group_bytes
        return 2 * nbytes / self._seconds(builder, (source, result), groups, nbytes)

    def _place(self, groups: int, vectors: int) -> E.Expr:
        """The first vector of this work-item, when each has `vectors` of them."""
        item = ir.group_id(0, E.const(groups)) * self._items + ir.item_id(0, self._items)
        return item * (vectors * self._lanes) + E.lane(self._lanes)

    def _seconds(
        self, builder: Builder, buffers: tuple[ir.Buffer, ...], groups: int, nbytes: int
    ) -> float:
        driver, grid, block = self._driver, (E.const(groups),), (self._items,)
        kernel = ir.Kernel("peak", "Measures a peak", buffers, (), (), grid, block, builder.body)
        codes = (print_kernel(legalize(kernel, driver.target), driver.target),)
        memories = [driver.allocate(nbytes) for _ in buffers]
        # Halves keep the chains normal numbers, and untouched pages would all be one page.
        memories[0].write(0, np.full(nbytes // 4, 0.5, np.float32))
        call = Call(0, tuple(map(Address, memories)), (), (groups,))
        replay = driver.record(
            driver.load([driver.compile(codes)], codes), [call], [], self._threads
        )
        return min(replay.profile([])[0] for _ in range(_TRIALS))
