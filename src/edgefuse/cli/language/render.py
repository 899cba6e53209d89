"""The program in which `chat.render` runs a template. It reads a job, and writes the text.

Templates are written for transformers, so it offers the settings, tags and functions of that.
"""

from __future__ import annotations

import json
import runpy
import sys
import time
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment


class _Generation(Extension):
    """`{% generation %}` marks the model's own turns, for training. It changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _render(job: dict[str, Any]) -> bytes:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_refuse,
        strftime_now=lambda form: time.strftime(form),
        tools=None,
        documents=None,
    )
    text = environment.from_string(job["template"]).render(job["variables"])
    if len(text) > job["characters"]:
        _refuse(f"it wrote over {job['characters']:,} characters")
    return text.encode()


def _main() -> str | None:
    job = json.load(sys.stdin)
    runpy.run_path(job["system"])["limit_process"](job["seconds"], job["bytes"])
    try:
        sys.stdout.buffer.write(_render(job))
    except MemoryError:
        return f"it needs over {job['bytes'] >> 20} MiB of memory"
    except Exception as error:  # A template can cause any.
        return f"{error!s:.400}"
    return None


if __name__ == "__main__":
    sys.exit(_main())
