"""Copies between the host's arrays and a GPU, for a program's inputs and outputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from edgefuse.dtypes import Array
from edgefuse.host import as_bytes
from edgefuse.runtime.driver import Argument, Port
from edgefuse.runtime.memory import Address, Memory
from edgefuse.runtime.queue import Queue

_PORT_ALIGNMENT = 256
_PIECE = 1 << 20
"""Bytes. One piece of a large input travels while the host stages the next."""
_SMALL_PORT = 1 << 17
"""Bytes. Ports up to this size lie side by side, so that one copy carries them all."""
_GROWTH = 1.5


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
    """Device memory for all of a program's inputs, or all of its outputs. It only ever grows."""

    def __init__(self, queue: Queue, ports: Sequence[Port]) -> None:
        self._queue = queue
        self._room = {port.position: -1 for port in ports}
        self._batches: list[_Batch] = []
        self.addresses: dict[int, Address] = {}
        """Where each port is when its argument is a host array."""

    def reserve(self, lengths: Sequence[int]) -> None:
        """`lengths` holds the bytes of every port, by position."""
        if all(lengths[n] <= nbytes for n, nbytes in self._room.items()):
            return
        most = self._queue.target.max_allocation
        room = {
            n: nbytes if lengths[n] <= nbytes else max(lengths[n], min(int(nbytes * _GROWTH), most))
            for n, nbytes in self._room.items()
        }
        # The old memory goes before the new comes.
        self._room, self._batches, self.addresses = dict.fromkeys(room, -1), [], {}
        small = [n for n in room if room[n] <= _SMALL_PORT]
        for together in filter(None, [small, *([n] for n in room if room[n] > _SMALL_PORT)]):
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
            elif len(batch.ports) > 1 and parts:
                for offset, data in parts:
                    staging[offset : (end := offset + len(data))] = data
                queue.send(staging[:end], Address(batch.memory))
            else:
                for _, data in parts:
                    for start in range(0, len(data), _PIECE):
                        piece = staging[start : min(start + _PIECE, len(data))]
                        piece[:] = data[start : start + _PIECE]
                        queue.send(piece, Address(batch.memory, start))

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
