"""Puts a prompt into the form that a chat model was trained on, with the model's own template.

A template is a program from a stranger. Jinja's sandbox keeps it from files and from Python's
objects, but not from running for ever or filling memory. So it runs in a process with limits.
"""

from __future__ import annotations

import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import edgefuse.system
from edgefuse import limits
from edgefuse.cli.language.folder import Folder
from edgefuse.errors import ModelError

_SPECIAL = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
_TOKENIZER = "tokenizer_config.json"
_PATIENCE = 15 * limits.MAX_TEMPLATE_SECONDS
"""Seconds by the clock, for a system that does not hold a process to its limit."""


def template_of(folder: Folder) -> str | None:
    found = folder.text("chat_template.jinja")
    found = found or folder.setting(_TOKENIZER, "chat_template", kind=str | list)
    if not isinstance(found, list):
        return found or None
    for entry in found:
        if isinstance(entry, dict) and entry.get("name") == "default":
            return str(entry.get("template"))
    raise ModelError(f"{folder.place(_TOKENIZER)} has several chat templates, but no default")


def special_tokens(folder: Folder) -> dict[str, str]:
    """Such as `{"eos_token": "</s>"}`."""
    found = {}
    for file in ("special_tokens_map.json", _TOKENIZER):
        settings = folder.setting(file, kind=dict) or {}
        for name in (f"{kind}_token" for kind in _SPECIAL):
            token = settings.get(name)
            if isinstance(text := token.get("content") if isinstance(token, dict) else token, str):
                found[name] = text
    return found


def render(template: str, tokens: dict[str, str], prompt: str, system: str | None) -> str:
    """The conversation up to the start of the model's answer."""
    roles = [("user", prompt)] if system is None else [("system", system), ("user", prompt)]
    messages = [{"role": role, "content": content} for role, content in roles]
    job = {
        "template": template,
        "variables": {**tokens, "messages": messages, "add_generation_prompt": True},
        "system": edgefuse.system.__file__,
        "seconds": limits.MAX_TEMPLATE_SECONDS,
        "bytes": limits.MAX_TEMPLATE_BYTES,
        "characters": 2 * limits.MAX_PROMPT_CHARACTERS,
    }
    # By its path: `-m` would let the current folder, which may be the model's, supply modules.
    command = [sys.executable, str(Path(__file__).with_name("render.py"))]
    problem = f"it was stopped, and may run for {limits.MAX_TEMPLATE_SECONDS} seconds at most"
    with suppress(subprocess.TimeoutExpired):
        done = subprocess.run(
            command, input=json.dumps(job).encode(), capture_output=True, timeout=_PATIENCE
        )
        if not done.returncode:
            return done.stdout.decode()
        problem = done.stderr.decode(errors="replace").strip()[-500:] or problem
    raise ModelError(f"the model's chat template failed: {problem}. --raw does without it")
