"""Says what a model's outputs hold: statistics, and classes or detections where they are that."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from edgefuse.cli import terminal
from edgefuse.cli.data.labels import count_of, for_classes
from edgefuse.cli.data.numbers import decode
from edgefuse.cli.data.shapes import describe, spell
from edgefuse.dtypes import Array, dtype_of
from edgefuse.errors import InputError
from edgefuse.importers.model_file import Detector, ModelFile

_VALUES_KEPT = 16
_VALUES_SHOWN = 6
_CLASSES_SHOWN = 5


class MismatchError(InputError):
    """The labels are for another model. The message reads on from the name of their file."""


def summarize(
    file: ModelFile, outputs: Mapping[str, Array], labels: list[str], top: int | None
) -> dict[str, Any]:
    """It raises `MismatchError` if there are labels, and they fit none of the outputs."""
    real = {spec.name: decode(outputs[spec.name], spec) for spec in file.outputs}
    summary: dict[str, Any] = {"outputs": [_statistics(*pair) for pair in outputs.items()]}
    if file.detector and sorted(y.ndim for y in real.values()) == [1, 2, 2, 3]:
        found = _detections(list(real.values()), labels and _object_names(labels, file.detector))
        return {**summary, "detections": found[: top or _CLASSES_SHOWN]}
    for entry in summary["outputs"]:
        scores = real[entry["name"]]
        if scores.size < 2 or scores.size not in scores.shape:
            continue
        names = for_classes(labels, scores.size) if labels else [""] * scores.size if top else None
        if names:
            scores = scores.astype(np.float64).ravel()
            entry["top"] = [
                {"index": n, "label": names[n], "score": float(scores[n])}
                for n in np.argsort(-scores, kind="stable")[: top or _CLASSES_SHOWN].tolist()
            ]
    if labels and not any("top" in entry for entry in summary["outputs"]):
        raise MismatchError(
            f"has {count_of(labels)}, and no output is one score for each: "
            f"{', '.join(map(describe, file.outputs))}"
        )
    return summary


def _object_names(labels: list[str], detector: Detector) -> list[str]:
    names = for_classes(labels, detector.classes, without_background=detector.drops_background)
    if names is None:
        raise MismatchError(
            f"has {count_of(labels)}, and the model has {detector.classes:,} classes. If some are "
            "unused, give each a line too, or start every line with its class"
        )
    return names


def _statistics(name: str, array: Array) -> dict[str, Any]:
    values = array.astype(dtype_of(array.dtype).wide.numpy).ravel()
    entry = {"name": name, "dtype": str(array.dtype), "shape": list(array.shape)}
    if not values.size:
        return {**entry, "min": None, "max": None, "mean": None, "first": []}
    with np.errstate(invalid="ignore"):
        mean = float(values.mean(dtype=np.float64))
    extremes = {"min": values.min().item(), "max": values.max().item()}
    return {**entry, **extremes, "mean": mean, "first": values[:_VALUES_KEPT].tolist()}


def _detections(outputs: list[Array], labels: list[str]) -> list[dict[str, Any]]:
    """Converters order the operator's four results in different ways, so go by what they hold."""
    count, classes, scores, boxes = (y[0] for y in sorted(outputs, key=lambda y: y.ndim))
    count = int(count)
    if (classes[:count] % 1).any():
        classes, scores = scores, classes
    return [
        {"index": n, "label": labels[n] if 0 <= n < len(labels) else "", "score": score, "box": box}
        for n, score, box in zip(
            map(int, classes[:count]), scores.tolist(), boxes.tolist(), strict=False
        )
    ]


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def _class_row(found: Mapping[str, Any]) -> list[str]:
    return [found["label"] or f"class {found['index']}", _number(found["score"])]


def show(summary: Mapping[str, Any]) -> None:
    if "detections" in summary:
        rows = [
            [*_class_row(found), *(f"{edge:.3f}" for edge in found["box"])]
            for found in summary["detections"]
        ]
        terminal.table(rows, ("object", "score", "top", "left", "bottom", "right"))
        return
    others = [entry for entry in summary["outputs"] if "top" not in entry]
    for entry in summary["outputs"]:
        if "top" in entry:
            if len(summary["outputs"]) > 1:
                terminal.line(entry["name"], "bold")
            terminal.table([*_class_row(found), f"#{found['index']}"] for found in entry["top"])
    if others:
        header = ("output", "type", "shape", "min", "max", "mean", "values")
        terminal.table(map(_statistics_row, others), header, right=(3, 4, 5))


def _statistics_row(entry: Mapping[str, Any]) -> list[str]:
    values = [_number(value) for value in entry["first"][:_VALUES_SHOWN]]
    more = ["..."] * (len(entry["first"]) > _VALUES_SHOWN)
    numbers = [_number(entry[key]) for key in ("min", "max", "mean")]
    return [entry["name"], entry["dtype"], spell(entry["shape"]), *numbers, " ".join(values + more)]
