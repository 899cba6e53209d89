"""Sound files as a waveform."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from edgefuse.cli.data.numbers import encode
from edgefuse.cli.data.shapes import describe
from edgefuse.cli.terminal import note
from edgefuse.dtypes import Array
from edgefuse.errors import InputError
from edgefuse.importers import TensorSpec

SUFFIXES = {".wav", ".flac", ".ogg", ".mp3"}


def read_sound(path: Path, spec: TensorSpec, rate: int | None) -> Array:
    """One channel, from -1 to 1, or over the whole range of a plain integer type."""
    import soundfile

    shape = (None,) if spec.shape is None else spec.shape
    long = [axis for axis, size in enumerate(shape) if isinstance(size, int) and size > 1]
    dynamic = [axis for axis, size in enumerate(shape) if not isinstance(size, int)]
    if len(long) > 1 or not (long or dynamic):
        raise InputError(
            f"input {describe(spec)} is not a waveform, so it cannot take {path}. If it wants a "
            "spectrogram or other features, compute them and give a .npy file"
        )
    try:
        with path.open("rb") as stream:
            channels, stored_rate = soundfile.read(stream, dtype="float32", always_2d=True)
    except soundfile.LibsndfileError as error:
        raise InputError(f"cannot read the sound {path}: {error.error_string}") from error
    if not channels.size:
        raise InputError(f"{path} has no samples")
    wave = channels.mean(axis=1)
    if rate is None:
        note(f"The sound is fed at its own {stored_rate:,} Hz. --sample-rate resamples it.")
    elif rate != stored_rate:
        wave = _resampled(wave, max(1, round(wave.size * rate / stored_rate)))
    time_axis = (long or dynamic)[-1]
    length = shape[time_axis]
    if isinstance(length, int) and length != wave.size:
        change = "cut" if wave.size > length else "padded with silence"
        note(f"{path} has {wave.size:,} samples, and is {change} to the model's {length:,}.")
        wave = np.pad(wave[:length], (0, max(0, length - wave.size)))
    if spec.dtype.kind == "i" and not spec.quantization:
        wave = wave.astype(np.float64) * -float(np.iinfo(spec.dtype).min)
    return encode(wave.reshape([-1 if n == time_axis else 1 for n in range(len(shape))]), spec)


def _resampled(wave: Array, length: int) -> Array:
    """Band-limited: the spectrum is cut or padded."""
    return np.fft.irfft(np.fft.rfft(wave), length) * (length / wave.size)
