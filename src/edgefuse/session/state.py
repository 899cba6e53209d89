"""The variables that a model keeps between runs."""

from __future__ import annotations

from collections.abc import Mapping

from edgefuse.compiler.schedule import Slot
from edgefuse.dtypes import Array
from edgefuse.errors import ModelError
from edgefuse.locks import Lockable
from edgefuse.runtime.driver import Driver
from edgefuse.runtime.region import Data, Region
from edgefuse.runtime.sharing import sharing_of


class State(Lockable):
    """A run writes the next values beside the present ones, so a failed run changes nothing.

    It holds the lock from reading the values to committing the next.
    """

    def __init__(self) -> None:
        super().__init__()
        self._values: dict[str, Data] = {}
        self._spares: dict[str, Region] = {}

    def read(self, slot: Slot) -> Data:
        name, first = slot.name, slot.data
        assert first is not None
        value = self._values.get(name, first)
        if (value.shape, value.dtype) != (first.shape, first.dtype):
            raise ModelError(
                f'variable "{name}" holds {value.dtype} of shape {value.shape}, and these inputs '
                f"need {first.dtype} of shape {first.shape}; call reset() first"
            )
        return value

    def spare(self, slot: Slot, driver: Driver | None) -> Region | None:
        """Memory for the variable's next value, if a GPU computes that."""
        name, like = slot.name, slot.data
        if driver is None or driver.is_host or like is None:
            return None
        sharing, spare = sharing_of(driver), self._spares.get(name)
        wanted = (sharing, like.shape, like.dtype)
        if not spare or (spare.space, spare.shape, spare.dtype) != wanted:
            spare = self._spares[name] = sharing.empty(like.shape, like.dtype)
        return spare

    def commit(self, values: Mapping[str, Data]) -> None:
        """In this order, an interrupt never leaves a value that is also a spare."""
        before, self._spares = self._values, {}
        self._values = {**before, **values}
        for name in values:
            if isinstance(old := before.get(name), Region):
                self._spares[name] = old

    def replace(self, values: Mapping[str, Array]) -> None:
        with self.lock:
            self._values = dict(values)

    def arrays(self) -> dict[str, Array]:
        """Copies of the values that are no longer the first."""
        with self.lock:
            return {
                name: value.read() if isinstance(value, Region) else value.copy()
                for name, value in self._values.items()
            }
