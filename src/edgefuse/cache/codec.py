"""Records, expressions and small arrays as JSON. Reading builds only the listed record types."""

from __future__ import annotations

import base64
import dataclasses
import json
from collections.abc import Iterable
from typing import Any

import numpy as np

from edgefuse import expr as E
from edgefuse.dtypes import DType, dtype_named


class Codec:
    def __init__(self, records: Iterable[type]) -> None:
        """`records` are dataclasses and named tuples."""
        self._records = {record.__name__: record for record in records}

    def encode(self, value: Any) -> bytes:
        writer = _Writer(self._records)
        body = writer.plain(value)
        return json.dumps([writer.expressions, body], separators=(",", ":")).encode()

    def decode(self, data: bytes) -> Any:
        expressions, body = json.loads(data)
        reader = _Reader(self._records)
        for row in expressions:
            op, dtype, args, attr, lanes, bounds = reader.value(row)
            reader.expressions.append(E.make(op, dtype, args, attr, lanes=lanes, bounds=bounds))
        return reader.value(body)


class _Writer:
    def __init__(self, records: dict[str, type]) -> None:
        self._records = records
        self._numbers: dict[E.Expr, int] = {}
        self.expressions: list[Any] = []

    def _number(self, root: E.Expr) -> int:
        for x in E.postorder([root], self._numbers):
            row = self.plain((x.op, x.dtype, x.args, x.attr, x.lanes, (x.lo, x.hi)))
            self._numbers[x] = len(self.expressions)
            self.expressions.append(row)
        return self._numbers[root]

    def plain(self, x: Any) -> Any:
        kind = type(x)
        if x is None or kind in (str, int, float, bool):
            return x
        if kind is tuple:
            return [self.plain(item) for item in x]
        if kind is E.Expr:
            return {"expr": self._number(x)}
        if kind is DType:
            return {"type": x.name}
        if kind is dict:
            return {"dict": self.plain(tuple(x.items()))}
        if isinstance(x, np.dtype):
            return {"dtype": x.name}
        if isinstance(x, np.ndarray | np.generic):
            tag = "array" if isinstance(x, np.ndarray) else "scalar"
            return {tag: [x.dtype.name, x.shape, base64.b64encode(x.tobytes()).decode()]}
        if self._records.get(kind.__name__) is kind:
            if not isinstance(x, tuple):
                x = [getattr(x, field.name) for field in dataclasses.fields(x)]
            return {kind.__name__: self.plain(tuple(x))}
        raise AssertionError(f"the cache cannot hold a {kind.__name__}")


class _Reader:
    def __init__(self, records: dict[str, type]) -> None:
        self._records = records
        self.expressions: list[E.Expr] = []

    def value(self, x: Any) -> Any:
        if type(x) is list:
            return tuple([self.value(item) for item in x])
        if type(x) is not dict:
            return x
        ((tag, content),) = x.items()
        if tag == "expr":
            return self.expressions[content]
        if tag == "type":
            return dtype_named(content)
        if tag == "dtype":
            return dtype_named(content).numpy
        if tag == "dict":
            return dict(self.value(content))
        if tag in ("array", "scalar"):
            name, shape, text = content
            array = np.frombuffer(base64.b64decode(text), dtype_named(name).numpy).reshape(shape)
            return array.copy() if tag == "array" else array[()]
        return self._records[tag](*self.value(content))
