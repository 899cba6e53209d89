"""The names of a model's classes."""

from __future__ import annotations

import json
from pathlib import Path

from edgefuse.cli.terminal import note
from edgefuse.errors import InputError
from edgefuse.importers.labels import parse_labels


def read_labels(path: Path) -> list[str]:
    """From a name on each line, perhaps after its index, or from JSON."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    labels = _from_json(data, path) if path.suffix.lower() == ".json" else parse_labels(data)
    if not labels:
        raise InputError(f"{path} has no labels")
    if "\0" in "".join(labels):
        raise InputError(f"{path} is not UTF-8 text")
    return labels


def _from_json(data: bytes, path: Path) -> list[str]:
    try:
        found = json.loads(data)
        if isinstance(found, dict):
            names = found.get("id2label", found)
            found = [names[str(index)] for index in range(len(names))]
        return [str(name) for name in found]
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(
            f'{path} is not a list of names, nor an object such as "id2label" that has a name '
            "for each index"
        ) from error


def for_classes(labels: list[str], count: int) -> list[str] | None:
    """The labels of `count` classes, or None if they are for some other number.

    Lists differ in whether a background class comes first, and models do too.
    """
    if len(labels) == count:
        return labels
    if len(labels) == count + 1:
        note(f'The model has {count:,} classes, so the first label, "{labels[0]}", is left out.')
        return labels[1:]
    if len(labels) == count - 1:
        note(f"The model has {count:,} classes, so class 0 is taken to be the background.")
        return ["background", *labels]
    return None
