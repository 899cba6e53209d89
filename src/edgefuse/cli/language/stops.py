"""Ends a stream of text at a stop string, which may arrive in several pieces."""

from __future__ import annotations

from collections.abc import Sequence


class Stops:
    def __init__(self, strings: Sequence[str]) -> None:
        self._strings = strings
        self.held = ""
        """The end of the text so far, if a stop string starts with it."""
        self.found = False

    def release(self, piece: str) -> str:
        """The text that is now known to come before any stop string."""
        text = self.held + piece
        if places := [text.index(stop) for stop in self._strings if stop in text]:
            self.held, self.found = "", True
            return text[: min(places)]
        starts = (n for n in range(len(text)) if any(s.startswith(text[n:]) for s in self._strings))
        start = next(starts, len(text))
        self.held = text[start:]
        return text[:start]
