"""What the applications work on."""

import os
import wave
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

RATE = 16000
SENTENCES = (
    "The ferry leaves the harbour at seven.",
    "Rain is likely in the hills by the evening, and the passes may close overnight.",
    "She repaired the old radio.",
    "A bakery on the corner sells rye bread on Fridays.",
)


def given(name):
    return str(Path(os.environ["EDGEFUSE_MODELS"], name))


def photo(size=512):
    """A portrait, as RGB bytes."""
    return np.array(Image.open(given("astronaut.png")).convert("RGB").resize((size, size)))


def page():
    image = Image.new("RGB", (900, 240), "white")
    for n, line in enumerate(SENTENCES):
        ImageDraw.Draw(image).text((20, 20 + 50 * n), line, "black", ImageFont.load_default(22))
    return np.array(image)


def speech():
    """Nine seconds of 16-bit samples: three words, each after two seconds of faint noise."""
    with wave.open(given("yes_1000ms.wav")) as file:
        word = np.frombuffer(file.readframes(RATE), np.int16)
    pauses = np.random.default_rng(0).integers(-30, 30, (3, 2 * RATE), np.int16)
    return np.concatenate([part for pause in pauses for part in (pause, word)])


def sound():
    """`speech`, as floats."""
    return speech() / np.float32(1 << 15)
