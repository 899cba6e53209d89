"""The peak memory of a new process that loads a decoder, reads a prompt, and generates."""

import pickle
import subprocess
import sys

from benchmarks.language.decoders import fill
from benchmarks.shapes.process import peak_megabytes

PROMPT, NEW_TOKENS = 500, 16


def megabytes(opener, tokens):
    job = pickle.dumps((opener, tokens[: PROMPT + NEW_TOKENS]))
    command = [sys.executable, "-m", __name__]
    return float(subprocess.run(command, input=job, stdout=subprocess.PIPE, check=True).stdout)


def _work(opener, tokens):
    decoder = opener()
    fill(decoder, tokens[:PROMPT])
    for token in tokens[PROMPT:]:
        decoder.feed([token])
    return peak_megabytes()


if __name__ == "__main__":
    print(_work(*pickle.load(sys.stdin.buffer)))
