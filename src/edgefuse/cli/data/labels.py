"""Reads the names of a model's classes from a file, and fits them to the model."""

from __future__ import annotations

import ast
import csv
import json
import re
from pathlib import Path
from typing import Any

from edgefuse.cli.terminal import counted, note
from edgefuse.errors import InputError
from edgefuse.importers.labels import LabelError, by_index, decode, meaningful_lines, parse_labels

_LITERAL = re.compile(r"""(\w+\s*=\s*)?[\[{(]\s*(["'{\[]|\d+\s*[:,\]])""")
"""How JSON and Python start, and a vocabulary's `[PAD]` does not."""
_HOLDERS = "id2label", "names", "labels", "classes", "categories"
_NAME_FIELDS = "display_name", "class_name", "label_name", "name", "label", "class", "category"
_INDEX_FIELDS = "index", "idx", "class_index", "class_id", "label_id", "id", "label", "class", ""
_BACKGROUND = re.compile(r"[\W_]*(background|bg|unlabell?ed|dummy|none|void|n/a)?[\W_]*", re.I)


def read_labels(path: Path) -> list[str]:
    """The names, by class: from lines, a table with a header, JSON, or a Python list or dict."""
    try:
        text = decode(path.read_bytes())
        lines = meaningful_lines(text)
        if path.suffix.lower() == ".json" or _LITERAL.match("\n".join(lines).lstrip()):
            labels = _from_data(_literal(text.strip()))
        elif rows := _table(lines):
            labels = _from_records(rows)
        else:
            labels = parse_labels(re.sub(r"\Anames:\s", "", text))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except LabelError as error:
        raise InputError(f"{path} {error}") from error
    if not any(labels):
        raise InputError(f"{path} has no labels")
    return labels


def _literal(text: str) -> Any:
    """Nothing in `text` is run."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as problem:
        try:
            return ast.literal_eval(re.sub(r"^\w+\s*=\s*", "", text, count=1, flags=re.M))
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            raise LabelError(f"is neither JSON nor a Python list or dict: {problem}") from None


def _from_data(data: Any) -> list[str]:
    if isinstance(data, dict):
        for key in _HOLDERS:
            if isinstance(data.get(key), list | dict):
                return _from_data(data[key])
        if all(map(_is_index, data)):
            return by_index((int(index), _name(entry)) for index, entry in data.items())
        if all(map(_is_index, data.values())):
            return by_index((int(index), _name(name)) for name, index in data.items())
    elif isinstance(data, list | tuple):
        is_table = data and all(isinstance(entry, dict) for entry in data)
        return _from_records(list(data)) if is_table else list(map(_name, data))
    raise LabelError(
        'is not a list of names, nor an object such as "id2label" that has a name for each index'
    )


def _is_index(item: Any) -> bool:
    return isinstance(item, int | str) and re.fullmatch(r"\s*\d{1,9}\s*", str(item)) is not None


def _name(entry: Any) -> str:
    if isinstance(entry, list | tuple) and len(entry) == 2:  # Keras has an identifier first.
        entry = entry[1]
    if not isinstance(entry, str | int | float):
        raise LabelError(f"has {entry!r:.40} where the name of a class should be")
    return " ".join(str(entry).split()) or str(entry)


def _field(title: object) -> str:
    return re.sub(r"[\s-]+", "_", str(title).strip().lower())


def _table(lines: list[str]) -> list[dict[str, str]]:
    """The rows, if the first line is a header of several columns that has one for names."""
    lines = [f"{line}\n" for line in lines if line.strip(",;")]
    for delimiter in ",;\t":
        try:
            header, *rows = csv.reader(lines or [""], delimiter=delimiter, skipinitialspace=True)
        except csv.Error:
            continue
        titles = list(map(_field, header))
        if len(titles) > 1 and set(titles) & {*_NAME_FIELDS} and not any(map(_is_index, titles)):
            if odd := next((row for row in rows if len(row) != len(header)), None):
                raise LabelError(f'has {len(header)} columns, but not in "{delimiter.join(odd)}"')
            return [dict(zip(header, map(str.strip, row), strict=True)) for row in rows]
    return []


def _from_records(records: list[dict[Any, Any]]) -> list[str]:
    rows = [{_field(title): value for title, value in record.items()} for record in records]
    shared = [field for field in rows[0] if all(field in row for row in rows)]
    numeric = [field for field in shared if all(_is_index(row[field]) for row in rows)]
    name = next((f for f in _NAME_FIELDS if f in shared and f not in numeric), None)
    index = next((f for f in _INDEX_FIELDS if f in numeric), None)
    if name is None:
        raise LabelError(f'has no column of names, such as "name", among {", ".join(shared)}')
    if index is None and numeric:
        raise LabelError(f'has numbers under "{numeric[0]}": if they are the classes, call it "id"')
    return by_index(
        (n if index is None else int(row[index]), _name(row[name])) for n, row in enumerate(rows)
    )


def for_classes(
    labels: list[str], count: int, *, without_background: bool = False
) -> list[str] | None:
    """The labels of a model's `count` classes, or None if they are for some other number.

    Lists differ in whether a background class comes first, and models do too. `without_background`
    says that the model is known to have none. A list that counts from 1 starts with "".
    """
    has_background = bool(_BACKGROUND.fullmatch(labels[0]))
    if len(labels) == count and not (has_background and without_background):
        return labels
    if len(labels) == count + 1 and has_background:
        if labels[0]:
            note(
                f'The model has {count:,} classes, so the first label, "{labels[0]}", is left out.'
            )
        return labels[1:]
    if len(labels) == count - 1 and not (has_background or without_background):
        note(f"The model has {count:,} classes, so class 0 is taken to be the background.")
        return ["background", *labels]
    return None


def count_of(labels: list[str]) -> str:
    """How many there are, in words, with any background class apart."""
    if not _BACKGROUND.fullmatch(labels[0]):
        return counted(len(labels), "label")
    return counted(len(labels) - 1, "label") + (f' after "{labels[0]}"' if labels[0] else "")
