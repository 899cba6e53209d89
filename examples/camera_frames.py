"""Classifies camera frames where they lie, in shared memory, with fused pre-processing.

    python examples/camera_frames.py mobilenet_v1_025_128_uint8.tflite chelsea_cat.png \
        --labels imagenet_labels.txt

A second process plays the camera: it pans across a photo, and writes BGR frames into a ring of
shared memory. This one wraps the ring once. The crop, the resize, the swap to RGB and the
conversion to the model's type are part of the model's own kernels, so the host copies no frame.
"""

import argparse
import multiprocessing
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import numpy as np
from PIL import Image

import edgefuse as ef

SLOTS, HEIGHT, WIDTH = 2, 480, 640
RING = (SLOTS, HEIGHT, WIDTH, 3)


def camera(name, photo, count, free, filled):
    scene = np.asarray(Image.open(photo).convert("RGB").resize((WIDTH + 8 * count, HEIGHT)))
    memory = SharedMemory(name)
    for n in range(count):
        free.acquire()
        frame = scene[:, 8 * n : 8 * n + WIDTH, ::-1]
        np.ndarray(RING, np.uint8, memory.buf)[n % SLOTS] = frame
        filled.release()
    memory.close()


def sketch(path):
    """From a BGR frame to the best class, around a classifier that takes NHWC images."""
    (spec,) = ef.load(path, "reference").inputs
    b = ef.Builder()
    frame = b.input("frame", (1, HEIGHT, WIDTH, 3), "uint8")
    margin = (WIDTH - HEIGHT) // 2
    rgb = ef.ops.cast(frame[:, :, margin:-margin, ::-1], "float32")
    image = ef.ops.resize(rgb, size=spec.shape[1:3]) / 127.5 - 1
    if spec.quantization:
        scale, zero_point, _ = spec.quantization
        image = ef.ops.quantize(image, scale=scale, zero_point=zero_point, dtype=spec.dtype)
    (scores,) = b.call(path, [image]).values()
    b.output("best", ef.ops.argmax(scores))
    return b.graph()


def classify(model, ring, count, free, filled):
    best = np.empty(1, np.int64)
    for n in range(count):
        if not filled.acquire(timeout=60):
            raise SystemExit("the camera has stopped")
        with ring.sub((n % SLOTS, 0, 0, 0), (1, HEIGHT, WIDTH, 3)) as frame:
            model.run([frame], out={"best": best})
        free.release()
        yield int(best[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("photo", type=Path)
    parser.add_argument("--labels", type=Path)
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--frames", type=int, default=5)
    args = parser.parse_args()
    labels = args.labels and args.labels.read_text(encoding="utf-8-sig").splitlines()
    classes = ef.load(args.model, "reference").outputs[0].shape[-1]
    if labels and len(labels) != classes:
        parser.error(f"{args.labels} has {len(labels)} lines, and the model {classes} classes")

    device = ef.device(args.backend)
    model = ef.load(sketch(args.model), device)
    print(f"{len(model.plan.kernels)} kernels on {device.name}, which imports {device.imports}")

    context = multiprocessing.get_context("spawn")
    turns = (args.frames, context.Semaphore(SLOTS), context.Semaphore(0))
    memory = SharedMemory(create=True, size=int(np.prod(RING)))
    try:
        with device.wrap(memory, shape=RING, dtype="uint8") as ring:
            process = context.Process(
                target=camera, args=(memory.name, args.photo, *turns), daemon=True
            )
            process.start()
            for n, best in enumerate(classify(model, ring, *turns)):
                print(f"frame {n}: {labels[best] if labels else best}")
            process.join()
    finally:
        memory.unlink()
    memory.close()


if __name__ == "__main__":
    main()
