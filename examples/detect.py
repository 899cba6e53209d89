"""Finds objects in several videos or photos at once, with an SSD model, and draws the boxes.

    pip install av
    python examples/detect.py ssd_mobilenet_v1_uint8.tflite door.mp4 street.jpg \
        coco_labels.txt boxes.png

One sketch leads from the decoder's I420 frame to boxes in its pixels, so the host converts nothing.
Two frames are in flight while the next is decoded. The picture shows each stream's last frame.
"""

import argparse
import functools
from collections import deque
from itertools import zip_longest
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace
from PIL import Image, ImageDraw, ImageFont

import edgefuse as ef
from edgefuse import ops

COLOURS = ("#e6194b", "#1866c9", "#0f8a5f", "#b35c00", "#7d3cc8")
MOST_BOXES, IN_FLIGHT = 10, 2


def frames_of(path):
    """Most decoders give I420 of even size. Any other frame is converted to that."""
    with av.open(path) as container:
        for frame in container.decode(video=0):
            turns = frame.rotation // 90 % 4
            if frame.format.name != "yuv420p" or frame.width % 2 or frame.height % 2:
                frame = frame.reformat(
                    *(frame.width // 2 * 2, frame.height // 2 * 2, "yuv420p"),
                    dst_colorspace=Colorspace.ITU709,
                    dst_color_range=ColorRange.MPEG,
                )
            yield frame, turns


def placing(size, width, height, turns):
    """From the model's pixels to those of a frame that needs `turns` quarter turns to the left."""
    sine, cosine = (0, 1, 0, -1)[turns], (1, 0, -1, 0)[turns]
    linear = np.diag([width, height]) @ [[cosine, -sine], [sine, cosine]] / size[::-1]
    centres = (np.array([width, height]) - 1) / 2 - linear @ (np.array(size[::-1]) - 1) / 2
    return np.column_stack([linear, centres])


def sketch(args, width, height, turns, standard, full_range):
    """The model takes bytes, and ends in TFLite_Detection_PostProcess."""
    size = ef.load(args.model, "reference").inputs[0].shape[1:3]
    b = ef.Builder()
    frame = b.input("frame", (1, height * 3 // 2, width), "uint8")
    rgb = ops.cast(ops.i420_to_rgb(frame, standard=standard, full_range=full_range), "float32")
    image = ops.warp_affine(rgb, placing(size, width, height, turns), size=size)
    found = b.call(args.model, [ops.cast(image + 0.5, "uint8")])
    boxes, classes, scores, _ = (y[0] for y in found.values())
    kept, _, scores = ops.non_max_suppression(
        boxes, scores, limit=MOST_BOXES, overlap=args.overlap, threshold=args.threshold
    )
    corners = ops.take(ops.take(boxes, kept), np.array([1, 0, 3, 2]), axis=1)
    upright = [height, width] if turns % 2 else [width, height]
    b.output("boxes", ops.cast(ops.clip(corners, low=0, high=1) * (upright * 2) + 0.5, "int32"))
    b.output("classes", ops.cast(ops.take(classes, kept), "int32"))
    b.output("scores", scores)
    return b.graph()


def detect(args):
    """Yields, from each stream in turn: its number, the frame's, turns, frame and objects."""
    model_for = functools.cache(lambda *kind: ef.load(sketch(args, *kind), args.backend))
    pending = deque()

    def oldest():
        *place, future = pending.popleft()
        rows = zip(*(y.tolist() for y in future.result().values()), strict=True)
        return *place, [(box, index, score) for box, index, score in rows if score]

    for number, frames in enumerate(zip_longest(*map(frames_of, args.streams))):
        for stream, (frame, turns) in ((n, x) for n, x in enumerate(frames) if x):
            standard = "bt709" if frame.colorspace == Colorspace.ITU709 else "bt601"
            full_range = frame.color_range == ColorRange.JPEG
            model = model_for(frame.width, frame.height, turns, standard, full_range)
            pending.append((stream, number, turns, frame, model.submit([frame.to_ndarray()[None]])))
            if len(pending) > IN_FLIGHT:
                yield oldest()
    while pending:
        yield oldest()


def draw(photo, box, caption, colour):
    pen = ImageDraw.Draw(photo)
    size = max(12, photo.width // 40)
    font = ImageFont.load_default(size)
    corner = box[0] + size // 4, box[1]
    pen.rectangle(box, outline=colour, width=size // 5)
    pen.rectangle((*box[:2], *pen.textbbox(corner, f"{caption} ", font)[2:]), fill=colour)
    pen.text(corner, caption, "white", font)


def side_by_side(lasts, labels):
    photos = [frame.to_image().rotate(90 * turns, expand=True) for frame, turns, _ in lasts]
    picture = Image.new("RGB", (sum(x.width for x in photos), max(x.height for x in photos)))
    left = 0
    for photo, (*_, objects) in zip(photos, lasts, strict=True):
        for box, index, score in reversed(objects):
            draw(photo, box, f"{labels[index]} {score:.0%}", COLOURS[index % len(COLOURS)])
        picture.paste(photo, (left, 0))
        left += photo.width
    return picture


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("streams", nargs="+", help="videos, photos, or addresses of cameras")
    parser.add_argument("labels", type=Path)
    parser.add_argument("output", help="the picture to write")
    parser.add_argument("--classes", type=int, default=90, help="the model's; COCO numbers 90")
    parser.add_argument("--threshold", type=float, default=0.5)
    parser.add_argument("--overlap", type=float, default=0.5, help="the most, of two boxes")
    parser.add_argument("--backend", default="auto")
    args = parser.parse_args()

    labels = args.labels.read_text("utf-8-sig").splitlines()
    if len(labels) != args.classes:  # One line more or less would give objects the wrong names.
        parser.error(f"{args.labels} has {len(labels)} lines, and the model {args.classes} classes")
    lasts = {}
    for stream, number, turns, frame, objects in detect(args):
        lasts[stream] = frame, turns, objects
        for box, index, score in objects:
            print(f"{labels[index]} {score:.0%} in frame {number} of stream {stream} at {box}")
    side_by_side(list(lasts.values()), labels).save(args.output)


if __name__ == "__main__":
    main()
