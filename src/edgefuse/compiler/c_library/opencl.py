"""The C source of a library for OpenCL: the runner, the script, the kernels and the weights."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator

from edgefuse.compiler.c_library.header import messages
from edgefuse.compiler.c_library.script import Op, Script
from edgefuse.compiler.c_library.text import c_numbers, c_string, filled
from edgefuse.compiler.module import Module
from edgefuse.native import formulas
from edgefuse.program import link

_LINE_BYTES = 1024
_LOWEST = -(1 << 63)


def evaluator() -> str:
    """`native/formulas.ll`, in C."""
    return filled("formulas.c", "", operations=c_numbers(f"OP_{op.name}" for op in formulas.Op))


def source(module: Module, script: Script, name: str) -> Iterator[bytes]:
    target, kernels = module.target, link(tuple(script.codes)).encode()
    texts = messages(module, name, "OpenCL cannot run the model: see {name}_error_details")
    tables = [
        f"static const int64_t {table}[] = {{\n"
        f"    {c_numbers('INT64_MIN' if x == _LOWEST else int(x) for x in values)}\n}};"
        for table, values in script.tables().items()
    ]
    records = [
        f'    {{"{code.name}", {{{c_numbers((*code.block, 1, 1)[:3])}}}}},' for code in script.codes
    ]
    head, tail = filled(
        "runner.c",
        name,
        **script.fields(),
        operations=c_numbers(f"DO_{op.name}" for op in Op),
        tables="\n".join(tables),
        evaluator=evaluator(),
        kernel_count=len(script.codes),
        kernels="\n".join([*records, "    {NULL, {0, 0, 0}},"]),
        source="\n    ".join(map(c_string, kernels.splitlines(keepends=True) or [b""])),
        digest=hashlib.sha256(kernels).hexdigest()[:32],
        messages=",\n    ".join(map(c_string, texts)),
        offset_type="cl_ulong" if target.has_int64 else "cl_uint",
        rounds_division=int(target.rounds_division),
        weights="\0",
    ).split("\0")
    yield head.encode()
    end = 0
    for offset, data in script.weights:
        yield f"    {c_string(bytes(offset - end))}\n".encode()
        for start in range(0, data.nbytes, _LINE_BYTES):
            yield f"    {c_string(data[start : start + _LINE_BYTES].data)}\n".encode()
        end = offset + data.nbytes
    yield tail.encode()
