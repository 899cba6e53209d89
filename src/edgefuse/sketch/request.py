"""What a caller asks of an importer, with custom operators adapted to the graph's values."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

from edgefuse.errors import InputError
from edgefuse.importers import Request
from edgefuse.importers.model_file import Pairs

CustomOps = Mapping[str, Callable[..., Any]]
StateNames = Mapping[str, str] | Literal["auto"]


def request_for(
    signature: str | None,
    outputs: Sequence[str] | None,
    custom_ops: CustomOps | None,
    state: StateNames | None = None,
) -> Request:
    if signature is not None and not isinstance(signature, str):
        raise InputError(f"signature must be a name, not {signature!r}")
    if outputs is not None and not (
        isinstance(outputs, list | tuple) and outputs and all(isinstance(n, str) for n in outputs)
    ):
        raise InputError(f"outputs must be a list of tensor names, not {outputs!r}")
    custom_ops = custom_ops or {}
    if not (isinstance(custom_ops, Mapping) and all(map(callable, custom_ops.values()))):
        raise InputError("custom_ops must be a dict from operator names to functions")
    if custom_ops:
        from edgefuse.sketch.custom import call_custom

        custom_ops = {name: partial(call_custom, each) for name, each in custom_ops.items()}
    names = None if outputs is None else tuple(dict.fromkeys(outputs))
    return Request(signature=signature, outputs=names, custom_ops=custom_ops, state=_pairs(state))


def _pairs(state: object) -> Pairs:
    if state is None:
        return ()
    if isinstance(state, str) and state == "auto":
        return "auto"
    if isinstance(state, Mapping) and all(isinstance(x, str) for x in (*state, *state.values())):
        return tuple(sorted(state.items()))
    raise InputError(f'state must be "auto" or a dict from inputs to outputs, not {state!r}')
