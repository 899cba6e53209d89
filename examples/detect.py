"""Finds objects with an SSD model that ends in TFLite_Detection_PostProcess, and draws the boxes.

python examples/detect.py ssd_mobilenet_v1_uint8.tflite street.jpg coco_labels.txt boxes.png
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

import edgefuse as ef

COLOURS = ("#e6194b", "#1866c9", "#0f8a5f", "#b35c00", "#7d3cc8")


def detect(model, photo):
    """Yields each object's class, its score, and its box in the photo's pixels."""
    _, height, width, _ = model.inputs[0].shape
    pixels = np.asarray(photo.resize((width, height), Image.Resampling.BILINEAR))
    boxes, classes, scores, count = (y[0] for y in model.run([pixels[None]]).values())
    for n in range(int(count)):
        top, left, bottom, right = boxes[n].clip(0, 1)
        box = left * photo.width, top * photo.height, right * photo.width, bottom * photo.height
        yield int(classes[n]), float(scores[n]), [round(edge) for edge in box]


def draw(photo, box, caption, colour):
    pen = ImageDraw.Draw(photo)
    size = max(12, photo.width // 40)
    font = ImageFont.load_default(size)
    corner = box[0] + size // 4, box[1]
    pen.rectangle(box, outline=colour, width=size // 5)
    pen.rectangle((*box[:2], *pen.textbbox(corner, f"{caption} ", font)[2:]), fill=colour)
    pen.text(corner, caption, "white", font)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("photo")
    parser.add_argument("labels", type=Path)
    parser.add_argument("output", help="the picture to write")
    parser.add_argument("--classes", type=int, default=90, help="the model's; COCO numbers 90")
    parser.add_argument("--threshold", type=float, default=0.5)
    parser.add_argument("--backend", default="auto")
    args = parser.parse_args()

    model = ef.load(args.model, args.backend)
    labels = args.labels.read_text("utf-8-sig").splitlines()
    if len(labels) != args.classes:  # One line more or less would give objects the wrong names.
        parser.error(f"{args.labels} has {len(labels)} lines, and the model {args.classes} classes")
    photo = ImageOps.exif_transpose(Image.open(args.photo)).convert("RGB")
    for index, score, box in list(detect(model, photo)):
        if score >= args.threshold:
            caption = f"{labels[index]} {score:.0%}"
            print(caption, "at", box)
            draw(photo, box, caption, COLOURS[index % len(COLOURS)])
    photo.save(args.output)


if __name__ == "__main__":
    main()
