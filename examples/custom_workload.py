"""Finds what has moved between two camera frames, as a fused workload with no model file.

python examples/custom_workload.py before.jpg after.jpg moved.png

The steps are written one by one, and run as a few kernels: most of the tensors between them never
reach memory.
"""

import argparse

import numpy as np
from PIL import Image, ImageOps

import edgefuse as ef
from edgefuse import ops

LUMA = np.array([0.299, 0.587, 0.114], np.float32)
BINOMIAL = np.array([1, 4, 6, 4, 1], np.float32) / 16
RED = np.array([255, 0, 0], np.float32)


def motion_detector(height, width, threshold):
    builder = ef.Builder()
    before, after = (
        ops.cast(builder.input(name, (1, height, width, 3), "uint8"), "float32")
        for name in ("before", "after")
    )
    change = ops.sum((after - before) * LUMA, axis=-1, keepdims=True)
    # Blurring first lets the sensor's noise cancel out.
    blur = np.outer(BINOMIAL, BINOMIAL).reshape(1, 5, 5, 1)
    moved = abs(ops.conv2d(change, blur, padding="same")) > threshold
    builder.output("picture", ops.cast(ops.where(moved, (after + RED) / 2, after), "uint8"))
    builder.output("share", ops.mean(ops.cast(moved, "float32")))
    return builder.graph()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("before")
    parser.add_argument("after")
    parser.add_argument("output", help="the later frame, with what has moved in red")
    parser.add_argument("--threshold", type=float, default=20, help="in grey levels")
    parser.add_argument("--backend", default="auto")
    args = parser.parse_args()

    before, after = (
        ImageOps.exif_transpose(Image.open(path)).convert("RGB")
        for path in (args.before, args.after)
    )
    model = ef.load(motion_detector(after.height, after.width, args.threshold), args.backend)
    results = model.run([np.asarray(frame)[None] for frame in (before.resize(after.size), after)])
    Image.fromarray(results["picture"][0]).save(args.output)

    plan = model.plan
    virtual = sum(tensor.role == "virtual" for tensor in plan.tensors)
    print(f"{results['share']:.1%} of the picture has moved.")
    print(f"{len(plan.kernels)} kernels, {virtual} tensors fused away.")


if __name__ == "__main__":
    main()
