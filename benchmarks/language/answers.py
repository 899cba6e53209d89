"""Checks a decoder's logits and perplexity against ONNX Runtime's."""

from pydoc_data.topics import topics

import numpy as np

from benchmarks.shapes.models import require
from conformance.onnx_models import TOLERANCE, error

COLUMNS = "Perplexity", "ONNX Runtime's", "Apart", "Over tokens", "Error", "ONNX Runtime's"
LEGEND = "The error of quantized logits is their RMS distance from the float ones."

_APART = 0.01
"""How far the two perplexities may be from each other."""
_PRECISION = _APART / 4
"""The standard error to which that is measured."""
_PASSAGE, _FEWEST_PASSAGES = 256, 16


def manual(folder):
    """Python's manual, in a model's tokens."""
    require("tokenizers")
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(folder / "tokenizer.json").compile()
    words = [word for _, topic in sorted(topics.items()) for word in topic.split()]
    return tokenizer.encode(" ".join(words)).ids


def logits_of(decoder, tokens):
    """Through two pieces of a prompt and then single tokens, which all take other kernels."""
    decoder.reset()
    half, most = len(tokens) // 2, len(tokens) * 7 // 8
    pieces = [tokens[:half], tokens[half:most], *([token] for token in tokens[most:])]
    return np.concatenate([decoder.feed(piece).copy() for piece in pieces])


def _loss(decoder, passage):
    """The logarithm of the perplexity."""
    decoder.reset()
    logits = decoder.feed(passage)[:-1]
    logits = logits - logits.max(axis=1, keepdims=True)
    chosen = logits[np.arange(len(logits)), passage[1:]]
    return float(np.mean(np.log(np.exp(logits).sum(axis=1)) - chosen))


def perplexities(ours, theirs, tokens):
    """Cells, and what is wrong.

    Where activations are quantized, rounding alone moves a passage's perplexity by up to 5% either
    way. So passages are read until the difference is known well enough, whatever it is.
    """
    losses = []
    for start in range(0, len(tokens) - _PASSAGE + 1, _PASSAGE):
        losses.append([_loss(each, tokens[start : start + _PASSAGE]) for each in (ours, theirs)])
        if len(losses) >= _FEWEST_PASSAGES and not _uncertainty(losses) > _PRECISION:
            break
    found, expected = np.exp(np.mean(losses, axis=0))
    apart = f"{found / expected - 1:+.2%} ± {_uncertainty(losses):.2%}"
    cells = [f"{found:.2f}", f"{expected:.2f}", apart, f"{len(losses) * _PASSAGE:,}"]
    is_near = abs(found / expected - 1) <= _APART
    return cells, [] if is_near else [f"the perplexity is {apart} from ONNX Runtime's"]


def _uncertainty(losses):
    return np.std(np.diff(losses), ddof=1) / np.sqrt(len(losses))


def errors(ours, theirs, exact):
    """Cells for these logits, and what is wrong. `exact` is None for a float model.

    Quantizing an activation magnifies its last bit, so two right runtimes differ about as much as
    either differs from the float answer. That distance is what can be compared.
    """
    if exact is None:
        found = error(ours, theirs)
        fault = f"the logits are {found:.1e} from ONNX Runtime's"
        return [f"{found:.0e}", ""], [] if found <= TOLERANCE else [fault]
    found, allowed = (np.sqrt(np.mean((x - exact) ** 2)) for x in (ours, theirs))
    fault = "the logits are further from the float ones than ONNX Runtime's are"
    return [f"{found:.3f}", f"{allowed:.3f}"], [] if found <= 1.25 * allowed else [fault]


def judge(bench, name, ours, theirs, exact, tokens):
    """The cells of `COLUMNS`. The decoder `exact` computes in float what the others approximate."""
    first = tokens[: _PASSAGE if bench.quick else 4 * _PASSAGE]
    logits = [each and logits_of(each, first) for each in (ours, theirs, exact)]
    checks = perplexities(ours, theirs, tokens), errors(*logits)
    bench.failures.extend(f"{name}: {fault}" for _, faults in checks for fault in faults)
    return [cell for cells, _ in checks for cell in cells]
