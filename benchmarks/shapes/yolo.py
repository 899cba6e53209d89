"""A detector with YOLOv8n's layers, which filters and suppresses its boxes in the graph."""

import torch
import torchvision
from torch import nn
from torch.nn import functional

CONFIDENCE, OVERLAP, MOST_DETECTIONS = 0.25, 0.45, 300
CLASSES, BINS, STRIDES = 80, 16, (8, 16, 32)


def conv(inputs, outputs, size=1, stride=1):
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.SiLU())


class CrossStage(nn.Module):
    """Half of the channels go through a chain of blocks, and every block's result is kept."""

    def __init__(self, inputs, outputs, depth=1, residual=False):
        super().__init__()
        half, self.residual = outputs // 2, residual
        self.widen, self.mix = conv(inputs, outputs), conv((2 + depth) * half, outputs)
        self.blocks = nn.ModuleList(
            nn.Sequential(conv(half, half, 3), conv(half, half, 3)) for _ in range(depth)
        )

    def forward(self, x):
        parts = list(self.widen(x).chunk(2, 1))
        for block in self.blocks:
            parts.append(parts[-1] + block(parts[-1]) if self.residual else block(parts[-1]))
        return self.mix(torch.cat(parts, 1))


class PoolingPyramid(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.narrow, self.mix = conv(channels, channels // 2), conv(2 * channels, channels)

    def forward(self, x):
        parts = [self.narrow(x)]
        for _ in range(3):
            parts.append(functional.max_pool2d(parts[-1], 5, 1, 2))
        return self.mix(torch.cat(parts, 1))


def stage(inputs, depth):
    outputs = 2 * inputs
    return nn.Sequential(conv(inputs, outputs, 3, 2), CrossStage(outputs, outputs, depth, True))


def heads(outputs):
    return nn.ModuleList(
        nn.Sequential(
            conv(n, outputs, 3), conv(outputs, outputs, 3), nn.Conv2d(outputs, outputs, 1)
        )
        for n in (64, 128, 256)
    )


def centres(height, width):
    rows, columns = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    return torch.stack([columns, rows], -1).reshape(-1, 2) + 0.5


class Yolo(nn.Module):
    def __init__(self):
        super().__init__()
        self.fine = nn.Sequential(conv(3, 16, 3, 2), stage(16, 1), stage(32, 2))
        self.middle = stage(64, 2)
        self.coarse = nn.Sequential(stage(128, 1), PoolingPyramid(256))
        self.up = nn.ModuleList([CrossStage(384, 128), CrossStage(192, 64)])
        self.shrink = nn.ModuleList([conv(64, 64, 3, 2), conv(128, 128, 3, 2)])
        self.down = nn.ModuleList([CrossStage(192, 128), CrossStage(384, 256)])
        self.sides, self.classes = heads(4 * BINS), heads(CLASSES)

    def features(self, image):
        fine = self.fine(image)
        middle = self.middle(fine)
        coarse = self.coarse(middle)
        middle = self.up[0](torch.cat([functional.interpolate(coarse, scale_factor=2), middle], 1))
        fine = self.up[1](torch.cat([functional.interpolate(middle, scale_factor=2), fine], 1))
        middle = self.down[0](torch.cat([self.shrink[0](fine), middle], 1))
        return fine, middle, self.down[1](torch.cat([self.shrink[1](middle), coarse], 1))

    def predict(self, image):
        """The corners and the class logits of every anchor."""
        boxes, logits = [], []
        for x, stride, sides, classes in zip(
            self.features(image), STRIDES, self.sides, self.classes, strict=True
        ):
            bins = sides(x).reshape(4, BINS, -1).permute(2, 0, 1).softmax(-1)
            reach = bins @ torch.arange(BINS, dtype=torch.float32)
            centre = centres(*map(int, x.shape[2:]))
            boxes.append(torch.cat([centre - reach[:, :2], centre + reach[:, 2:]], 1) * stride)
            logits.append(classes(x).reshape(CLASSES, -1).t())
        return torch.cat(boxes), torch.cat(logits)

    def forward(self, image):
        """Rows of corners, score and class, padded with zeros."""
        boxes, logits = self.predict(image)
        scores, classes = logits.sigmoid().max(-1, keepdim=True)
        rows = torch.cat([boxes, scores, classes.float()], 1)[scores[:, 0] > CONFIDENCE]
        apart = rows[:, :4] + rows[:, 5:] * 2048  # Boxes of different classes never overlap.
        rows = rows[torchvision.ops.nms(apart, rows[:, 4], OVERLAP)[:MOST_DETECTIONS]]
        return functional.pad(rows, (0, 0, 0, MOST_DETECTIONS - rows.shape[0]))[None]
