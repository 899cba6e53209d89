"""Kernel IR as a template wrote it, in a notation like Python's."""

from __future__ import annotations

from collections.abc import Iterator

from edgefuse import expr as E
from edgefuse.compiler.dumps.expressions import text
from edgefuse.kernel import ir


def kernel_lines(kernel: ir.Kernel, name: str) -> Iterator[str]:
    buffers = [f"{x.name}: {x.dtype}[]" for x in kernel.parameters]
    yield f"kernel {name}({', '.join([*buffers, *map(text, kernel.symbols)])}):"
    yield from (f"    # {line}" for line in kernel.comment.splitlines())
    grid, block = " x ".join(map(text, kernel.grid)), " x ".join(map(str, kernel.block))
    yield f"    # grid of {grid}" + f", work-groups of {block}" * (block != "1")
    yield from (f"    {x.name}: {x.space} {x.dtype}[{x.size}]" for x in kernel.arrays)
    yield from _block(kernel.body)


def _block(block: ir.Block) -> Iterator[str]:
    lines = [line for statement in block for line in _statement(statement)]
    return (f"    {line}" for line in lines or ["pass"])


def _statement(statement: ir.Statement) -> Iterator[str]:
    match statement:
        case ir.Let(name, value) | ir.Assign(name, value):
            yield f"{text(name)} = {text(value)}"
        case ir.Declare(register, value):
            lanes = f"x{register.lanes}" * (register.lanes > 1)
            yield f"{text(register)}: {register.dtype}{lanes} = {text(value)}"
        case ir.Store(buffer, index, value):
            yield f"{buffer.name}[{text(index)}] = {text(value)}"
        case ir.For(name, start, stop, step, body):
            limits = [start, stop] if start is not E.ZERO or step != 1 else [stop]
            listed = ", ".join(map(text, limits)) + f", {step}" * (step != 1)
            yield f"for {text(name)} in range({listed}):"
            yield from _block(body)
        case ir.While(condition, body):
            yield f"while {text(condition)}:"
            yield from _block(body)
        case ir.If(condition, body, otherwise):
            yield f"if {text(condition)}:"
            yield from _block(body)
            yield from ["else:", *_block(otherwise)] * bool(otherwise)
        case ir.Instruction(name, results, args, buffers):
            call = f"{name}({', '.join([*(x.name for x in buffers), *map(text, args)])})"
            yield f"{', '.join(map(text, results))} = {call}" if results else call
