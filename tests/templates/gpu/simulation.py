"""Runs the kernels that other GPUs would get on the OpenCL device at hand.

Their dots and half arithmetic become plain functions, written from the extensions' specifications.
NVIDIA's warp instructions become exchanges through local memory, written from the PTX manual.
"""

import math
import random
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from unittest.mock import patch

from edgefuse import expr as E
from edgefuse.compiler import assembly
from edgefuse.printers import c
from edgefuse.printers.c_instructions import spell_instruction
from edgefuse.runtime.discovery import drivers
from edgefuse.templates.gpu import contraction, ranking, tiles
from edgefuse.templates.gpu.attention import tiles as attention_tiles
from edgefuse.templates.gpu.tilings import Tiling

_STAND_INS = """
#define cl_arm_integer_dot_product_int8 1
#define cl_qcom_dot_product8 1
#define __opencl_c_integer_dot_product_input_4x8bit_packed 1
#define DOT(a, b) (a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w)
#define arm_dot(a, b) DOT((a), (b))
#define dot_4x8packed_ss_int(a, b) DOT(as_char4(a), as_char4(b))
#define dot_4x8packed_us_int(a, b) DOT(as_uchar4(a), as_char4(b))
#define dot_4x8packed_uu_uint(a, b) DOT(as_uchar4(a), as_uchar4(b))
#define qcom_dot8_acc(a, b, total) (DOT(as_char4(a), as_uchar4(b)) + total)
static inline float half_at(int word, int n) { return vload_half(n, (const half *)&word); }
#define f16(a, b) (half_at(a, 0) * half_at(b, 0) + half_at(a, 1) * half_at(b, 1))
#define tf32(a, b) (as_float(a & -8192) * as_float(b & -8192))
#define s8(a, b) dot_4x8packed_ss_int(a, b)
#define MMA(kind, T) __attribute__((noinline)) T##4 mma_##kind(__local int8 *all, int8 mine) { \\
  const int me = get_local_id(0), warp = me & -32; \\
  T##4 sum = 0; \\
  all[me] = mine; \\
  barrier(CLK_LOCAL_MEM_FENCE); \\
  for (int t = 0; t < 4; t++) { \\
    const int8 a = all[(me & -4) + t]; \\
    const int8 p = all[warp + me % 4 * 8 + t], q = all[warp + me % 4 * 8 + 4 + t]; \\
    sum.x += kind(a.s0, p.s4) + kind(a.s2, p.s5); sum.y += kind(a.s0, q.s4) + kind(a.s2, q.s5); \\
    sum.z += kind(a.s1, p.s4) + kind(a.s3, p.s5); sum.w += kind(a.s1, q.s4) + kind(a.s3, q.s5); \\
  } \\
  barrier(CLK_LOCAL_MEM_FENCE); \\
  return sum; \\
}
#define WORD(start, pitch, line, n) \\
  words[((start) + (line) / 8 * (pitch) + (line) % 8 * 32 + (n)) ^ (line) % 8 * 4]
#define WGMMA(kind, T) __attribute__((noinline)) \\
T##4 wgmma_##kind(__local int *words, int a, int a_pitch, int b, int b_pitch, int first) { \\
  const int me = get_local_id(0), row = me % 128 / 32 * 16 + me % 32 / 4; \\
  T sum[4] = {0, 0, 0, 0}; \\
  for (int n = 0; n < 4; n++) for (int k = 0; k < 8; k++) { \\
    const int x = WORD(a, a_pitch, row + n / 2 * 8, k); \\
    const int y = WORD(b, b_pitch, first + me % 4 * 2 + n % 2, k); \\
    sum[n] += kind(x, y); \\
  } \\
  return vload4(0, sum); \\
}
WGMMA(f16, float) WGMMA(tf32, float) WGMMA(s8, int)
MMA(f16, float) MMA(tf32, float) MMA(s8, int)
__attribute__((noinline))
int4 load_matrices(__local int8 *all, __local ushort *halves, int at, int transposed) {
  const int me = get_local_id(0), g = me % 32 / 4, t = me % 4;
  int words[4] = {0, 0, 0, 0};
  all[me].s0 = at;
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int m = 0; m < 4; m++) for (int n = 0; n < 2; n++) {
    const int row = transposed ? 2 * t + n : g, column = transposed ? g : 2 * t + n;
    words[m] |= (uint)halves[2 * all[(me & -32) + 8 * m + row].s0 + column] << 16 * n;
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  return vload4(0, words);
}
"""
_HALF_FMA = """
static inline int half_fma(int a, int b, int total) {
  const float2 product = vload_half2(0, (const half *)&a) * vload_half2(0, (const half *)&b);
  vstore_half2_rte(product + vload_half2(0, (const half *)&total), 0, (half *)&total);
  return total;
}
"""
_BARRIER = "barrier(CLK_LOCAL_MEM_FENCE);"


def _spell(instruction, results, args, dialect):
    name = instruction.name
    kind = dialect.type(instruction.results[0].dtype) if results else ""
    if name.startswith("mma.") and instruction.buffers:
        call = f"wgmma_{name[4:]}({instruction.buffers[0].name}, {', '.join(args)}"
        return " ".join(
            f"{{ {kind}4 sum = {call}, {2 * first}); "
            + " ".join(
                f"{total} += sum.s{n};" for n, total in enumerate(results[first : first + 4])
            )
            + " }"
            for first in range(0, len(results), 4)
        )
    if name.startswith("mma."):
        adds = " ".join(f"{total} += sum.s{n};" for n, total in enumerate(results))
        return f"{{ {kind}4 sum = mma_{name[4:]}(warps, (int8)({', '.join(args)}, 0, 0)); {adds} }}"
    if name in ("shuffle", "shuffle_xor"):
        publish = f"warps[get_local_id(0)].s0 = as_int({args[0]}); {_BARRIER}"
        first = "get_local_id(0)" if name == "shuffle_xor" else "(get_local_id(0) & -32)"
        other = f"as_{kind}(warps[{first} ^ {args[1]}].s0)"
        return f"{publish} {results[0]} = {other}; {_BARRIER}"
    if name in ("load_matrices", "load_transposed"):
        local = f"(__local ushort *){instruction.buffers[0].name}"
        words = f"load_matrices(warps, {local}, {args[0]}, {int(name == 'load_transposed')})"
        lanes = " ".join(f"{x} = loaded.s{n};" for n, x in enumerate(results))
        return f"{{ int4 loaded = {words}; {lanes} }}"
    if name == "copy_async":
        local, source = (buffer.name for buffer in instruction.buffers)
        value = f"{args[2]} ? *(__global const int4 *)({source} + {args[1]}) : (int4)(0)"
        return f"*(__local int4 *)({local} + {args[0]}) = {value};"
    portable = name in ("barrier", "read_texel")
    return spell_instruction(instruction, results, args, dialect) if portable else ""


def printed(kernel, target):
    plain = replace(target, ptx=0, dot4=target.dot4.replace("ptx", "khr"))
    with patch.object(c, "spell_instruction", _spell):
        code = c.print_kernel(kernel, plain)
    source = code.source
    if "warps" in source:
        source = source.replace(
            ") {\n", f") {{\n  __local int8 warps[{math.prod(code.block)}];\n", 1
        )
    stand_ins = _STAND_INS if target.ptx else _STAND_INS.partition("static")[0]
    preamble = [_HALF_FMA if "half_fma" in x else x for x in code.preamble if "fp16" not in x]
    return replace(code, source=source, preamble=(stand_ins, *preamble))


def with_free_launches(target):
    """Small layers then get the kernels of large ones."""
    return replace(target, costs=replace(target.costs, launch_cycles=-(1 << 30)))


@contextmanager
def simulating(target):
    """Within it, the `opencl` backend generates kernels for `target`."""
    with ExitStack() as stack:
        driver = drivers("opencl")[0]
        in_opencl = replace(target, dialect="opencl", overlaps_launches=False)
        stack.enter_context(patch.object(driver, "target", in_opencl))
        stack.enter_context(patch.object(assembly, "print_kernel", printed))
        yield


KINDS = {
    "best": None,
    "direct": lambda tile: tile.slices == 1 and not tile.stages,
    "sliced": lambda tile: tile.slices > 1 and not tile.by_warpgroups,
    "staged": lambda tile: tile.stages and not tile.by_warpgroups,
    "warpgroups": lambda tile: tile.by_warpgroups,
    "image": lambda tile: tile.image,
    "uneven": lambda tile: tile.is_uneven and not tile.by_warpgroups,
}
_ATTENTION_KINDS = {
    "direct": lambda tile: tile.slices == 1 and (tile.form == "matrix" or not tile.stages),
    "sliced": lambda tile: tile.slices > 1 and tile.stages < 2,
    "staged": lambda tile: tile.stages == 1 + (tile.form == "matrix"),
}


@contextmanager
def tiling(kind, seed=0, largest=64, packed_for=None):
    """Within it, contractions and attention take a random tile of this kind, where they have one.
    Weights are packed for that tile, or for one of the kind `packed_for`."""

    def pick(kind, problem, target, seed):
        if kind in ("uneven", "warpgroups"):  # Only a large product has many.
            problem = replace(problem, groups=1, rows=1000, columns=400)
        found = [
            tile
            for tile in (*tiles.candidates(problem, target), *ranking.ranked(problem, target))
            if KINDS[kind](tile) and tile.item_rows * tile.item_columns * tile.unroll <= largest
        ]
        return random.Random(seed).choice(found or ranking.ranked(problem, target)[:1])

    def picked(operands, problem):
        target = operands.context.target
        running = Tiling(problem, pick(kind, problem, target, seed))
        if packed_for is None:
            return [running]
        return [Tiling(problem, pick(packed_for, problem, target, seed + 1), E.FALSE), running]

    def for_attention(problem):
        found = attention_tiles.candidates(problem.sizes)
        suited = [tile for tile in found if _ATTENTION_KINDS[kind](tile)] or found
        small = [
            tile for tile in suited if tile.items * tile.item_rows * tile.item_keys <= 256 * largest
        ]
        return [random.Random(seed).choice(small or suited)]

    with ExitStack() as stack:
        if KINDS[kind]:
            stack.enter_context(patch.object(contraction, "tilings", picked))
        if kind in _ATTENTION_KINDS:
            stack.enter_context(patch.object(attention_tiles, "ranked", for_attention))
        yield
