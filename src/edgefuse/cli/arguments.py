"""The options that several commands share."""

from __future__ import annotations

import math
import re
from argparse import ArgumentParser, ArgumentTypeError, _ArgumentGroup
from collections.abc import Callable
from typing import TypeVar

import edgefuse as ef
from edgefuse import limits

_Number = TypeVar("_Number", int, float)

_NORMALIZATIONS = {
    "raw": ([0.0], [1.0]),
    "unit": ([0.0], [255.0]),
    "signed": ([127.5], [127.5]),
    "imagenet": ([123.675, 116.28, 103.53], [58.395, 57.12, 57.375]),
}


def at_least(least: _Number) -> Callable[[str], _Number]:
    """Reads a finite number of the type of `least`."""

    def number(text: str) -> _Number:
        value = type(least)(text)
        if not least <= value < math.inf:
            raise ArgumentTypeError(f"must be at least {least}, not {text}")
        return value

    return number


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = text.rpartition("=")
    parts = re.split(r"\s*[,x]\s*", sizes.strip("[]() ,")) if sizes.strip("[]() ") else []
    if not all(part.isdecimal() for part in parts):
        raise ArgumentTypeError(f'"{text}" is not like 1,3,224,224 or input=1,3,224,224')
    shape = tuple(map(int, parts))
    if len(shape) > limits.MAX_RANK or math.prod(max(n, 1) for n in shape) >> 40:
        raise ArgumentTypeError(f"{text} is too large for a tensor")
    return name, shape


def _numbers(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise ArgumentTypeError(f'"{text}" is not like 127.5 or 123.7,116.3,103.5') from None


def _normalization(text: str) -> tuple[list[float], list[float]]:
    if text not in _NORMALIZATIONS:
        raise ArgumentTypeError(f'"{text}" is not one of {", ".join(_NORMALIZATIONS)}')
    return _NORMALIZATIONS[text]


def add_model(parser: ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a .tflite, .onnx, .tosa or .circle file, or hf://owner/repo/file",
    )
    group = parser.add_argument_group("the model")
    group.add_argument(
        "--shape",
        type=_shape,
        action="append",
        default=[],
        metavar="[NAME=]N,N,...",
        help="the shape of an input with dynamic axes; with no name, of each one of that rank",
    )
    group.add_argument("--signature", metavar="KEY", help="the TFLite signature to use")
    group.add_argument(
        "--tensor",
        action="append",
        metavar="NAME",
        help="compute this tensor in place of the model's outputs; may be repeated",
    )


def add_target(group: _ArgumentGroup, default: str | None) -> None:
    group.add_argument(
        "--target",
        default=default,
        metavar="NAME",
        help=f"compile for a device that need not be here: {', '.join(ef.targets())}; or "
        "opencl or vulkan, for this machine's GPU",
    )


def add_compilation(parser: ArgumentParser) -> _ArgumentGroup:
    group = parser.add_argument_group("compiling")
    group.add_argument(
        "-b",
        "--backend",
        default="auto",
        help="auto (the default), cpu, opencl, cuda, vulkan or reference; opencl:1 for a second "
        "device; cuda,cpu for an order of preference",
    )
    add_code_options(group)
    group.add_argument(
        "--tune", action="store_true", help="time tile sizes on the device, and cache the best"
    )
    group.add_argument("--no-cache", action="store_true", help="do without the disk cache")
    return group


def add_code_options(group: _ArgumentGroup) -> None:
    group.add_argument(
        "--precision", choices=("fp32", "fp16"), default="fp32", help="how floats are stored"
    )
    group.add_argument("--fast-math", action="store_true", help="trade exactness for speed")
    group.add_argument(
        "--threads", type=at_least(1), metavar="N", help="for cpu; by default, each usable core"
    )
    group.add_argument("--no-fuse", action="store_true", help="make one kernel for each node")


def add_inputs(parser: ArgumentParser) -> None:
    parser.add_argument(
        "inputs",
        nargs="*",
        default=[],
        metavar="INPUT",
        help="an image, a sound, a .npy or .npz file, or a folder of them; NAME=FILE or "
        "NAME=NUMBER for one input of several. With none, seeded random data",
    )
    group = parser.add_argument_group("reading inputs")
    group.add_argument(
        "--normalize",
        type=_normalization,
        metavar=f"{{{','.join(_NORMALIZATIONS)}}}",
        help="map pixels to 0..255, to 0..1, to -1..1, or by ImageNet's mean and deviation. The "
        "default is the model's metadata; else bytes for 8-bit inputs and unit for the rest",
    )
    group.add_argument(
        "--mean", type=_numbers, metavar="N[,N,N]", help="feed (pixel - mean) / std instead"
    )
    group.add_argument("--std", type=_numbers, metavar="N[,N,N]", help="see --mean")
    group.add_argument(
        "--resize",
        choices=("stretch", "crop", "pad"),
        default="stretch",
        help="how an image of other proportions is made to fit (default: stretch)",
    )
    group.add_argument("--bgr", action="store_true", help="feed blue first, as OpenCV does")
    group.add_argument(
        "--sample-rate", type=at_least(1), metavar="HZ", help="resample sounds to this rate"
    )
    group.add_argument(
        "--seed", type=at_least(0), default=0, metavar="N", help="for the random data"
    )
