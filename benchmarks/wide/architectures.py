"""Exports an architecture with seeded weights: `python -m benchmarks.wide.architectures NAME FILE`.

Each is built by the library that publishes it. Its input is saved beside the file, as `.npy`.
"""

import os
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

from benchmarks.shapes.exports import normalize
from benchmarks.wide.names import ARCHITECTURES
from conformance.onnx_export import Outputs


def _image(side):
    """Smooth, as a photo is, so that the layers' statistics are not those of noise."""
    coarse = torch.randn(1, 3, side // 16, side // 16)
    return (
        nn.functional.interpolate(coarse, (side, side), mode="bicubic") + torch.rand(side, side) / 4
    )


def _varied(image):
    """A batch whose images differ in colour and contrast. A batch norm after a global pool would
    find next to no variance among like images, and then magnify every rounding error."""
    others = [_image(image.shape[-1]) * (0.5 + n / 6) + torch.randn(3, 1, 1) / 2 for n in range(7)]
    return torch.cat([image, *others])


def torchvision(name, side, exported):
    from torchvision import models

    if name in models.list_models(models.segmentation):
        return Outputs(models.get_model(name, weights_backbone=None), "out"), _image(side)
    model, image = models.get_model(name), _image(side)
    is_video = name in models.list_models(models.video)
    return model, torch.stack([image.roll(n, 3) for n in range(8)], 2) if is_video else image


def timm(name, side, exported):
    from timm import create_model

    return create_model(name, exportable=exported), _image(side)


def ultralytics(name, side, exported):
    os.environ["YOLO_OFFLINE"] = "True"
    from ultralytics.nn.tasks import DetectionModel

    model = DetectionModel(f"{name}.yaml", verbose=False)
    model.model[-1].export, model.model[-1].format = True, "onnx"
    return model, _image(side)


def transformers(name, length, exported, **settings):
    import transformers as library

    config = library.AutoConfig.for_model(name, **settings)
    model = library.AutoModel.from_config(config, attn_implementation="eager" if exported else None)
    if model.main_input_name == "input_features":
        model, x = model.encoder, torch.randn(1, config.num_mel_bins, length)
    elif model.main_input_name == "input_values":
        x = torch.randn(1, length)
    elif model.main_input_name == "pixel_values":
        x = _image(length)
    else:
        x = torch.randint(config.vocab_size, (1, length))
    return Outputs(model, "last_hidden_state"), x


def diffusers(name, side, exported, **settings):
    import diffusers as library

    class Denoiser(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = getattr(library, name)(**settings)
            self.register_buffer("step", torch.tensor([10]))

        def forward(self, x):
            return self.model(x, self.step).sample

    return Denoiser(), _image(side)


@torch.no_grad()
def built(name, *, exported):
    """The module and its input. Unless it is to be `exported`, it uses PyTorch's fused attention
    wherever its library does. The weights are the same either way."""
    library, kind, size, *settings = ARCHITECTURES[name]
    torch.manual_seed(0)
    model, x = globals()[library](kind, size, exported, **dict(*settings))
    for parameter in model.parameters():
        if parameter.ndim > 1 and not parameter.any():  # Some start a branch or a head at zero.
            parameter.normal_(0, parameter[0].numel() ** -0.5)
    if any(isinstance(layer, nn.BatchNorm2d) for layer in model.modules()):
        normalize(model, lambda: model(_varied(x)))
    model.eval()
    return model, x


@torch.no_grad()
def export(name, path):
    model, x = built(name, exported=True)
    np.save(Path(path).with_suffix(".npy"), x.numpy())
    torch.onnx.export(model, (x,), path, input_names=["x"], dynamo=False, opset_version=18)


if __name__ == "__main__":
    export(*sys.argv[1:])
