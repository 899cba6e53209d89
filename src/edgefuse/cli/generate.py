"""`edgefuse generate`"""

from __future__ import annotations

import io
import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np

from edgefuse import limits
from edgefuse.cli import arguments, loading, terminal
from edgefuse.cli.language import chat, decoder, settings
from edgefuse.cli.language.folder import Folder, locate
from edgefuse.cli.language.sampling import Sampling
from edgefuse.cli.language.stops import Stops
from edgefuse.errors import InputError, ModelError

if TYPE_CHECKING:
    from tokenizers import CompiledTokenizer

SUMMARY = "answer a prompt with a language model"
EXAMPLES = """
  edgefuse generate smollm2-int4/ "Why is the sky blue?"
  edgefuse generate hf://owner/repo/onnx/model_q4.onnx "Name a colour." --temperature 0.8 --seed 1
  edgefuse generate smollm2-int4/ --system "Summarize the text." < letter.txt
  edgefuse generate gpt2/ "Once upon a time" --raw --stop . -n 40
"""


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a folder from optimum or onnxruntime-genai, hf://owner/repo, or a .onnx file in one",
    )
    parser.add_argument(
        "prompt", nargs="?", default="-", metavar="PROMPT", help="by default, standard input"
    )
    group = parser.add_argument_group("the text")
    group.add_argument("--system", metavar="TEXT", help="a system prompt")
    group.add_argument(
        "--raw", action="store_true", help="continue the prompt as it is, with no chat template"
    )
    group.add_argument(
        "-n",
        "--max-new-tokens",
        type=arguments.at_least(1),
        default=512,
        metavar="N",
        help="stop after this many (default: 512)",
    )
    group.add_argument(
        "--stop",
        action="append",
        default=[],
        metavar="TEXT",
        help="also stop before this text or special token; may be repeated",
    )
    group = parser.add_argument_group("sampling, by default as the model's folder says")
    group.add_argument("--greedy", action="store_true", help="always take the likeliest token")
    group.add_argument("--temperature", type=float, metavar="T", help="divide the logits by T")
    group.add_argument("--top-k", type=int, metavar="K", help="keep the K likeliest; 0 keeps all")
    group.add_argument(
        "--top-p", type=float, metavar="P", help="keep the likeliest until they add up to P"
    )
    group.add_argument(
        "--repetition-penalty", type=float, metavar="R", help="above 1, discourages repeats"
    )
    group.add_argument("--seed", type=arguments.at_least(0), metavar="N", help="to repeat a run")
    arguments.add_compilation(parser)
    parser.set_defaults(signature=None, tensor=None)


def _read_prompt(args: Namespace) -> str:
    prompt: str = args.prompt
    try:
        if prompt == "-":
            if sys.stdin is None:
                raise InputError("there is no prompt, and standard input is closed")
            if sys.stdin.isatty():
                terminal.note("Type the prompt, and then Ctrl-D.")
            stream = io.TextIOWrapper(sys.stdin.buffer, "utf-8-sig")
            prompt = stream.read(limits.MAX_PROMPT_CHARACTERS + 2).removesuffix("\n")
            stream.detach()
        f"{prompt}{args.system}".encode()
    except UnicodeError as error:
        raise InputError(f"the prompt is not UTF-8 text: {error}") from error
    if len(prompt) > limits.MAX_PROMPT_CHARACTERS:
        raise InputError(f"the prompt is over {limits.MAX_PROMPT_CHARACTERS:,} characters")
    if not prompt:
        raise InputError("the prompt is empty")
    return prompt


def _tokenizer(folder: Folder) -> CompiledTokenizer:
    from tokenizers import Tokenizer

    try:
        return Tokenizer.from_str(folder.text("tokenizer.json") or "").compile()
    except ValueError as error:
        raise ModelError(f"{folder.place('tokenizer.json')} is no tokenizer: {error}") from error


def _encode(args: Namespace, folder: Folder, tokenizer: CompiledTokenizer) -> list[int]:
    template = None if args.raw else chat.template_of(folder)
    if template is None and args.system is not None:
        cause = "--raw uses" if args.raw else f"{folder.address} has"
        raise InputError(f"--system needs a chat template, and {cause} none")
    text = _read_prompt(args)
    if template is not None:
        text = chat.render(template, chat.special_tokens(folder), text, args.system)
    elif not args.raw:
        terminal.note("The model has no chat template, so it continues the prompt.")
    try:
        # A template writes the token that starts a text itself.
        raw = template is None
        tokens = tokenizer.encode(text, add_special_tokens=raw, padding=None, truncation=None).ids
    except ValueError as error:
        raise InputError(f"the model's tokenizer cannot read the prompt: {error}") from error
    if not tokens:
        raise InputError("the model's tokenizer finds no token in the prompt")
    return tokens


def _sampling(args: Namespace, folder: Folder) -> Sampling:
    samples, sampling = settings.sampling(folder)
    given = {key: value for key in asdict(sampling) if (value := getattr(args, key)) is not None}
    asked = sorted(given.keys() - {"repetition_penalty"})
    if args.greedy and asked:
        raise InputError(f"--greedy does not sample, so --{asked[0].replace('_', '-')} is no use")
    if args.greedy or not (samples or asked):
        given["temperature"] = 0.0
    try:
        return replace(sampling, **given)
    except ValueError as error:
        raise InputError(f"--{str(error).replace('_', '-')}") from error


def _stop_tokens(args: Namespace, folder: Folder, tokenizer: CompiledTokenizer) -> set[int]:
    """Special tokens never appear in the text, so those that `--stop` names are among these."""
    names = {*args.stop, chat.special_tokens(folder).get("eos_token")}
    added = tokenizer.added_tokens
    return settings.stop_tokens(folder) | {n for n in added if added[n].content in names}


def _tokens(
    sequence: decoder.Decoder, prompt: list[int], sampling: Sampling, seed: int
) -> Iterator[int]:
    random, seen, new = np.random.default_rng(seed), set(prompt), prompt
    while True:
        new = [sampling.pick(sequence.extend(new), seen, random)]
        seen.update(new)
        yield new[0]


def _answer(
    tokens: Iterator[int],
    text_of: Callable[[int], str | None],
    stop_tokens: set[int],
    room: float,
    args: Namespace,
) -> dict[str, Any]:
    """Streams the text, and reports it with the reason for its end and the time that it took."""
    stops, pieces, found, times = Stops(args.stop), [], [], [time.perf_counter()]
    write = (lambda text: None) if args.json else terminal.stream
    ended = None
    try:
        while ended is None:
            found.append(next(tokens))
            times.append(time.perf_counter())
            if found[-1] in stop_tokens:
                ended = "stop token"
                break
            pieces.append(stops.release(text_of(found[-1]) or ""))
            write(pieces[-1])
            if stops.found:
                ended = "stop text"
            elif len(found) == args.max_new_tokens:
                ended = "maximum"
            elif len(found) == room:
                ended = "context length"
    finally:
        if found:
            write(f"{stops.held}\n")
    return {
        "text": "".join(pieces) + stops.held,
        "tokens": found,
        "ended": ended,
        "prompt_seconds": times[1] - times[0],
        "tokens_per_second": (len(found) - 1) / (times[-1] - times[1]) if found[1:] else None,
    }


def execute(args: Namespace) -> dict[str, Any]:
    if absent := [name for name in ("tokenizers", "jinja2") if not find_spec(name)]:
        extra = 'pip install ".[generate]"'
        raise InputError(f"generate needs {' and '.join(absent)}. In edgefuse's clone, run {extra}")
    if "" in args.stop:
        raise InputError("--stop needs some text")
    folder, args.model = locate(args.model)
    tokenizer, sampling = _tokenizer(folder), _sampling(args, folder)
    stop_tokens, context = _stop_tokens(args, folder, tokenizer), settings.context_length(folder)
    prompt = _encode(args, folder, tokenizer)
    if context and len(prompt) >= context:
        raise InputError(
            f"the prompt has {len(prompt):,} tokens, which leaves no room for an answer: "
            f"the model's context length is {context:,}"
        )
    file = loading.open_file(args)
    decoder.check(file, args.model)
    cached = decoder.has_cache(file)
    del file
    if not cached:
        terminal.note(
            "The model has no key-value cache, so it reads the whole text for each token."
        )
    with terminal.progress("Compiling"):
        model = loading.load(args, {}, state="auto" if cached else None)
    seed = int(np.random.default_rng().integers(1 << 31)) if args.seed is None else args.seed
    answer = _answer(
        _tokens(decoder.Decoder(model, cached), prompt, sampling, seed),
        tokenizer.decode_stream(prompt, skip_special_tokens=True).step,
        stop_tokens,
        context - len(prompt) if context else np.inf,
        args,
    )
    return {
        "model": args.model,
        **loading.placement(model),
        "sampling": {**asdict(sampling), "seed": seed} if sampling.temperature else None,
        "prompt_tokens": prompt,
        **answer,
        "status": 2 if answer["ended"] == "context length" else 0,
    }


def show(report: dict[str, Any], args: Namespace) -> None:
    read, written = len(report["prompt_tokens"]), len(report["tokens"])
    pace, rate = read / report["prompt_seconds"], report["tokens_per_second"]
    terminal.note(
        f"Read {terminal.counted(read, 'token')} at {pace:,.0f} tokens/s, "
        f"and wrote {written:,}{f' at {rate:,.1f} tokens/s' if rate else ''}, "
        f"on {loading.where(report)}."
    )
    if (sampling := report["sampling"]) and args.seed is None:
        terminal.note(f"--seed {sampling['seed']} repeats this answer.")
    if report["ended"] == "maximum":
        terminal.note("The answer is cut short. --max-new-tokens allows a longer one.")
    elif report["ended"] == "context length":
        limit = f"the model's context length of {read + written:,} tokens"
        terminal.note(f"InputError: the answer is cut short, because the text reached {limit}")
