"""Writes docs/operators.md from the importers' tables: `python docs/generate_operators.py`."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from onnx import defs

from edgefuse.importers import circle, tosa  # noqa: F401  (they fill the tables)
from edgefuse.importers.onnx import model  # noqa: F401  (it fills the table)
from edgefuse.importers.onnx import registry as onnx_registry
from edgefuse.importers.onnx.schemas import OLDEST_OPSET
from edgefuse.importers.tflite import schema
from edgefuse.importers.tflite.registry import Operator, known_operators

PAGE = Path(__file__).with_name("operators.md")
COMMAND = "python docs/generate_operators.py"

_PLACEHOLDERS = {"CUSTOM", "DELEGATE", "PLACEHOLDER_FOR_GREATER_OP_CODES"}
"""Numbers in TFLite's list that stand for no operator."""

_INTRODUCTION = f"""
Every operator here runs on every backend. A model that uses any other is refused when it loads,
with one `ModelError` that names them all; `ef.load(..., custom_ops=...)` can supply them. This
page is written from the importers' own tables by `{COMMAND}`.
"""
_TFLITE = """
The types are those of the operator's data, which is mostly its first input. Integer results equal
those of LiteRT's reference kernels; see [quantization](quantization.md). String tensors are not
supported, and complex tensors exist only inside a model.
"""
_DIFFERENCES = """
In these cases LiteRT 2.4.1 departs from the operator's definition, and edgefuse follows the
definition:

- `BIDIRECTIONAL_SEQUENCE_LSTM`, batch-major with merged outputs: LiteRT starts every batch but the
  first from the wrong state.
- `BIDIRECTIONAL_SEQUENCE_RNN` with int8 weights: LiteRT runs a time-major sequence of n steps n
  times over, and feeds the backward direction of a batch-major one from the forward input.
"""
_CIRCLE = """
A Circle file may use every TFLite operator above, and these. Huffman-compressed tensors and the
GGML and MX types are refused.
"""
_ONNX = f"""
Opsets {OLDEST_OPSET} to {onnx_registry.NEWEST_OPSET}; see [ONNX](onnx.md). A model's own functions
are expanded where they are called.
"""
_TOSA = """
TOSA 1.0; see [TOSA](tosa.md). The types are those of the first input that each operator allows.
"""


def _paragraph(text: str) -> str:
    return textwrap.fill(" ".join(text.split()), 100, break_long_words=False)


def _names(lead: str, names: Iterable[str]) -> str:
    listed = ", ".join(f"`{name}`" for name in sorted(names))
    return _paragraph(f"{lead}: {listed}.") if listed else ""


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    first, *rest = (f"| {' | '.join(map(str, row))} |" for row in (header, *rows))
    return "\n".join([first, "|---" * len(header) + "|", *rest])


def _described(known: Mapping[str, Operator], names: Iterable[str]) -> str:
    rows = [
        (f"`{name}`", ", ".join(known[name].types) or "any", known[name].note)
        for name in sorted(names)
    ]
    return _table(("Operator", "Types", "Notes"), rows)


def _tflite_and_circle() -> tuple[list[tuple[str, str]], list[str]]:
    known = known_operators()
    builtin = set(schema.TFLITE.operators.values()) - _PLACEHOLDERS
    added = set(schema.CIRCLE.operators.values()) - builtin - _PLACEHOLDERS
    custom = known.keys() - builtin - added
    counts = [
        (
            "TFLite",
            f"{len(builtin & known.keys())} of {len(builtin)} builtin, {len(custom)} custom",
        ),
        ("Circle", f"TFLite's, and {len(added & known.keys())} of its own {len(added)}"),
    ]
    return counts, [
        *("## TFLite", _paragraph(_TFLITE), _described(known, builtin & known.keys())),
        _names("Not supported", builtin - known.keys()),
        *("### Custom operators", _described(known, custom)),
        *("### Differences from LiteRT", _DIFFERENCES.strip()),
        *("## Circle", _paragraph(_CIRCLE), _described(known, added & known.keys())),
        _names("Not supported", added - known.keys()),
    ]


def _onnx() -> tuple[list[tuple[str, str]], list[str]]:
    known = onnx_registry.OPERATORS
    versions = [
        version
        for version in defs.get_all_schemas_with_history()
        if not version.domain and version.since_version <= onnx_registry.NEWEST_OPSET
    ]
    standard = {version.name for version in versions}
    bodies = {v.name for v in versions if v.has_function or v.has_context_dependent_function}
    others = {name for name, (newest, *_) in known.items() if newest.domain}
    covered = standard & (known.keys() | bodies)
    count = f"{len(covered)} of {len(standard)} standard, {len(others)} in other domains"
    return [("ONNX", count)], [
        *("## ONNX", _paragraph(_ONNX)),
        _names("Imported directly", known.keys() - others),
        _names("Through the function body that the standard gives them", bodies - known.keys()),
        _names("In other domains", others),
        _names("Not supported", standard - covered),
    ]


def _tosa() -> tuple[list[tuple[str, str]], list[str]]:
    rows = []
    for name, known in sorted(tosa.OPERATORS.items()):
        types = dict.fromkeys(kind.lower() for inputs, _ in known.forms for kind in inputs[:1])
        rows.append((f"`{name}`", ", ".join(types) or "any"))
    sections = ["## TOSA", _paragraph(_TOSA), _table(("Operator", "Types"), rows)]
    return [("TOSA", str(len(rows)))], sections


def page() -> str:
    formats = _tflite_and_circle(), _onnx(), _tosa()
    counts = [(f"[{name}](#{name.lower()})", n) for rows, _ in formats for name, n in rows]
    parts = ["# Operators", _paragraph(_INTRODUCTION), _table(("Format", "Operators"), counts)]
    parts += [part for _, sections in formats for part in sections]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
