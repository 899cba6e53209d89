"""Mutates small models in all four formats, then loads and runs them. It needs Linux.

    python -m tests.fuzzing.campaign --cases 100000 --corpus build/seeds --keep build/faults

A case depends only on the seeds, `--seed` and its number. Every mutant meets `reference`, and a
share of those that load meet `cpu` too. The exit status is 1 after any crash, hang,
`ef.InternalError`, or exception that is not an `ef.Error`.
"""

import argparse
import multiprocessing
import signal
import sys
from collections import Counter
from pathlib import Path

import numpy as np

from tests.fuzzing.mutations import mutate
from tests.fuzzing.seeds import FORMATS, few_seeds, many_seeds
from tests.fuzzing.trial import FINE, attempt, cap_process

_CASES_PER_PROCESS = 2000
_KEPT_OF_A_KIND = 3


def mutant(seeds, seed, number):
    """Its format, its bytes, and the generator for the rest of the case."""
    rng, kind = np.random.default_rng([seed, number]), FORMATS[number % len(FORMATS)]
    return kind, mutate(rng, kind, seeds[kind][rng.integers(len(seeds[kind]))]), rng


def _work(pipe, seeds, seed, numbers, cpu_share):
    """Sends None for the outcome as each attempt starts, so that a crash can be placed."""
    cap_process()
    for number in numbers:
        _, data, rng = mutant(seeds, seed, number)
        for backend in ("reference", "cpu"):
            pipe.send((number, backend, None))
            outcome = attempt(rng, data, backend)
            pipe.send((number, backend, outcome))
            if outcome not in ("ran", "refused at run") or rng.random() >= cpu_share:
                break


def outcomes(seeds, seed, cases, cpu_share):
    """Each attempt's case number, backend and outcome. The cases run in child processes."""
    context, start = multiprocessing.get_context("fork"), 0
    while start < cases:
        numbers = range(start, min(start + _CASES_PER_PROCESS, cases))
        ours, theirs = context.Pipe(duplex=False)
        child = context.Process(target=_work, args=(theirs, seeds, seed, numbers, cpu_share))
        child.start()
        theirs.close()
        number, backend = start, "reference"
        try:
            while True:
                number, backend, outcome = ours.recv()
                if outcome:
                    yield number, backend, outcome
        except EOFError:
            child.join()
        finally:
            child.kill()
        if child.exitcode:
            code = child.exitcode
            yield number, backend, f"crash: {signal.Signals(-code).name if code < 0 else code}"
        start = number + 1


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--cases", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cpu-share", type=float, default=0.1)
    parser.add_argument("--corpus", type=Path, help="a folder of seeds; a new one is filled first")
    parser.add_argument("--keep", type=Path, help="a folder for the files that show faults")
    arguments = parser.parse_args()
    seeds = many_seeds(arguments.corpus) if arguments.corpus else few_seeds()
    print("seeds:", ", ".join(f"{len(models)} {kind}" for kind, models in seeds.items()))
    counts = Counter()
    for number, backend, outcome in outcomes(
        seeds, arguments.seed, arguments.cases, arguments.cpu_share
    ):
        key = FORMATS[number % len(FORMATS)], backend, outcome
        counts[key] += 1
        if backend == "reference" and (number + 1) % 10_000 == 0:
            print(f"{number + 1:,} cases done", flush=True)
        if outcome not in FINE and counts[key] <= _KEPT_OF_A_KIND:
            print(f"case {number}: {' '.join(key)}", flush=True)
            if arguments.keep:
                kind, data, _ = mutant(seeds, arguments.seed, number)
                arguments.keep.mkdir(parents=True, exist_ok=True)
                (arguments.keep / f"{number}.{kind}").write_bytes(data)
    for (kind, backend, outcome), count in sorted(counts.items()):
        print(f"{count:7,}  {kind:7} {backend:10} {outcome}")
    return int(any(outcome not in FINE for _, _, outcome in counts))


if __name__ == "__main__":
    sys.exit(main())
