"""Seeded random graphs, checked against the reference backend and shrunk when they fail.

python -m tests.random_graphs FIRST LAST [BACKEND]

Every other graph has axes that vary. It is compiled once, and then run at sizes from 0 up in two
orders. With the backend `isolated-cpu` or `isolated-opencl`, each tensor has its own allocation.
"""

import random
import sys
import traceback
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from edgefuse import expr as E
from edgefuse import progress
from edgefuse.compiler.tracing import trace_general
from edgefuse.errors import InputError, ModelError
from edgefuse.graph import Value, emit, model_node
from edgefuse.graph.primitives import Reshape
from edgefuse.options import Options
from edgefuse.runtime.discovery import drivers
from tests.backends import assert_matches
from tests.graphs import FunctionFile, load_function, noise
from tests.isolation import GuardedDriver, IsolatedModel
from tests.random_steps import CHANNELS, STEPS, Draw, UnfitError
from tests.traced import TracedModel

LARGEST = 100_000
_NAMES = "batch", "length"
"""The compiler takes the first to be typically 1, and the second to be large."""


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

    @property
    def is_large(self):
        """Whether there is enough work for several threads, bands and tiles."""
        return self.seed % 10 in (3, 8)

    @property
    def longest(self):
        return 37 if self.is_large else 19

    @cached_property
    def shape(self):
        """Of each input, with names for the axes that vary."""
        rng = random.Random(f"shape {self.seed}")
        shape = [rng.choice([1, 1, 2]), *rng.choices([1, 2, 3, 5, 6, 7, 8, 14], k=2)]
        shape = [*shape[: rng.choice([1, 2, 3, 3, 3])], rng.choice(CHANNELS)]
        if self.is_large:
            shape = [1, *rng.choices([9, 14, 19, 28, 33], k=2), rng.choice([3, 16, 32, 48])]
        elif self.seed % 20 in (4, 9):
            shape[rng.randrange(len(shape))] = 0
        if self.seed % 2:
            axes = range(len(shape) - (rng.random() < 0.75))
            names = rng.sample(_NAMES, min(rng.choice([1, 2]), len(axes)))
            for axis, name in zip(rng.sample(axes, len(names)), names, strict=True):
                shape[axis] = name
        return tuple(shape)

    @property
    def declared(self):
        return [self.shape] * 3

    def feeds(self):
        """The inputs of each run."""
        rng = random.Random(f"feeds {self.seed}")
        dtypes = [np.float32, rng.choice([np.int8, np.uint8]), np.float32]
        rng.shuffle(dtypes)
        some = partial(rng.randint, 2, self.longest)
        pairs = [(0, 0), (1, 1), (0, some()), (some(), 0), (1, some()), (some(), 1), (2, 3), (3, 2)]
        pairs += [(some(), some()), (self.longest, self.longest)]
        rng.shuffle(pairs)
        sizes = [dict(zip(_NAMES, pair, strict=True)) for pair in pairs]
        shapes = dict.fromkeys(tuple(now.get(n, n) for n in self.shape) for now in sizes)
        return [
            [noise(*shape, dtype=dtype, seed=n) for n, dtype in enumerate(dtypes)]
            for shape in shapes
        ]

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
                if all(E.as_expr(x.size).hi > 0 for x in draw.used):
                    raise
                continue
            results = [results] if isinstance(results, Value) else list(results)
            results = [_alias(y) if y in pool else y for y in results]
            if not all(self._largest(y) <= LARGEST and y.ndim <= 6 for y in results):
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

    def _largest(self, x):
        size = E.as_expr(x.size)
        return E.evaluate_size(size, dict.fromkeys(E.variables(size), self.longest))

    def describe(self):
        log = []
        runs = self.feeds()

        def build(*inputs):
            log.clear()
            return self.build(*inputs, log=log)

        trace_general(FunctionFile(build, runs[0], self.declared))
        shapes = [f"{x.dtype}" for x in runs[0]], [self.shape, *(feeds[0].shape for feeds in runs)]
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
        return load_function(recipe.build, arrays, backend, declared=recipe.declared, **options)
    return IsolatedModel(recipe.build, chosen, Options(**options), recipe.declared)


def _answers(recipe):
    """The feeds that the graph is defined for, each with the reference's answer."""
    runs, answers = recipe.feeds(), []
    reference = TracedModel(recipe.build, recipe.declared)
    for feeds in runs:
        with suppress(InputError):  # Such as the greatest of no elements.
            answers.append((feeds, reference.run(feeds)))
    assert answers
    return answers


def _refuse_to_compile(text, *_):
    raise AssertionError(f"a run is {text}")


def check(recipe, backend, **options):
    answers = _answers(recipe)
    model, first = _load(recipe, answers[0][0], backend, options), []
    model.run(answers[0][0])
    with progress.watching(_refuse_to_compile):
        for feeds, expected in answers:
            first.append(model.run(feeds))
            assert first[-1].keys() == expected.keys()
            for name in expected:
                assert_matches(first[-1][name], expected[name], 3e-2 if recipe.half else 1e-4)
        for (feeds, _), earlier in reversed(list(zip(answers, first, strict=True))):
            for name, y in model.run(feeds).items():
                assert np.asarray(y).tobytes() == np.asarray(earlier[name]).tobytes()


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
