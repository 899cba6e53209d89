"""Runs a simulated GPU's share of the cases, each tensor in a buffer of its own:

oclgrind --data-races python -m tests.templates.gpu.grind mali-g610 [all]
"""

import sys
from dataclasses import replace

from edgefuse.options import Options
from edgefuse.runtime.discovery import drivers
from edgefuse.target import NAMED
from tests.backends import assert_matches
from tests.graphs import load_function
from tests.isolation import IsolatedModel
from tests.templates.gpu import cases
from tests.templates.gpu.simulation import KINDS, simulating, tiling, with_free_launches

_FIXED = cases.CASES | cases.WARPGROUPS
SHARES = {
    "mali-g610": {
        "best": ["residual", "depthwise", "softmax", "gemv", "padded cache", "excited"],
        "image": ["int8"],
    },
    "mali-g52": {
        "best": ["int8 by int8", "small weights", "global pool", "pooled bytes"],
        "direct": ["stem"],
    },
    "adreno-6xx": {
        "best": ["uint8", "pool", "norm", "wide depthwise", "windowed attention", "running sums"],
        "image": ["grouped"],
    },
    "rusticl": {"best": ["int8", "batched", "arg-max", "softmax", "suppression", "compaction"]},
    "opencl-desktop": {
        "best": [
            "separable",
            "quantized separable",
            "peak and sum",
            "attention",
            "scores read twice",
        ],
        "direct": ["instance norm", "shifted separable"],
        "staged": ["batched", "int16", "stem", "int8 by int8", "odd heads"],
        "sliced": ["small weights by row", "uint8"],
    },
    "h100": {
        "best": ["separable", "self-attention", "norm", "attention", "one query", "group norm"],
        "staged": ["residual", "batched", "int8", "self-attention"],
        "sliced": ["uint8", "windowed attention", "layer norm first"],
        "direct": ["stem", "RMS norm first"],
        "uneven": ["grouped"],
        "warpgroups": ["normed halves"],
    },
}
RESIZED = {
    "mali-g610": {"best": ["uint8", "top", "attention"]},
    "opencl-desktop": {"best": ["softmax", "separable", "running sum"], "staged": ["batched"]},
}
SHARED = {
    "mali-g52": [("grouped", "sliced", "image")],
    "h100": [("int8", "sliced", "staged"), ("residual", "staged", "sliced")],
}
"""A case, the kind of tile that runs it, and the kind that its weights are packed for."""
BLOCKS = {
    "mali-g610": ["zero points"],
    "opencl-desktop": ["short blocks"],
    "h100": ["zero points", "gated"],
}


def check(function, inputs, precision, declared=None):
    driver = drivers("opencl")[0]
    model = IsolatedModel(lambda *xs: [function(*xs)], [driver], Options(precision), declared)
    reference = load_function(function, inputs[0], "reference", declared=declared)
    for arrays in inputs:
        tolerance = 1e-4 if precision == "fp32" else 5e-3
        assert_matches(model.run(arrays)["y0"], reference.run(arrays)["y0"], tolerance)


def _share(table, name, names, everything):
    """Pairs of a case and a kind of tile."""
    chosen = dict.fromkeys(KINDS, names) if everything else table.get(name, {})
    return [(case, kind) for kind, some in chosen.items() for case in some]


def main(name, everything=False):
    target = with_free_launches(NAMED[name]) if name == "mali-g52" else NAMED[name]
    precision = "fp16" if target.ptx else "fp32"
    print(drivers("opencl")[0].name)
    fixed = [(*pair, None) for pair in _share(SHARES, name, _FIXED, everything)]
    with simulating(target):
        for case, kind, packed_for in fixed + SHARED.get(name, []):
            print(case, kind, flush=True)
            with tiling(kind, largest=12 if kind == "uneven" else 8, packed_for=packed_for):
                check(_FIXED[case][0], [_FIXED[case][1]], precision)
        for case, kind in _share(RESIZED, name, cases.RESIZED, everything):
            print(case, kind, "resized", flush=True)
            resized = cases.RESIZED[case]
            with tiling(kind, largest=8):
                check(
                    resized.function,
                    [*map(resized.feeds, resized.small)],
                    precision,
                    resized.shapes,
                )
    # With one compute unit, a few rows are enough for the largest tiles.
    with simulating(replace(target, compute_units=1)):
        for case in cases.BLOCKS if everything else BLOCKS.get(name, []):
            print(case, "blocks", flush=True)
            resized = cases.BLOCKS[case]
            feeds = [*map(resized.feeds, resized.small)]
            check(resized.function, feeds, precision, resized.shapes)


if __name__ == "__main__":
    main(*sys.argv[1:])
