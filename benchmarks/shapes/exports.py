"""The models that PyTorch exports: `python -m benchmarks.shapes.exports NAME FILE`."""

import math
import sys

import torch
import torchvision
import transformers
from torch import nn

from benchmarks.shapes import frames
from benchmarks.shapes.yolo import CONFIDENCE, Yolo
from conformance.onnx_export import Outputs, export, with_past


def _speech(model):
    axes = {"input_values": {1: "samples"}}
    return Outputs(model, "logits"), (torch.rand(1, 8000),), axes, ["logits"]


def wav2vec2():
    return _speech(transformers.Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h"))


def wav2vec2_seeded():
    return _speech(transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config()))


def decoder():
    """Six layers of SmolLM2-135M's thirty, with seeded weights and its tied embedding."""
    config = transformers.LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=6,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
    )
    return with_past(transformers.LlamaForCausalLM(config), heads=3)


def _frames(shape):
    return [torch.from_numpy(frames.frame(n, shape)) for n in range(frames.FRAMES)]


def normalize(model, run):
    """Gives each batch norm the statistics of one run, so that a frame's signal reaches the head.

    A bias of one keeps most units on the linear side, where rounding errors do not grow.
    """
    model.eval()
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.train().momentum = 1
            layer.bias.fill_(1)
    run()
    model.eval()


def _threshold(margins):
    """What two margins for each frame exceed, in the widest gap nearby: rounding crosses none."""
    nearby = margins.flatten().topk(2 * frames.FRAMES).values[-frames.FRAMES // 2 :]
    widest = nearby.diff().argmin()
    return nearby[widest : widest + 2].mean()


def yolo():
    model, images = Yolo(), _frames(frames.YOLO)
    normalize(model, lambda: model.predict(images[0]))
    logits = torch.stack([model.predict(x)[1].amax(-1) for x in images])
    excess = _threshold(logits) - math.log(CONFIDENCE / (1 - CONFIDENCE))
    for head in model.classes:
        head[-1].bias -= excess
    return model, (images[0],), {"images": {}}, ["detections"]


def ssdlite():
    model = torchvision.models.detection.ssdlite320_mobilenet_v3_large(
        weights_backbone=None, score_thresh=0.5
    )
    images, heads = _frames(frames.SSDLITE), model.head.classification_head.module_list
    for head in heads:
        head[-1].weight *= 8  # So that one class can outweigh all the others.

    def logits(batch):
        features = model.backbone(model.transform(list(batch))[0].tensors)
        return model.head(list(features.values()))["cls_logits"].double()

    normalize(model, lambda: logits(torch.cat(images)))
    scores = logits(torch.cat(images))
    # The softmax gives a class over a half if it outweighs the rest, the background included.
    objects = scores[..., 1:].exp()
    lead = (2 * objects.amax(-1) - objects.sum(-1)).clamp(min=0)
    excess = _threshold(lead.log() - scores[..., 0])
    for head in heads:
        head[-1].bias[:: scores.shape[-1]] += excess
    return model, (images[0],), {"images": {}}, ["boxes", "scores", "labels"]


if __name__ == "__main__":
    name, path = sys.argv[1:]
    builds = {x.__name__: x for x in (wav2vec2, wav2vec2_seeded, decoder, yolo, ssdlite)}
    torch.manual_seed(0)
    with torch.no_grad():
        export(path, *builds[name](), dynamo=False)
