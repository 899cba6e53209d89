"""`ef.compile` and `ef.targets`."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Literal

from edgefuse.api.device import device
from edgefuse.api.options import checked_options
from edgefuse.cache import open_store
from edgefuse.compiler.module import Module
from edgefuse.compiler.samples import checked_shapes, fixed_sample
from edgefuse.errors import InputError, NeedsDataError, NeedsPythonError
from edgefuse.importers import ModelFile
from edgefuse.options import Options
from edgefuse.quotas import needing_memory, usable_cpus
from edgefuse.session.loader import Loader, Need
from edgefuse.sketch.request import CustomOps, StateNames, request_for
from edgefuse.source.content import Source
from edgefuse.source.interface import Interface
from edgefuse.source.origin import Origin
from edgefuse.target import NAMED, Target

if TYPE_CHECKING:
    from edgefuse.compiler.dumps import Listing

_HOST = "host"


def targets() -> list[str]:
    """The names that `compile` takes. "host" is this machine's processor."""
    return [_HOST, *sorted(NAMED)]


def target_named(name: object) -> tuple[Target, int]:
    """The target, and how many threads it gets by default."""
    if name == _HOST:
        from edgefuse.native.processor import host_target

        return host_target(), usable_cpus()
    if isinstance(name, str) and name.partition(":")[0] in ("opencl", "vulkan"):
        return device(name)._driver.target, 1
    if not isinstance(name, str) or name not in NAMED:
        raise InputError(
            f"there is no target {name!r}; there are {', '.join(targets())}, and opencl or vulkan "
            "for this machine's GPU"
        )
    target = NAMED[name]
    return target, 1 if target.has_work_groups else target.compute_units


@contextmanager
def _without_data() -> Iterator[None]:
    try:
        yield
    except NeedsPythonError as error:
        raise InputError(
            f'the host function "{error}" needs Python and a run\'s data, so the model cannot be '
            "compiled ahead, or into a C library. Write it with ef.ops"
        ) from None
    except NeedsDataError as error:
        cause = f" With guessed sizes: {error.__cause__}" if error.__cause__ else ""
        raise InputError(
            "the model's graph depends on its inputs, so it cannot be compiled before a run. If "
            f"their shapes are enough, give those.{cause}"
        ) from None


def dump_lines(
    step: Listing, file: ModelFile, targets: Sequence[Target], options: Options, shapes: object
) -> list[str]:
    """For the command line: one step of what `compile` would do, as text."""
    from edgefuse.compiler.dumps import dump

    interface = Interface.of(file)
    sample = fixed_sample(interface, checked_shapes(interface, shapes))
    with _without_data():
        return dump(step, file, targets, options, sample)


def compile(
    source: Source,
    target: str = _HOST,
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    precision: Literal["fp32", "fp16"] = "fp32",
    fast_math: bool = False,
    threads: int | None = None,
    fuse: bool = True,
    cache: bool | str | os.PathLike[str] = True,
    signature: str | None = None,
    outputs: Sequence[str] | None = None,
    custom_ops: CustomOps | None = None,
    state: StateNames | None = None,
) -> Module:
    """Compiles a model for one of `targets()`, and opens no device. The targets "opencl",
    "opencl:1" and "vulkan" ask a device of this machine for its limits.

    The result also goes into the cache, where `load` finds it on any device that can run it. The
    other arguments are those of `load`; `threads` is by default the target's number of cores.
    """
    record, cores = target_named(target)
    options = checked_options(precision, fast_math, fuse, threads, cores)
    with needing_memory("open the model"):
        origin = Origin(source, request_for(signature, outputs, custom_ops, state))
        loader = Loader(origin, options, open_store(cache))
    given = checked_shapes(loader.interface, shapes or {})
    sample = fixed_sample(loader.interface, given)
    with _without_data():
        module = loader.compile_ahead(Need(sample, fixed=sample is not None), record)
    if loader.cache.store and target in NAMED:
        loader.workload(given)  # On a board with a GPU, `backend="auto"` asks for it.
    return module
