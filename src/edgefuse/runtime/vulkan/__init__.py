"""The `vulkan` backend's runtime, over the system's loader."""

from edgefuse.runtime.vulkan.search import drivers

__all__ = ["drivers"]
