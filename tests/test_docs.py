"""Runs the code blocks of the README and of every page under docs/.

A page's blocks run in order, in a scratch folder that has the real models and `examples`.
`python` blocks share one namespace. Of `sh` blocks, the lines that run edgefuse or an example run.
A block with `<!-- not run: why -->` on the line above it is left out. The lines of a `text` block
right after another block must be among what that printed, in order.

The blocks of each release's pages run too, from `tests/released`, because a program that was
written for a release keeps working.
"""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from edgefuse.cli import main
from tests.hub import require_hub

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^(<!-- not run: .+ -->\n)?```(\w*)\n((?s:.*?))^```$", re.MULTILINE)
RELEASED = sorted((ROOT / "tests" / "released").glob("*/docs/*.md"))
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def steps(page):
    """Compiled Python blocks, commands as lists of words, and what commands print as text."""
    text = page.read_text("utf-8")
    for block in BLOCK.finditer(text):
        exempt, language, body = block.groups()
        if language == "python" and not exempt:
            lines_above = "\n" * text.count("\n", 0, block.start(3))
            yield body, compile(lines_above + body, str(page), "exec")
        elif language in ("sh", "bash") and not exempt:
            for line in body.replace("\\\n", " ").splitlines():
                if line.startswith(("edgefuse ", "python examples/")):
                    yield line, shlex.split(line, comments=True)
        elif language == "text" and text[: block.start()].endswith("```\n\n"):
            yield "", body


@pytest.mark.parametrize(
    "page",
    [page for page in (*PAGES, *RELEASED) if any(steps(page))],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_code_blocks_run(page, models, tmp_path, monkeypatch, capsys):
    for path in [*models.iterdir(), *models.glob("*/*"), ROOT / "examples"]:
        if not (tmp_path / path.name).exists():
            (tmp_path / path.name).symlink_to(path.resolve())
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for text, step in steps(page):
        for address in re.findall(r"hf://[\w./-]+", text):
            require_hub(address)
        if isinstance(step, str):
            printed = iter(capsys.readouterr().out.splitlines())
            for line in step.splitlines():
                assert line.strip() == "..." or line in printed, line
        elif not isinstance(step, list):
            exec(step, namespace)
        elif step[:2] == ["edgefuse", "exec"]:  # It would replace this process.
            words = [sys.executable if word == "python" else word for word in step]
            subprocess.run([sys.executable, "-m", *words], check=True)
        elif step[0] == "edgefuse":
            assert main(step[1:]) == 0, text
        else:
            monkeypatch.setattr(sys, "argv", step[1:])
            runpy.run_path(step[1], run_name="__main__")


@each_page
def test_links_lead_somewhere(page):
    prose = BLOCK.sub("", page.read_text("utf-8"))
    for target in re.findall(r"\]\(([^):#]+)(?:#[^)]*)?\)", re.sub(r"`[^`\n]*`", "", prose)):
        assert (page.parent / target).exists(), target
