"""`edgefuse exec`"""

from __future__ import annotations

import os
import sys
from argparse import REMAINDER, ArgumentParser, Namespace
from typing import NoReturn

from edgefuse import system
from edgefuse.cli import arguments, terminal
from edgefuse.compat._takeover import variables
from edgefuse.errors import InputError

SUMMARY = "run an application with edgefuse in place of ONNX Runtime, LiteRT and PyArmNN"
EXAMPLES = """
  edgefuse exec -- python app.py
  edgefuse exec --backend opencl --precision fp16 -- rembg i photo.jpg cut.png
"""
_CANNOT_RUN, _NOT_FOUND = 126, 127
"""As in a shell."""


def add_arguments(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("overriding the application's own choices")
    group.add_argument(
        "-b",
        "--backend",
        help="auto, cpu, opencl, cuda, vulkan, opencl:1, or a list such as cuda,cpu",
    )
    group.add_argument("--precision", choices=("fp32", "fp16"), help="how floats are stored")
    group.add_argument("--threads", type=arguments.at_least(1), metavar="N", help="for cpu")
    parser.add_argument("words", nargs=REMAINDER, metavar="-- COMMAND", help="with its arguments")


def execute(args: Namespace) -> NoReturn:
    words = args.words[args.words[:1] == ["--"] :]
    if not words or not words[0]:
        raise InputError("name a command, as in: edgefuse exec -- python app.py")
    environment = {**os.environ, **variables(args.backend, args.precision, args.threads)}
    try:
        system.become(words, environment)
    except OSError as error:
        terminal.message(f"cannot run {words[0]}: {error.strerror}")
        sys.exit(_NOT_FOUND if isinstance(error, FileNotFoundError) else _CANNOT_RUN)
