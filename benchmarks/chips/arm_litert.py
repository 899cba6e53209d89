"""Runs in an emulated Python: LiteRT on the model `argv[1]`, and the inputs in the file `argv[2]`.

Its second run is the section that `blocks.c` counts. The first packs the weights.
"""

import ctypes
import sys

import numpy as np
from ai_edge_litert.interpreter import Interpreter

_GETPPID = 173

if __name__ == "__main__":
    interpreter, feeds = Interpreter(sys.argv[1], num_threads=1), np.load(sys.argv[2])
    interpreter.allocate_tensors()
    system_call = ctypes.CDLL(None).syscall
    for section in (-1, 0):
        for details, x in zip(interpreter.get_input_details(), feeds.values(), strict=True):
            interpreter.set_tensor(details["index"], x)
        system_call(_GETPPID, section)
        interpreter.invoke()
        system_call(_GETPPID, -1)
