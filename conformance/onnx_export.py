"""Exports four Hugging Face models with both of PyTorch's exporters, for `onnx_models.py`.

pip install torch transformers timm onnx onnxscript    # In an environment of its own.
python conformance/onnx_export.py FOLDER
"""

import argparse
from pathlib import Path

import torch
import transformers


class Outputs(torch.nn.Module):
    """A model that takes one tensor, and returns the named fields of its result."""

    def __init__(self, model, *fields):
        super().__init__()
        self.model, self.fields = model, fields

    def forward(self, x):
        result = self.model(x)
        return tuple(result[field] for field in self.fields)


class Decoder(torch.nn.Module):
    """A language model whose key-value cache is plain tensors: a key and a value for each layer."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, past):
        cache = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        result = self.model(input_ids, attention_mask=attention_mask, past_key_values=cache)
        layers = result.past_key_values.layers
        return result.logits, *(x for layer in layers for x in (layer.keys, layer.values))


def vit():
    model = transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    image = torch.rand(2, 3, 224, 224)
    return Outputs(model, "logits"), (image,), {"pixel_values": {0: "batch"}}, ["logits"]


def detr():
    model = transformers.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    axes, outputs = {"pixel_values": {2: "height", 3: "width"}}, ["logits", "pred_boxes"]
    return Outputs(model, *outputs), (torch.rand(1, 3, 224, 288),), axes, outputs


def whisper():
    encoder = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    axes, outputs = {"input_features": {0: "batch"}}, ["last_hidden_state"]
    return Outputs(encoder, *outputs), (torch.rand(2, 80, 3000),), axes, outputs


def distilgpt2():
    return with_past(transformers.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2"), 12)


def with_past(model, heads):
    """A language model of six layers, whose heads have 64 features."""
    names = [f"{layer}.{part}" for layer in range(6) for part in ("key", "value")]
    past = [torch.rand(1, heads, 5, 64) for _ in names]
    example = torch.arange(3)[None], torch.ones(1, 8, dtype=torch.int64), past
    axes = {"input_ids": {1: "tokens"}, "attention_mask": {1: "total"}}
    axes |= {f"past.{name}": {2: "past"} for name in names}
    return Decoder(model), example, axes, ["logits", *(f"present.{name}" for name in names)]


def export(path, module, example, axes, outputs, dynamo):
    if dynamo:
        shapes = iter([dict.fromkeys(named, torch.export.Dim.AUTO) for named in axes.values()])
        nested = [
            [next(shapes) for _ in x] if isinstance(x, list) else next(shapes) for x in example
        ]
        dynamic = {"dynamic_shapes": tuple(nested)}
    else:
        dynamic = {"dynamic_axes": axes, "opset_version": 17}
    names = {"input_names": list(axes), "output_names": outputs}
    torch.onnx.export(module.eval(), example, path, dynamo=dynamo, **names, **dynamic)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="", help="export the files whose names contain this")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for build in (vit, detr, whisper, distilgpt2):
        for exporter in ("torchscript", "dynamo"):
            path = arguments.folder / f"{build.__name__}_{exporter}.onnx"
            if arguments.only in path.name:
                with torch.no_grad():
                    export(path, *build(), dynamo=exporter == "dynamo")


if __name__ == "__main__":
    main()
