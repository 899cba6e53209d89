"""The calls that programs make which cannot be installed with pip, in the order of their source."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np

from benchmarks.applications import inputs


def processor_script(folder):
    """A classifier whose author thought only of the processor."""
    import onnxruntime

    path = folder / "models" / "mobilenet_v2.onnx"
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    image = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)
    return lambda: [*session.run(None, {"input": image}), session.get_providers()]


def silero_script(folder):
    """As scripts drive the model without its package. The rate is a scalar, and is fed a vector."""
    import onnxruntime

    session = onnxruntime.InferenceSession(inputs.given("silero_vad.onnx"))
    windows = np.lib.stride_tricks.sliding_window_view(inputs.sound(), 576)[::512]

    def job():
        state, chances = np.zeros((2, 1, 128), np.float32), []
        for window in windows:
            feeds = {"input": window[None], "state": state, "sr": np.array([inputs.RATE])}
            chance, state = session.run(None, feeds)
            chances.append(chance)
        return [chances]

    return job


def frigate_onnx(folder):
    """Its runner for CUDA binds once, and writes each frame into the bound value. Where there is
    no CUDA, this makes the same calls for the processor."""
    import onnxruntime as ort

    known = {
        "CUDAExecutionProvider": {"arena_extend_strategy": "kSameAsRequested", "device_id": 0},
        "CPUExecutionProvider": {},
    }
    chosen = [name for name in ort.get_available_providers() if name in known]
    place = "cuda" if chosen[0] == "CUDAExecutionProvider" else "cpu"
    session = ort.InferenceSession(
        inputs.given("yunet_dynamic.onnx"),
        providers=chosen,
        provider_options=[known[name] for name in chosen],
    )
    frame = np.ascontiguousarray(inputs.photo(320).transpose(2, 0, 1)[None], np.float32)
    value, binding = ort.OrtValue.ortvalue_from_numpy(frame * 0, place, 0), session.io_binding()
    binding.bind_ortvalue_input(session.get_inputs()[0].name, value)
    for output in session.get_outputs():
        binding.bind_output(output.name, place, 0)
    session.run_with_iobinding(binding, ort.RunOptions())

    def job():
        value.update_inplace(frame)
        session.run_with_iobinding(binding, ort.RunOptions())
        return binding.copy_outputs_to_cpu()

    return job


def frigate_tflite(folder, **options):
    """Its detector for processors reads the results through views of the interpreter's tensors."""
    from ai_edge_litert.interpreter import Interpreter

    path, frame = inputs.given("ssd_mobilenet_v1_uint8.tflite"), inputs.photo(300)[None]
    interpreter = Interpreter(model_path=path, num_threads=2, **options)
    interpreter.allocate_tensors()
    (source,), ends = interpreter.get_input_details(), interpreter.get_output_details()

    def job():
        interpreter.set_tensor(source["index"], frame)
        interpreter.invoke()
        *found, count = (interpreter.tensor(end["index"])()[0] for end in ends)
        return [x[: int(count)].copy() for x in found]

    return job


def frigate_tflite_reference(folder):
    """LiteRT's default kernels round integers differently from the format's reference."""
    from ai_edge_litert.interpreter import OpResolverType

    return frigate_tflite(folder, experimental_op_resolver_type=OpResolverType.BUILTIN_REF)


def _immich_session(path, saved_as=None):
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.enable_cpu_mem_arena = True
    options.inter_op_num_threads, options.intra_op_num_threads = 1, 2
    for name in ("batch", "DynamicDimension.0", "None"):
        options.add_free_dimension_override_by_name(name, 1)
    entries = {"set_denormal_as_zero": "1"}
    if saved_as:
        options.optimized_model_filepath = str(saved_as)
        entries["optimized_model_external_initializers_file_name"] = "model.data"
        entries["optimized_model_external_initializers_min_size_in_bytes"] = "1024"
        entries["save_external_prepacked_constant_initializers"] = "1"
    for key, value in entries.items():
        options.add_session_config_entry(f"session.{key}", value)
    return ort.InferenceSession(
        str(path),
        providers=["CPUExecutionProvider"],
        provider_options=[{"arena_extend_strategy": "kSameAsRequested"}],
        sess_options=options,
        disabled_optimizers=[],
    )


def _immich_prepare(source, target):
    _immich_session(source, target)
    with target.with_suffix(".data").open("rb") as weights:  # Immich goes on to align them.
        assert weights.read(1)


def immich(folder):
    """A child process saves a prepared model, and threads serve requests from that. A download
    that was cut short is known by the class of its error."""
    import onnxruntime
    from onnxruntime.capi.onnxruntime_pybind11_state import InvalidProtobuf, NoSuchFile

    source = folder / "models" / "faces" / "mobile_face_net.onnx"
    prepared = folder / "immich" / onnxruntime.InferenceSession.__module__ / "model.onnx"
    if not prepared.exists():
        prepared.parent.mkdir(parents=True, exist_ok=True)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
            child.submit(_immich_prepare, source, prepared).result()
    broken, refusals = prepared.with_name("broken.onnx"), []
    broken.write_bytes(source.read_bytes()[:5000])
    for path in (broken, prepared.with_name("absent.onnx")):
        try:
            _immich_session(path)
        except (InvalidProtobuf, NoSuchFile) as error:
            refusals.append(type(error).__name__)
    session, requests = _immich_session(prepared), ThreadPoolExecutor(4)
    (image,), photo = session.get_inputs(), np.float32(inputs.photo()) / 127.5 - 1
    faces = [photo[None, 60:172, n : n + 112].transpose(0, 3, 1, 2) for n in range(140, 220, 10)]

    def job():
        embeddings = requests.map(lambda face: session.run(None, {image.name: face})[0], faces)
        return [refusals, image.type, image.shape, list(embeddings)]

    return job
