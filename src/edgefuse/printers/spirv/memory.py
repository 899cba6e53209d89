"""Loads and stores in SPIR-V.

A buffer is a device address. A local or private array is made of words, whatever is stored in it.
Where a device cannot store part of a word, it changes those bits of the word atomically.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from edgefuse.dtypes import BOOL, INDEX, DType
from edgefuse.kernel import ir
from edgefuse.printers.spirv.operations import Operations

PUSHED = 16
"""Addresses that fit the push constants of any device. With more, the last of these is that of a
table of the others."""
_GLOBAL = "PhysicalStorageBuffer"
_WORKGROUP = 2
"""The scope."""


class Place(NamedTuple):
    """`offset` bytes after an element, each of which has `unit` bytes."""

    buffer: ir.Buffer
    element: str
    unit: int
    offset: int = 0


class Memory:
    def __init__(
        self,
        operations: Operations,
        in_vectors: set[ir.Buffer],
        passed_on: set[ir.Buffer],
        is_explicit: bool,
    ) -> None:
        """Arrays `in_vectors` are accessed four words at a time. Work-items hand data to one
        another through the buffers `passed_on`. Vulkan's own memory model `is_explicit`."""
        self._operations, self._module = operations, operations.module
        self._in_vectors, self._passed_on, self._is_explicit = in_vectors, passed_on, is_explicit
        self._kind = "%u64" if self._module.target.has_int64 else "%u32x2"
        """Of an address."""
        self._addresses: dict[ir.Buffer, str] = {}
        self._moving: set[ir.Buffer] = set()
        """Pointers that a loop steps. Their addresses are in variables."""

    def open(self, parameters: Sequence[ir.Buffer]) -> None:
        module, value, kind = self._module, self._module.value, self._module.type(self._kind)
        if not (count := min(len(parameters), PUSHED)):
            return
        offsets = (f"{n} Offset {8 * n}" for n in range(count))
        pushed = module.declare("%pushed", "OpTypeStruct" + f" {kind}" * count, "Block", *offsets)
        text = f"OpVariable {module.pointer('PushConstant', pushed)} PushConstant"
        module.declare("%arguments", text)
        direct = count - (len(parameters) > PUSHED)
        for n, buffer in enumerate(parameters):
            module.line(f"; {buffer.name}: {buffer.dtype}")
            member = module.constant(min(n, direct))
            pointer = value(
                "AccessChain", module.pointer("PushConstant", kind), "%arguments", member
            )
            address = value("Load", kind, pointer)
            if n >= direct:
                entry = self._moved(address, 8 * (n - direct))
                address = value("Load", kind, self._pointer(entry, kind, "in"), "Aligned 8")
            self._addresses[buffer] = address

    def point(self, pointer: ir.Buffer, source: ir.Buffer, index: str) -> None:
        self._moving.add(pointer)
        address = self._address(Place(source, index, source.dtype.itemsize))
        self._module.line(f"OpStore {self._module.variable(pointer.name, self._kind)} {address}")

    def advance(self, pointer: ir.Buffer, step: str) -> None:
        address = self._added(self._base(pointer), self._times(step, pointer.dtype.itemsize), "S")
        self._module.line(f"OpStore %{pointer.name} {address}")

    def barrier(self) -> None:
        # Acquire and release, on local memory, on buffers, and with what the explicit model adds.
        semantics = 0x108 | 0x40 * bool(self._passed_on) | 0x6000 * self._is_explicit
        scope = self._module.constant(_WORKGROUP)
        self._module.line(f"OpControlBarrier {scope} {scope} {self._module.constant(semantics)}")

    def load(self, place: Place, dtype: DType, lanes: int, valid: str | None) -> str:
        """Zero, and no access, where not `valid`."""
        module, kind = self._module, self._type(dtype, lanes)
        is_part, size = dtype.itemsize < 4, dtype.itemsize

        def read() -> str:
            if not is_part:
                return self._read(place, kind, size * lanes)
            if self._stores_parts(place.buffer, size):
                return module.value("UConvert", "%u32", self._read(place, f"%u{8 * size}", size))
            pointer, shift, access = self._word_around(place)
            word = module.effect("Load", "%u32", pointer, *access)
            return module.value("ShiftRightLogical", "%u32", word, shift)

        x = read() if valid is None else module.guarded(valid, kind, read)
        if dtype.kind == "int" or not self._stores_parts(place.buffer, size):
            x = self._operations.fit(x, dtype)
        return module.value("INotEqual", "%bool", x, module.constant(0)) if dtype is BOOL else x

    def store(self, place: Place, dtype: DType, values: Sequence[str]) -> None:
        module, value, constant = self._module, self._module.value, self._module.constant
        kind, size, x = self._type(dtype, len(values)), dtype.itemsize, values[0]
        if dtype is BOOL:
            x = value("Select", kind, x, constant(1), constant(0))
        if size >= 4:
            x = value("CompositeConstruct", kind, *values) if len(values) > 1 else x
            self._write(place, x, kind, size * len(values))
        elif self._stores_parts(place.buffer, size):
            self._write(place, value("UConvert", f"%u{8 * size}", x), f"%u{8 * size}", size)
        else:
            pointer, shift, _ = self._word_around(place)
            mask = value("ShiftLeftLogical", kind, constant((1 << 8 * size) - 1), shift)
            bits = value("BitwiseAnd", kind, value("ShiftLeftLogical", kind, x, shift), mask)
            others = value("Not", kind, mask)
            if place.buffer.space == "private":
                kept = value("BitwiseAnd", kind, module.effect("Load", kind, pointer), others)
                module.line(f"OpStore {pointer} {value('BitwiseOr', kind, kept, bits)}")
                return
            # The queue family in the explicit model, and otherwise the device.
            whole = 5 if self._is_explicit else 1
            scope = constant(_WORKGROUP if place.buffer.space == "local" else whole)
            module.effect("AtomicAnd", kind, pointer, scope, constant(0), others)
            module.effect("AtomicOr", kind, pointer, scope, constant(0), bits)

    def _type(self, dtype: DType, lanes: int) -> str:
        kind = "%u32" if dtype is BOOL else self._operations.type(dtype)
        return self._module.type(kind + f"x{lanes}" * (lanes > 1))

    def _stores_parts(self, buffer: ir.Buffer, size: int) -> bool:
        able = buffer.space == "global" and self._module.target.has_feature(f"storage{8 * size}")
        if able:
            self._module.need(f"StorageBuffer{8 * size}BitAccess")
        return able

    def _read(self, place: Place, kind: str, nbytes: int) -> str:
        module, access = self._module, self._access(place.buffer, nbytes)
        if place.buffer.space == "global":
            pointer = self._pointer(self._address(place), kind, self._role(place.buffer))
            return module.effect("Load", kind, pointer, *access)
        pointers, part = self._in_array(place, nbytes)
        words = [module.effect("Load", part, pointer, *access) for pointer in pointers]
        whole = _words(nbytes)
        x = module.value("CompositeConstruct", whole, *words) if len(words) > 1 else words[0]
        return self._operations.as_type(x, whole, kind)

    def _write(self, place: Place, x: str, kind: str, nbytes: int) -> None:
        module = self._module
        if place.buffer.space == "global":
            pointers = [self._pointer(self._address(place), kind, self._role(place.buffer))]
        else:
            pointers, _ = self._in_array(place, nbytes)
            x = self._operations.as_type(x, kind, _words(nbytes))
        for n, pointer in enumerate(pointers):
            part = module.value("CompositeExtract", "%u32", x, n) if len(pointers) > 1 else x
            module.line(" ".join(["OpStore", pointer, part, *self._access(place.buffer, nbytes)]))

    def _access(self, buffer: ir.Buffer, nbytes: int) -> list[str]:
        """The last operands of a load or store."""
        is_shared = self._is_explicit and (buffer.space == "local" or buffer in self._passed_on)
        if buffer.space == "global":
            return ["Aligned" + "|NonPrivatePointer" * is_shared, str(nbytes)]
        return ["NonPrivatePointer"] * is_shared

    def _word_around(self, place: Place) -> tuple[str, str, list[str]]:
        """The word that holds a small element, the element's first bit in it, and `_access`."""
        value, constant, buffer = self._module.value, self._module.constant, place.buffer
        if buffer.space != "global":
            low = self._times(self._narrow(place.element), place.unit, "%u32")
            word = value("ShiftRightLogical", "%u32", low, constant(2))
            (pointer,), _ = self._in_array(Place(buffer, word, 4), 4, "%u32")
        else:
            # A tensor of under four bytes need not start a word.
            pair = self._operations.as_type(self._address(place), self._kind, "%u32x2")
            low = value("CompositeExtract", "%u32", pair, 0)
            aligned = value("BitwiseAnd", "%u32", low, constant(-4))
            pair = value("CompositeInsert", "%u32x2", aligned, pair, 0)
            address = self._operations.as_type(pair, "%u32x2", self._kind)
            pointer = self._pointer(address, "%u32", self._role(buffer))
        byte = value("BitwiseAnd", "%u32", low, constant(3))
        return pointer, self._times(byte, 8, "%u32"), self._access(buffer, 4)

    def _narrow(self, index: str, kind: str = "") -> str:
        return self._operations.resized(index, kind or self._operations.type(INDEX), "%u32", "U")

    def _times(self, x: str, factor: int, kind: str = "") -> str:
        kind = kind or self._operations.type(INDEX)
        shift = self._module.constant(factor.bit_length() - 1)
        return x if factor == 1 else self._module.value("ShiftLeftLogical", kind, x, shift)

    def _in_array(self, place: Place, nbytes: int, kind: str = "") -> tuple[list[str], str]:
        """Pointers to the parts of an access, and their type. `kind` is the index's."""
        module, value, constant = self._module, self._module.value, self._module.constant
        buffer, index = place.buffer, self._narrow(place.element, kind)
        element = "%u32x4" if buffer in self._in_vectors else "%u32"
        name, space = self._array(buffer, element)

        def scaled(unit: int) -> str:
            if place.unit >= unit:
                return self._times(index, place.unit // unit, "%u32")
            shift = constant((unit // place.unit).bit_length() - 1)
            return value("ShiftRightLogical", "%u32", index, shift)

        if element == _words(nbytes):
            pointer = value("AccessChain", module.pointer(space, element), name, scaled(nbytes))
            return [pointer], element
        pointers = []
        for n in range(nbytes // 4):
            path = [value("IAdd", "%u32", scaled(4), constant(n)) if n else scaled(4)]
            if element != "%u32":
                path = [scaled(16), value("BitwiseAnd", "%u32", path[0], constant(3))]
            pointers.append(value("AccessChain", module.pointer(space, "%u32"), name, *path))
        return pointers, "%u32"

    def _array(self, buffer: ir.Buffer, element: str) -> tuple[str, str]:
        """Its name and its storage class."""
        module, each = self._module, 4 if element == "%u32" else 16
        count = max(-(-buffer.size * buffer.dtype.itemsize // each), 1)
        text = f"OpTypeArray {module.type(element)} {module.constant(count)}"
        kind = module.declare(f"{element}_by_{count}", text)
        if buffer.space == "private":
            return module.variable(buffer.name, kind), "Function"
        text = f"OpVariable {module.pointer('Workgroup', kind)} Workgroup"
        return module.declare(f"%{buffer.name}", text), "Workgroup"

    def _role(self, buffer: ir.Buffer) -> str:
        is_coherent = buffer in self._passed_on and not self._is_explicit
        return "shared" if is_coherent else "out" if buffer.writable else "in"

    def _pointer(self, address: str, kind: str, role: str) -> str:
        """Only a member of a block can be marked as read-only, or as coherent."""
        module, value = self._module, self._module.value
        marks = {"in": ["0 NonWritable", "0 Restrict"], "out": [], "shared": ["0 Coherent"]}[role]
        text = f"OpTypeStruct {module.type(kind)}"
        block = module.declare(f"%{role}_{kind[1:]}", text, "Block", "0 Offset 0", *marks)
        convert = "ConvertUToPtr" if self._kind == "%u64" else "Bitcast"
        whole = value(convert, module.pointer(_GLOBAL, block), address)
        return value("AccessChain", module.pointer(_GLOBAL, kind), whole, module.constant(0))

    def _base(self, buffer: ir.Buffer) -> str:
        if buffer in self._moving:
            return self._module.effect("Load", self._kind, f"%{buffer.name}")
        return self._addresses[buffer]

    def _address(self, place: Place) -> str:
        address, index = self._base(place.buffer), place.element
        if index == self._operations.constant(0, INDEX):
            return self._moved(address, place.offset)
        if self._kind == "%u64" and self._module.target.has_fast_int64:
            long = self._operations.resized(index, self._operations.type(INDEX), "%u64", "U")
            nbytes = self._times(long, place.unit, "%u64")
            address = self._module.value("IAdd", "%u64", address, nbytes)
        else:
            sign = "S" if place.buffer in self._moving else "U"
            address = self._added(address, self._times(index, place.unit), sign)
        return self._moved(address, place.offset)

    def _moved(self, address: str, nbytes: int) -> str:
        step = self._operations.constant(nbytes, INDEX)
        return self._added(address, step, "S" if nbytes < 0 else "U") if nbytes else address

    def _added(self, address: str, nbytes: str, sign: str) -> str:
        operations, value = self._operations, self._module.value
        if self._kind == "%u64":
            long = operations.resized(nbytes, operations.type(INDEX), "%u64", sign)
            return value("IAdd", "%u64", address, long)
        low, high = (value("CompositeExtract", "%u32", address, n) for n in (0, 1))
        total = operations.two_words("IAddCarry", low, nbytes)
        low, carry = (value("CompositeExtract", "%u32", total, n) for n in (0, 1))
        if sign == "S":
            signs = value("ShiftRightArithmetic", "%u32", nbytes, self._module.constant(31))
            carry = value("IAdd", "%u32", carry, signs)
        return value("CompositeConstruct", "%u32x2", low, value("IAdd", "%u32", high, carry))


def _words(nbytes: int) -> str:
    return "%u32" + f"x{nbytes // 4}" * (nbytes > 4)
