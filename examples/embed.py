"""Ranks sentences by how near they are in meaning to a question, with MiniLM from the hub.

pip install "tokenizers>=1"
python examples/embed.py "What do cats eat?" "Feed kittens meat." "The train is late."
"""

import argparse

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer

import edgefuse as ef

REPOSITORY = "Xenova/all-MiniLM-L6-v2"


def embed(model, tokenizer, sentences):
    """A unit vector for each sentence: the mean over its tokens."""
    # Padded to the longest sentence only: the model takes any length.
    encodings = tokenizer.encode_batch(sentences, padding=Padding())
    mask = np.array([encoding.attention_mask for encoding in encodings], np.int64)
    feeds = {
        "input_ids": np.array([encoding.ids for encoding in encodings], np.int64),
        "attention_mask": mask,
        "token_type_ids": np.zeros_like(mask),
    }
    tokens = model.run(feeds)["last_hidden_state"]
    sums = (tokens * mask[..., None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("question")
    parser.add_argument("sentences", nargs="+")
    parser.add_argument("--backend", default="auto")
    args = parser.parse_args()

    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    model = ef.load(f"hf://{REPOSITORY}/onnx/model.onnx", args.backend)

    vectors = embed(model, tokenizer, [args.question, *args.sentences])
    similarities = vectors[1:] @ vectors[0]
    for index in np.argsort(-similarities):
        print(f"{similarities[index]:6.3f}  {args.sentences[index]}")


if __name__ == "__main__":
    main()
