"""The search. In round n every group takes its template's candidate n, so one compilation tries a
candidate for each of them, among the caches and the neighbours that it will really have."""

from __future__ import annotations

import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from edgefuse import progress
from edgefuse.compiler.pipeline import compile_graph, trace_stages
from edgefuse.compiler.schedule import Compute, Sample
from edgefuse.compiler.sizes import Sizes, sizes_at
from edgefuse.errors import DeviceError
from edgefuse.graph import Graph
from edgefuse.importers import ModelFile
from edgefuse.options import Options
from edgefuse.runtime.driver import Driver
from edgefuse.runtime.queued import GroupSizeError
from edgefuse.templates.gpu.ranking import MOST_CANDIDATES
from edgefuse.tuner.trial import Trial

SECONDS = 60.0
"""No round starts after this long."""
_WORTHWHILE = 0.97
"""Of the default's time: a smaller gain may be noise."""
_RACES = 15


def tune_model(
    file: ModelFile, drivers: Sequence[Driver], options: Options, sample: Sample | None, fixed: bool
) -> dict[int, tuple[int, ...]]:
    """The choices for `compile_model` that make each stage fastest at the typical sizes."""
    schedule = trace_stages(file, [driver.target for driver in drivers], sample, fixed=fixed)
    sizes = sizes_at(schedule, schedule.typical)
    return {
        position: tune(stage.work, drivers[stage.device], options, sizes).choices
        for position, stage in enumerate(schedule.stages)
        if isinstance(stage, Compute) and isinstance(stage.work, Graph)
    }


def tune(graph: Graph, driver: Driver, options: Options, sizes: Sizes) -> Options:
    """`options`, with the choices that make the graph fastest at these sizes."""
    if not driver.target.has_work_groups:
        return options
    deadline, target = time.monotonic() + SECONDS, driver.target

    def trial(choices: tuple[int, ...]) -> Trial:
        with progress.watching(lambda *_: None):  # The rounds are what is shown.
            program = compile_graph(graph, target, replace(options, choices=choices))
        return Trial(program, driver, sizes)

    progress.report("tuning", 0, MOST_CANDIDATES)
    while True:
        try:
            default = trial(())
            break
        except GroupSizeError as error:
            target = error.fit(target)
    tolerance = 1e-4 if options.precision == "fp32" and not options.fast_math else 2e-3
    expected, kernels = default.answers(), default.kernels()
    # Equal groups choose together: their times add up to less noise, and they compile once.
    families: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for group, names in kernels.items():
        families[names].append(group)
    seconds = default.group_seconds()
    best = {key: _WORTHWHILE * sum(seconds[g] for g in groups) for key, groups in families.items()}
    choices = [0] * len(default.program.groups)
    for choice in range(1, MOST_CANDIDATES):
        if time.monotonic() > deadline:
            break
        progress.report("tuning", choice, MOST_CANDIDATES)
        with suppress(DeviceError):  # The driver could not build or launch a candidate.
            other = trial((choice,) * len(choices))
            if other.kernels() == kernels:  # Every template has run out of candidates.
                break
            seconds = other.group_seconds()
            spent = {key: sum(seconds[g] for g in groups) for key, groups in families.items()}
            faster = [key for key in families if spent[key] < best[key]]
            right = other.right_groups(expected, tolerance) if faster else set()
            for key in faster:
                if right.issuperset(families[key]):
                    best[key] = spent[key]
                    for group in families[key]:
                        choices[group] = choice
    progress.report("tuning", MOST_CANDIDATES, MOST_CANDIDATES)
    if any(choices) and _is_faster(trial(tuple(choices)), default):
        return replace(options, choices=tuple(choices))
    return options


def _is_faster(ours: Trial, theirs: Trial) -> bool:
    """As a whole: kernels that overlap can be slower together than their own times suggest."""
    ratios = [ours.run_seconds() / theirs.run_seconds() for _ in range(_RACES)]
    return statistics.median(ratios) < 1
