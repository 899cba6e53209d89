"""Scripts catch the built-in exceptions that their old runtime raised. These are both kinds."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from edgefuse.errors import Error, InputError


class ArgumentError(InputError, ValueError):
    pass


class ArgumentTypeError(InputError, TypeError):
    pass


class LoadError(Error, ValueError):
    pass


class RunError(Error, RuntimeError):
    pass


@contextmanager
def raising(kind: type[Error]) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise kind(str(error)) from error
