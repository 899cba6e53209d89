"""A model file that can be opened again for each new trace."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from edgefuse.errors import InputError, ModelError
from edgefuse.importers import ModelFile, Request, open_model
from edgefuse.importers.feedback import Feedback, pairs_of
from edgefuse.source.content import HELD_IN_MEMORY, Content, Source, stamp_of


class Origin:
    """A model file, which is parsed when it is needed and then let go."""

    def __init__(self, source: Source, request: Request | None = None) -> None:
        self._file = source if isinstance(source, ModelFile) else None
        self.content: Content | None = None
        if not self._file:
            self.content = source if isinstance(source, Content) else Content(source)
        self.request = request or Request()
        if self._file and (self.request.signature or self.request.outputs):
            raise InputError("signature and outputs are for model files, not for a sketch")
        self._sketch = self._file
        if self._file and self.request.state:
            self._file = Feedback(
                self._file, pairs_of(self._file, self.request.state), self.request
            )
        if self.content and (path := self.content.path):
            self.request = replace(self.request, name=path.name, folder=path.parent)
        self.external: dict[Path, tuple[int, int]] = {}
        """The other files that hold part of the model, with their size and time."""

    def digest(self) -> str | None:
        """Of the model, without its external data. None if it is partly the caller's Python."""
        if self.request.custom_ops:
            return None
        if self._sketch:
            return self._sketch.fingerprint()
        return self.content.digest if self.content else None

    def watch(self, paths: Iterable[Path]) -> None:
        for path in paths:
            self.external.setdefault(path, stamp_of(path.stat()))

    def check_unchanged(self) -> None:
        if self.content:
            self.content.check_unchanged()
        for path, stamp in self.external.items():
            with suppress(OSError):
                if stamp_of(path.stat()) == stamp:
                    continue
            raise ModelError(f"{path} changed after the model was loaded; load it again")

    def open(self) -> ModelFile:
        self.check_unchanged()
        file = self._file
        if file is None:
            assert self.content is not None
            file = self._file = self._parse(self.content)
            self.watch(file.external_files)
        return file

    def _parse(self, content: Content) -> ModelFile:
        try:
            return open_model(content.view(), self.request)
        except ModelError:
            from edgefuse.source.hub import download_external_data

            if not (content.address and download_external_data(content.address, content.view())):
                raise
        return open_model(content.view(), self.request)

    @property
    def nbytes(self) -> int:
        own = self.content.nbytes if self.content else 0
        return own + sum(size for size, _ in self.external.values())

    def let_go(self) -> bool:
        """Forgets a large parsed file, and the weights that it decoded. False if there is none."""
        if not (self._file and self.content and self.nbytes > HELD_IN_MEMORY):
            return False
        self._file = None
        self.drop_pages()
        return True

    def hold(self) -> None:
        """For the reference backend, whose graphs read the file's weights in every run.

        Reading a mapping of a file that has been cut short would kill the process.
        """
        if self.content:
            self.content.hold()
            self.let_go()

    def drop_pages(self) -> None:
        if self.content:
            self.content.drop_pages()

    def portable(self) -> Source:
        """The model for another machine: its bytes, unless it has data beside it."""
        self.check_unchanged()
        if self._sketch:
            return self._sketch
        assert self.content is not None
        if self.external and self.content.path:
            return self.content.address or self.content.path
        return bytes(self.content.view())
