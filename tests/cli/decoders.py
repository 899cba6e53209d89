"""Tiny seeded decoders with a tokenizer of bytes, in folders like those that exporters write."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

START, END, TURN = 256, 257, 258
TOKENS, WIDTH, CONTEXT = 264, 16, 400
"""As in real models, there are a few more logits than tokens."""
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}\n"
    "{{ message.role }}: {{ message.content }}<turn>{% endfor %}\n"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)

_PAST, _PRESENT = '"past_key_values.0.{}"', '"present.0.{}"'
_ATTENTION = {
    "concat": f"""
        q4 = Unsqueeze(q, one)  k4 = Unsqueeze(k, one)  v4 = Unsqueeze(v, one)
        {_PRESENT.format("key")} = Concat <axis = 2> ({_PAST.format("key")}, k4)
        {_PRESENT.format("value")} = Concat <axis = 2> ({_PAST.format("value")}, v4)
        keys = Transpose <perm = [0, 1, 3, 2]> ({_PRESENT.format("key")})
        scores = MatMul(q4, keys)
        counts = CumSum(attention_mask, axis)
        rows = Unsqueeze(position_ids, two)
        limits = Add(rows, one)
        seen = LessOrEqual(counts, limits)
        masked = Where(seen, scores, least)
        weights = Softmax(masked)
        mixed = MatMul(weights, {_PRESENT.format("value")})
        y = Squeeze(mixed, one)
    """,
    "grouped": f"""
        count = ReduceSum <keepdims = 0> (attention_mask, one)
        previous = Sub(count, one)
        last = Cast <to = 6> (previous)
        extents = Shape(attention_mask)
        extent = Gather(extents, axis)
        total = Cast <to = 6> (extent)
        y, {_PRESENT.format("key")}, {_PRESENT.format("value")} =
            com.microsoft.GroupQueryAttention <num_heads = 1, kv_num_heads = 1>
            (q, k, v, {_PAST.format("key")}, {_PAST.format("value")}, last, total)
    """,
}


def _save(text, path, **weights):
    header = '<ir_version: 9, opset_import: ["" : 19, "com.microsoft" : 1]>'
    model = onnx.parser.parse_model(f"{header} {text}")
    for name, array in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(array), name))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)


def write_decoder(path, kind="concat", seed=0):
    random = np.random.default_rng(seed)
    past, present = (
        ", ".join(f"float[batch, 1, {length}, {WIDTH}] {name.format(x)}" for x in ("key", "value"))
        for name, length in ((_PAST, "past"), (_PRESENT, "total"))
    )
    positions = "int64[batch, new] position_ids," if kind == "concat" else ""
    text = f"""
        tiny (int64[batch, new] input_ids, int64[batch, total] attention_mask, {positions} {past})
        => (float[batch, new, {TOKENS}] logits, {present})
        <int64[1] one = {{1}}, int64[1] two = {{2}}, int64 axis = {{1}}, float least = {{-1e30}}> {{
            x = Gather(table, input_ids)
            q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)
            {_ATTENTION[kind]}
            logits = MatMul(y, head)
        }}
    """
    head = random.normal(size=(WIDTH, TOKENS)) * (np.arange(TOKENS) < START)
    squares = {name: random.normal(size=(WIDTH, WIDTH)) / 2 for name in ("wq", "wk", "wv")}
    _save(text, path, table=random.normal(size=(TOKENS, WIDTH)), head=head, **squares)


def write_script(path, rows):
    """A model with no cache, whose logits at each position are a row. A number is a sure token."""
    text = f"""
        script (int64[batch, new] input_ids, int64[batch, new] position_ids)
        => (float[batch, new, {TOKENS}] logits) {{ logits = Gather(table, position_ids) }}
    """
    _save(text, path, table=[99 * np.eye(TOKENS)[x] if np.ndim(x) == 0 else x for x in rows])


def write_json(path, **settings):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(settings))


def write_tokenizer(folder, template=TEMPLATE):
    """Each byte is the token of its number, and a raw text starts with `START`."""
    plain = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [n for n in range(256) if n not in plain]
    vocabulary = {chr(n if n in plain else 256 + others.index(n)): n for n in range(256)}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    of_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    start = {"SpecialToken": {"id": "<s>", "type_id": 0}}
    text, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    write_json(
        Path(folder, "tokenizer.json"),
        version="1.0",
        added_tokens=[
            {"id": n, "content": content, "special": True, **flags}
            for n, content in enumerate(("<s>", "</s>", "<turn>"), START)
        ],
        pre_tokenizer=of_bytes,
        post_processor={
            "type": "TemplateProcessing",
            "single": [start, text],
            "pair": [start, text, second],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [START], "tokens": ["<s>"]}},
        },
        decoder=of_bytes,
        model={"type": "BPE", "vocab": vocabulary, "merges": []},
    )
    settings = {"bos_token": {"content": "<s>"}, "eos_token": "</s>", "chat_template": template}
    write_json(Path(folder, "tokenizer_config.json"), **settings)


def greedy_tokens(path, prompt, count):
    """By ONNX Runtime, which reads the whole text for each token."""
    session, tokens = onnxruntime.InferenceSession(path), list(prompt)
    for _ in range(count):
        ids, empty = np.array([tokens]), np.zeros((1, 1, 0, WIDTH), np.float32)
        known = {"input_ids": ids, "attention_mask": ids * 0 + 1}
        known["position_ids"] = np.arange(ids.size)[None]
        feeds = {x.name: known.get(x.name, empty) for x in session.get_inputs()}
        tokens.append(int(session.run(["logits"], feeds)[0][0, -1].argmax()))
    return tokens[len(prompt) :]
