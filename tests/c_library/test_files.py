"""What an export writes and refuses, and its API as C and C++ call it."""

import json
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import edgefuse as ef
from benchmarks.chips.emulation import EMULATOR, LINKER
from conformance.c_program import FOR_OPENCL, SANITIZED, STRICT, CError, Program, build
from edgefuse.cli import main
from edgefuse.compiler.c_library.script import Failure
from tests.c_library.conftest import require_opencl, require_tools
from tests.importers.onnx.builder import Graph, normal

HOSTILE = '*/ "; #error\n??/ \\ $inputs net_run é\t%s'


def doubling(name="x", size=4):
    g = Graph()
    model = g.model(g.Add(x := g.input(normal(size)), x))
    model.graph.input[0].name = model.graph.node[0].input[0] = model.graph.node[0].input[1] = name
    return model.SerializeToString()


def output_of(folder, text, *arguments, compiler="cc", file="main.c"):
    require_tools(compiler)
    (folder / file).write_text(text)
    command = [compiler, *STRICT, *SANITIZED, file, *arguments, "-lm", "-lpthread", "-o", "main"]
    subprocess.run(command, cwd=folder, check=True)
    options = {"ASAN_OPTIONS": FOR_OPENCL} if "-lOpenCL" in arguments else {}
    with pytest.MonkeyPatch.context() as patch:
        for item in options.items():
            patch.setenv(*item)
        return subprocess.run(
            [folder / "main"], cwd=folder, check=True, stdout=subprocess.PIPE
        ).stdout.decode()


def test_several_models_and_instances_in_a_cpp_program(tmp_path):
    """They have the same kernel, and each instance has threads of its own."""
    module = ef.compile(doubling(HOSTILE, 1 << 20), threads=3)
    for name in ("first", "Second_2"):
        module.export_c(tmp_path, name=name)
    text = """
    #include "first.h"
    #include "Second_2.h"
    #include "first.h"
    #include <cassert>
    #include <cstdio>
    #include <thread>
    #include <vector>
    template <class Net, class Run>
    void use(int (*create)(Net **, int), Run run, void (*destroy)(Net *), int threads) {
        std::vector<float> x(1 << 20, threads), y(1 << 20);
        const void *inputs[] = {x.data()};
        void *outputs[] = {y.data()};
        for (int n = 0; n < 5; n++) {
            Net *net;
            assert(!create(&net, threads) && !run(net, inputs, outputs));
            for (float &each : y) assert(each == 2 * threads), each = -1;
            destroy(net);
        }
    }
    int main() {
        static_assert(FIRST_MAX_THREADS == 3 && !SECOND_2_NEEDS_RESIZE, "");
        std::thread a([] { use(first_create, first_run, first_destroy, 0); });
        std::thread b([] { use(first_create, first_run, first_destroy, 99); });
        use(Second_2_create, Second_2_run, Second_2_destroy, 2);
        a.join(), b.join();
        fputs(first_inputs[0].name, stdout);
    }
    """
    libraries = "libfirst.a", "libSecond_2.a"
    assert (
        output_of(tmp_path, text, "-pedantic", *libraries, compiler="c++", file="main.cpp")
        == HOSTILE
    )


def test_the_header_describes_the_model_and_bad_arguments_are_refused(models, target, tmp_path):
    module = ef.compile(models / "mlperf_anomaly_int8.tflite", target)
    _, library = module.export_c(tmp_path)
    text = r"""
    #include "model.h"
    #include <assert.h>
    #include <stdio.h>
    #include <string.h>
    static void show(const model_tensor_t *x) {
        assert(x->type == MODEL_INT8 && x->rank == 2 && x->scale_count == 1 && !x[1].name);
        printf("\"%s\", [%d, %d], %zu, %.9g, %d, ", x->name, (int)x->shape[0], (int)x->shape[1],
               x->bytes, x->scales[0], (int)x->zero_points[0]);
    }
    int main(void) {
        model_t *net = (model_t *)&net;
        char data[640] = {0};
        const void *inputs[] = {data};
        void *outputs[] = {NULL};
        assert(model_create(&net, -1) == MODEL_ERROR_ARGUMENT && !net);
        assert(model_create(NULL, 1) == MODEL_ERROR_ARGUMENT);
        assert(model_run(NULL, inputs, outputs) == MODEL_ERROR_ARGUMENT);
        assert(model_reset(NULL) == MODEL_ERROR_ARGUMENT);
        assert(model_resize(NULL, NULL, 0) == MODEL_ERROR_ARGUMENT);
        model_destroy(NULL);
        assert(model_create(&net, 1) == MODEL_OK && model_resize(net, NULL, 0) == MODEL_OK);
        assert(model_run(net, inputs, outputs) == MODEL_ERROR_ARGUMENT);
        assert(model_run(net, inputs, NULL) == MODEL_ERROR_ARGUMENT);
        assert(!model_output_bytes(net, 1) && !model_output_shape(net, -1));
        assert(model_output_bytes(net, 0) == 640 && model_output_shape(net, 0)[1] == 640);
        assert(model_arena_bytes(net) == MODEL_ARENA_BYTES);
        assert(!strcmp(model_error(-1), "unknown error") && model_error(99) == model_error(-1));
        model_destroy(net);
        printf("[");
        show(model_inputs);
        show(model_outputs);
        printf("%d]", MODEL_ARENA_BYTES);
    }
    """
    extra = ["-lOpenCL"] if target == "opencl" else []
    *fields, arena_bytes = json.loads(output_of(tmp_path, text, "-std=c99", library, *extra))
    for spec, own in zip((*module.inputs, *module.outputs), (fields[:5], fields[5:]), strict=True):
        scale, zero_point, _ = spec.quantization
        assert own == [spec.name, [1, 640], 640, pytest.approx(scale, rel=1e-8), zero_point]
    assert arena_bytes == module.plan.arena_bytes > 0


def test_opencl_keeps_its_kernels_in_a_file(tmp_path):
    require_opencl()
    ef.compile(doubling(HOSTILE), "opencl").export_c(tmp_path, name="net")
    text = """
    #include "net.h"
    #include <assert.h>
    #include <stdio.h>
    static int builds;
    void *__real_clCreateProgramWithSource(void *, unsigned, void *, void *, void *);
    void *__wrap_clCreateProgramWithSource(void *a, unsigned b, void *c, void *d, void *e) {
        builds++;
        return __real_clCreateProgramWithSource(a, b, c, d, e);
    }
    static void use(const char *file) {
        _Alignas(16) float x[4] = {1, 2, 3, 4}, y[4];
        net_t *net;
        assert(!net_create_on(&net, NULL, file) && *net_device_name(net));
        assert(!net_run(net, (const void *[]){x}, (void *[]){y}) && y[3] == 8);
        net_destroy(net);
        printf("%d ", builds);
    }
    int main(void) {
        use("kernels"), use("kernels");
        FILE *file = fopen("kernels", "r+b");
        fseek(file, 1500, SEEK_SET), fputs("damage", file), fclose(file);
        use("kernels"), use("kernels"), use("main.c"), use("no/such/folder");
    }
    """
    arguments = "net.c", "-Wl,--wrap=clCreateProgramWithSource", "-lOpenCL"
    assert output_of(tmp_path, text, *arguments) == "1 1 2 2 3 4 "
    assert (tmp_path / "main.c").read_text() == text
    subprocess.run(["c++", *STRICT, "-fsyntax-only", "-xc++", tmp_path / "net.c"], check=True)


@pytest.mark.parametrize(
    ("target", "able", "unable", "lack"),
    [
        ("cortex-a76", "cortex-a76", "cortex-a72", "dotprod"),
        ("x86-64-v3", "max", "Nehalem", "avx2"),
    ],
)
def test_a_processor_without_the_instructions_is_refused(target, able, unable, lack, tmp_path):
    is_arm = target.startswith("cortex")
    if platform.machine() != "x86_64":
        pytest.skip("the test's compilers are those of an x86 machine")
    emulator = EMULATOR if is_arm else "qemu-x86_64"
    require_tools(emulator, LINKER)
    module = ef.compile(doubling(), target)
    program = build(module, tmp_path, sanitized=False)[-1]
    with Program(module, [emulator, "-cpu", able, program]) as running:
        np.testing.assert_array_equal(*running.run({"x": normal(4)}).values(), 2 * normal(4))
    with pytest.raises(CError, match=f"compiled for {target}.*{lack}") as caught:
        Program(module, [emulator, "-cpu", unable, program])
    assert caught.value.code == Failure.DEVICE


def test_a_library_needs_only_the_c_library(tmp_path):
    require_tools("cc")
    g = Graph()
    x = g.input(normal(8).astype(np.float16))
    source = g.file(g.Tan(g.Cast(x, to=11)), g.Cast(g.Atan(g.Cast(x, to=11)), to=10))
    target = "x86-64-v2" if platform.machine() == "x86_64" else "cortex-a53"
    _, library = ef.compile(source, target).export_c(tmp_path)
    whole = "-Wl,--whole-archive", library, "-Wl,--no-whole-archive", "-Wl,--no-undefined"
    command = [
        "cc",
        "-shared",
        "-nostdlib",
        "-Wl,--fatal-warnings",
        *whole,
        "-lm",
        "-lpthread",
        "-lc",
    ]
    subprocess.run([*command, "-o", tmp_path / "libmodel.so"], check=True)


def test_a_host_operator_is_refused_by_name(tmp_path):
    g = Graph()
    source = g.file(g.Sorted(g.input(normal(3)), domain="com.acme"), domains=["com.acme"])
    with pytest.raises(ef.InputError, match='"sort" needs Python'):
        ef.compile(source, custom_ops={"com.acme.Sorted": ef.host_op(np.sort)}).export_c(tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "name", ["", "9lives", "a-b", "a\n", "../up", "_a", "a__b", "é", 3, "class", "pthread", "size"]
)
def test_bad_names(name, tmp_path):
    with pytest.raises(ef.InputError, match="name"):
        ef.compile(doubling()).export_c(tmp_path, name=name)


def test_other_refusals(tmp_path):
    with pytest.raises(ef.InputError, match="Linux or for OpenCL"):
        ef.compile(doubling(), "h100").export_c(tmp_path)
    module = ef.compile(doubling(), "mali-g52")
    first = [path.read_bytes() for path in module.export_c(tmp_path)]
    assert [path.read_bytes() for path in module.export_c(tmp_path)] == first
    (tmp_path / "model.c").write_text("int main() {}")
    with pytest.raises(ef.InputError, match="would be lost"):
        module.export_c(tmp_path)
    assert (tmp_path / "model.c").read_text() == "int main() {}"
    with pytest.raises(ef.InputError, match="cannot write"):
        module.export_c(tmp_path / "model.c" / "inside")


def test_the_command_needs_no_compiler(tmp_path, monkeypatch, capsys):
    (tmp_path / "m.onnx").write_bytes(doubling())
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", "")
    assert main(["compile", "m.onnx", "--target", "cortex-a72", "--c", "out", "--name", "net"]) == 0
    assert sorted(path.name for path in Path("out").iterdir()) == ["libnet.a", "net.h"]
    assert main(["compile", "m.onnx", "--name", "net"]) == 2
    assert "--c DIR" in capsys.readouterr().err


def test_the_example_classifies_a_photo(models, tmp_path):
    require_tools("cc", "make")
    if not Path("/usr/include/stb").exists():
        pytest.skip("stb's headers are not installed")
    makefile = Path(__file__).parents[2] / "examples" / "c" / "Makefile"
    settings = (
        f"MODEL={models / 'mobilenet_v1_025_128_uint8.tflite'}",
        f"EDGEFUSE={sys.executable} -m edgefuse",
    )
    subprocess.run(
        ["make", "-f", makefile, *settings, f"CFLAGS={' '.join(STRICT)}"], cwd=tmp_path, check=True
    )
    command = [
        tmp_path / "build/host/classify",
        models / "coffee.png",
        models / "imagenet_labels.txt",
    ]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert len(lines) == 5 and "espresso" in lines[0]
