"""Other libraries' arrays, as host arrays or as regions of a device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from edgefuse.dtypes import Array
from edgefuse.errors import InputError
from edgefuse.runtime import dlpack
from edgefuse.runtime.discovery import drivers
from edgefuse.runtime.driver import Driver
from edgefuse.runtime.region import Region
from edgefuse.runtime.sharing import sharing_of


def host_array(x: Any) -> Array | None:
    """The memory of an array, or of a DLPack object on the host. None for anything else."""
    if isinstance(x, np.ndarray):
        return np.asarray(x)
    if (dlpack.device_of(x) or (None,))[0] not in (dlpack.CPU, dlpack.CUDA_HOST):
        return None
    with dlpack.lending(x):
        array = np.from_dlpack(x)
    return array if array.flags.writeable else dlpack.writable_view(x, array)


def native_region(x: object, candidates: Sequence[Driver], writing: bool) -> Region | None:
    """The memory of an object on a GPU: one of the candidates, or any that CUDA knows."""
    kind, number = dlpack.device_of(x) or (None, 0)
    owners = list(candidates)
    if kind == dlpack.CUDA:
        owners = [d for d in (*owners, *drivers("cuda")) if getattr(d, "ordinal", None) == number]
    for driver in owners:
        if found := sharing_of(driver).import_native(x):
            if writing and not found[1]:
                raise InputError("the buffer is read-only")
            return found[0]
    if kind is not None:
        raise InputError(f"it is on a device of DLPack type {kind}, which the model does not use")
    return None
