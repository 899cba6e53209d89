"""The function `@suits`, which says whether the processor has the instructions of a target."""

from __future__ import annotations

from collections import defaultdict

from edgefuse.native.processor import ARM_FEATURES
from edgefuse.target import Target
from edgefuse.target.processors import enabled

_EAX, _EBX, _ECX, _EDX = range(4)
_X86_FEATURES = {
    (1, 0, _ECX): {
        "sse3": 0, "pclmul": 1, "ssse3": 9, "fma": 12, "cx16": 13, "sse4.1": 19, "sse4.2": 20,
        "movbe": 22, "popcnt": 23, "avx": 28, "f16c": 29,
    },
    (7, 0, _EBX): {
        "bmi": 3, "avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17, "adx": 19, "avx512ifma": 21,
        "avx512cd": 28, "avx512bw": 30, "avx512vl": 31,
    },
    (7, 0, _ECX): {
        "avx512vbmi": 1, "avx512vbmi2": 6, "gfni": 8, "vpclmulqdq": 10, "avx512vnni": 11,
        "avx512bitalg": 12, "avx512vpopcntdq": 14,
    },
    (7, 0, _EDX): {"avx512fp16": 23},
    (7, 1, _EAX): {"avxvnni": 4, "avx512bf16": 5, "avxifma": 23},
    (7, 1, _EDX): {"avxvnniint8": 4, "avxneconvert": 5, "avxvnniint16": 10, "egpr": 21},
    (0x80000001, 0, _ECX): {"sahf": 0, "lzcnt": 5, "sse4a": 6, "xop": 11, "fma4": 16, "tbm": 21},
}  # fmt: skip
"""The bits of those that LLVM may choose by itself, by `cpuid`'s leaf, subleaf and register."""
_SAVED_STATE = {"avx": 0x06, "avx512f": 0xE0, "egpr": 1 << 19}
"""The bits of XCR0 by which the system says that it keeps the registers of these."""

# An object file is made with no assembler, so the one instruction that has no intrinsic is bytes:
# push rbx; mov r8, rdx; mov eax, edi; mov ecx, esi; cpuid; four stores at r8; pop rbx; ret
_CPUID = bytes.fromhex("53 4989d0 89f8 89f1 0fa2 418900 41895804 41894808 4189500c 5b c3")
_X86 = f"""
declare i64 @llvm.x86.xgetbv(i32)

define internal void @cpuid(i32 %leaf, i32 %subleaf, ptr %registers) naked noinline
    prologue [{len(_CPUID)} x i8] [{", ".join(f"i8 {byte}" for byte in _CPUID)}] {{
  unreachable
}}

; 0 for a leaf past the processor's last.
define internal i64 @reported(i32 %leaf, i32 %subleaf, i64 %register) {{
  %registers = alloca [4 x i32]
  %family = and i32 %leaf, -2147483648
  call void @cpuid(i32 %family, i32 0, ptr %registers)
  %last = load i32, ptr %registers
  call void @cpuid(i32 %leaf, i32 %subleaf, ptr %registers)
  %at = getelementptr i32, ptr %registers, i64 %register
  %bits = load i32, ptr %at
  %wide = zext i32 %bits to i64
  %exists = icmp ule i32 %leaf, %last
  %result = select i1 %exists, i64 %wide, i64 0
  ret i64 %result
}}

define internal i64 @saved_state() {{
  %bits = call i64 @reported(i32 1, i32 0, i64 2)
  %bit = and i64 %bits, {1 << 27}
  %can.ask = icmp ne i64 %bit, 0
  br i1 %can.ask, label %ask, label %none
ask:
  %state = call i64 @llvm.x86.xgetbv(i32 0)
  ret i64 %state
none:
  ret i64 0
}}
"""
_ARM = "declare i64 @getauxval(i64)"


def _questions(target: Target) -> list[tuple[str, str, int]]:
    """Each feature that the target uses, with a call, and the bits that it must give."""
    if target.triple.startswith("x86"):
        known = [
            (name, f"@reported(i32 {leaf}, i32 {subleaf}, i64 {register})", 1 << bit)
            for (leaf, subleaf, register), bits in _X86_FEATURES.items()
            for name, bit in bits.items()
        ]
        known += [(name, "@saved_state()", mask) for name, mask in _SAVED_STATE.items()]
    else:
        known = [(x, f"@getauxval(i64 {word})", 1 << n) for x, (word, n, _) in ARM_FEATURES.items()]
    return [question for question in known if question[0] in enabled(target.features)]


def needed_features(target: Target) -> list[str]:
    return list(dict.fromkeys(name for name, _, _ in _questions(target)))


def check_of(target: Target) -> str:
    masks: defaultdict[str, int] = defaultdict(int)
    for _, call, mask in _questions(target):
        masks[call] |= mask
    lines = ["define internal i1 @suits() {", "  %all0 = and i1 true, true"]
    for n, (call, mask) in enumerate(masks.items()):
        lines += [
            f"  %bits{n} = call i64 {call}",
            f"  %wanted{n} = and i64 %bits{n}, {mask}",
            f"  %has{n} = icmp eq i64 %wanted{n}, {mask}",
            f"  %all{n + 1} = and i1 %all{n}, %has{n}",
        ]
    declarations = _X86 if target.triple.startswith("x86") else _ARM
    return "\n".join([declarations, *lines, f"  ret i1 %all{len(masks)}", "}"])
