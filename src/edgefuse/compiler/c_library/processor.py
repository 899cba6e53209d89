"""The static library for a processor: its kernels, and one object with the script and weights."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from edgefuse import limits
from edgefuse.compiler.c_library.archive import Member, archived
from edgefuse.compiler.c_library.features import check_of, needed_features
from edgefuse.compiler.c_library.header import messages, most_threads
from edgefuse.compiler.c_library.script import ALIGNMENT, Failure, Script
from edgefuse.compiler.c_library.text import filled
from edgefuse.compiler.module import Module
from edgefuse.errors import ModelError
from edgefuse.native import jit, support
from edgefuse.program import Code, link
from edgefuse.quotas import usable_cpus

_EXPORTED = re.compile(r"^define (?!internal|hidden)\w+ @(\w+)", re.MULTILINE)


def archive(module: Module, script: Script, name: str) -> Iterator[bytes | bytearray]:
    if script.weight_bytes > limits.MAX_LIBRARY_WEIGHT_BYTES:
        raise ModelError(
            f"a library for a processor holds at most {limits.MAX_LIBRARY_WEIGHT_BYTES:,} bytes of "
            f"weights, and the model has {script.weight_bytes:,}"
        )
    symbols = {code: f"{name}_{code.name}" for code in script.codes}
    with ThreadPoolExecutor(usable_cpus(), "edgefuse-build") as threads:
        builds = [
            threads.submit(jit.prepare(_renamed(code, symbol), module.target))
            for code, symbol in symbols.items()
        ]
        runner = _runner(module, script, name, list(symbols.values()))
        kernels = [
            Member(f"kernel{n}.o", build.result(), [symbol])
            for n, (build, symbol) in enumerate(zip(builds, symbols.values(), strict=True))
        ]
    return archived([runner, *kernels])


def _renamed(code: Code, symbol: str) -> str:
    """Another library in the program may have the same kernel, for another processor."""
    return link((code,)).replace(f"define void @{code.name}(", f"define hidden void @{symbol}(")


def _array(name: str, element: str, values: Sequence[object]) -> str:
    items = ", ".join(f"{element} {value}" for value in values)
    return f"@{name} = private constant [{len(values)} x {element}] [{items}]"


def _runner(module: Module, script: Script, name: str, kernels: Sequence[str]) -> Member:
    """It uses no optional instruction, so that it can refuse a processor."""
    target, tables = module.target, script.tables()
    lack = f"the model was compiled for {target.name}, and this processor lacks one of: "
    texts = messages(module, name, lack + ", ".join(needed_features(target)))
    own = filled(
        "runner.ll",
        name,
        **script.fields(),
        **{failure.name: int(failure) for failure in Failure},
        registers=len(tables["first_values"]),
        pool_words=support.POOL_WORDS,
        threads=most_threads(module, script),
        arguments=max((code.buffers + code.symbols for code in script.codes), default=1),
        last_message=len(texts) - 1,
    )
    # As text, weights would take LLVM long to read. It writes zeros, and they take their place.
    mark = hashlib.sha512(own.encode()).digest()[:ALIGNMENT]
    weights = f"[{len(mark)} x i8] [{', '.join(f'i8 {byte}' for byte in mark)}]"
    room = f"[{script.weight_bytes} x i8]"
    source = [
        re.sub(r"(?m)^define (?!internal)", "define internal ", support.source_for(target.triple)),
        own,
        check_of(target),
        *(f"declare hidden void @{symbol}(ptr, i64, i64)" for symbol in kernels),
        _array("kernels", "ptr", [*(f"@{symbol}" for symbol in kernels), "null"]),
        *(_array(table, "i64", values) for table, values in tables.items()),
        *(_array(f"message{n}", "i8", [*text, 0]) for n, text in enumerate(texts)),
        _array("messages", "ptr", [f"@message{n}" for n in range(len(texts))]),
        f"@weights = internal constant {{[{len(mark)} x i8], {room}}} "
        f"{{{weights}, {room} zeroinitializer}}, align {ALIGNMENT}",
    ]
    binary = bytearray(jit.generate("\n".join(source), support.baseline(target.triple)))
    start = binary.index(mark)
    binary[start : start + len(mark)] = bytes(len(mark))
    for offset, data in script.weights:
        binary[start + offset : start + offset + data.nbytes] = data.data
    return Member("runner.o", binary, _EXPORTED.findall(own))
