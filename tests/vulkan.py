"""Vulkan devices that are not here, played by the one that is."""

import copy
from dataclasses import replace

BARE = {
    "features": "+special-floats",
    "has_int64": False,
    "has_fast_int64": False,
    "has_float64": False,
    "has_half_arithmetic": False,
    "has_shuffles": False,
    "rounds_division": False,
    "dot4": "",
}
"""A device that has nothing but 32-bit words, like the Raspberry Pi's."""


def as_if(driver, **changes):
    """The driver, with kernels for another target."""
    driver.device  # noqa: B018 (opened now, so that both share it)
    other = copy.copy(driver)
    other.sharing, other.target = None, replace(driver.target, **changes)
    return other
