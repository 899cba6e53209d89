"""Spells `templates.gpu.instructions`, mostly as PTX that both dialects take."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from edgefuse.dtypes import F32
from edgefuse.kernel import ir
from edgefuse.printers.c_dialects import Dialect

_MMA = {
    "mma.f16": "m16n8k16.row.col.f32.f16.f16.f32",
    "mma.s8": "m16n8k32.row.col.s32.s8.s8.s32",
    "mma.tf32": "m16n8k8.row.col.f32.tf32.tf32.f32",
}
_WGMMA = {
    "mma.f16": ("k16.f32.f16.f16", ", 1, 1, 0, 0"),
    "mma.s8": ("k32.s32.s8.s8", ""),
    "mma.tf32": ("k8.f32.tf32.tf32", ", 1, 1"),
}
"""The end of each one's name, and its last operands: no negation, and no transposition."""
_FENCES = {
    "commit_copies": "cp.async.commit_group;",
    "release_local": "fence.proxy.async.shared::cta;",
    "open_products": "wgmma.fence.sync.aligned;",
    "commit_products": "wgmma.commit_group.sync.aligned;",
}
AWAIT_INPUTS = (
    'asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");'
)
"""Waits for the kernel before this one, which may still be running, and then lets the next start.
If it let that start at once, a long line of waiting kernels would fill the GPU unevenly."""


def _operands(constraint: str, values: Iterable[str]) -> str:
    return ", ".join(f'"{constraint}"({value})' for value in values)


def _registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"%{n}" for n in range(first, first + count)) + "}"


def _descriptor(local: ir.Buffer, start: str, pitch: str, dialect: Dialect) -> str:
    """PTX's word for a matrix in lines of 128 bytes that are swizzled. It counts in 16 bytes."""
    fields = "1ULL << 62 | (unsigned long long)pitch << 32 | 1 << 16 | address >> 4"
    describe = dialect.define(
        "unsigned long long", "describe_lines", "uint address, uint pitch", f"return {fields};"
    )
    return f"{describe}({dialect.local_address(f'{local.name} + {start}')}, {pitch} / 4)"


def spell_instruction(
    instruction: ir.Instruction, results: Sequence[str], args: Sequence[str], dialect: Dialect
) -> str:
    """One statement. `results` and `args` have an entry for each lane."""
    name, buffers = instruction.name, instruction.buffers
    kind = "f" if instruction.results and instruction.results[0].dtype is F32 else "r"
    if name == "barrier":
        return dialect.barrier
    if name in _MMA and not buffers:
        total = _registers(0, 4)
        text = f"mma.sync.aligned.{_MMA[name]} {total}, {_registers(4, 4)}, {_registers(8, 2)}"
        operands = f"{_operands('+' + kind, results)} : {_operands('r', args)}"
        return f'asm volatile("{text}, {total};" : {operands});'
    if name == "shuffle_xor":
        text = "shfl.sync.bfly.b32 %0, %1, %2, 31, -1;"
        operands = f'"={kind}"({results[0]}) : "{kind}"({args[0]}), "r"((int){args[1]})'
        return f'asm volatile("{text}" : {operands});'
    if name in _FENCES:
        return f'asm volatile("{_FENCES[name]}" ::: "memory");'
    if name == "await_products":
        text = f"wgmma.wait_group.sync.aligned {instruction.args[0].value};"
        return f'asm volatile("{text}" : {_operands("+" + kind, results)} :: "memory");'
    if name in _WGMMA and buffers:
        (form, last), count = _WGMMA[name], len(results)
        text = f"wgmma.mma_async.sync.aligned.m64n{2 * count}{form} {_registers(0, count)}"
        matrices = (_descriptor(buffers[0], args[n], args[n + 1], dialect) for n in (0, 2))
        operands = f"{_operands('+' + kind, results)} : {_operands('l', matrices)}"
        return f'asm volatile("{text}, %{count}, %{count + 1}, 1{last};" : {operands});'
    if name == "await_copies":
        return f'asm volatile("cp.async.wait_group {instruction.args[0].value};" ::: "memory");'
    if name == "read_texel":
        read = f"read_image{'f' if kind == 'f' else 'i'}({buffers[0].name}, (int){args[0]})"
        lanes = " ".join(f"{x} = texel.s{n};" for n, x in enumerate(results))
        return f"{{ const {'float' if kind == 'f' else 'int'}4 texel = {read}; {lanes} }}"
    if name == "prefetch":
        place = f'"l"({buffers[0].name} + {args[0]})'
        return f'if ({args[1]}) asm volatile("prefetch.global.L2 [%0];" :: {place});'
    if name == "await_inputs":
        return AWAIT_INPUTS
    address = dialect.local_address(f"{buffers[0].name} + {args[0]}")
    if name in ("load_matrices", "load_transposed"):
        form = "m8n8.x4" + ".trans" * (name == "load_transposed")
        text = f"ldmatrix.sync.aligned.{form}.shared.b16 {_registers(0, 4)}, [%4];"
        return f'asm volatile("{text}" : {_operands("=r", results)} : "r"({address}) : "memory");'
    assert name == "copy_async", name
    text = "cp.async.cg.shared.global [%0], [%1], 16, %2;"
    operands = f'"r"({address}), "l"({buffers[1].name} + {args[1]}), "r"({args[2]} ? 16 : 0)'
    return f'asm volatile("{text}" :: {operands} : "memory");'
