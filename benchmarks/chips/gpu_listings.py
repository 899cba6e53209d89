"""Reads the compilers' listings: what each instruction occupies, and where the loops are."""

import re
from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Listing:
    registers: int
    spills: int
    lines: list = field(default_factory=list)
    costs: list = field(default_factory=list)
    """For each line, a Counter of `arithmetic` slots, how many of those are float `products`, are
    `dots` or go to a `slow` unit, and `memory` accesses."""
    jumps: dict = field(default_factory=dict)
    """From a line to a label."""
    labels: dict = field(default_factory=dict)

    def add(self, line, **costs):
        self.lines.append(line.strip())
        self.costs.append(Counter(costs))

    def counted(self):
        """In a kernel with dots, those are the `products`: its floats only requantize."""
        if any(cost["dots"] for cost in self.costs):
            for cost in self.costs:
                cost["products"] = cost["dots"]
        return self

    def label(self, name):
        self.labels[name] = len(self.lines)

    def jump(self, name):
        self.jumps[len(self.lines)] = name

    @property
    def loops(self):
        """Ranges of lines, each before those that it contains."""
        ends = {self.labels[to]: n for n, to in self.jumps.items() if self.labels[to] <= n}
        return [range(start, ends[start] + 1) for start in sorted(ends)]


def _number(pattern, log):
    return int((re.findall(pattern, log) or [0])[-1])


def _mali(log):
    return Listing(_number(r"(\d+) registers used", log), _number(r"(\d+):\d+ spills", log))


_VALHALL_MEMORY = r"LOAD|STORE|LD_|ST_|LEA_|ATOM|TEX"
_VALHALL_SLOW = r"A?[LR]SHIFT|IMUL|MUX|FRCP|FRSQ|FEXP|FLOG|FSIN|FCOS|CLPER|POPCOUNT|BITREV|NOT"


def valhall(log):
    """Mali from the G57 on. An instruction with a 64-bit result takes two slots."""
    listing, code = _mali(log), log[log.rindex("\n}") :].partition("MESA_SHADER")[0]
    # Mesa prints an arithmetic shift as a line of three spaces.
    for line in re.findall(r"(?m)^   .*", code):
        line = line.strip() or "ARSHIFT"
        listing.label(len(listing.lines))
        if branch := re.match(r"BRANCHZ\b.*offset:(-\d+)", line):
            listing.jump(len(listing.lines) + 1 + int(branch[1]))
        if re.match(_VALHALL_MEMORY, line):
            listing.add(line, memory=1)
        else:
            slots = 1 + bool(re.match(r"\w+\.[isu]64", line))
            slow = slots * bool(re.match(_VALHALL_SLOW, line))
            kinds = {"products": line.startswith("FMA."), "dots": line.startswith("IDPADD")}
            listing.add(line, arithmetic=slots, slow=slow, **kinds)
    return listing


def bifrost(log):
    """Older Mali. A slot is a pair of instructions, of which only the first can multiply."""
    listing = _mali(log)
    pairs = r"(?m)^(clause_\d+):|^ +\*(.*)\n +\+(.*)"
    for clause, first, second in re.findall(pairs, log[log.rindex("\nclause_0:") :]):
        if clause:
            listing.label(clause)
            continue
        if branch := re.search(r"clause_\d+", second):
            listing.labels.setdefault(branch[0], float("inf"))
            listing.jump(branch[0])
        is_access = bool(re.match(_VALHALL_MEMORY, second))
        listing.add(
            f"{first} | {second}",
            arithmetic=not (is_access and first.startswith("NOP")),
            products=first.startswith("FMA."),
            dots=first.startswith("IDP"),
            memory=is_access,
        )
    return listing


def adreno(log):
    """An instruction may repeat itself, and one on halves takes half a slot."""
    log = log[log.rindex("Native code") :].replace("MESA: info: ", "")
    listing = Listing(4 * _number(r"(\d+) full", log), len(re.findall(r"\bstp\.", log)))
    for line in log.partition("; CL: outputs")[0].splitlines()[1:]:
        name = (re.sub(r"\(\w+\)", "", line).split() or [";"])[0]
        if name.endswith(":"):
            listing.label(name[:-1])
        elif re.match(r"ld[glp]|st[glp]|isam|sam", name):
            listing.add(line, memory=1)
        elif name[0] not in ";@" and name != "nop":
            if re.match(r"br|jump", name):
                listing.jump(line.rpartition("#")[2])
            slots = (1 + _number(r"\(rpt(\d)", line)) / (2 if name.endswith(".f16") else 1)
            products, dots = (slots * name.startswith(x) for x in (("mad.f", "mul.f16"), "dp"))
            listing.add(line, arithmetic=slots, products=products, dots=dots)
    return listing


def amd(log):
    """Scalar instructions have a unit of their own, and are left out."""
    log = log[log.rindex("main disassembly:") :]
    listing = Listing(_number(r"\nVGPRS: (\d+)", log), _number(r"Spilled VGPRs: (\d+)", log))
    for line in log.partition("*** SHADER STATS")[0].splitlines()[1:]:
        line = line.partition(";")[0].strip()
        if line.endswith(":"):
            listing.label(line[:-1])
        elif re.match(r"s_c?branch", line):
            listing.jump(line.split()[-1])
            listing.add(line)
        elif re.match(r"global_|buffer_|scratch_|ds_|image_", line):
            listing.add(line, memory=1)
        elif line.startswith("v_"):
            is_product = re.match(r"v_(pk_)?fmac?_|v_pk_mul_f16", line)
            listing.add(line, arithmetic=1, products=bool(is_product), dots="v_dot4" in line)
    return listing


def intel(log):
    """An instruction takes a slot if it is as wide as the kernel, and at least eight lanes' worth.
    Spills are in bytes."""
    listing = Listing(_number(r"grf_count: +(\d+)", log), _number(r"spill_size: +(\d+)", log))
    width = _number(r"simd_size: +(\d+)", log)
    for line in log[log.index("\nL0:") :].splitlines():
        if re.fullmatch(r"L\d+:", line):
            listing.label(line[:-1])
        elif found := re.search(r"(?:^| )([a-z]\S*) +(?:\((\d+)\|M\d+\))?", line):
            name, slots = found[1], max(int(found[2] or 1), 8) / width
            if name in ("while", "jmpi", "goto"):
                listing.jump(re.findall(r"L\d+", line)[-1])
            if name.startswith("send"):
                listing.add(line, memory=slots)
            elif not name.startswith("sync"):
                slots /= 2 if name in ("mad", "mul") and line.count(":hf") > 2 else 1
                products = slots * bool(name == "mad" and re.search(r":h?f\b", line))
                listing.add(
                    line, arithmetic=slots, products=products, dots=slots * (name == "dp4a")
                )
    return listing
