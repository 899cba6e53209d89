"""The text of one SPIR-V module, whose declarations are collected as its code needs them."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from edgefuse.printers.spirv.assembler import SPECIAL_FLOATS
from edgefuse.target import Target

_SCALARS = {
    "%bool": ("OpTypeBool", ""),
    "%u8": ("OpTypeInt 8 0", ""),
    "%u16": ("OpTypeInt 16 0", ""),
    "%u32": ("OpTypeInt 32 0", ""),
    "%u64": ("OpTypeInt 64 0", "Int64"),
    "%s8": ("OpTypeInt 8 1", "Int8"),
    "%s32": ("OpTypeInt 32 1", ""),
    "%f16": ("OpTypeFloat 16", "Float16"),
    "%f32": ("OpTypeFloat 32", ""),
    "%f64": ("OpTypeFloat 64", "Float64"),
}
"""Each type's declaration, and the capability that it needs."""
_EXTENSIONS = {
    "PhysicalStorageBufferAddresses": "physical_storage_buffer",
    "StorageBuffer8BitAccess": "8bit_storage",
    "DotProduct": "integer_dot_product",
    "CooperativeMatrixKHR": "cooperative_matrix",
    "VulkanMemoryModel": "vulkan_memory_model",
    "DenormPreserve": "float_controls",
    "SignedZeroInfNanPreserve": "float_controls",
    "RoundingModeRTE": "float_controls",
}
_IN_NAMES = str.maketrans({"-": "m", ".": "_", "+": ""})


class Module:
    """A type is named by what it is: `%f32`, or `%f32x4` for a vector."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.capabilities = dict.fromkeys(["Shader", "PhysicalStorageBufferAddresses"])
        self.decorations: list[str] = []
        self.converts_halves = False
        self.label = "%entry"
        """Of the block that is being written."""
        self._declarations: dict[str, str] = {}
        self._inputs: list[str] = []
        self._variables: dict[str, str] = {}
        self._lines: list[str] = []
        self._values: ChainMap[str, str] = ChainMap()
        """The result of each pure instruction that is in scope."""
        self._count, self._depth = 0, 1

    def need(self, *capabilities: str) -> None:
        self.capabilities.update(dict.fromkeys(capabilities))

    def declare(self, name: str, text: str, *decorations: str) -> str:
        """A decoration that starts with a number is for that member."""
        if name not in self._declarations:
            self._declarations[name] = text
            for decoration in decorations:
                member = "Member" * decoration[0].isdigit()
                self.decorations.append(f"Op{member}Decorate {name} {decoration}")
        return name

    def type(self, name: str) -> str:
        if name not in self._declarations:
            scalar, _, lanes = name.partition("x")
            text, capability = _SCALARS[scalar]
            self.need(*[capability] * bool(capability))
            self.declare(name, f"OpTypeVector {self.type(scalar)} {lanes}" if lanes else text)
        return name

    def pointer(self, space: str, to: str) -> str:
        return self.declare(f"%{space}_{to[1:]}", f"OpTypePointer {space} {self.type(to)}")

    def constant(self, value: float, kind: str = "%u32") -> str:
        self.type(kind)
        if kind == "%bool":
            name = str(bool(value))
            return self.declare(f"%{name.lower()}", f"OpConstant{name} %bool")
        if kind in SPECIAL_FLOATS:
            name = str(np.float32(value)) if kind == "%f32" else repr(float(value))
            text = SPECIAL_FLOATS[kind].get(name, name)
        else:
            name, text = str(int(value)), str(int(value) % (1 << int(kind[2:])))
        return self.declare(f"{kind}_{name.translate(_IN_NAMES)}", f"OpConstant {kind} {text}")

    def zero(self, kind: str) -> str:
        return self.declare(f"{kind}_zero", f"OpConstantNull {self.type(kind)}")

    def built_in(self, name: str, kind: str) -> str:
        if (variable := f"%{name}") not in self._inputs:
            self._inputs.append(variable)
            text = f"OpVariable {self.pointer('Input', kind)} Input"
            self.declare(variable, text, f"BuiltIn {name}")
        return self.value("Load", kind, variable)

    def variable(self, name: str, kind: str) -> str:
        """Of one work-item."""
        self._variables[name] = self.pointer("Function", kind)
        return f"%{name}"

    def line(self, text: str) -> None:
        self._lines.append("  " * self._depth + text)

    def fresh(self, stem: str = "v") -> str:
        self._count += 1
        return f"%{stem}{self._count}"

    def effect(self, op: str, kind: str, *operands: object) -> str:
        """An instruction whose result may differ each time."""
        name = self.fresh()
        self.line(f"{name} = Op{op} {self.type(kind)} {' '.join(map(str, operands))}")
        return name

    def value(self, op: str, kind: str, *operands: object, exact: bool = False) -> str:
        """A pure instruction. No driver may fuse or reorder one that is `exact`."""
        key = f"{op} {kind} {operands}"
        if (name := self._values.get(key)) is None:
            name = self._values[key] = self.effect(op, kind, *operands)
            if exact:
                self.decorations.append(f"OpDecorate {name} NoContraction")
        return name

    def function(self, name: str, kind: str, *operands: str) -> str:
        return self.value("ExtInst", kind, "%glsl", name, *operands, exact=name == "Fma")

    def start(self, label: str) -> None:
        self.label = label
        self.line(f"{label} = OpLabel")

    @contextmanager
    def block(self, label: str, then: str) -> Iterator[None]:
        """Code that does not always run, so that its results are of no use after it."""
        self.start(label)
        self._depth, self._values = self._depth + 1, self._values.new_child()
        yield
        self.line(f"OpBranch {then}")
        self._depth, self._values = self._depth - 1, self._values.parents

    def guarded(self, condition: str, kind: str, make: Callable[[], str]) -> str:
        """What `make` writes, if the condition holds. Otherwise zero."""
        before, inside, after = self.label, self.fresh("valid"), self.fresh("end")
        self.line(f"OpSelectionMerge {after} None")
        self.line(f"OpBranchConditional {condition} {inside} {after}")
        with self.block(inside, after):
            found = make()
        self.start(after)
        return self.effect("Phi", kind, found, inside, self.zero(kind), before)

    def _float_modes(self) -> Iterator[tuple[str, int]]:
        """Some devices have one mode for several widths, so each that is used is named."""
        has, doubles = self.target.has_feature, [64] * ("%f64" in self._declarations)
        if has("special-floats"):
            yield from (("SignedZeroInfNanPreserve", n) for n in (32, *doubles))
        if self.converts_halves and has("subnormal-halves"):
            yield from (("DenormPreserve", n) for n in (16, *doubles))
        if "%f16" in self._declarations and has("rounded-halves"):
            yield from (("RoundingModeRTE", n) for n in (16, 32, *doubles))

    def text(self, name: str, comment: str, block: tuple[int, ...]) -> str:
        modes = list(self._float_modes())
        self.need(*(mode for mode, _ in modes))
        needed = dict.fromkeys(_EXTENSIONS[x] for x in self.capabilities if x in _EXTENSIONS)
        model = "Vulkan" if "VulkanMemoryModel" in self.capabilities else "GLSL450"
        lines = [
            *(f"; {line}" for line in comment.splitlines()),
            *(f"OpCapability {capability}" for capability in self.capabilities),
            *(f'OpExtension "SPV_KHR_{extension}"' for extension in needed),
            '%glsl = OpExtInstImport "GLSL.std.450"',
            f"OpMemoryModel PhysicalStorageBuffer64 {model}",
            " ".join([f'OpEntryPoint GLCompute %main "{name}"', *self._inputs]),
            "OpExecutionMode %main LocalSize {} {} {}".format(*block, 1, 1),
            *(f"OpExecutionMode %main {mode} {bits}" for mode, bits in modes),
            *self.decorations,
            "%void = OpTypeVoid",
            "%procedure = OpTypeFunction %void",
            *(f"{name} = {text}" for name, text in self._declarations.items()),
            "%main = OpFunction %void None %procedure",
            "  %entry = OpLabel",
            *(f"  %{name} = OpVariable {kind} Function" for name, kind in self._variables.items()),
            *self._lines,
            "  OpReturn",
            "OpFunctionEnd\n",
        ]
        return "\n".join(lines)
