"""Turns the printer's text into SPIR-V's words. It knows only what the printer writes."""

from __future__ import annotations

import struct
from array import array
from collections import defaultdict
from itertools import count

_MAGIC, _VERSION = 0x07230203, 0x00010300
"""SPIR-V 1.3, which every driver of Vulkan 1.1 takes."""


def _numbered(text: str, prefix: str = "") -> dict[str, int]:
    """A number is that of the name after it, and further names count on from there."""
    table, number = {}, 0
    for word in text.split():
        if word.isdigit():
            number = int(word)
        else:
            table[prefix + word], number = number, number + 1
    return table


_OPCODES = _numbered(
    """
    10 Extension ExtInstImport ExtInst  14 MemoryModel EntryPoint ExecutionMode Capability
    19 TypeVoid TypeBool TypeInt TypeFloat TypeVector  28 TypeArray  30 TypeStruct
    32 TypePointer TypeFunction  41 ConstantTrue ConstantFalse Constant ConstantComposite
    46 ConstantNull  54 Function  56 FunctionEnd  59 Variable  61 Load Store  65 AccessChain
    71 Decorate MemberDecorate  80 CompositeConstruct CompositeExtract CompositeInsert
    109 ConvertFToU ConvertFToS ConvertSToF ConvertUToF UConvert  115 FConvert
    120 ConvertUToPtr  124 Bitcast  126 SNegate FNegate IAdd FAdd ISub FSub IMul FMul UDiv SDiv
    FDiv UMod  149 IAddCarry  152 SMulExtended  165 LogicalNotEqual LogicalOr LogicalAnd LogicalNot
    Select IEqual INotEqual  176 ULessThan SLessThan ULessThanEqual SLessThanEqual FOrdEqual
    184 FOrdLessThan  188 FOrdLessThanEqual  194 ShiftRightLogical ShiftRightArithmetic
    ShiftLeftLogical BitwiseOr BitwiseXor BitwiseAnd Not  202 BitFieldSExtract
    224 ControlBarrier  240 AtomicAnd AtomicOr  245 Phi LoopMerge SelectionMerge Label Branch
    BranchConditional  253 Return  345 GroupNonUniformShuffle GroupNonUniformShuffleXor
    4450 SDot UDot SUDot  4456 TypeCooperativeMatrixKHR  4459 CooperativeMatrixMulAddKHR
    """,
    "Op",
)
_UNTYPED = ("OpType", "OpLabel", "OpExtInstImport")
"""Their results have no type, which otherwise comes first."""
_WORDS = {
    # Capabilities
    **_numbered("1 Shader  9 Float16 Float64 Int64  39 Int8  61 GroupNonUniform"),
    **_numbered("65 GroupNonUniformShuffle  4433 StorageBuffer16BitAccess"),
    **_numbered("4448 StorageBuffer8BitAccess  5345 VulkanMemoryModel"),
    **_numbered("5347 PhysicalStorageBufferAddresses  6018 DotProductInput4x8BitPacked DotProduct"),
    **_numbered("6022 CooperativeMatrixKHR"),
    # Models, and execution modes
    **_numbered("1 GLSL450  3 Vulkan  5 GLCompute  5348 PhysicalStorageBuffer64  17 LocalSize"),
    # Storage classes
    **_numbered("1 Input  4 Workgroup  7 Function  9 PushConstant  5349 PhysicalStorageBuffer"),
    # Decorations, and built-in variables
    **_numbered("2 Block  11 BuiltIn  19 Restrict  23 Coherent NonWritable  35 Offset"),
    **_numbered("42 NoContraction  24 NumWorkgroups  26 WorkgroupId LocalInvocationId"),
    **_numbered("40 SubgroupId SubgroupLocalInvocationId"),
    # Flags
    **_numbered("0 None Unroll DontUnroll  2 Aligned  32 NonPrivatePointer"),
    **_numbered("0 PackedVectorFormat4x8Bit MatrixASignedComponentsKHR MatrixBSignedComponentsKHR"),
    **_numbered("4 MatrixCSignedComponentsKHR  8 MatrixResultSignedComponentsKHR"),
    # GLSL.std.450
    **_numbered("2 RoundEven Trunc FAbs SAbs  8 Floor Ceil  29 Exp2  31 Sqrt  38 UMin SMin"),
    **_numbered("41 UMax SMax  50 Fma  62 UnpackHalf2x16  75 FindUMsb  80 NMax"),
}
_FLOAT_CONTROLS = ("DenormPreserve", "SignedZeroInfNanPreserve", "RoundingModeRTE")
_BY_OPCODE = {
    "OpCapability": _WORDS | dict(zip(_FLOAT_CONTROLS, (4464, 4466, 4467), strict=True)),
    "OpExecutionMode": _WORDS | dict(zip(_FLOAT_CONTROLS, (4459, 4461, 4462), strict=True)),
}
_FORMATS = {"%u32": "I", "%u64": "Q", "%f32": "f", "%f64": "d"}
SPECIAL_FLOATS = {
    "%f32": {"inf": "0x1p+128", "-inf": "-0x1p+128", "nan": "0x1.8p+128"},
    "%f64": {"inf": "0x1p+1024", "-inf": "-0x1p+1024", "nan": "0x1.8p+1024"},
}
"""How the text form spells what is no number."""


def assemble(source: str) -> bytes:
    numbers: defaultdict[str, int] = defaultdict(count(1).__next__)
    words = array("I", (_MAGIC, _VERSION, 0, 0, 0))
    for line in source.splitlines():
        parts = line.split()
        if not parts or parts[0] == ";":
            continue
        if parts[0][0] == "%":
            result, _, name, *operands = parts
            operands.insert(not name.startswith(_UNTYPED), result)
        else:
            name, *operands = parts
        start, known = len(words), _BY_OPCODE.get(name, _WORDS)
        words.append(_OPCODES[name])
        literal = _literal(operands[0], operands.pop()) if name == "OpConstant" else b""
        for operand in operands:
            if operand[0] == "%":
                words.append(numbers[operand])
            elif operand[0] == '"':
                text = operand[1:-1].encode()
                words.frombytes(text + bytes(4 - len(text) % 4))
            elif operand.isdigit():
                words.append(int(operand))
            else:
                words.append(sum(known[flag] for flag in operand.split("|")))
        words.frombytes(literal)
        words[start] |= (len(words) - start) << 16
    words[3] = len(numbers) + 1
    return words.tobytes()


def _literal(kind: str, text: str) -> bytes:
    if kind not in SPECIAL_FLOATS:
        return struct.pack(_FORMATS[kind], int(text))
    special = {spelled: name for name, spelled in SPECIAL_FLOATS[kind].items()}
    return struct.pack(_FORMATS[kind], float(special.get(text, text)))
