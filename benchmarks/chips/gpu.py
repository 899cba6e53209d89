"""Builds a model's kernels with a real GPU's compiler, and estimates their cycles.

    python -m benchmarks.chips.gpu [--target mali-g610] [--half] [--kernels 10] [MODEL ...]

A model is a file, or a name from `benchmarks.cpu`. The first run unpacks the compiler into a cache
folder. The figures rank code, and are no timings: `docs/mobile-gpus.md` says what they leave out.
"""

import argparse
import math
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import combinations_with_replacement, islice

from benchmarks.chips import gpu_listings
from benchmarks.chips.gpu_compilers import Intel, Mesa, logs_of
from benchmarks.chips.gpu_trace import trace
from benchmarks.chips.models import locate
from edgefuse import expr as E
from edgefuse.compiler.observer import Observer
from edgefuse.compiler.pipeline import compile_model
from edgefuse.compiler.samples import fixed_sample
from edgefuse.compiler.sizes import sizes_at
from edgefuse.options import Options
from edgefuse.program import leaves, link
from edgefuse.source.interface import Interface
from edgefuse.source.origin import Origin
from edgefuse.target import NAMED, REFERENCE, Target, costs


@dataclass(frozen=True)
class Chip:
    target: Target
    compiler: Mesa | Intel
    read: Callable[[str], gpu_listings.Listing]
    subgroup_size: int
    slots: int
    """Work-items' instructions that a compute unit takes in a cycle. Its slow unit takes 1/4."""


def _on_rusticl(name, **changes):
    """A named target, as rusticl would report the chip."""
    return replace(NAMED[name], dot4="khr", has_fma=False, **changes)


CHIPS = {
    "mali-g610": Chip(
        _on_rusticl("mali-g610"), Mesa("panfrost", "a867"), gpu_listings.valhall, 16, 64
    ),
    "mali-g52": Chip(
        _on_rusticl("mali-g52"), Mesa("panfrost", "7212"), gpu_listings.bifrost, 8, 24
    ),
    "adreno-6xx": Chip(
        _on_rusticl("adreno-6xx"), Mesa("freedreno", "660"), gpu_listings.adreno, 64, 128
    ),
    "amd": Chip(
        _on_rusticl("opencl-desktop", compute_units=12, has_half_arithmetic=True),
        *(Mesa("radeonsi", "rembrandt"), gpu_listings.amd, 64, 64),
    ),
    "intel": Chip(
        replace(
            NAMED["opencl-desktop"], costs=costs.INTEL, compute_units=2, has_half_arithmetic=True
        ),
        *(Intel("adl-n"), gpu_listings.intel, 16, 128),
    ),
}
MODELS = ["mobilenet_v2", "resnet50"]
_MOST_PAIRINGS = 2000


@dataclass
class Row:
    """One kernel, with the sums over all of its launches."""

    heading: str
    failure: str = ""
    listing: gpu_listings.Listing | None = None
    launches: int = 0
    cycles: Counter = field(default_factory=Counter)
    """`total`, and those of the `arithmetic` and `memory` units, which work side by side."""
    loop: Counter = field(default_factory=Counter)
    """The cycles of the main loop's `arithmetic`, and of its `products` alone."""


class _Kernels(Observer):
    def __init__(self):
        super().__init__()
        self.of = {}

    def printed(self, kernel, code, target):
        self.of[code] = kernel


def launches_of(source, target, options):
    """Each launch's code, Kernel IR, sizes and number of work-groups, at typical sizes."""
    file, kernels = Origin(source).open(), _Kernels()
    sample = fixed_sample(Interface.of(file), {})
    module = compile_model(
        file, [target, REFERENCE], options, sample, fixed=sample is not None, observer=kernels
    )
    sizes = sizes_at(module.schedule, module.schedule.typical)
    for _, stage, program in module.programs():
        for launch in leaves(program.steps) if stage.device == 0 else ():
            code = program.codes[launch.code]
            values = [E.evaluate_size(x, sizes) for x in launch.symbols]
            groups = math.prod(E.evaluate_size(x, sizes) for x in launch.grid)
            kernel = kernels.of[code]
            yield code, kernel, dict(zip(kernel.symbols, values, strict=True)), groups


def _total(listing, counts, lines=None):
    total = Counter()
    for n in range(len(counts)) if lines is None else lines:
        for unit, cost in listing.costs[n].items():
            total[unit] += cost * counts[n]
    return total


def run_counts(listing, followed):
    """How often a work-item runs each line. Both sides of a branch count.

    A compiler unrolls some loops. Those that are left are paired with the loops of the source, in
    the way that best accounts for the products and accesses that were `followed`.
    """
    loops = listing.loops

    def counts_for(paths):
        counts = [1.0] * len(listing.lines)
        for loop, path in zip(loops, paths, strict=True):
            counts[loop.start : loop.stop] = [followed.turns[path] / paths.count(path)] * len(loop)
        return counts

    def misfit(counts):
        found = _total(listing, counts)
        pairs = (found["products"], followed.products), (found["memory"], followed.accesses)
        return sum(abs(math.log((a + 1) / (b + 1))) for a, b in pairs)

    pairings = islice(combinations_with_replacement(followed.turns, len(loops)), _MOST_PAIRINGS)
    return min(map(counts_for, pairings), key=misfit, default=[1.0] * len(listing.lines))


def _main_loop(listing, counts):
    """The innermost loop that has over half of the products. If that was unrolled, it is the lines
    from the first product to the last."""
    half = _total(listing, counts)["products"] / 2
    loops = [x for x in listing.loops if _total(listing, counts, x)["products"] > half]
    lines = [n for n, cost in enumerate(listing.costs) if cost["products"]] or [0]
    return min(loops, key=len, default=range(lines[0], lines[-1] + 1))


def add_launch(row, chip, kernel, sizes, groups):
    followed = trace(kernel, chip.target, sizes, groups, chip.subgroup_size)
    counts = run_counts(row.listing, followed)
    work, loop = (_total(row.listing, counts, x) for x in (None, _main_loop(row.listing, counts)))
    # With too few work-items to hide its latencies, a compute unit is no sooner done.
    share = -(-groups // chip.target.compute_units) * kernel.block[0]
    items = max(share, chip.target.busy_items)

    def arithmetic(work):
        return items * max(work["arithmetic"], 4 * work["slow"]) / chip.slots

    # What the listing has beyond the source's accesses is spills, at a line each.
    kept = min(work["memory"] / max(followed.accesses, 1), 1)
    lines = kept * followed.lines + max(work["memory"] - followed.accesses, 0)
    units = {"arithmetic": arithmetic(work), "memory": items / chip.subgroup_size * lines}
    row.launches += 1
    row.cycles.update(units, total=max(units.values()))
    if re.match(r"\w*(conv|matmul)", kernel.name) and loop["products"]:
        row.loop.update(arithmetic=arithmetic(loop), products=items * loop["products"] / chip.slots)


def estimate(source, chip, options):
    """A row for each kernel, from the costliest."""
    launches = list(launches_of(source, chip.target, options))
    codes, rows = list(dict.fromkeys(code for code, *_ in launches)), {}
    for code, log in zip(codes, logs_of(chip.compiler, [link((x,)) for x in codes]), strict=True):
        heading = "; ".join(re.findall(r"(?m)^// (.*)", code.source))
        failure = log.partition("build failed:")[2].strip()
        rows[code] = Row(
            heading, failure, None if "build failed:" in log else chip.read(log).counted()
        )
    for code, *launch, groups in launches:
        if rows[code].listing and groups:
            add_launch(rows[code], chip, *launch, groups)
    return sorted(rows.values(), key=lambda row: -row.cycles["total"])


def _ratio(loop):
    return f"{loop['arithmetic'] / loop['products']:.2f}" if loop["products"] else ""


def print_profile(rows, count, listings):
    """Kernels that spill, or do not build, are listed however little they cost."""
    total = sum(row.cycles["total"] for row in rows) or 1
    print(" share   cycles  arithmetic   memory  launches  registers  spills  loop")
    for n, row in enumerate(rows):
        if not row.listing:
            print(f"Does not build: {row.heading}\n{row.failure[:2000]}")
        elif n < count or row.listing.spills:
            whole, arithmetic, memory = (row.cycles[x] for x in ("total", "arithmetic", "memory"))
            print(
                f"{whole / total:6.1%} {whole:8.0f} {arithmetic:11.0f} {memory:8.0f} "
                f"{row.launches:9} {row.listing.registers:10} {row.listing.spills:7} "
                f"{_ratio(row.loop):>5}  {row.heading}"
            )
            print("".join(f"{'':8}{x}\n" for x in row.listing.lines if listings), end="")


def summary(rows):
    built = [row for row in rows if row.listing]
    cycles = sum(row.cycles["total"] for row in built)
    return [
        f"{len(built)} of {len(rows)}",
        sum(row.listing.spills > 0 for row in built),
        sum(row.launches for row in built),
        _ratio(sum((row.loop for row in built), Counter())),
        max((_ratio(row.loop) for row in built), key=lambda x: float(x or 0), default=""),
        f"{cycles / 1e3:,.0f}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", help=f"files, or names such as {', '.join(MODELS)}")
    parser.add_argument("--target", choices=CHIPS, default="mali-g610")
    parser.add_argument("--half", action="store_true", help="fp16 with fast_math")
    parser.add_argument("--kernels", type=int, help="how many to list; 10 for a single model")
    parser.add_argument("--listings", action="store_true", help="print their instructions")
    arguments = parser.parse_args()
    names, results = arguments.models or MODELS, {}
    options = Options("fp16", fast_math=True) if arguments.half else Options()
    count = 10 * (len(names) == 1) if arguments.kernels is None else arguments.kernels
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            results[name] = estimate(locate(name, scratch), CHIPS[arguments.target], options)
        if count:
            print_profile(results[name], count, arguments.listings)
    columns = "kernels built | spill | launches | main loops | worst loop | thousands of cycles"
    print(f"\n| {arguments.target} | {columns} |\n{'|---' * 7}|")
    for name, rows in results.items():
        print(f"| {name} | {' | '.join(map(str, summary(rows)))} |")
    sys.exit(any(not row.listing for rows in results.values() for row in rows))


if __name__ == "__main__":
    main()
