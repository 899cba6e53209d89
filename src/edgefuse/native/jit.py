"""LLVM IR text to machine code, on any number of threads, and machine code into this process.

llvmlite holds one lock around every call, although LLVM needs none between separate contexts. Code
generation, which takes nearly all of LLVM's time, is therefore called without it.
"""

from __future__ import annotations

import ctypes
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from edgefuse import system
from edgefuse.errors import DeviceError
from edgefuse.native.processor import host_target
from edgefuse.target import Target

# On x86-64 each C library function that is called takes a word of the global offset table, which
# LLVM leaves out when it reserves an object's memory. The table goes in what is left of the last
# page of writable data, so every object has one byte of that.
_WRITABLE_PAGE = "\n@writable_page = internal global i8 0\n"

_pointer = ctypes.c_void_p
_library, _llvmlite_lock = llvm.ffi.lib._lib, llvm.ffi.lib._lock
_emit = ctypes.CFUNCTYPE(_pointer, _pointer, _pointer, ctypes.c_int, _pointer)(
    ("LLVMPY_TargetMachineEmitToMemory", _library)
)
# These keep the GIL: winning it back from a busy thread takes far longer than they do.
_start, _length, _dispose = (
    ctypes.PYFUNCTYPE(result, _pointer)((f"LLVMPY_{name}", _library))
    for result, name in (
        (_pointer, "GetBufferStart"),
        (ctypes.c_size_t, "GetBufferSize"),
        (None, "DisposeMemoryBuffer"),
    )
)
_emitting: set[threading.Lock] = set()
"""A lock for each call of `_emit` that is in progress, held until it ends."""


def _before_fork() -> None:
    """Waits until no thread is inside LLVM, whose locks the child would find held for ever."""
    _llvmlite_lock.__enter__()
    for busy in list(_emitting):
        with busy:
            pass


def _after_fork() -> None:
    _llvmlite_lock.__exit__()


system.on_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)


@cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def _machine(target: Target) -> Any:
    _initialize()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, reloc="pic", codemodel="small"
    )


_spare_machines: defaultdict[Target, list[Any]] = defaultdict(list)


@contextmanager
def _borrowed_machine(target: Target) -> Iterator[Any]:
    """One that no other thread is using. A new one costs as much as a small kernel."""
    spare = _spare_machines[target]
    try:
        machine = spare.pop()
    except IndexError:
        machine = _machine(target)
    yield machine
    spare.append(machine)


@contextmanager
def _without_llvmlite_lock() -> Iterator[None]:
    busy = threading.Lock()
    with _llvmlite_lock:
        busy.acquire()
        _emitting.add(busy)
    try:
        yield
    finally:
        _emitting.discard(busy)
        busy.release()


def prepare(source: str, target: Target, *, assembly: bool = False) -> Callable[[], bytes]:
    """Parses the source. The result generates its code, on any thread, and is called once."""
    context = llvm.create_context()
    try:
        module = llvm.parse_assembly(source + _WRITABLE_PAGE, context)
        module.verify()
    except RuntimeError as error:
        raise DeviceError(f"LLVM could not compile the kernels: {error}") from error
    with (
        _borrowed_machine(target) as machine,
        llvm.create_pipeline_tuning_options() as tuning,
        llvm.create_pass_builder(machine, tuning) as builder,
        llvm.create_new_module_pass_manager() as passes,
    ):
        module.triple, module.data_layout = target.triple, str(machine.target_data)
        # Kernels arrive scheduled and hoisted; only their registers are still in memory.
        passes.add_sroa_pass()
        passes.run(module, builder)

    def finish() -> bytes:
        message = ctypes.c_char_p()
        with context, module:
            with _borrowed_machine(target) as machine, _without_llvmlite_lock():
                buffer = _emit(machine, module, not assembly, ctypes.byref(message))
            if not buffer:
                cause = (message.value or b"").decode(errors="replace")
                raise DeviceError(f"LLVM could not compile the kernels: {cause}")
            code = ctypes.string_at(_start(buffer), _length(buffer))
            _dispose(buffer)
        return code

    return finish


def generate(source: str, target: Target, *, assembly: bool = False) -> bytes:
    """An object file, or its assembly text."""
    return prepare(source, target, assembly=assembly)()


class Library:
    """Object files, mapped into this process for as long as this object lives."""

    def __init__(self, binaries: Sequence[bytes]) -> None:
        # Code reaches its constants by 32-bit offsets. LLVM's memory manager maps each section
        # apart, and aborts if they land too far from each other; llvmlite's maps them together.
        self._engine = llvm.create_mcjit_compiler(
            llvm.parse_assembly(""), _machine(host_target()), use_lmm=True
        )
        for binary in binaries:
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(binary))
        self._engine.finalize_object()

    def address(self, name: str) -> int:
        return int(self._engine.get_function_address(name))
