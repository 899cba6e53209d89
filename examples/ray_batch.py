"""Classifies every photo in a folder with Ray Data, and writes the answers as CSV.

pip install "ray[data]"
python examples/ray_batch.py mobilenet_v2_int8.tflite photos/ imagenet_labels.txt answers/

It starts Ray on this machine, or joins the cluster that RAY_ADDRESS names. There, the two folders
must be ones that every node sees, such as s3:// addresses. The model need not be: it is pickled,
and each actor compiles it for its own machine.
"""

import argparse
import io
from pathlib import Path

import numpy as np
import ray
from PIL import Image, ImageOps

import edgefuse as ef


class Classifier:
    """Ray keeps one in each actor."""

    def __init__(self, model, labels):
        self.model, self.labels = model, np.array(labels)
        _, height, width, _ = model.inputs[0].shape
        self.size = width, height

    def best_class(self, data):
        photo = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")
        pixels = np.asarray(photo.resize(self.size, Image.Resampling.BILINEAR))
        (scores,) = self.model.run([pixels[None]]).values()
        return scores.argmax()

    def __call__(self, batch):
        classes = [self.best_class(data) for data in batch["bytes"]]
        return {"path": batch["path"], "label": self.labels[classes]}


def classify_folder(model_path, photos, labels, answers, actors):
    # One thread, since Ray gives each actor one core.
    model = ef.load(model_path, "cpu", threads=1)
    (scores,) = model.run([np.zeros((1, *model.inputs[0].shape[1:]), np.uint8)]).values()
    if len(labels) != (classes := scores.size):
        raise SystemExit(f"there are {len(labels)} labels, and the model has {classes} classes")
    files = ray.data.read_binary_files(
        photos, include_paths=True, file_extensions=["jpg", "jpeg", "png"]
    )
    files.map_batches(
        Classifier,
        fn_constructor_args=(model, labels),
        compute=ray.data.ActorPoolStrategy(min_size=1, max_size=actors),
        batch_size=32,
        num_cpus=1,
    ).write_csv(answers)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="an ImageNet model that takes bytes")
    parser.add_argument("photos")
    parser.add_argument("labels", type=Path)
    parser.add_argument("answers", help="the folder to write")
    parser.add_argument("--actors", type=int, default=4, help="at most this many")
    args = parser.parse_args()
    labels = args.labels.read_text("utf-8-sig").splitlines()
    classify_folder(args.model, args.photos, labels, args.answers, args.actors)


if __name__ == "__main__":
    main()
