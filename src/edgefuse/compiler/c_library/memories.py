"""The instructions that move tensors, for a processor or for a GPU."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from edgefuse.compiler.c_library.script import Op, Place, Script
from edgefuse.dtypes import Array
from edgefuse.host import as_bytes
from edgefuse.native import formulas
from edgefuse.native.formulas import Register

_WORD = 8


class HostMemories:
    """Kernels work on the library's constants and the caller's arrays, where they are."""

    def __init__(self, script: Script) -> None:
        self.script = script
        self._constants: dict[object, Place] = {}

    def constant(self, key: object, data: Array) -> Place:
        """The first call for a key must be in `create`."""
        if key not in self._constants:
            offset = self.script.add_weights(as_bytes(np.ascontiguousarray(data)))
            stored = Place(self.script.weights_address, offset)
            self._constants[key] = self._made_available(stored, data.nbytes)
        return self._constants[key]

    def _made_available(self, stored: Place, nbytes: int) -> Place:
        return stored

    def block(self, nbytes: Register, *, keep: bool = False) -> Place:
        block = self.script.block()
        self.script.emit(Op.RESERVE, block, nbytes, keep)
        return Place(block, self.script.zero)

    def port(self, pointer: Register, nbytes: Register) -> Place:
        """Where kernels find one of the caller's arrays."""
        return Place(pointer, self.script.zero)

    def upload(self, place: Place, pointer: Register, nbytes: Register) -> None:
        if place.memory != pointer:
            self.script.emit(Op.UPLOAD, *place, pointer, nbytes)

    def download(self, place: Place, pointer: Register, nbytes: Register) -> None:
        if place.memory != pointer:
            self.script.emit(Op.DOWNLOAD, *place, pointer, nbytes)

    def copy(self, source: Place, block: Place, nbytes: Register) -> None:
        self.download(source, block.memory, nbytes)

    def read(self, place: Place, count: int, itemsize: int) -> Sequence[Register]:
        """Registers with a tensor's elements: all of 64 bits, or one that is not negative."""
        assert itemsize == _WORD or count == 1
        script = self.script
        cells = script.formulas.cells([0] * count)
        if cells:
            nbytes = script.formulas.constant(count * itemsize)
            self.download(place, self._address_of(cells[0]), nbytes)
            self.wait()
        return cells

    def wait(self) -> None:
        """Until the downloads have arrived."""

    def sizes(self, values: Sequence[Register]) -> list[Place]:
        """The last arguments of a kernel that takes these values for its symbols."""
        return [Place(value, self.script.zero) for value in values]

    def _address_of(self, cell: Register) -> Register:
        offset = self.script.formulas.constant(_WORD * cell.number)
        return self._sum(Place(self.script.own_address, offset))

    def _sum(self, place: Place) -> Register:
        return self.script.formulas.apply(formulas.Op.ADD, *place)


class DeviceMemories(HostMemories):
    """Every tensor that a kernel touches is in a buffer."""

    def __init__(self, script: Script) -> None:
        super().__init__(script)
        self._table_bytes = script.cell()
        self._table = self.block(self._table_bytes)
        self._table_words = 0
        self._entries: dict[tuple[Register, ...], Place] = {}

    def _made_available(self, stored: Place, nbytes: int) -> Place:
        length = self.script.formulas.constant(nbytes)
        place = self.block(length)
        self.upload(place, self._sum(stored), length)
        return place

    def port(self, pointer: Register, nbytes: Register) -> Place:
        return self.block(nbytes)

    def copy(self, source: Place, block: Place, nbytes: Register) -> None:
        self.script.emit(Op.COPY, block.memory, source.memory, nbytes)

    def wait(self) -> None:
        self.script.emit(Op.WAIT)

    def send_sizes(self, rows: Sequence[tuple[Register, ...]]) -> None:
        """Kernels read their symbols from a table on the device. This adds a stage's to it."""
        script, constant = self.script, self.script.formulas.constant
        start, values = self._table_words, list[Register]()
        self._entries = {}
        for row in dict.fromkeys(filter(None, rows)):
            self._entries[row] = Place(self._table.memory, constant(_WORD * (start + len(values))))
            values += row
        if cells := script.formulas.cells([0] * len(values)):
            for cell, value in zip(cells, values, strict=True):
                script.set(cell, value)
            place = Place(self._table.memory, constant(_WORD * start))
            self.upload(place, self._address_of(cells[0]), constant(_WORD * len(cells)))
        self._table_words += len(values)
        script.formulas.preset(self._table_bytes, _WORD * self._table_words)

    def sizes(self, values: Sequence[Register]) -> list[Place]:
        return [self._entries[tuple(values)]] if values else []
