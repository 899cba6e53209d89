"""What a model's folder says about generating: its context length, stop tokens and sampling."""

from __future__ import annotations

from typing import Any

from edgefuse.cli.language.folder import Folder
from edgefuse.cli.language.sampling import Sampling
from edgefuse.errors import ModelError

_GENAI, _GENERATION, _CONFIG = "genai_config.json", "generation_config.json", "config.json"
_CONTEXT_LENGTHS = [
    (_GENAI, "model", "context_length"),
    (_CONFIG, "max_position_embeddings"),
    (_CONFIG, "text_config", "max_position_embeddings"),
    (_CONFIG, "n_positions"),
    (_CONFIG, "max_seq_len"),
]


def context_length(folder: Folder) -> int | None:
    return next(filter(None, (folder.setting(*x, kind=int) for x in _CONTEXT_LENGTHS)), None)


def stop_tokens(folder: Folder) -> set[int]:
    """A chat model often has one for the end of its turn, and another for the end of a text."""
    found: set[int] = set()
    for place in ((_GENAI, "model"), (_GENERATION,), (_CONFIG,)):
        value = folder.setting(*place, "eos_token_id", kind=int | list)
        tokens = [value] if isinstance(value, int) else value or []
        if not all(isinstance(token, int) for token in tokens):
            raise ModelError(f"{folder.place(place[0])}: eos_token_id cannot be {value!r:.60}")
        found.update(tokens)
    return found


def sampling(folder: Folder) -> tuple[bool, Sampling]:
    """Whether the model's makers sample, and how. What they leave out is as in transformers."""
    place = (_GENAI, "search") if _GENAI in folder.names else (_GENERATION,)
    number = int | float
    kinds = {"temperature": number, "top_k": int, "top_p": number, "repetition_penalty": number}
    found: dict[str, Any] = {key: folder.setting(*place, key, kind=x) for key, x in kinds.items()}
    try:
        chosen = Sampling(**{key: value for key, value in found.items() if value is not None})
    except ValueError as error:
        raise ModelError(f"{folder.place(place[0])}: {error}") from error
    return bool(folder.setting(*place, "do_sample", kind=bool)), chosen
