"""Non-maximum suppression, in NumPy. Boxes are float32 rows of `(ymin, xmin, ymax, xmax)`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from edgefuse.dtypes import Array

_BATCH = 48
"""Candidates compared at once. A detector keeps few boxes, so one batch is mostly enough."""


def overlaps(a: Array, b: Array) -> Array:
    """The intersection over union of each box of `a` with each of `b`; zero for an empty box."""
    top, left, bottom, right = a.T[:, :, None]
    other_top, other_left, other_bottom, other_right = np.ascontiguousarray(b.T)
    heights = np.minimum(bottom, other_bottom) - np.maximum(top, other_top)
    widths = np.minimum(right, other_right) - np.maximum(left, other_left)
    shared = np.maximum(heights, 0) * np.maximum(widths, 0)
    areas = (bottom - top) * (right - left)
    union = areas + (other_bottom - other_top) * (other_right - other_left) - shared
    return np.divide(shared, union, out=np.zeros_like(shared), where=union > 0)  # type: ignore[no-any-return]


def _best_first(scores: Array, lowest: float) -> Iterator[Array]:
    """Batches of the positions that score at least `lowest`, best first; ties keep their order.

    Sorting goes only as far as the caller reads.
    """
    waiting, count = np.flatnonzero(scores >= lowest), _BATCH
    while len(waiting):
        losses = -scores[waiting]
        rank = min(count, len(waiting)) - 1
        leading = losses <= np.partition(losses, rank)[rank]
        order = waiting[leading][np.argsort(losses[leading], kind="stable")]
        for start in range(0, len(order), _BATCH):
            yield order[start : start + _BATCH]
        waiting, count = waiting[~leading], count * 8


@dataclass(frozen=True)
class Suppression:
    """Keeps the best boxes, less those that overlap a better one of their class."""

    lowest_score: float
    most_overlap: float
    most_kept: int
    most_per_class: int

    def select(self, scores: Array, boxes_at: Callable[[Array], Array]) -> tuple[Array, Array]:
        """The flat positions kept of `scores (classes, boxes)`, and their boxes."""
        kept: list[int] = []
        kept_boxes = np.empty((0, 4), np.float32)
        taken: Counter[int] = Counter()
        for batch in _best_first(scores.ravel(), self.lowest_score):
            classes, anchors = np.divmod(batch, scores.shape[1])
            boxes = boxes_at(anchors)
            earlier = len(kept)
            apart = ~(overlaps(np.concatenate([kept_boxes, boxes]), boxes) > self.most_overlap)
            if len(scores) > 1:
                apart |= (np.array([*kept, *batch]) // scores.shape[1])[:, None] != classes
            alive: Array = np.logical_and.reduce(apart[:earlier])
            chosen: list[int] = []
            for n, label in enumerate(classes.tolist()):
                if earlier + len(chosen) == self.most_kept:
                    break
                if alive[n] and taken[label] < self.most_per_class:
                    chosen.append(n)
                    taken[label] += 1
                    alive &= apart[earlier + n]
            kept += batch[chosen].tolist()
            kept_boxes = np.concatenate([kept_boxes, boxes[chosen]])
            if len(kept) == self.most_kept:
                break
        return np.array(kept, np.intp), kept_boxes


def soft_select(
    corners: Array, scores: Array, count: int, overlap: float, score: float, sigma: float
) -> tuple[list[int], list[float]]:
    """Up to `count` boxes that score above `score`, and their scores when they were chosen.

    Each choice drops the boxes that overlap it by `overlap` or more. With a positive `sigma` it
    also lowers the others' scores by a Gaussian of their overlap. Any two opposite corners do.
    """
    pairs = corners.reshape(-1, 2, 2)
    waiting = np.flatnonzero(scores > score)
    boxes = np.concatenate([pairs.min(1), pairs.max(1)], 1)[waiting]
    scores = scores[waiting]
    chosen: list[int] = []
    chosen_scores: list[float] = []
    while len(waiting) and len(chosen) < count:
        best = int(scores.argmax())
        chosen.append(int(waiting[best]))
        chosen_scores.append(float(scores[best]))
        (shared,) = overlaps(boxes[best : best + 1], boxes)
        if sigma > 0:
            scores = scores * np.exp(np.float32(-0.5 / sigma) * shared * shared)
        alive = (shared < overlap) & (scores > score)
        alive[best] = False
        waiting, boxes, scores = waiting[alive], boxes[alive], scores[alive]
    return chosen, chosen_scores
