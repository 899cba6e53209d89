"""Runs an Arm program under QEMU, and has llvm-mca estimate the cycles of what it executed.

The count of instructions is exact. A block costs what it adds to the cycles of the instructions
that ran before it, so work that overlaps in the pipeline is not counted twice. Every load is taken
to hit the first-level cache, and every branch to be predicted.
"""

import hashlib
import os
import re
import sqlite3
import subprocess
import tempfile
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from benchmarks.chips.debian import FOLDER, Root

_LLVM = Root("llvm", ("trixie",), "amd64", ("llvm-22",))
_QEMU = Root("qemu", ("bookworm",), "amd64", ("qemu-user",))
_LEAD_IN = 200
"""Instructions before a block, which are enough to fill a core's window."""
_ROUNDS = 16
"""Of a block that is a loop by itself."""
_MODELLED = 0.995
"""The share of the instructions that llvm-mca sees. The rarest ones cost the mean of the others."""


@dataclass
class Edge:
    """The `count` times that a block of one section ran after one other block."""

    section: int
    count: int
    before: tuple[int, ...]
    block: tuple[int, ...]
    """Instruction words, as is `before`."""
    repeats: bool
    cycles: float = 0
    """Of all those times."""

    @property
    def instructions(self):
        return self.count * len(self.block)


@cache
def _plugin():
    source = Path(__file__).with_name("blocks.c")
    built = FOLDER / f"blocks-{hashlib.sha256(source.read_bytes()).hexdigest()[:12]}.so"
    if not built.exists():
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", built], check=True)
    return built


def trace(arguments, stdin=b""):
    """Runs QEMU with these arguments, and gives the guest's output and edges."""
    qemu = _QEMU.command("usr/bin/qemu-aarch64")
    with tempfile.NamedTemporaryFile("r") as counts:
        done = subprocess.run(
            [*qemu, "-plugin", _plugin(), *arguments],
            input=stdin,
            stdout=subprocess.PIPE,
            env=os.environ | {"BLOCK_COUNTS": counts.name},
            check=True,
        )
        return done.stdout, list(read_edges(counts))


def read_edges(lines):
    blocks = {}
    for kind, *fields in map(str.split, lines):
        number, *numbers = map(int, fields)
        if kind == "block":
            blocks[number] = tuple(numbers)
            continue
        count, *history, own = numbers
        before = tuple(word for n in history for word in blocks[n])[-_LEAD_IN:]
        yield Edge(number, count, before, blocks[own], history[-1:] == [own])


def _llvm(tool, text, *options):
    command = [*_LLVM.command(f"usr/lib/llvm-22/bin/{tool}", "usr/lib/llvm-22/lib"), *options]
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{tool} failed: {done.stderr[-2000:]}")
    return done.stdout


def disassemble(words):
    """The text of each instruction word."""
    encodings = {",".join(f"0x{n:02x}" for n in w.to_bytes(4, "little")): w for w in set(words)}
    options = ("--disassemble", "--show-encoding", "--triple=aarch64", "--mattr=+all")
    listing = _llvm("llvm-mc", "\n".join(encodings), *options)
    found = re.findall(r"^\s*(\S.*?)\s*(?://.*\n\s*)*?// encoding: \[(.*)\]", listing, re.MULTILINE)
    return {encodings[encoding]: " ".join(text.split()) for text, encoding in found}


def _simulate(sequences, model):
    """The cycles of each sequence of words, from an empty pipeline to an empty one."""
    text = disassemble(word for words in sequences for word in words)
    # llvm-mca charges a call a hundred cycles for its callee, which the trace has already.
    text = {word: re.sub(r"^bl(r?) ", r"b\1 ", line) for word, line in text.items()}
    lines = []
    for words in sequences:
        lines += ["# LLVM-MCA-BEGIN", *(text[word] for word in words), "# LLVM-MCA-END\n"]
    report = _llvm(
        *("llvm-mca", "\n".join(lines), "--mtriple=aarch64", f"--mcpu={model}", "--iterations=1"),
        *("--all-views=0", "--summary-view", "--skip-unsupported-instructions=lack-sched"),
    )
    return [int(n) for n in re.findall(r"Total Cycles: +(\d+)", report)]


def _cached_cycles(sequences, model):
    keys = {words: hashlib.sha256(repr(words).encode()).hexdigest() for words in sequences if words}
    with closing(sqlite3.connect(FOLDER / f"{model}.sqlite")) as known, known:
        known.execute("create table if not exists cycles (key text primary key, count integer)")
        ask = "select count from cycles where key = ?"
        found = {words: n for words, key in keys.items() for (n,) in known.execute(ask, [key])}
        if missing := [words for words in keys if words not in found]:
            found.update(zip(missing, _simulate(missing, model), strict=True))
            rows = [(keys[words], found[words]) for words in missing]
            known.executemany("replace into cycles values (?, ?)", rows)
    return found | {(): 0}


def _without_and_with(edge):
    """Two sequences, and how many more times the second has the block."""
    rounds = max(min(_ROUNDS, 2 * _LEAD_IN // len(edge.block)), 1) if edge.repeats else 1
    before = edge.block * -(-_LEAD_IN // len(edge.block)) if edge.repeats else edge.before
    return before, before + edge.block * rounds, rounds


def estimate(edges, model):
    """Fills in the edges' cycles on one of llvm-mca's models."""
    ranked = sorted(edges, key=lambda edge: -edge.instructions)
    wanted, covered, common = _MODELLED * sum(edge.instructions for edge in edges), 0, []
    while covered < wanted:
        common.append(ranked[len(common)])
        covered += common[-1].instructions
    pairs = list(map(_without_and_with, common))
    cycles = _cached_cycles([words for pair in pairs for words in pair[:2]], model)
    for edge, (before, after, rounds) in zip(common, pairs, strict=True):
        edge.cycles = edge.count * (cycles[after] - cycles[before]) / rounds
    for edge in ranked[len(common) :]:
        edge.cycles = edge.instructions * sum(x.cycles for x in common) / covered
