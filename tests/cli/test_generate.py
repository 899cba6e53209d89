"""`edgefuse generate`, on tiny decoders."""

import io
import shutil
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import edgefuse as ef
from edgefuse import limits
from edgefuse.cli.language.sampling import Sampling
from tests.cli.decoders import (
    CONTEXT,
    END,
    START,
    TOKENS,
    TURN,
    greedy_tokens,
    write_decoder,
    write_json,
    write_script,
    write_tokenizer,
)

pytest.importorskip("tokenizers", "1", exc_type=ImportError)
pytest.importorskip("jinja2")

RAW = ("generate", "m", "?", "--raw", "-b", "reference")
CHAT = ("generate", "m", "Hi", "-n", 1, "-b", "reference")


@pytest.fixture
def folder(edgefuse):
    """As optimum writes it."""
    write_decoder("m/model.onnx")
    write_tokenizer("m")
    write_json("m/config.json", max_position_embeddings=CONTEXT)


@pytest.fixture
def says(folder):
    """Replaces the model with one that gives these tokens after the prompt of `RAW`."""
    return lambda *rows: write_script("m/model.onnx", [0, *rows, END])


def stdin(monkeypatch, data):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))


@pytest.mark.parametrize("kind", ["concat", "grouped"])
def test_greedy_tokens_are_onnx_runtimes_and_a_long_prompt_goes_in_pieces(
    edgefuse, folder, kind, monkeypatch
):
    write_decoder("m/model.onnx", kind)
    lengths, run = [], ef.Model.run

    def watched(model, feeds):
        lengths.append(feeds["input_ids"].size)
        return run(model, feeds)

    monkeypatch.setattr(ef.Model, "run", watched)
    text = bytes(np.random.default_rng(0).integers(32, 127, 299, np.uint8))
    report = edgefuse.json("generate", "m", f"a{text.decode()}", "--raw", "-n", 12, "-b", "cpu")
    prompt = [START, *b"a", *text]
    assert report["prompt_tokens"] == prompt
    assert report["tokens"] == greedy_tokens("m/model.onnx", prompt, 12)
    assert len(set(report["tokens"])) > 4
    assert lengths == [256, 45] + [1] * 11


def test_the_template_frames_the_prompt_with_one_start_token(edgefuse, folder):
    report = edgefuse.json(*CHAT, "--system", "Be brief")
    turns = [*b"system: Be brief", TURN, *b"user: Hi", TURN, *b"assistant:"]
    assert report["prompt_tokens"] == [START, *turns]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{% generation %}{{ messages[0].content }}{% endgeneration %}", "Hi"),
        ("{% for n in range(5) %}{{ n }}{% break %}{% endfor %}", "0"),
        ("{{ {'b': '<é>', 'a': tools} | tojson }}", '{"b": "<é>", "a": null}'),
        ("  {% if strftime_now('%Y') | int > 2000 %}\nyes{% endif %}", "yes"),
    ],
)
def test_a_template_file_comes_first_and_has_what_transformers_offers(
    edgefuse, folder, template, expected
):
    Path("m/chat_template.jinja").write_text(template, "utf-8")
    assert bytes(edgefuse.json(*CHAT)["prompt_tokens"]).decode() == expected


def test_of_several_templates_the_default_is_used(edgefuse, folder):
    write_tokenizer("m", [{"name": "tools", "template": "a"}, {"name": "default", "template": "b"}])
    assert edgefuse.json(*CHAT)["prompt_tokens"] == [*b"b"]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "seconds",
        ),
        ("{{ ('a' * 2**31) | length }}", "512 MiB of memory"),
        ("{{ 'a' * 2**24 }}", "wrote over"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{% if %}", "Expected an expression"),
        ("{{ raise_exception('No system role\x1b[2J') }}", r"No system role\x1b[2J"),
    ],
)
def test_a_bad_template_is_an_error(edgefuse, folder, template, message, monkeypatch):
    monkeypatch.setattr(limits, "MAX_TEMPLATE_SECONDS", 1)
    write_tokenizer("m", template)
    error = edgefuse.error(*CHAT)
    assert error.startswith("ModelError: the model's chat template failed") and message in error


def test_a_model_with_no_template_continues_the_prompt(edgefuse, folder):
    write_tokenizer("m", None)
    assert "no chat template" in edgefuse(*CHAT).err
    assert edgefuse.json(*CHAT)["prompt_tokens"] == [START, *b"Hi"]
    assert "m has none" in edgefuse.error(*CHAT, "--system", "Be brief")


@pytest.mark.parametrize("data", [b"a\nb", b"a\nb\n", b"\xef\xbb\xbfa\r\nb\r\n"])
def test_the_prompt_can_come_from_standard_input(edgefuse, folder, monkeypatch, data):
    stdin(monkeypatch, data)
    report = edgefuse.json("generate", "m", "--raw", "-n", 1, "-b", "reference")
    assert report["prompt_tokens"] == [START, *b"a\nb"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\n", "is empty"),
        ("Hi".encode("utf-16"), "not UTF-8"),
        (b"a" * (CONTEXT - 1), "has 400 tokens, which leaves no room"),
        (b"a" * (limits.MAX_PROMPT_CHARACTERS + 1), "over 4,194,304 characters"),
    ],
    ids=["empty", "utf-16", "context", "limit"],
)
def test_a_bad_prompt_is_an_error(edgefuse, folder, monkeypatch, data, message):
    stdin(monkeypatch, data)
    assert message in edgefuse.error("generate", "m", "-", "--raw")


def test_text_is_streamed_in_whole_characters_and_without_control_codes(
    edgefuse, says, monkeypatch
):
    from edgefuse.cli import terminal

    text, pieces, stream = "é\t😀\x1b[2J\r\x9b\u202e\n", [], terminal.stream
    says(TURN, TOKENS - 1, *text.encode())
    monkeypatch.setattr(terminal, "stream", lambda piece: (pieces.append(piece), stream(piece)))
    status, out, err = edgefuse(*RAW)
    assert (status, out) == (0, "é\t😀\\x1b[2J\\r\\x9b\\u202e\n\n")
    assert list(filter(None, pieces)) == [*text, "\n"]
    assert "Read 2 tokens at" in err and "tokens/s, on reference" in err
    assert edgefuse.json(*RAW)["text"] == text


@pytest.mark.parametrize(
    ("more", "text", "ended"),
    [
        ([], "aab.abcd", "stop token"),
        (["-n", 3], "aab", "maximum"),
        (["--stop", "abc"], "aab.", "stop text"),
        (["--stop", "bc", "--stop", "b.a"], "aa", "stop text"),
        (["--stop", "cde"], "aab.abcd", "stop token"),
        (["--stop", "<turn>"], "aab.abc", "stop token"),
    ],
)
def test_where_the_answer_ends(edgefuse, says, more, text, ended):
    says(*b"aab.abc", TURN, *b"d")
    report = edgefuse.json(*RAW, *more)
    assert (report["text"], report["ended"]) == (text, ended)
    assert edgefuse(*RAW, *more).out == f"{text}\n"


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("generation_config.json", {"eos_token_id": [7, ord("b")]}),
        ("config.json", {"eos_token_id": ord("b")}),
        ("genai_config.json", {"model": {"eos_token_id": ord("b")}}),
    ],
)
def test_the_folder_names_stop_tokens(edgefuse, says, name, settings):
    says(*b"abc")
    write_json(f"m/{name}", **settings)
    assert edgefuse(*RAW).out == "a\n"


def test_settings_may_be_saved_by_another_program(edgefuse, says):
    says(*b"abc")
    Path("m/config.json").write_bytes(b'\xef\xbb\xbf{\r\n  "eos_token_id": 98.0\r\n}\r\n')
    assert edgefuse(*RAW).out == "a\n"


@pytest.mark.parametrize(
    ("name", "settings"),
    [("config.json", {"n_positions": 5}), ("genai_config.json", {"model": {"context_length": 5}})],
)
def test_reaching_the_context_length_keeps_the_text_and_is_an_error(edgefuse, says, name, settings):
    says(*b"abcdef")
    write_json(f"m/{name}", **settings)
    status, out, err = edgefuse(*RAW)
    assert (status, out) == (2, "abc\n")
    assert "context length of 5 tokens" in err.splitlines()[-1]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"temperature": 0}, {1: 1}),
        ({}, {0: 2, 1: 8, 2: 0.25, 3: 4}),
        ({"temperature": 0.5}, {0: 4, 1: 64, 2: 1 / 16, 3: 16}),
        ({"temperature": 1e-320}, {0: 0, 1: 1, 2: 0, 3: 0}),
        ({"top_k": 2}, {1: 8, 3: 4}),
        ({"top_p": 0.85}, {1: 8, 3: 4, 0: 2}),
        ({"top_p": 0.85, "top_k": 3}, {1: 8, 3: 4}),
        ({"top_p": 0}, {1: 1}),
        ({"repetition_penalty": 3}, {0: 2, 1: 2, 2: 1 / 64, 3: 4}),
        ({"repetition_penalty": 3, "temperature": 0}, {3: 1}),
    ],
)
def test_the_probabilities_of_sampling(settings, expected):
    logits = np.log(np.float32([2, 8, 0.25, 4]))
    found = dict(zip(*Sampling(**settings).candidates(logits, {1, 2}), strict=True))
    assert found == pytest.approx({n: x / sum(expected.values()) for n, x in expected.items()})


def test_sampling_follows_the_folder_the_options_and_the_seed(edgefuse, says):
    row = np.full(TOKENS, -np.inf)
    row[[*b"abc"]] = np.log([6, 3, 1])
    says(*[row] * 200)
    assert edgefuse.json(*RAW)["text"] == "a" * 200
    assert set(edgefuse.json(*RAW, "--temperature", 1, "--seed", 0)["text"]) == set("abc")
    write_json("m/generation_config.json", do_sample=True, top_k=2)
    counts = Counter(edgefuse.json(*RAW, "--seed", 0)["text"])
    assert counts.keys() == set("ab") and 110 < counts["a"] < 155
    first, second = (edgefuse.json(*RAW, "-n", 60) for _ in range(2))
    again = edgefuse.json(*RAW, "-n", 60, "--seed", first["sampling"]["seed"])
    assert again["text"] == first["text"] != second["text"]
    assert edgefuse.json(*RAW, "-n", 3, "--greedy", "--repetition-penalty", 2)["text"] == "aba"


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--top-p", 90], "--top-p must be from 0 to 1"),
        (["--temperature", "nan"], "--temperature must be 0 or more"),
        (["--repetition-penalty", 0], "--repetition-penalty must be above 0"),
        (["--greedy", "--top-k", 3], "--greedy does not sample"),
        (["--system", "Be brief"], "--raw uses none"),
        (["--stop", ""], "--stop needs some text"),
    ],
)
def test_a_bad_option_is_an_error(edgefuse, folder, more, message):
    assert message in edgefuse.error(*RAW, *more)


def test_logits_that_are_not_numbers_are_an_error(edgefuse, says):
    says(np.full(TOKENS, np.nan))
    assert "logits include nan" in edgefuse.error(*RAW)


@pytest.fixture(params=["m", "hf://a/b", "hf://a/b@v2/"])
def repository(request, edgefuse, monkeypatch):
    """The address of a folder that is laid out as onnx-community's are."""
    write_tokenizer("m")
    for name, token in (("model", b"a"), ("model_q4", b"b")):
        write_script(f"m/onnx/{name}.onnx", [0, *token, END])

    def list_repo_files(repository, *, repo_type, revision):
        return [path.relative_to("m").as_posix() for path in Path("m").rglob("*.*")]

    monkeypatch.setattr("huggingface_hub.list_repo_files", list_repo_files)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda _, name, **__: f"m/{name}")
    return request.param


def test_one_of_several_models_is_chosen(edgefuse, repository):
    def answer(below):
        return edgefuse("generate", repository.rstrip("/") + below, *RAW[2:])

    _, out, err = edgefuse("generate", repository, *RAW[2:])
    assert out == "a\n" and "Using onnx/model.onnx" in err and "onnx/model_q4.onnx" in err
    assert (answer("/onnx").out, answer("/onnx/model_q4.onnx").out) == ("a\n", "b\n")
    Path("m/onnx/model.onnx").rename("m/onnx/model_int8.onnx")
    assert "Add one to the address: onnx/model_int8.onnx, onnx/model_q4.onnx" in answer("").err
    write_json("m/genai_config.json", model={"decoder": {"filename": "onnx/model_q4.onnx"}})
    assert answer("").out == "b\n"
    Path("m/tokenizer.json").unlink()
    assert "no tokenizer.json" in answer("").err


def test_a_cached_repository_is_listed_when_the_hub_cannot_be_asked(edgefuse, says, monkeypatch):
    def unreachable(*_, **__):
        raise ConnectionError("no network")

    says(*b"a")
    cached = Path("cache/models--a--b")
    shutil.copytree("m", cached / "snapshots" / ("0" * 40))
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("0" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "cache")
    monkeypatch.setattr("huggingface_hub.list_repo_files", unreachable)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda _, name, **__: f"m/{name}")
    assert edgefuse("generate", "hf://a/b", *RAW[2:]).out == "a\n"
    assert "cannot list the files of hf://a/c: no network" in edgefuse.error("generate", "hf://a/c")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.onnx", None, "has no .onnx file. Export the model first"),
        ("tokenizer.json", None, "no tokenizer.json beside m/model.onnx"),
        ("tokenizer.json", "{}", "m/tokenizer.json is no tokenizer"),
        ("config.json", "{", "m/config.json is not valid JSON"),
        ("config.json", '{"is_encoder_decoder": true}', "has an encoder too"),
        ("config.json", '{"max_position_embeddings": "8k"}', "embeddings cannot be '8k'"),
        ("generation_config.json", '{"top_p": 7}', "json: top_p must be from 0 to 1"),
        ("generation_config.json", '{"eos_token_id": [[1]]}', "eos_token_id cannot be"),
    ],
)
def test_a_wrong_folder_is_an_error(edgefuse, folder, name, content, message):
    path = Path("m", name)
    path.unlink() if content is None else path.write_text(content)
    assert message in edgefuse.error(*RAW)


def test_a_wrong_address_or_model_is_an_error(edgefuse, folder, write_model):
    assert "cannot read the folder absent" in edgefuse.error("generate", "absent", "Hi")
    assert "there is no file m/q4.onnx" in edgefuse.error("generate", "m/q4.onnx", "Hi")
    write_model("g (float[1] x) => (float[1] y) { y = Relu(x) }", "m/model.onnx")
    assert "it has no input called input_ids" in edgefuse.error(*RAW)


def test_a_missing_library_names_the_extra(edgefuse, folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "jinja2", None)
    assert 'needs jinja2. In edgefuse\'s clone, run pip install ".[generate]"' in edgefuse.error(
        *RAW
    )
