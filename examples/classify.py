"""Classifies a photo with an ImageNet model that takes bytes, such as a quantized MobileNet.

python examples/classify.py mobilenet_v2_int8.tflite cat.jpg imagenet_labels.txt
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import edgefuse as ef


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("photo")
    parser.add_argument("labels", type=Path)
    parser.add_argument("--backend", default="auto")
    args = parser.parse_args()

    model = ef.load(args.model, args.backend)
    (source,), (result,) = model.inputs, model.outputs
    _, height, width, _ = source.shape
    photo = ImageOps.exif_transpose(Image.open(args.photo)).convert("RGB")
    pixels = np.asarray(photo.resize((width, height), Image.Resampling.BILINEAR))

    stored = model.run({source.name: pixels[None]})[result.name][0]

    scale, zero_point, _ = result.quantization
    scores = scale * (stored.astype(np.float32) - zero_point)
    labels = args.labels.read_text("utf-8-sig").splitlines()
    if len(labels) != len(scores):
        parser.error(f"{args.labels} has {len(labels)} lines, and the model {len(scores)} classes")
    for index in np.argsort(-scores, kind="stable")[:5]:
        print(f"{scores[index]:6.1%}  {labels[index]}")


if __name__ == "__main__":
    main()
