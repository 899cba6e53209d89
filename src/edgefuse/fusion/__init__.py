"""Fusion: which nodes share a kernel, which tensors are virtual, and how the rest are laid out."""

from edgefuse.fusion.chains import Chaining
from edgefuse.fusion.fuse import fuse
from edgefuse.fusion.group import Fused, Group, Step
from edgefuse.fusion.layout import Storage, choose_storage

__all__ = ["Chaining", "Fused", "Group", "Step", "Storage", "choose_storage", "fuse"]
