"""The page of `inspect --html`: one file that needs no network."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from importlib.resources import files
from typing import Any

from edgefuse.cli import terminal
from edgefuse.cli.data.shapes import spell
from edgefuse.cli.page.arena import draw_arena
from edgefuse.cli.page.graph import draw_graph

Report = Mapping[str, Any]


def render(report: Report, facts: Sequence[tuple[str, str]], sources: Sequence[str]) -> str:
    """`report` is that of `inspect`, and `sources` has the source of each of its kernels."""
    style, script = (
        (files(__name__) / name).read_text("utf-8") for name in ("page.css", "page.js")
    )
    # Should any text ever escape its escaping, the browser still runs our one script alone.
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    figures = "".join(f"<div><dt>{escape(a)}</dt><dd>{escape(b)}</dd></div>" for a, b in facts)
    interface = [
        (kind, spec["name"], f"{spec['dtype']} {spell(spec['shape'])}")
        for kind in ("input", "output")
        for spec in report[f"{kind}s"]
    ]
    operators = ", ".join(f"{name} {count}" for name, count in report["operators"].items())
    notes = "".join(f'<p class="hint">{escape(note)}</p>' for note in report["notes"])
    tensors = {tensor["id"]: tensor for tensor in report["tensors"]}
    details = "".join(
        _details(n, kernel, source, tensors)
        for n, (kernel, source) in enumerate(zip(report["kernels"], sources, strict=True))
    )
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape(report["model"])} - edgefuse</title>
<style>{style}</style>
<header>
<h1>{escape(report["model"])}</h1>
<dl>{figures}</dl>
{_table([*interface, ("operators", operators, "")])}{notes}
</header>
<section id="arena">
<h2>Arena</h2>
<p class="hint">Each box is a tensor: across, the kernels for which it lives; upward, its bytes.</p>
{draw_arena(report)}
</section>
<main>
<section id="graph">
<h2>Fused graph</h2>
<p class="hint">Choose a kernel, or step with the left and right arrow keys.</p>
<div class="scroll">{draw_graph(report)}</div>
</section>
<section id="kernels">{details}</section>
</main>
<script>{script}</script>
</html>
"""


def _table(rows: Iterable[Sequence[str]]) -> str:
    cells = (
        "".join(f'<td title="{cell}">{cell}</td>' for cell in map(escape, row)) for row in rows
    )
    return f"<table>{''.join(f'<tr>{row}</tr>' for row in cells)}</table>"


def _details(n: int, kernel: Report, source: str, tensors: Mapping[int, Report]) -> str:
    rows = [("node", name, "", "") for name in kernel["nodes"]]
    rows += [
        (access, tensor["name"], tensor["role"], terminal.size(tensor["nbytes"]))
        for access in ("reads", "writes")
        for tensor in map(tensors.__getitem__, kernel[access])
    ]
    code = f"<pre>{escape(source)}</pre>" if source else '<p class="hint">It runs in NumPy.</p>'
    return (
        f'<article data-kernel="{n}" hidden><h2>{n}. {escape(kernel["name"])} '
        f"<small>on {escape(kernel['backend'])}</small></h2>"
        f"<div>{_table(rows)}</div>{code}</article>"
    )
