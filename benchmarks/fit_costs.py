"""Fits the cost model that ranks GPU tiles to the device at hand.

    python benchmarks/fit_costs.py --backend opencl [--tiles 32] [--layers 24] [--precisions fp32]

It times a sample of each layer's candidate tiles, and fits the coefficients of `TileCosts` to the
times. It prints a record for `src/edgefuse/target/costs.py`, and how well the present record and
the new one rank the tiles. Paste the new one only if it is clearly better on held-out layers.
"""

import argparse
import random
from collections import defaultdict
from dataclasses import asdict, astuple, replace
from unittest.mock import patch

import numpy as np

import edgefuse as ef
from edgefuse.api.inspection import profile
from edgefuse.target.costs import TileCosts
from edgefuse.templates.gpu import ranking, tiles, tilings

LAYERS = [
    # Batch, image side, input channels, output channels, window side, stride
    (1, 14, 64, 384, 1, 1), (1, 14, 384, 64, 1, 1), (1, 16, 32, 32, 3, 1), (1, 8, 64, 64, 3, 1),
    (1, 56, 24, 144, 1, 1), (1, 56, 144, 24, 1, 1), (1, 7, 160, 960, 1, 1), (1, 7, 960, 160, 1, 1),
    (1, 224, 3, 32, 3, 2), (1, 96, 3, 16, 5, 2), (1, 1, 1280, 1000, 1, 1), (1, 1, 512, 512, 1, 1),
    (1, 28, 128, 128, 3, 1), (1, 14, 256, 256, 3, 1), (1, 8, 384, 1536, 1, 1),
    (1, 8, 1536, 384, 1, 1), (1, 56, 64, 64, 3, 1), (1, 28, 128, 512, 1, 1),
    (1, 112, 32, 16, 1, 1), (1, 28, 256, 256, 3, 2), (8, 28, 128, 128, 3, 1),
    (8, 14, 1024, 256, 1, 1), (8, 56, 64, 256, 1, 1), (8, 14, 256, 256, 3, 1),
]  # fmt: skip
"""From common vision and text models, with the quickest first."""
PRIOR = 0.02
"""How strongly a coefficient is held to its present value, where the times say little of it."""


def workload(layers, precision):
    """One model with a kernel for each layer, and its inputs."""
    builder, generator, feeds = ef.Builder(), np.random.default_rng(0), {}
    dtype = {"fp32": np.float32, "fp16": np.float16, "int8": np.int8}[precision]
    for n, (batch, side, inputs, columns, window, stride) in enumerate(layers):
        feeds[f"x{n}"] = data = generator.integers(-4, 5, (batch, side, side, inputs)).astype(dtype)
        x = builder.input(f"x{n}", data.shape, dtype)
        w = generator.uniform(-100, 100, (columns, window, window, inputs))
        if precision == "int8":
            w = w.astype(np.int8)
        else:
            x, w = ef.ops.cast(x, np.float32), w.astype(np.float32)
        builder.output(f"y{n}", ef.ops.conv2d(x, w, stride=stride, padding="same"))
    return builder.graph(), feeds


def sample(problem, target, count):
    """The tiles that are ranked best now, in turns with others taken at random."""
    best = [tile for tile in ranking.ranked(problem, target) if not tile.image]
    others = list(tiles.candidates(problem, target))
    random.Random(0).shuffle(others)
    mixed = [tile for pair in zip(best, others, strict=False) for tile in pair]
    return list(dict.fromkeys(mixed + others))[:count]


def measure(device, layers, precision, count, repeats):
    """For each problem, the seconds of each tile in its sample."""
    sketch, feeds = workload(layers, precision)
    options = {"cache": False, "precision": "fp16" if precision == "fp16" else "fp32"}
    samples, times = {}, defaultdict(dict)
    for turn in range(count):
        taken = []

        def take(problem, target, turn=turn, taken=taken):
            if problem not in samples:
                samples[problem] = sample(problem, target, count)
            taken.append((problem, samples[problem][turn % len(samples[problem])]))
            return [taken[-1][1]]

        with patch.object(tilings, "ranked", take):
            model = ef.load(sketch, device, **options)
            model.run(feeds)
        runs = [profile(model, feeds) for _ in range(repeats)]
        seconds = np.median([[k.seconds for k in run if k.flops] for run in runs], axis=0)
        # If a tile had too many work-items for the driver, the model was compiled again.
        for (problem, tile), spent in zip(taken[-len(layers) :], seconds, strict=True):
            times[problem][tile] = spent
    return times


def with_costs(target, costs):
    return replace(target, costs=replace(target.costs, tiles=costs))


def predicted(times, target):
    """For each problem, the cycles of its timed tiles."""
    return [
        np.array([ranking.cycles(p, tile, target) for tile in timed]) for p, timed in times.items()
    ]


def fit(times, target):
    """Least squares on the logarithms of times and coefficients, by Levenberg and Marquardt.

    Two more unknowns turn cycles into seconds: a cycle's length, and the timer's own cost.
    """
    measured = [np.array(list(timed.values())) for timed in times.values()]
    seconds, cycles = np.concatenate(measured), np.concatenate(predicted(times, target))
    present = [cost or 0.01 for cost in astuple(target.costs.tiles)]
    start = np.log([*present, np.median(seconds / cycles), seconds.min() / 2])

    def residuals(x):
        *coefficients, cycle, overhead = np.exp(x).tolist()
        estimates = predicted(times, with_costs(target, TileCosts(*coefficients)))
        errors = [
            np.log((overhead + cycle * a) / b) for a, b in zip(estimates, measured, strict=True)
        ]
        # An error that all of a problem's tiles share does not change their order.
        errors = np.concatenate([error - 0.8 * error.mean() for error in errors])
        return np.concatenate([errors / np.sqrt(errors.size), PRIOR * (x - start)[:-2]])

    x, error, damping = start, residuals(start), 1e-2
    for _ in range(12):
        slopes = np.array([(residuals(x + 1e-4 * e) - error) / 1e-4 for e in np.eye(x.size)])
        step = np.linalg.solve(slopes @ slopes.T + damping * np.eye(x.size), -slopes @ error)
        tried = residuals(x + step)
        if tried @ tried < error @ error:
            x, error, damping = x + step, tried, damping / 4
        else:
            damping *= 8
    return TileCosts(*(float(f"{value:.3g}") for value in np.exp(x[:-2])))


def slowdowns(times, target):
    """For each problem, the time of the tile that is ranked first, over that of the fastest."""
    return [
        list(timed.values())[cycles.argmin()] / min(timed.values())
        for timed, cycles in zip(times.values(), predicted(times, target), strict=True)
    ]


def held_out_slowdowns(times, target):
    """Each half of the problems is ranked by coefficients that were fitted to the other half."""
    problems = list(times.items())
    random.Random(0).shuffle(problems)
    halves = dict(problems[::2]), dict(problems[1::2])
    return [
        ratio
        for seen, unseen in (halves, halves[::-1])
        for ratio in slowdowns(unseen, with_costs(target, fit(seen, target)))
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--backend", default="opencl")
    parser.add_argument("--tiles", type=int, default=32, help="to time for each layer")
    parser.add_argument(
        "--layers", type=int, default=len(LAYERS), choices=range(2, len(LAYERS) + 1), metavar="N"
    )
    parser.add_argument("--repeats", type=int, default=9)
    precisions = ["fp32", "fp16", "int8"]
    parser.add_argument("--precisions", nargs="+", default=precisions, choices=precisions)
    args = parser.parse_args()
    device = ef.device(args.backend)
    target, times = device.target, {}
    if target.costs.tiles is None:
        parser.error(f"{device.name} has no work-groups, and so no tiles to rank")
    for precision in args.precisions:
        times |= measure(device, LAYERS[: args.layers], precision, args.tiles, args.repeats)
        print(f"{precision} is timed", flush=True)

    fitted = fit(times, target)
    count = sum(map(len, times.values()))
    print(f"\n# {device.name}, of the {target.costs.family} family: {count:,} timings")
    print("TileCosts(", *(f"    {k}={v:g}," for k, v in asdict(fitted).items()), ")", sep="\n")
    print(f"\nThe first-ranked tile's time over the fastest tile's, in {len(times)} problems:")
    for label, ratios in {
        "present record": slowdowns(times, target),
        "new record": slowdowns(times, with_costs(target, fitted)),
        "new, held out": held_out_slowdowns(times, target),
    }.items():
        mean = np.exp(np.log(ratios).mean())
        print(f"{label:>16}: geometric mean {mean:.3f}, worst {max(ratios):.2f}")


if __name__ == "__main__":
    main()
