"""Spells the instructions that the work-items of a subgroup run together."""

from __future__ import annotations

from collections.abc import Sequence

from edgefuse.printers.spirv.module import Module

_SUBGROUP = 3
"""The scope."""
_MATRICES = {"mma.f16": ("%f16", 2, "%f32"), "mma.s8": ("%s8", 4, "%s32")}
"""The type of the operands' elements, how many a word holds, and the type of the sums."""
WORD_ORDER = (0, 2, 1, 3, 4, 5)
"""PTX's words of the operands, as NVIDIA's driver numbers their elements: it has both words of the
upper row before those of the lower."""
_SIGNED = "|".join(f"Matrix{name}SignedComponentsKHR" for name in ("A", "B", "C", "Result"))


def shuffle(module: Module, name: str, kind: str, x: str, which: str) -> str:
    module.need("GroupNonUniform", "GroupNonUniformShuffle")
    op = "GroupNonUniformShuffle" + "Xor" * (name == "shuffle_xor")
    return module.effect(op, kind, module.constant(_SUBGROUP), x, which)


def multiply_matrices(
    module: Module, name: str, totals: Sequence[str], words: Sequence[str]
) -> list[str]:
    """The new totals. Vulkan does not say which elements a work-item holds, so a target has matrix
    shapes only once its driver has been seen to deal them out as the templates do."""
    module.need("CooperativeMatrixKHR", "VulkanMemoryModel")
    value, (element, per_word, total) = module.value, _MATRICES[name]
    is_integer, depth = total == "%s32", 8 * per_word

    def matrix(use: int, kind: str, rows: int, columns: int, parts: Sequence[str]) -> str:
        numbers = " ".join(map(module.constant, (_SUBGROUP, rows, columns, use)))
        text = f"OpTypeCooperativeMatrixKHR {module.type(kind)} {numbers}"
        whole = module.declare(f"%matrix{use}_{kind[1:]}", text)
        x = module.zero(whole)
        for n, part in enumerate(parts):
            x = value("CompositeInsert", whole, part, x, n)
        return x

    vectors = [value("Bitcast", f"{element}x{per_word}", words[n]) for n in WORD_ORDER]
    parts = [value("CompositeExtract", element, x, n) for x in vectors for n in range(per_word)]
    operands = (
        matrix(0, element, 16, depth, parts[: 4 * per_word]),
        matrix(1, element, depth, 8, parts[4 * per_word :]),
        matrix(2, total, 16, 8, [value("Bitcast", total, x) if is_integer else x for x in totals]),
    )
    whole = f"%matrix2_{total[1:]}"
    result = module.effect("CooperativeMatrixMulAddKHR", whole, *operands, *[_SIGNED] * is_integer)
    sums = [value("CompositeExtract", total, result, n) for n in range(len(totals))]
    return [value("Bitcast", "%u32", x) for x in sums] if is_integer else sums
