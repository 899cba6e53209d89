"""Tries whether a driver deals out a matrix's elements to work-items as the templates expect.

Vulkan leaves that to the driver. Going through local memory would work on all of them, but would
cost more than the product saves.
"""

from __future__ import annotations

import numpy as np

from edgefuse import expr as E
from edgefuse.dtypes import I32, Array, dtype_of
from edgefuse.errors import DeviceError
from edgefuse.kernel import ir
from edgefuse.kernel.builder import Builder
from edgefuse.printers import print_kernel
from edgefuse.runtime.driver import Call, Driver, Port
from edgefuse.target import MatrixShape

_ITEMS = 32


def dealt_out(shape: MatrixShape) -> tuple[Array, Array, Array]:
    """For each work-item: its six words of two random operands, its first sums and its last."""
    random, total = np.random.default_rng(0), np.int32 if shape.element == "int8" else np.float32
    a, b, first = (random.integers(-9, 9, (n, shape.depth)) for n in (16, 8, 16))
    first = first[:, :8]
    g, t = np.divmod(np.arange(_ITEMS), 4)
    rows, columns = (x.astype(shape.element).view(np.int32) for x in (a, b))
    words = [rows[g + m, t + k] for k in (0, 4) for m in (0, 8)] + [
        columns[g, t + k] for k in (0, 4)
    ]
    before, after = (
        np.stack([x[g + m, 2 * t + n] for m in (0, 8) for n in (0, 1)], 1).astype(total)
        for x in (first, first + a @ b.T)
    )
    return np.stack(words, 1), before, after


def trial_kernel(shape: MatrixShape, sums: Array) -> ir.Kernel:
    builder, item, total = Builder(), ir.item_id(0, _ITEMS), dtype_of(sums.dtype)
    buffers = (
        ir.Buffer("words", I32),
        ir.Buffer("first", total),
        ir.Buffer("last", total, "global", True),
    )
    held = builder.register("total", ir.load(buffers[1], item * 4 + E.lane(4)))
    operands = tuple(ir.load(buffers[0], item * 6 + n + E.lane(k)) for n, k in ((0, 4), (4, 2)))
    builder.emit(ir.Instruction("mma.s8" if total is I32 else "mma.f16", (held,), operands))
    builder.store(buffers[2], item * 4 + E.lane(4), held)
    return ir.Kernel("trial", f"{shape}", buffers, (), (), (E.ONE,), (_ITEMS,), builder.body)


def multiplies_as_expected(driver: Driver, shape: MatrixShape) -> bool:
    words, before, expected = dealt_out(shape)
    codes, arrays = (
        (print_kernel(trial_kernel(shape, before), driver.target),),
        [words, before, before * 0],
    )
    ports = tuple(Port(n, x.nbytes, n == 2) for n, x in enumerate(arrays))
    try:
        kernels = driver.load([driver.compile(codes)], codes)
        driver.record(kernels, [Call(0, ports, (), (1,))], ports, 1).run(arrays)
    except DeviceError:
        return False
    return np.array_equal(arrays[2], expected)
