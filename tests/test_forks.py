"""A child that is forked while another thread compiles can itself load and run a model."""

import subprocess
import sys

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper, save

# A thread loads the model, and stands still in each named function while the main thread forks.
SCRIPT = """
import gc, os, queue, signal, sys, threading, traceback
from importlib import import_module
import numpy as np
import edgefuse as ef

ef.expr.node._interned._limit = 0

path, *places = sys.argv[1:]
reached, resume = queue.Queue(), threading.Semaphore(0)

def load_and_run():
    x = np.arange(32, dtype=np.float32).reshape(4, 8)
    assert "ADD" in import_module("edgefuse.importers.tflite.registry").known_operators()
    y = ef.load(path, backend="cpu", cache=False).run({"x": x})["y"]
    np.testing.assert_array_equal(y, np.maximum(x @ np.eye(8) - 9, 0))

def watch(frame, event, _):
    place = f"{frame.f_globals.get('__name__')}:{frame.f_code.co_name}"
    if event == "return" and place in places:
        places.remove(place)
        reached.put(place)
        resume.acquire()

def work():
    sys.setprofile(watch)
    try:
        load_and_run()
        print("parent", 0, flush=True)
    finally:
        reached.put(None)

threading.Thread(target=work).start()
for place in iter(reached.get, None):
    if (child := os.fork()) == 0:
        signal.alarm(60)
        try:
            load_and_run()
            os._exit(not gc.isenabled())
        finally:
            traceback.print_exc()
            os._exit(2)
    print(place, os.waitpid(child, 0)[1], flush=True)
    resume.release()
"""
PLACES = [
    "edgefuse.importers.tflite.operators.convolution:<module>",  # Its operators are registered.
    "edgefuse.importers.onnx.registry:<module>",  # Half-way through importing a package.
    "edgefuse.graph.graph:nodes",  # In a cached property.
    "edgefuse.expr.node:_sweep",  # With the lock on interning.
    "llvmlite.binding.module:parse_assembly",
    "edgefuse.cache.code:start",  # As a worker generates code.
]


@pytest.mark.skipif(sys.platform == "win32", reason="has no fork")
def test_a_child_forked_during_a_compilation_loads_and_runs_a_model(tmp_path):
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["product"]),
        helper.make_node("Sub", ["product", "nine"], ["less"]),
        helper.make_node("Relu", ["less"], ["y"]),
    ]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["rows", 8]) for name in "xy")
    constants = [
        numpy_helper.from_array(np.eye(8, dtype=np.float32), "w"),
        numpy_helper.from_array(np.array(9, np.float32), "nine"),
    ]
    save(helper.make_model(helper.make_graph(nodes, "g", [x], [y], constants)), tmp_path / "m.onnx")
    command = [sys.executable, "-c", SCRIPT, tmp_path / "m.onnx", *PLACES]
    done = subprocess.run(command, capture_output=True, text=True, timeout=400)
    statuses = dict(line.split() for line in done.stdout.splitlines())
    assert statuses == dict.fromkeys([*PLACES, "parent"], "0"), done.stderr
