"""The header of a library, and the messages for its codes."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

import numpy as np

from edgefuse.compiler.c_library.script import Failure, Script
from edgefuse.compiler.c_library.text import c_numbers, c_string, encoded, filled
from edgefuse.compiler.c_library.translation import extents_of, input_slots, nbytes_of
from edgefuse.compiler.module import Module
from edgefuse.compiler.schedule import Slot
from edgefuse.dtypes import TENSOR_TYPES
from edgefuse.importers import TensorSpec

_MEANINGS = {
    Failure.ARGUMENT: "a pointer is NULL, or a number is negative",
    Failure.MEMORY: "there is too little memory",
    Failure.THREADS: "a thread cannot be started",
    Failure.DEVICE: "the device cannot run these kernels",
    Failure.NOT_SIZED: "the model needs its shapes or its limit: call {name}_resize",
    Failure.SHAPES: "the model cannot take these shapes, or not with its present state",
    Failure.LIMIT: "a size has passed the limit of {name}_resize, or the model needs one",
    Failure.SIZES: "the model cannot take the sizes that it has read from its data",
    Failure.DATA: "this code and higher ones: the data fails a check, as with a bad index",
}
_NO_TENSOR = "    {{NULL, {name}_UINT8, 0, NULL, 0, 0, NULL, NULL, -1}},"


def messages(module: Module, name: str, device_failure: str) -> list[bytes]:
    """By code. The last is for every other number."""
    own = {**_MEANINGS, Failure.DEVICE: device_failure}
    texts = [own[failure].format(name=name) for failure in Failure if failure < Failure.DATA]
    return list(map(encoded, ["no error", *texts, *module.schedule.messages, "unknown error"]))


def most_threads(module: Module, script: Script) -> int:
    is_shared = script.is_parallel and not module.target.has_work_groups
    return module.options.threads if is_shared else 1


def header(module: Module, script: Script, name: str) -> str:
    schedule, on_gpu, capitals = module.schedule, module.target.has_work_groups, name.upper()
    specs = {spec.name: spec for spec in (*module.inputs, *module.interface.optional_inputs)}
    inputs = [
        (specs[key], slot) for key, slot in zip(schedule.feeds, input_slots(module), strict=False)
    ]
    outputs = [
        (spec, schedule.slots[n]) for spec, n in zip(module.outputs, schedule.outputs, strict=True)
    ]
    tensors = _Tensors(name)
    records = {
        "input": tensors.records("input", inputs),
        "output": tensors.records("output", outputs),
    }
    failures = [
        f"    {capitals}_ERROR_{failure.name} = {int(failure)}{',' * (failure < Failure.DATA)}"
        f" /* {meaning.format(name=name)} */"
        for failure, meaning in _MEANINGS.items()
    ]
    linking = (
        f"Compile {name}.c with your program, and link with -lOpenCL -lm."
        if on_gpu
        else f"Link with lib{name}.a -lm -lpthread."
    )
    return filled(
        "header.h",
        name,
        target=textwrap.shorten("".join(filter(_is_harmless, module.target.name)), 56),
        linking=linking,
        inputs=len(inputs),
        outputs=len(outputs),
        needs_resize=int(script.needs_resize),
        arena_bytes=script.arena_at_create,
        weight_bytes=script.weight_bytes,
        threads=most_threads(module, script),
        failures="\n".join(failures),
        types=c_numbers(f"{capitals}_{dtype.name.upper()}" for dtype in TENSOR_TYPES),
        arrays="".join(tensors.arrays),
        input_records=records["input"],
        output_records=records["output"],
        device_functions=filled("header_opencl.h", name) if on_gpu else "",
    )


def _is_harmless(character: str) -> bool:
    """In a comment. A device's name comes from its driver."""
    return character.isascii() and (character.isalnum() or character in " -.()")


class _Tensors:
    def __init__(self, name: str) -> None:
        self._name = name
        self.arrays: list[str] = []
        """The definitions that the records point to."""

    def records(self, kind: str, tensors: Sequence[tuple[TensorSpec, Slot]]) -> str:
        lines = [self._record(f"{kind}{n}", *tensor) for n, tensor in enumerate(tensors)]
        return "\n".join([*lines, _NO_TENSOR.format(name=self._name.upper())])

    def _array(self, ctype: str, stem: str, values: Sequence[object]) -> str:
        if not values:
            return "NULL"
        name = f"{self._name}_{stem}"
        self.arrays.append(f"static const {ctype} {name}[] = {{{c_numbers(values)}}};\n")
        return name

    def _record(self, stem: str, spec: TensorSpec, slot: Slot) -> str:
        scale, zero_point, axis = spec.quantization or ((), (), None)
        scales, points = (
            x.ravel() for x in np.broadcast_arrays(np.asarray(scale, np.float32), zero_point)
        )
        nbytes = nbytes_of(slot)
        fields = (
            c_string(encoded(spec.name)),
            f"{self._name.upper()}_{slot.dtype.name.upper()}",
            len(slot.shape),
            self._array("int64_t", f"{stem}_shape", extents_of(slot)),
            nbytes.value if nbytes.is_const else 0,
            len(scales),
            self._array("float", f"{stem}_scales", [f"{x:.8e}f" for x in scales]),
            self._array("int64_t", f"{stem}_zero_points", points.tolist()),
            -1 if axis is None else axis % len(slot.shape),
        )
        return f"    {{{', '.join(map(str, fields))}}},"
