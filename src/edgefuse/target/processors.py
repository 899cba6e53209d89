"""The Target of a processor, from LLVM's names for it."""

from __future__ import annotations

from edgefuse.target.capabilities import Target
from edgefuse.target.costs import processor_costs


def enabled(features: str) -> set[str]:
    """The names that have a plus in a list such as "+neon,-sve"."""
    return {feature[1:] for feature in features.split(",") if feature.startswith("+")}


def processor_target(triple: str, cpu: str, features: str) -> Target:
    has = enabled(features)
    wide = {"avx512f", "avx512bw", "avx512vl", "avx512dq"} <= has
    vnni = "avx512vnni" in has if wide else "avxvnni" in has
    vector_bytes = 64 if wide else 32 if "avx2" in has else 16
    return Target(
        name=cpu,
        dialect="llvm",
        costs=processor_costs(vector_bytes),
        vector_bytes=vector_bytes,
        vector_registers=32 if wide or "neon" in has else 16,
        has_float16="f16c" in has or "neon" in has,
        has_half_arithmetic="fullfp16" in has,
        dot4="u8s8" if vnni else "s8s8" if "dotprod" in has else "",
        triple=triple,
        cpu=cpu,
        features=features,
    )
