"""The `edgefuse` command.

Each sub-command is a module with `add_arguments`, `execute`, which returns a report of plain data,
and `show`, which prints that report for people. `--json` prints the report itself.
`exec` has no report, because it does not return.
"""

from __future__ import annotations

import argparse
import io
import json
import math
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import edgefuse as ef
from edgefuse.cli import (
    bench,
    compare,
    compile,
    devices,
    exec,
    export,
    generate,
    inspect,
    run,
    terminal,
)

_COMMANDS = (run, generate, bench, compare, inspect, compile, export, exec, devices)
_FAILED, _INTERRUPTED, _PIPE_CLOSED = 2, 130, 141


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="edgefuse",
        description="Runs .tflite, .onnx, .tosa and .circle models as fused kernels.",
        epilog="`edgefuse COMMAND --help` has options and examples. "
        "Exit status: 0 fine, 1 results differ, 2 an error.",
    )
    parser.add_argument("--version", action="version", version=f"edgefuse {ef.__version__}")
    parsers = parser.add_subparsers(title="commands", metavar="COMMAND")
    for command in _COMMANDS:
        sub = parsers.add_parser(
            command.__name__.rpartition(".")[2],
            help=command.SUMMARY,
            description=f"{command.SUMMARY[0].upper()}{command.SUMMARY[1:]}.",
            epilog=f"examples:{command.EXAMPLES}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        if hasattr(command, "show"):
            sub.add_argument(
                "--json", action="store_true", help="print the result as one JSON object"
            )
        command.add_arguments(sub)
        sub.set_defaults(command=command, parser=sub)
    return parser


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = _parser()
    args, _ = parser.parse_known_args(argv)
    if "command" not in args or argv[0].startswith("-"):
        parser.parse_args(argv)
        parser.exit(_FAILED, parser.format_help())
    # Only a parser with no sub-commands lets files follow options.
    command_parser: argparse.ArgumentParser = args.parser
    if args.command is exec:
        return command_parser.parse_args(argv[1:])
    return command_parser.parse_intermixed_args(argv[1:])


def _finite(item: Any) -> Any:
    """JSON has no NaN or infinity, so they become the strings that JavaScript would print."""
    if isinstance(item, dict):
        return {key: _finite(value) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return [_finite(value) for value in item]
    return json.dumps(item) if isinstance(item, float) and not math.isfinite(item) else item


def _execute(args: argparse.Namespace) -> int:
    terminal.forget_notes()
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: terminal.note(f"warning: {message}")
        report = args.command.execute(args)
    with terminal.writing():
        if args.json:
            print(json.dumps(_finite(report), indent=2))
        else:
            args.command.show(report, args)
    return int(report.get("status", 0))


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    args = _parse(sys.argv[1:] if argv is None else argv)
    try:
        return _execute(args)
    except ef.Error as error:
        terminal.message(f"{type(error).__name__}: {error}")
        return _FAILED
    except MemoryError as error:
        terminal.message(f"DeviceError: out of memory. {error}")
        return _FAILED
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        terminal.discard_output()
        return _PIPE_CLOSED
