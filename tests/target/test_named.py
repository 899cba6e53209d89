"""Which named targets a real device takes code from."""

import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from edgefuse.native import processor
from edgefuse.native.jit import generate
from edgefuse.native.processor import host_target
from edgefuse.target import NAMED, REFERENCE, gpus, processor_target, runnable_on

ARM = "aarch64-unknown-linux-gnu"
PLAIN = "+neon,+fp-armv8,-lse,-dotprod,-i8mm,-sve"
DOT = "+neon,+fp-armv8,+lse,+fullfp16,+dotprod,-i8mm,-sve"
OLDER = ["cortex-a72", "cortex-a53"]


@pytest.mark.parametrize(
    ("cpu", "features", "uneven", "names"),
    [
        ("cortex-a53", PLAIN, False, ["cortex-a53", "cortex-a72"]),
        ("cortex-a53", PLAIN, True, OLDER),
        ("cortex-a72", PLAIN, False, OLDER),
        ("cortex-a76", DOT, False, ["cortex-a76", "cortex-a55", *OLDER]),
        ("cortex-a55", DOT, False, ["cortex-a55", "cortex-a76", *OLDER]),
        ("cortex-a55", DOT, True, ["cortex-a76", "cortex-a55", *OLDER]),
        ("generic", DOT.replace("-i8mm", "+i8mm"), False,
         ["neoverse-v1", "cortex-a76", "cortex-a55", *OLDER]),
    ],
)  # fmt: skip
def test_arm_boards(cpu, features, uneven, names):
    assert runnable_on(replace(processor_target(ARM, cpu, features), uneven_cores=uneven)) == names


@pytest.mark.parametrize("triple", [ARM, "arm64-apple-darwin23.1.0"])
def test_the_system_is_asked_what_an_arm_core_has(triple, monkeypatch):
    def getauxval(word):  # A Raspberry Pi 5's.
        return 0x10119FFF if word == 16 else 0

    def sysctlbyname(name, answer, *_):  # An M1's.
        known = [f"hw.optional.arm.FEAT_{x}".encode() for x in ("LSE", "FP16", "DotProd")]
        answer[0] = name in known

    own = getauxval if triple == ARM else sysctlbyname
    monkeypatch.setattr("ctypes.CDLL", lambda _: SimpleNamespace(**{own.__name__: own}))
    assert processor._features(triple) == DOT


def test_x86_needs_every_feature_and_the_same_system():
    features = NAMED["x86-64-v3"].features

    def names(triple, features):
        return runnable_on(processor_target(triple, "znver2", features))

    assert names("x86_64-conda-linux-gnu", features) == ["x86-64-v3", "x86-64-v2"]
    assert names("x86_64-pc-linux-gnu", features.replace("+bmi2", "-bmi2")) == ["x86-64-v2"]
    assert names("x86_64-pc-windows-msvc", features) == []
    assert runnable_on(REFERENCE) == []


def test_this_processor_has_a_named_target():
    assert runnable_on(host_target()) or sys.platform != "linux"


@pytest.mark.parametrize("name", ["cortex-a55", "cortex-a76", "neoverse-v1"])
def test_arm_code_keeps_to_the_features_that_are_checked(name, capfd):
    """These cores have `ldapr`, but a core that reports the same features may not."""
    source = "define i32 @f(ptr %p) { %x = load atomic i32, ptr %p acquire, align 4\n ret i32 %x }"
    assert b"ldar" in generate(source, NAMED[name], assembly=True)
    assert capfd.readouterr().err == ""


G610 = replace(
    gpus.MOBILE, name="Mali-G610 r0p0", compute_units=4, max_allocation=7 << 30, dot4="arm",
    has_half_arithmetic=True,
    has_float64=False, rounds_division=False, max_group_shape=(1024, 1024, 1024),
    local_memory_bytes=32 << 10, max_texels=1 << 16,
)  # fmt: skip


@pytest.mark.parametrize(
    ("device", "names"),
    [
        (G610, ["mali-g610", "mali-g52", "rusticl"]),
        (replace(G610, name="Mali-G52 r1p0"), ["mali-g52", "mali-g610", "rusticl"]),
        (replace(G610, max_group_size=128), ["rusticl"]),
        (replace(G610, dot4="qcom", has_fma=False), ["adreno-6xx", "rusticl"]),
        (replace(G610, local_memory_bytes=8 << 10), []),
        (replace(G610, costs=gpus.CPU_DRIVER.costs), []),
        (replace(NAMED["h100"], name="NVIDIA H200", max_allocation=139 << 30), ["h100"]),
        (gpus.with_ptx(NAMED["h100"], 87), []),
    ],
)
def test_gpus(device, names):
    assert runnable_on(device) == names


def test_each_named_target_is_its_own_best():
    assert [runnable_on(target)[0] for target in NAMED.values()] == list(NAMED)
    assert len(set(NAMED.values())) == len(NAMED)


def test_naming_a_target_imports_no_driver():
    script = "import sys, edgefuse.target; print({'llvmlite', 'pyopencl'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
