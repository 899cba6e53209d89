"""The choices of `ef.load` that change the generated code."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Options:
    precision: Literal["fp32", "fp16"] = "fp32"
    fast_math: bool = False
    fuse: bool = True
    threads: int = 1
    wide: bool = False
    """Whether a GPU indexes tensors of symbolic size with 64 bits, as one over 1 GiB needs."""
    choices: tuple[int, ...] = ()
    """From the tuner, for one program: which of its template's tilings each group takes. They are
    numbered from the one that should be fastest, which is the default."""
