"""The shapes of a decoder's next step, which are sized while a GPU is busy with the present one.

Each size is expected to grow as it just did. A right guess gives just what the next step would have
worked out, and a wrong one is not used.
"""

from __future__ import annotations

from edgefuse.session.loaded import LoadedModule
from edgefuse.session.sizes import Shape, Sized

Shapes = tuple[Shape, ...]
Bound = tuple[LoadedModule, Sized]
"""A module, with the sizes of its first segment."""


class Foresight:
    def __init__(self) -> None:
        self._latest: Shapes = ()
        self._expected: tuple[Shapes, Bound | None] = (), None

    def guess(self, shapes: Shapes) -> Shapes | None:
        """Those that follow the present run's. None if there is no new guess to make."""
        before, self._latest = self._latest, shapes
        if before == shapes or list(map(len, before)) != list(map(len, shapes)):
            return None
        pairs = list(zip(before, shapes, strict=True))
        grown = {
            pair: tuple([max(new, 2 * new - old) for old, new in zip(*pair, strict=True)])
            for pair in set(pairs)
        }
        return tuple(map(grown.__getitem__, pairs))

    def expect(self, shapes: Shapes, bound: Bound) -> None:
        self._expected = shapes, bound

    def bound_for(self, shapes: Shapes) -> Bound | None:
        expected, bound = self._expected
        return bound if shapes == expected else None
