"""A session's plans. They differ from a module's own in their sizes, and in knowing the devices."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from edgefuse.compiler.plan import Plan, describe
from edgefuse.compiler.samples import Shapes, with_any_shapes, with_zeros
from edgefuse.compiler.sizes import Sizes, extents_by_key, holds_at, sizes_at
from edgefuse.errors import ModelError
from edgefuse.runtime.sharing import sharing_of
from edgefuse.session.loaded import LoadedModule
from edgefuse.session.session import Session
from edgefuse.session.sizes import Sized


def plan_of_run(session: Session, loaded: LoadedModule, last: Sized) -> Plan:
    return _plan(session, loaded, loaded.sizes.symbols(last))


def plan_before_runs(session: Session) -> Plan:
    loaded = session.first or _preview(session)
    schedule, shapes = loaded.schedule, loaded.module.typical
    stored = {**shapes, **session.interface.stored_shapes}
    values = {**schedule.typical, **extents_by_key([stored[name] for name in shapes])}
    if holds_at(schedule, values):
        shapes = {name: stored[name] for name in shapes}
    else:
        values = schedule.typical
    is_guessed = schedule.has_symbols or loaded is not session.first
    notes = [f"The model has not run yet. This plan is for inputs of shapes {shapes}."] * is_guessed
    return _plan(session, loaded, sizes_at(schedule, values), notes)


def _preview(session: Session) -> LoadedModule:
    """For a model that cannot be compiled before it has data: a module for zeros."""

    def attempt(given: Shapes) -> LoadedModule:
        return with_any_shapes(session.interface, given, lambda x: session.preview(with_zeros(x)))

    shapes = {**session.interface.stored_shapes, **session.shapes}
    try:
        return attempt(shapes)
    except ModelError:  # A converter stores 1 for an unknown extent, which may be too few.
        if shapes == session.shapes:
            raise
        return attempt(session.shapes)


def _plan(session: Session, loaded: LoadedModule, sizes: Sizes, notes: Sequence[str] = ()) -> Plan:
    # Only a probe of the driver shows whether it really works in the host's memory.
    targets = [
        replace(target, shares_host_memory=sharing_of(driver).is_unified)
        for target, driver in zip(loaded.module.targets, loaded.drivers, strict=True)
    ]
    notes = (*session.notes, *loaded.module.notes, *notes)
    return describe(loaded.schedule, targets, loaded.names, sizes, notes)
