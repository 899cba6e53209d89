"""`IOBinding`: inputs and outputs that stay where they are from one run to the next."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

import edgefuse as ef
from edgefuse.compat._errors import ArgumentError, RunError
from edgefuse.compat.onnxruntime._caches import Caches
from edgefuse.compat.onnxruntime._devices import device_for
from edgefuse.compat.onnxruntime._options import RunOptions
from edgefuse.compat.onnxruntime._values import OrtValue, allocated, at_address
from edgefuse.dtypes import Array

if TYPE_CHECKING:
    from edgefuse.compat.onnxruntime._session import InferenceSession


class IOBinding:
    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, OrtValue] = {}
        self._devices: dict[str, ef.Device | None] = {}
        """For the outputs whose memory is ours to allocate."""
        self._caches = Caches()

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self._inputs[self._input(name)] = arr_on_cpu

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        value = at_address(device_type, device_id, element_type, shape, buffer_ptr)
        self.bind_ortvalue_input(name, value)

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[self._input(name)] = ortvalue

    def _input(self, name: str) -> str:
        if name not in self._session._known_inputs:
            raise RunError(f'the model has no input "{name}"')
        return name

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        if buffer_ptr is None:
            self._devices[name] = device_for(device_type, device_id)
            self._outputs[name] = OrtValue(None)
        elif element_type is None or shape is None:
            raise ArgumentError("an output at an address needs its element_type and its shape")
        else:
            value = at_address(device_type, device_id, element_type, shape, buffer_ptr)
            self.bind_ortvalue_output(name, value)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._devices.pop(name, None)
        self._outputs[name] = ortvalue

    def synchronize_inputs(self) -> None:
        """Nothing is ever pending."""

    def synchronize_outputs(self) -> None:
        """A run returns once its outputs are written."""

    def get_outputs(self) -> list[OrtValue]:
        """In the order of their binding."""
        return list(self._outputs.values())

    get_outputs_as_ortvaluevector = get_outputs

    def copy_outputs_to_cpu(self) -> list[Any]:
        copies: list[Any] = []
        for value in self._outputs.values():
            if isinstance(value._held, list):
                copies.append([x.copy() for x in value._held])
            else:
                copies.append(value.numpy().copy() if _is_array(value) else value.numpy())
        return copies

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._devices.clear()

    def _run(self, run_options: RunOptions | None) -> None:
        """An output that we allocate keeps its memory for as long as it keeps its shape."""
        if not self._outputs:
            raise RunError("no output is bound")
        names, session = list(self._outputs), self._session
        model, feeds = session._prepare(names, self._inputs, run_options)
        given = {name: x._held for name, x in self._outputs.items() if name not in self._devices}
        for name, (shape, dtype) in session._foreseen(model, feeds, self._devices).items():
            given[name] = self._memory(name, shape, dtype)._held
        results = session._execute(model, names, feeds, given, self._caches)
        for name, result in zip(names, results, strict=True):
            if isinstance(result, list):
                self._outputs[name] = OrtValue(result)
            elif name not in given:
                self._memory(name, result.shape, result.dtype).update_inplace(result)

    def _memory(self, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> OrtValue:
        value = self._outputs[name]
        if not value.is_tensor() or value._tensor.shape != shape:
            value = self._outputs[name] = OrtValue(allocated(self._devices[name], shape, dtype))
        return value


def _is_array(value: OrtValue) -> bool:
    return isinstance(value._held, np.ndarray)
