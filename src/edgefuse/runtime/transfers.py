"""Copies between the host's arrays and a GPU, for a program's inputs and outputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from edgefuse.dtypes import Array
from edgefuse.host import as_bytes
from edgefuse.native.formulas import Register
from edgefuse.runtime.driver import Argument, Port
from edgefuse.runtime.memory import Address, Memory
from edgefuse.runtime.queue import Queue

_PORT_ALIGNMENT = 256
_PIECE = 1 << 20
"""Bytes. One piece of a large input travels while the host stages the next."""
_SMALL_PORT = 1 << 17
"""Bytes. Ports up to this size lie side by side, before the next larger one, so that one copy
carries them all."""
_LEAST_ROOM = 4096
"""Bytes for a port whose length varies, since growing moves every port."""
_GROWTH = 1.5
_COPY_STEP = 4096
"""Bytes. An input that grows a little in each run keeps its copy, which a driver may record."""


@dataclass(frozen=True)
class _Batch:
    """Ports that cross between host and device together."""

    memory: Memory
    staging: Array | None
    ports: tuple[tuple[int, int], ...]
    """Each one's position, and its offset in both."""

    def on_host(self, arguments: Sequence[Argument]) -> list[tuple[int, Array]]:
        return [
            (offset, as_bytes(argument))
            for position, offset in self.ports
            if not isinstance(argument := arguments[position], Address) and argument.size
        ]


class Transfers:
    """Device memory for a program's inputs, or for its outputs. It only ever grows."""

    def __init__(self, queue: Queue, ports: Sequence[Port]) -> None:
        self._queue, self._batches = queue, list[_Batch]()
        self._room: dict[int, int] = {}
        self.addresses: dict[int, Address] = {}
        """Where each port is when its argument is a host array."""
        self._fixed = {x.position: x.nbytes for x in ports if isinstance(x.nbytes, int)}
        self._varying = [(x.position, x.nbytes) for x in ports if isinstance(x.nbytes, Register)]
        if not self._varying:
            self._allocate(self._fixed)

    def growth(self, registers: Array) -> dict[int, int]:
        """New room for the ports that have too little."""
        room, most, grown = self._room, self._queue.target.max_allocation, {}
        for n, length in self._varying:
            if (nbytes := registers.item(length.number)) > room.get(n, -1):
                grown[n] = max(nbytes, min(max(int(room.get(n, 0) * _GROWTH), _LEAST_ROOM), most))
        return grown

    def resize(self, registers: Array) -> None:
        if grown := self.growth(registers):
            with self._queue.calling():
                self._allocate(self._fixed | self._room | grown)

    def _allocate(self, room: dict[int, int]) -> None:
        # The old memory goes before the new comes.
        self._room, self._batches, self.addresses = {}, [], {}
        order = sorted(room, key=room.__getitem__)
        count = sum(nbytes <= _SMALL_PORT for nbytes in room.values())
        padded = sum(room[n] + _PORT_ALIGNMENT for n in order[: count + 1])
        count += padded <= self._queue.target.max_allocation
        for together in filter(None, [order[:count], *([n] for n in order[count:])]):
            end, ports = 0, []
            for n in together:
                ports.append((n, -(-end // _PORT_ALIGNMENT) * _PORT_ALIGNMENT))
                end = ports[-1][1] + room[n]
            memory = self._queue.allocate(end)
            self._batches.append(_Batch(memory, self._queue.staging(max(end, 1)), tuple(ports)))
            self.addresses.update((n, Address(memory, offset)) for n, offset in ports)
        self._room = room

    def send(self, arguments: Sequence[Argument]) -> None:
        queue = self._queue
        for batch in self._batches:
            staging, parts = batch.staging, batch.on_host(arguments)
            if staging is None:
                for offset, data in parts:
                    queue.send(data, Address(batch.memory, offset))
            elif parts:
                sent = end = parts[0][0]
                for offset, data in parts:
                    for start in range(0, len(data), _PIECE):
                        if start:
                            queue.send(staging[sent:end], Address(batch.memory, sent))
                            sent = end
                        end = offset + min(start + _PIECE, len(data))
                        staging[offset + start : end] = data[start : start + _PIECE]
                queue.send(staging[sent : end + -end % _COPY_STEP], Address(batch.memory, sent))

    def fetch(self, arguments: Sequence[Argument]) -> list[tuple[Array, Array]]:
        """Gives the arrays that are still to be filled, each with where its data will be."""
        arriving: list[tuple[Array, Array]] = []
        for batch in self._batches:
            staging, parts = batch.staging, batch.on_host(arguments)
            if staging is None:
                for offset, data in parts:
                    self._queue.fetch(Address(batch.memory, offset), data)
            elif parts:
                offset, data = parts[-1]
                self._queue.fetch(Address(batch.memory), staging[: offset + len(data)])
                arriving += [(data, staging[at : at + len(data)]) for at, data in parts]
        return arriving
