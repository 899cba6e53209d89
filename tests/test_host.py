"""The host's memory as plain bytes."""

import numpy as np

from edgefuse.host import address_of


def test_an_address_is_the_one_that_numpy_gives():
    whole = np.zeros((4, 6), np.float32)
    read_only = np.frombuffer(bytes(16), np.uint8, offset=3)
    for array in (whole, whole[2:], whole.T[1], whole[:0], np.array(1), read_only):
        assert address_of(array) == array.ctypes.data
