"""Seeded inputs. A `seed` picks the sizes, so that a restart meets other sizes."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from benchmarks.shapes import frames, graphs
from benchmarks.shapes.models import given
from conformance import onnx_models

_WORDS = """
the a morning river station window letter garden market bridge number evening paper harbour train
small quiet yellow early distant heavy opens carries follows reaches crosses waits beside under
after before every seven twenty and with from table kitchen mountain report summer village
"""


def _words(random, count):
    return " ".join(random.choice(_WORDS.split(), count)).capitalize()


def sentences(count, seed):
    random = np.random.default_rng(seed)
    return [f"{_words(random, random.integers(5, 20))}." for _ in range(count)]


def pages(count, seed):
    random = np.random.default_rng(seed)
    for _ in range(count):
        width, height = random.integers(600, 1200, 2).tolist()
        page = Image.new("RGB", (width, height), "white")
        for top in range(30, height - 60, int(random.integers(60, 120))):
            font = ImageFont.load_default(int(random.integers(18, 30)))
            line = _words(random, random.integers(1, width // 110))
            ImageDraw.Draw(page).text((30, top), line, "black", font)
        yield np.array(page)


def decoding(path, steps, seed):
    """A prompt and the steps after it. ONNX Runtime picks the tokens, so all runtimes agree."""
    prompt = np.random.default_rng(seed).integers(100, 20_000, 7 + 6 * seed)
    feeds, run = onnx_models.decoding(steps, prompt, 3), onnx_models.session(path, optimized=True)
    yield (feed := next(feeds))
    for _ in range(steps):
        yield (feed := feeds.send(run(feed)))


def video(path, shape, count, seed):
    """Frames in which the detector finds nothing, one object and several, in turn."""
    run, found = onnx_models.session(path, optimized=True), ([], [], [])
    for number in range(frames.FRAMES):
        feed = {"images": frames.frame(number, shape)}
        outputs = run(feed)
        scores = outputs["scores"] if "scores" in outputs else outputs["detections"][..., 4]
        found[min(np.count_nonzero(scores), 2)].append(feed)
    if not all(found):
        raise ValueError(f"{path} does not find none, one and several objects in the frames")
    for n in range(seed, seed + count):
        yield found[n % 3][n // 3 % len(found[n % 3])]


def filtered(count, seed):
    """Rows with none to three positive items each."""
    random = np.random.default_rng(seed)
    for _ in range(count):
        x = -random.uniform(1, 2, (graphs.FILTERS, 64)).astype(np.float32)
        for row in x:
            row[random.choice(row.size, random.integers(4), replace=False)] *= -1
        yield {"x": x}


def tails(count, seed):
    for k in np.random.default_rng(seed).permutation(256)[:count]:
        yield {"x": onnx_models.uniform(256, 16), "k": np.array([k])}


def crowds(count, seed):
    """4K frames with one more face in each. The faces differ in size, so no two scores tie."""
    photo = Image.open(given("astronaut.png")).convert("RGB")
    canvas = Image.new("RGB", (3840 + 256 * seed, 2176), "gray")
    for n in range(count):
        canvas.paste(photo.resize((400 + 70 * n,) * 2), (750 * n, 300 * n))
        blue_first = np.array(canvas, np.float32).transpose(2, 0, 1)[None, ::-1]
        yield {"input": np.ascontiguousarray(blue_first)}


def candidates(boxes, classes, count):
    """Boxes in clusters, and scores of which `count` pass the threshold."""
    random = np.random.default_rng(count)
    objects = random.uniform(0, 2000, (max(count // 10, 1), 2))
    corners = random.choice(objects, boxes) + random.normal(0, 6, (boxes, 2))
    corners = np.concatenate([corners, corners + random.uniform(60, 90, (boxes, 2))], 1)
    scores = random.uniform(0, 0.2, (1, classes, boxes)).astype(np.float32)
    chosen = random.choice(boxes, count, replace=False)
    scores[0, random.integers(min(classes, 5), size=count), chosen] = np.linspace(0.3, 1, count)
    return {"boxes": corners[None].astype(np.float32), "scores": scores}


SIZED = {
    "minilm": onnx_models.sentence,
    "yunet": lambda size: {"input": onnx_models.uniform(1, 3, *size) * 255},
    "ocr_recognizer": lambda size: {"x": onnx_models.uniform(size[0], 3, 48, size[1]) * 2 - 1},
    "wav2vec2": lambda samples: {"input_values": onnx_models.uniform(1, samples) * 2 - 1},
    "piper": onnx_models.phonemes,
    "deep": lambda rows: {"x": onnx_models.uniform(rows, 32)},
}
"""For each model, what makes a feed of a given size."""
