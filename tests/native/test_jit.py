import subprocess
import sys

import numpy as np
import pytest

from edgefuse.compiler.pipeline import compile_model
from edgefuse.importers import Request, open_model
from edgefuse.native.jit import generate
from edgefuse.native.support import machine_code
from edgefuse.options import Options
from edgefuse.program import link
from edgefuse.target import processor_target
from tests.importers.onnx.builder import Graph, integers, normal

# Leaves one free page above 4 GiB of reserved addresses, and the next free one below them.
FRAGMENTED = r'''
import ctypes, mmap
from edgefuse.native.jit import Library, generate
from edgefuse.native.processor import host_target

binary = generate("""
@table = internal constant [2 x i32] [i32 7, i32 -11]
declare i32 @abs(i32)
define i32 @look_up(i64 %n) {
  %address = getelementptr i32, ptr @table, i64 %n
  %value = load i32, ptr %address
  %size = call i32 @abs(i32 %value) nobuiltin
  ret i32 %size
}""", host_target())

libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_size_t
libc.mmap.argtypes = [ctypes.c_size_t] * 6
libc.munmap.argtypes = [ctypes.c_size_t] * 2

def reserve(size):
    return libc.mmap(0, size, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)

start = reserve(4 << 30)
while reserve(mmap.PAGESIZE) > start:
    pass
libc.munmap(start + (4 << 30) - 2 * mmap.PAGESIZE, mmap.PAGESIZE)

library = Library([binary])
print(ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_int64)(library.address("look_up"))(1))
'''


@pytest.mark.skipif(sys.platform != "linux", reason="relies on where Linux puts new pages")
def test_code_reaches_its_constants_and_the_c_library_in_a_fragmented_process():
    done = subprocess.run(
        [sys.executable, "-c", FRAGMENTED], capture_output=True, text=True, timeout=120
    )
    assert done.stdout == "11\n", done.stderr


@pytest.mark.parametrize(
    ("triple", "cpu", "features", "magic"),
    [
        ("arm64-apple-darwin23.0.0", "apple-m1", "+neon,+fullfp16,+dotprod", b"\xcf\xfa\xed\xfe"),
        ("x86_64-apple-darwin23.0.0", "skylake", "+avx2,+fma,+f16c", b"\xcf\xfa\xed\xfe"),
        ("x86_64-pc-windows-msvc-elf", "skylake", "+avx2,+fma,+f16c", b"\x7fELF"),
    ],
)
def test_code_compiles_for_other_systems(triple, cpu, features, magic):
    g, target = Graph(), processor_target(triple, cpu, features)
    floats = g.Softmax(g.Conv(g.input(normal(1, 8, 9, 9)), normal(8, 8, 3, 3)))
    sums = g.MatMulInteger(g.input(integers(np.uint8, 5, 32)), integers(np.int8, 32, 16))
    module = compile_model(
        open_model(g.file(floats, sums), Request()), [target], Options(threads=2)
    )
    binaries = [machine_code(triple), generate(link(module.codes(0)), target)]
    assert [binary[:4] for binary in binaries] == [magic] * 2
