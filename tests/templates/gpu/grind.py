"""Runs a simulated GPU's share of the cases, each tensor in a buffer of its own:

oclgrind --data-races python -m tests.templates.gpu.grind mali-g610 [all]
"""

import sys

from edgefuse.options import Options
from edgefuse.runtime.discovery import drivers
from edgefuse.target import NAMED
from tests.backends import assert_matches
from tests.graphs import run_function
from tests.isolation import IsolatedModel
from tests.templates.gpu import cases
from tests.templates.gpu.simulation import KINDS, simulating, tiling

SHARES = {
    "mali-g610": {"best": ["residual", "depthwise", "softmax", "gemv"], "image": ["int8"]},
    "mali-g52": {"best": ["int8 by int8", "small weights", "global pool"], "direct": ["stem"]},
    "adreno-6xx": {"best": ["uint8", "pool", "norm", "wide depthwise"], "image": ["grouped"]},
    "rusticl": {"best": ["int8", "batched", "arg-max", "softmax", "suppression", "compaction"]},
    "opencl-desktop": {
        "best": ["separable", "quantized separable", "attention", "scores", "scores read twice"],
        "direct": ["instance norm", "shifted separable"],
        "staged": ["batched", "int16", "stem", "int8 by int8"],
        "sliced": ["small weights by row", "uint8"],
    },
    "h100": {
        "best": ["separable", "self-attention", "norm"],
        "staged": ["residual", "batched", "int8"],
        "sliced": ["uint8"],
        "direct": ["stem"],
    },
}
RESIZED = {
    "mali-g610": ["int8", "sort"],
    "opencl-desktop": ["batched", "softmax", "separable", "attention"],
}


def check(function, inputs, precision):
    driver = drivers("opencl")[0]
    model = IsolatedModel(lambda *xs: [function(*xs)], [driver], Options(precision))
    for arrays in inputs:
        (expected,) = run_function(function, arrays, "reference")
        assert_matches(model.run(arrays)["y0"], expected, 1e-4 if precision == "fp32" else 5e-3)


def main(name, everything=False):
    target = NAMED[name]
    precision = "fp16" if target.ptx else "fp32"
    print(drivers("opencl")[0].name)
    with simulating(target):
        for kind, names in (
            dict.fromkeys(KINDS, cases.CASES) if everything else SHARES[name]
        ).items():
            for case in names:
                print(case, kind, flush=True)
                with tiling(kind, largest=8):
                    check(cases.CASES[case][0], [cases.CASES[case][1]], precision)
        for case in cases.RESIZED if everything else RESIZED.get(name, ()):
            print(case, "resized", flush=True)
            function, arrays_for = cases.RESIZED[case]
            check(function, map(arrays_for, (2, 5)), precision)


if __name__ == "__main__":
    main(*sys.argv[1:])
