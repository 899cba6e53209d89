"""Statements that only some GPUs have. `printers.c_instructions` spells them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from edgefuse import expr as E
from edgefuse.dtypes import I32
from edgefuse.expr import Expr
from edgefuse.kernel import ir
from edgefuse.kernel.builder import Builder

LINES_ALIGNMENT = 1024


class Lines(NamedTuple):
    """A matrix in local memory, in lines of eight 16-byte chunks. Each run of eight lines starts on
    a multiple of `LINES_ALIGNMENT` bytes, and its line `r` keeps chunk `c` in place `c ^ r`."""

    start: Expr
    """In words, as if the chunks were in order."""
    pitch: int
    """Words from one run to the next."""


def multiply_matrices(builder: Builder, name: str, total: Expr, a: Expr, b: Expr) -> None:
    """Adds a 16-row matrix times an 8-column one to `total`, across a warp.

    Work-item `4 * g + t` holds these parts, where the summed axis is eight words long:
    in `a`, word `t` of rows `g` and `g + 8`, and then word `t + 4` of both;
    in `b`, words `t` and `t + 4` of column `g`;
    in `total`, columns `2 * t` and `2 * t + 1` of row `g`, and then of row `g + 8`.
    """
    builder.emit(ir.Instruction(name, (total,), (a, b)))


def multiply_lines(
    builder: Builder, name: str, totals: Sequence[Expr], local: ir.Buffer, a: Lines, b: Lines
) -> None:
    """Starts to add 64 lines of `a` times the lines of `b` to `totals`, across a warpgroup.

    It reads eight words of each line. Each warp has 16 lines of `a`, and each of `totals` is for
    eight lines of `b`, laid out as in `multiply_matrices`.
    """
    args = a.start, E.const(a.pitch), b.start, E.const(b.pitch)
    builder.emit(ir.Instruction(name, tuple(totals), args, (local,)))


@contextmanager
def batch_of_products(builder: Builder) -> Iterator[None]:
    """Encloses calls of `multiply_lines`."""
    builder.emit(ir.Instruction("open_products"))
    yield
    builder.emit(ir.Instruction("commit_products"))


def await_products(builder: Builder, pending: int, totals: Sequence[Expr] = ()) -> None:
    """Waits for all of the warpgroup's batches but the latest `pending`. Only then may `totals` be
    read."""
    builder.emit(ir.Instruction("await_products", tuple(totals), (E.const(pending),)))


def release_local(builder: Builder) -> None:
    """Lets `multiply_lines` see, after a barrier, what this work-item has put in local memory."""
    builder.emit(ir.Instruction("release_local"))


def load_matrices(builder: Builder, local: ir.Buffer, at: Expr, *, transposed: bool) -> Expr:
    """Four matrices of eight rows of 16 bytes, across a warp.

    Work-item `8 * m + r` says `at` which word row `r` of matrix `m` starts. Work-item `4 * g + t`
    gets, of each matrix, word `t` of row `g`; `transposed`, half `g` of rows `2 * t` and the next.
    """
    words = builder.register("words", E.const(0, I32), 4)
    name = "load_transposed" if transposed else "load_matrices"
    builder.emit(ir.Instruction(name, (words,), (at,), (local,)))
    return words


def exchange(builder: Builder, value: Expr, distance: int) -> Expr:
    """The 32-bit `value` of the work-item of this warp whose number is ours xor `distance`."""
    other = builder.register("other", value)
    builder.emit(ir.Instruction("shuffle_xor", (other,), (value, E.const(distance))))
    return other


def copy_chunk(
    builder: Builder, local: ir.Buffer, to: Expr, source: ir.Buffer, start: Expr, valid: Expr
) -> None:
    """Starts to copy 16 bytes into local memory, or zeros where not `valid`."""
    builder.emit(ir.Instruction("copy_async", (), (to, start, valid), (local, source)))


def prefetch(builder: Builder, source: ir.Buffer, index: Expr, valid: Expr) -> None:
    """If `valid`, brings an element into the cache that all compute units share. That changes no
    result, so it need not wait for the kernel before."""
    builder.emit(ir.Instruction("prefetch", (), (index, valid), (source,)))


def commit_copies(builder: Builder) -> None:
    """Makes one batch of the copies started since the last."""
    builder.emit(ir.Instruction("commit_copies"))


def await_copies(builder: Builder, pending: int) -> None:
    """Waits for all of this work-item's batches but the latest `pending`."""
    builder.emit(ir.Instruction("await_copies", (), (E.const(pending),)))


def read_texel(builder: Builder, image: ir.Buffer, number: Expr) -> Expr:
    """Four elements of a constant, through the texture cache. Halves come as floats."""
    texel = builder.register("texel", E.const(0, image.dtype.wide), 4)
    builder.emit(ir.Instruction("read_texel", (texel,), (number,), (image,)))
    return texel


def await_inputs(builder: Builder) -> None:
    """Where launches overlap, what comes before this reads only constants, and runs early."""
    builder.emit(ir.Instruction("await_inputs"))
