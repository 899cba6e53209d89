"""The words in which OpenCL C and CUDA C++ differ."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from edgefuse.dtypes import BOOL, F16, F32, F64, INDEX, DType, unsigned
from edgefuse.kernel import ir
from edgefuse.target import Target

_TYPES = {
    "bool": "bool", "float16": "ushort", "float32": "float", "float64": "double",
    "int8": "char", "int16": "short", "int32": "int", "int64": "long",
    "uint8": "uchar", "uint16": "ushort", "uint32": "uint", "uint64": "ulong",
}  # fmt: skip
_REGISTERS = 1 << 16
"""Of one of NVIDIA's compute units."""
_MOST_DECLARED_BYTES = 48 << 10
"""Of local memory, in CUDA. A kernel that needs more gets it from its launch."""


def images_of(kernel: ir.Kernel) -> set[ir.Buffer]:
    """The parameters that the kernel reads through the texture cache."""
    reads = (x for x in ir.statements(kernel.body) if isinstance(x, ir.Instruction))
    return {read.buffers[0] for read in reads if read.name == "read_texel"}


class Dialect(ABC):
    """Spells one kernel, and collects the declarations that it turns out to need.

    A float16 value is held as its bits, so no driver needs to have a half type.
    """

    types: ClassVar[dict[str, str]] = _TYPES
    long_suffix: str
    function_prefix: str
    barrier: str

    def __init__(self, target: Target, wide: bool) -> None:
        self.target, self.wide = target, wide
        self.preamble: dict[str, None] = {}
        self.requested_bytes = 0
        """For `Code.local_bytes`."""

    def need(self, declaration: str) -> None:
        self.preamble[declaration] = None

    def define(self, result: str, name: str, parameters: str, *body: str) -> str:
        """Declares a small function, and gives its name."""
        lines = "".join(f"  {line}\n" for line in body)
        self.need(f"{self.function_prefix} {result} {name}({parameters}) {{\n{lines}}}")
        return name

    def type(self, dtype: DType) -> str:
        if dtype is INDEX:
            return self.types["int64" if self.wide else "int32"]
        return self.types[dtype.name]

    def stored_type(self, dtype: DType) -> str:
        return self.type(unsigned(dtype.itemsize) if dtype is BOOL or dtype.is_narrow else dtype)

    def widen_half(self) -> str:
        """The function from a float16's bits to a float."""
        body = ("float x;", 'asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));', "return x;")
        if not self.target.ptx:
            body = ("float x;", "x = vload_half(0, (const half *)&bits);", "return x;")
        return self.define("float", "from_half", "ushort bits", *body)

    def narrow_float(self) -> str:
        """The function from a float to the bits of the nearest float16."""
        convert = 'asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));'
        if not self.target.ptx:
            convert = "vstore_half_rte(x, 0, (half *)&bits);"
        return self.define("ushort", "to_half", "float x", "ushort bits;", convert, "return bits;")

    def quick_exp2(self) -> str:
        """NVIDIA's own `exp2` spends three more instructions on subnormal results."""
        power = 'asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));'
        return self.define("float", "quick_exp2", "float x", power, "return x;")

    def dot(self, kind: str) -> str:
        """The function `(total, a, b)` for `ir.dot`."""
        names = {"s8": self.types["int8"], "u8": "uchar", "s16": "short"}
        first, second = names[kind[: len(kind) // 2]], names[kind[len(kind) // 2 :]]
        bits = 16 if kind == "s16s16" else 8
        products = (f"({first})(a >> {n}) * ({second})(b >> {n})" for n in range(0, 32, bits))
        body = ["return (uint)total + " + " + ".join(products) + ";"]
        macro, dots = _DOT_EXTENSIONS.get(self.target.dot4, ("", {}))
        if self.target.dot4 == "ptx" and kind == "s8s8":
            body = [_DP4A, "return total;"]
        elif dot := dots.get(kind):
            # A driver may list an extension, and yet lack it in OpenCL C 1.2.
            if macro.startswith("cl_"):
                self.need(f"#ifdef {macro}\n#pragma OPENCL EXTENSION {macro} : enable\n#endif")
            body = [f"#ifdef {macro}", f"return {dot};", "#else", *body, "#endif"]
        return self.define("int", f"dot_{kind}", "int total, int a, int b", *body)

    def half_fma(self) -> str:
        """The function for `ir.half_fma`, which only OpenCL targets ask for."""
        self.need("#pragma OPENCL EXTENSION cl_khr_fp16 : enable")
        fma = self.function("fma", F16)
        body = f"return as_int({fma}(as_half2(a), as_half2(b), as_half2(total)));"
        return self.define("int", "half_fma", "int a, int b, int total", body)

    def chooser(self, dtype: DType) -> str | None:
        """The function `(condition, a, b)` for a constant and a byte, if `?:` is unsafe."""
        return None

    def guarded_loader(self, buffer: ir.Buffer, dtype: DType) -> str | None:
        """The function `(condition, pointer)` that gives the element or 0, if `?:` is unsafe."""
        return None

    def late_declaration(self, buffer: ir.Buffer) -> str | None:
        """The pointer to a parameter's elements, if the `opening` leaves it until it is needed."""
        return None

    def arrays(self, buffers: Sequence[ir.Buffer]) -> list[str]:
        return list(map(self.array, buffers))

    @abstractmethod
    def pointer(self, buffer: ir.Buffer, element: str) -> str:
        """The type of a pointer into `buffer`."""

    @abstractmethod
    def vector(self, name: str, parts: Sequence[str]) -> str:
        """A value of the vector type `name`."""

    @abstractmethod
    def function(self, name: str, dtype: DType) -> str:
        """What C calls `name`, for this type."""

    @abstractmethod
    def reinterpret(self, before: DType, after: DType) -> str:
        """The function between a float and the integer with the same bits."""

    @abstractmethod
    def coordinate(self, kind: str, axis: int) -> str:
        """The place of the `group` or `item`, or the number of `groups`."""

    @abstractmethod
    def array(self, buffer: ir.Buffer) -> str:
        """The declaration of a local or private buffer."""

    @abstractmethod
    def local_address(self, pointer: str) -> str:
        """A pointer into local memory, as PTX takes it."""

    @abstractmethod
    def opening(self, kernel: ir.Kernel) -> tuple[str, list[str], list[str]]:
        """What precedes the kernel's name, its buffer parameters, and its first statements."""


_DP4A = 'asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(total) : "r"(a), "r"(b));'
_DOT_EXTENSIONS = {
    "khr": (
        "__opencl_c_integer_dot_product_input_4x8bit_packed",
        {
            "s8s8": "(uint)total + dot_4x8packed_ss_int((uint)a, (uint)b)",
            "u8s8": "(uint)total + dot_4x8packed_us_int((uint)a, (uint)b)",
            "u8u8": "(uint)total + dot_4x8packed_uu_uint((uint)a, (uint)b)",
        },
    ),
    "arm": (
        "cl_arm_integer_dot_product_int8",
        {
            "s8s8": "(uint)total + arm_dot(as_char4(a), as_char4(b))",
            "u8u8": "(uint)total + arm_dot(as_uchar4(a), as_uchar4(b))",
        },
    ),
    "qcom": (
        "cl_qcom_dot_product8",
        {
            # Its second operand is unsigned, so that one is moved by 128 and the sum corrected.
            "s8s8": "(uint)total + qcom_dot8_acc((uint)b, a ^ 0x80808080u, 0)"
            " - qcom_dot8_acc((uint)b, 0x80808080u, 0)",
            "u8s8": "qcom_dot8_acc((uint)b, (uint)a, total)",
        },
    ),
}
"""For each spelling, the macro that says it is there, and the kinds that it has."""


class OpenCL(Dialect):
    """Mesa 25.0 miscompiles a branch that ends in either a constant or a widened byte, which is
    what C makes of `c ? byte : 0`. `chooser` and `guarded_loader` avoid that form."""

    long_suffix = "L"
    function_prefix = "static inline"
    barrier = "barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);"

    def __init__(self, target: Target, wide: bool) -> None:
        super().__init__(target, wide)
        self.need("#pragma OPENCL FP_CONTRACT OFF")

    def type(self, dtype: DType) -> str:
        if dtype is F64:
            self.need("#pragma OPENCL EXTENSION cl_khr_fp64 : enable")
        return super().type(dtype)

    def chooser(self, dtype: DType) -> str | None:
        name = self.type(dtype)
        if name not in ("char", "uchar", "short", "ushort", "int", "uint", "float"):
            return None
        body = f"return select(b, a, ({'int' if dtype is F32 else name})c);"
        return self.define(name, f"choose_{name}", f"bool c, {name} a, {name} b", body)

    def guarded_loader(self, buffer: ir.Buffer, dtype: DType) -> str | None:
        if dtype.itemsize > 1:
            return None
        name = self.stored_type(dtype)
        body = (f"{name} x = 0;", "if (c) x = *p;", "return x;")
        parameters = f"bool c, __{buffer.space} const {name} *p"
        return self.define(name, f"load_{buffer.space}_{name}", parameters, *body)

    def late_declaration(self, buffer: ir.Buffer) -> str | None:
        """Mesa would add an offset to a pointer again at each access, but does that once for an
        integer. The sum then takes two registers from there on."""
        if self.target.has_fast_int64:
            return None
        name, pointer = buffer.name, self.pointer(buffer, self.stored_type(buffer.dtype))
        return f"{pointer}{name} = ({pointer})((size_t){name}_base + {name}_offset);"

    def pointer(self, buffer: ir.Buffer, element: str) -> str:
        return f"__{buffer.space} {'' if buffer.writable else 'const '}{element} *"

    def vector(self, name: str, parts: Sequence[str]) -> str:
        return f"({name})({', '.join(parts)})"

    def function(self, name: str, dtype: DType) -> str:
        return "mad" if name == "fma" and not self.target.has_fma else name

    def reinterpret(self, before: DType, after: DType) -> str:
        return f"as_{self.type(after)}"

    def coordinate(self, kind: str, axis: int) -> str:
        function = {"group": "group_id", "groups": "num_groups", "item": "local_id"}[kind]
        return f"get_{function}({axis})"

    def array(self, buffer: ir.Buffer) -> str:
        text = f"{self.stored_type(buffer.dtype)} {buffer.name}[{max(buffer.size, 1)}]"
        return f"{'__local ' * (buffer.space == 'local')}{text} __attribute__((aligned(16)));"

    def local_address(self, pointer: str) -> str:
        return f"(uint)(size_t)({pointer})"

    def opening(self, kernel: ir.Kernel) -> tuple[str, list[str], list[str]]:
        block = ", ".join(str(n) for n in (*kernel.block, 1, 1)[:3])
        parameters, statements, images = [], [], images_of(kernel)
        offset = "ulong" if self.target.has_int64 else "uint"
        for buffer in kernel.parameters:
            if buffer in images:
                parameters.append(f"__read_only image1d_buffer_t {buffer.name}")
                continue
            name, pointer = buffer.name, self.pointer(buffer, self.stored_type(buffer.dtype))
            base = self.pointer(buffer, "uchar")
            parameters.append(f"{base}restrict {name}_base, const {offset} {name}_offset")
            if self.target.has_fast_int64:
                statements.append(f"{pointer}{name} = ({pointer})({name}_base + {name}_offset);")
        prefix = f"__kernel __attribute__((reqd_work_group_size({block})))"
        return prefix, parameters, statements


class Cuda(Dialect):
    types: ClassVar[dict[str, str]] = {
        **_TYPES,
        "int8": "signed char",
        "int64": "long long",
        "uint64": "unsigned long long",
    }
    long_suffix = "LL"
    function_prefix = "static __device__ __forceinline__"
    barrier = "__syncthreads();"

    def __init__(self, target: Target, wide: bool) -> None:
        super().__init__(target, wide)
        for name in ("char", "short", "int"):
            self.need(f"typedef unsigned {name} u{name};")

    def pointer(self, buffer: ir.Buffer, element: str) -> str:
        return f"{'' if buffer.writable else 'const '}{element} *"

    def vector(self, name: str, parts: Sequence[str]) -> str:
        return f"make_{name}({', '.join(parts)})"

    def function(self, name: str, dtype: DType) -> str:
        if name == "clz":
            return "__clzll" if dtype.bits == 64 else "__clz"
        return f"{name}f" if dtype is F32 else name

    def reinterpret(self, before: DType, after: DType) -> str:
        if before.bits == 32:
            return f"__{self.type(before)}_as_{self.type(after)}"
        if after.is_float:
            return "__longlong_as_double"
        return f"({self.type(after)})__double_as_longlong"

    def coordinate(self, kind: str, axis: int) -> str:
        return f"{'block' if kind == 'group' else 'thread'}Idx.{'xyz'[axis]}"

    def array(self, buffer: ir.Buffer) -> str:
        text = f"{self.stored_type(buffer.dtype)} {buffer.name}[{max(buffer.size, 1)}]"
        return f"{'__shared__ ' * (buffer.space == 'local')}__align__({buffer.alignment}) {text};"

    def arrays(self, buffers: Sequence[ir.Buffer]) -> list[str]:
        buffers = sorted(buffers, key=lambda x: -x.alignment)
        sizes = {x: -(-x.size * x.dtype.itemsize // 16) for x in buffers if x.space == "local"}
        if 16 * sum(sizes.values()) <= _MOST_DECLARED_BYTES:
            return super().arrays(buffers)
        lines, start = ["extern __shared__ __align__(1024) int4 requested[];"], 0
        for buffer, size in sizes.items():
            pointer = self.pointer(buffer, self.stored_type(buffer.dtype))
            lines.append(f"{pointer}{buffer.name} = ({pointer})(requested + {start});")
            start += size
        self.requested_bytes = 16 * start
        return lines + [self.array(x) for x in buffers if x not in sizes]

    def local_address(self, pointer: str) -> str:
        return f"(uint)__cvta_generic_to_shared({pointer})"

    def opening(self, kernel: ir.Kernel) -> tuple[str, list[str], list[str]]:
        overlapped = self.target.overlaps_launches
        # The compiler may move a read through a restricted pointer ahead of the wait for inputs.
        parameters = [
            self.pointer(buffer, self.stored_type(buffer.dtype))
            + ("" if overlapped and not buffer.writable else "__restrict__ ")
            + buffer.name
            for buffer in kernel.parameters
        ]
        prefix = f'extern "C" __global__ __launch_bounds__({self._bounds(kernel)})'
        return prefix, parameters, []

    def _bounds(self, kernel: ir.Kernel) -> str:
        """Told that few groups share a compute unit, the compiler spends registers on having more
        loads in flight. Told of more groups than it has registers for, it would spill."""
        items = math.prod(kernel.block)
        grid = (kernel.groups, *kernel.grid[1:])
        if all(size.is_const for size in grid):
            share = -(-math.prod(size.value for size in grid) // self.target.compute_units)
            held = sum(x.register.lanes for x in kernel.body if isinstance(x, ir.Declare))
            if 0 < share * items * max(64, 40 + 1.5 * held) <= _REGISTERS:
                return f"{items}, {share}"
        return str(items)
