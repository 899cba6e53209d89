"""Picks the next token from a row of logits, by the rules of transformers and in its order."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from edgefuse.dtypes import Array
from edgefuse.errors import ModelError


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    """At 0, the likeliest token is taken."""
    top_k: int = 50
    """At 0, there is no such limit."""
    top_p: float = 1.0
    repetition_penalty: float = 1.0

    def __post_init__(self) -> None:
        for name, allowed, valid in (
            ("temperature", "0 or more", 0 <= self.temperature < math.inf),
            ("top_k", "0 or more", self.top_k >= 0),
            ("top_p", "from 0 to 1", 0 <= self.top_p <= 1),
            ("repetition_penalty", "above 0", 0 < self.repetition_penalty < math.inf),
        ):
            if not valid:
                raise ValueError(f"{name} must be {allowed}, not {getattr(self, name)}")

    def candidates(self, logits: Array, seen: Collection[int]) -> tuple[Array, Array]:
        """The tokens that may come next, and the probability of each."""
        if self.repetition_penalty != 1:
            repeated, logits = list(seen), logits.astype(np.float64)
            penalty, before = self.repetition_penalty, logits[repeated]
            logits[repeated] = np.where(before < 0, before * penalty, before / penalty)
        best = logits.argmax(0, keepdims=True)
        if not np.isfinite(logits[best]):
            raise ModelError(f"the model's logits include {logits[best][0]}")
        if not self.temperature:
            return best, np.ones(1)
        tokens = np.arange(len(logits))
        if 0 < self.top_k < len(logits):
            tokens = np.flatnonzero(logits >= np.partition(logits, -self.top_k)[-self.top_k])
        with np.errstate(over="ignore"):
            weights = np.exp((logits[tokens].astype(np.float64) - logits[best]) / self.temperature)
        if self.top_p < 1:
            order = np.argsort(-weights)
            sums = weights[order].cumsum()
            kept = order[: np.searchsorted(sums, self.top_p * sums[-1]) + 1]
            tokens, weights = tokens[kept], weights[kept]
        return tokens, weights / weights.sum()

    def pick(self, logits: Array, seen: Collection[int], random: np.random.Generator) -> int:
        tokens, probabilities = self.candidates(logits, seen)
        return int(random.choice(tokens, p=probabilities) if len(tokens) > 1 else tokens[0])
