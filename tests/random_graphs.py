"""Seeded random graphs, checked against the reference backend and shrunk when they fail.

python -m tests.random_graphs FIRST LAST [BACKEND]

With `isolated-cpu` or `isolated-opencl` for the backend, each tensor has its own allocation.
"""

import random
import sys
import traceback
from dataclasses import dataclass, replace

import numpy as np

from edgefuse.errors import InputError, ModelError
from edgefuse.graph import Value, emit, model_node
from edgefuse.graph.primitives import Reshape
from edgefuse.options import Options
from edgefuse.runtime.discovery import drivers
from tests.backends import assert_matches
from tests.graphs import load_function, noise
from tests.isolation import GuardedDriver, IsolatedModel
from tests.random_steps import CHANNELS, STEPS, Draw, UnfitError

LARGEST = 100_000


@dataclass(frozen=True)
class Recipe:
    seed: int
    steps: tuple[int, ...]
    half: bool = False
    """For `precision="fp16"`, under which no float is exact."""

    @staticmethod
    def of(seed):
        steps = range(random.Random(seed).choice([3, 5, 8, 12, 16]))
        return Recipe(seed, tuple(steps), half=seed % 10 == 7)

    def feeds(self):
        """The inputs of each run. With several runs, some extents change between them."""
        rng = random.Random(f"feeds {self.seed}")
        shape = [rng.choice([1, 1, 2]), *rng.choices([1, 2, 3, 5, 6, 7, 8, 14], k=2)]
        shape = [*shape[: rng.choice([1, 2, 3, 3, 3])], rng.choice(CHANNELS)]
        if self.seed % 10 == 8:  # Enough work for several threads, bands and tiles.
            shape = [1, *rng.choices([9, 14, 19, 28, 33], k=2), rng.choice([3, 16, 32, 48])]
        elif self.seed % 20 == 9:
            shape[rng.randrange(len(shape))] = 0
        dtypes = [np.float32, rng.choice([np.int8, np.uint8]), np.float32]
        rng.shuffle(dtypes)
        changing = rng.sample(range(len(shape)), rng.choice([1, 2]))
        runs = []
        for growth in [0, *rng.sample(range(1, 9), 2)][: rng.choice([1, 1, 3])]:
            now = [size + growth * (axis in changing) for axis, size in enumerate(shape)]
            runs.append([noise(*now, dtype=dtype, seed=n) for n, dtype in enumerate(dtypes)])
        return runs

    def build(self, *inputs, log=None):
        """The tensors that nothing reads, and a few that something does."""
        pool, inexact, read, shown = list(inputs), set(), set(), []
        inexact.update(x for x in inputs if self.half and x.dtype.is_float)
        for n in self.steps:
            draw = Draw(f"{self.seed} {n}").begin(pool, inexact)
            function, show = draw.choice(STEPS), draw.random() < 0.15
            try:
                with model_node(f"step{n}", function.__name__):
                    results = function(draw)
            except UnfitError:
                continue
            except (ModelError, InputError):  # Such as the greatest of no elements.
                if all(x.size for x in draw.used):
                    raise
                continue
            results = [results] if isinstance(results, Value) else list(results)
            results = [_alias(y) if y in pool else y for y in results]
            if not all(y.size <= LARGEST and y.ndim <= 6 for y in results):
                continue
            if self.half or function.rounds or inexact.intersection(draw.used):
                inexact.update(y for y in results if y.dtype.is_float)
            if log is not None:
                names = [f"v{pool.index(x)}" for x in draw.used]
                log.append(f"v{len(pool)} {results} = {function.__name__}({', '.join(names)})")
            read.update(draw.used)
            shown += results[:1] * show
            pool += results
        return [*(y for y in pool[len(inputs) :] if y not in read), *shown] or pool[-1:]

    def describe(self):
        log = []
        runs = self.feeds()
        load_function(lambda *x: self.build(*x, log=log), runs[0], "reference").run(runs[0])
        shapes = [f"{x.dtype}" for x in runs[0]], [feeds[0].shape for feeds in runs]
        return "\n  ".join([f"{self} on {shapes[0]} of {shapes[1]}", *log])


def _alias(x):
    """Whether an operator hands back its input may depend on which extents are symbols."""
    return emit(Reshape(), [x], x.shape, x.dtype)


def _load(recipe, arrays, backend, options):
    options = {"threads": 1 + recipe.seed % 3, **options}
    options["precision"] = "fp16" if recipe.half else "fp32"
    if backend == "isolated-cpu":
        chosen = [GuardedDriver(drivers("cpu")[0].target, at_end=end) for end in (True, False)]
    elif backend.startswith("isolated-"):
        chosen = drivers(backend.removeprefix("isolated-"))[:1]
    else:
        return load_function(recipe.build, arrays, backend, **options)
    return IsolatedModel(recipe.build, chosen, Options(**options))


def check(recipe, backend, **options):
    runs = recipe.feeds()
    reference = load_function(recipe.build, runs[0], "reference")
    model = _load(recipe, runs[0], backend, options)
    for feeds in runs:
        expected, actual = reference.run(feeds), model.run(feeds)
        assert len(actual) == len(expected)
        for name in expected:
            assert_matches(actual[name], expected[name], 3e-2 if recipe.half else 1e-4)


def failure(recipe, backend, **options):
    try:
        check(recipe, backend, **options)
    except Exception:
        return traceback.format_exc(-5)
    return None


def shrink(recipe, backend, **options):
    """A failing recipe with every step dropped that the failure does not need."""
    for n in reversed(recipe.steps):
        shorter = replace(recipe, steps=tuple(kept for kept in recipe.steps if kept != n))
        if failure(shorter, backend, **options):
            recipe = shorter
    return recipe


def main(first, last, backend="cpu"):
    failed = 0
    for seed in range(int(first), int(last)):
        for fuse in (True, False):
            if failure(Recipe.of(seed), backend, fuse=fuse):
                small = shrink(Recipe.of(seed), backend, fuse=fuse)
                print(
                    f"{fuse=} {small.describe()}\n{failure(small, backend, fuse=fuse)}", flush=True
                )
                failed += 1
                break
    print(f"{failed} of {int(last) - int(first)} graphs failed")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
