"""Feeds tokens to a decoder, by the names that exporters give its inputs."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

import edgefuse as ef
from edgefuse.dtypes import Array
from edgefuse.errors import ModelError
from edgefuse.importers import ModelFile

_PIECE = 256
"""Tokens in one run. A model returns logits for each: 150 MB for a vocabulary of 150,000."""
_KNOWN = ("input_ids", "attention_mask", "position_ids", "use_cache_branch", "num_logits_to_keep")


def has_cache(file: ModelFile) -> bool:
    return any(spec.name.startswith("past") for spec in file.inputs)


def check(file: ModelFile, address: str) -> None:
    """Refuses what is not a decoder, before the wait for the compiler."""
    names = [spec.name for spec in file.inputs]
    unknown = [name for name in names if name not in _KNOWN and not name.startswith("past")]
    if "input_ids" not in names:
        problem = "it has no input called input_ids"
    elif not any(spec.name == "logits" for spec in file.outputs):
        problem = "it has no output called logits"
    elif unknown:
        problem = f"it also needs {', '.join(unknown[:4])}"
    else:
        return
    raise ModelError(f"{address} is not a decoder that generate can run: {problem}")


class Decoder:
    """One sequence of tokens. The model holds the key-value cache, if it has one."""

    def __init__(self, model: ef.Model, cached: bool) -> None:
        self._model, self._cached = model, cached
        self._inputs = {spec.name: spec for spec in model.inputs}
        self._tokens: list[int] = []

    def extend(self, tokens: Sequence[int]) -> Array:
        """The logits of the token that follows these."""
        start = len(self._tokens) if self._cached else 0
        self._tokens += tokens
        while True:
            end = min(start + self._piece(start), len(self._tokens))
            logits = self._run(start, end)
            if end == len(self._tokens):
                return logits.ravel()[-logits.shape[-1] :]
            del logits
            start = end

    def _piece(self, start: int) -> int:
        if not self._cached:
            return len(self._tokens)
        # The second branch of a merged model was traced with one token, and has no causal mask.
        merged = start and "use_cache_branch" in self._inputs
        shape = self._inputs["input_ids"].shape
        return 1 if merged or (shape and shape[-1] == 1) else _PIECE

    def _run(self, start: int, end: int) -> Array:
        values = {
            "input_ids": [self._tokens[start:end]],
            "attention_mask": np.ones((1, end), np.int64),
            "position_ids": np.arange(start, end)[None],
            "use_cache_branch": [start > 0],
            "num_logits_to_keep": 1,
        }
        if unfed := self._inputs.keys() - values.keys():
            raise ModelError(f"no output of the model gives the next value of {min(unfed)}")
        feeds = {name: np.asarray(values[name], x.dtype) for name, x in self._inputs.items()}
        return np.asarray(self._model.run(feeds)["logits"])
