"""Writes down the speech in a sound file, of any length, with Whisper.

pip install "tokenizers>=1"
python examples/transcribe.py talk.wav
python examples/transcribe.py talk.wav --language de --model whisper-base/

`optimum-cli export onnx --model openai/whisper-base whisper-base/` makes such a folder.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import soundfile
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

import edgefuse as ef

REPOSITORY = "Xenova/whisper-tiny"
ENCODER, DECODER = "encoder_model.onnx", "decoder_model_merged.onnx"
RATE, WINDOW, FRAME, HOP = 16_000, 30, 400, 160
"""Whisper hears 30 seconds at a time, as spectra of 400 samples, one every 160."""


def windows(sound):
    """The sound in parts that fit a window, as one channel at Whisper's rate."""
    rate, wave = sound.samplerate, np.empty(0, np.float32)
    while True:
        channels = sound.read(WINDOW * rate + 1 - len(wave), "float32", always_2d=True)
        wave = np.concatenate([wave, channels.mean(axis=1)])
        if not len(wave):
            return
        end = len(wave)
        if end > WINDOW * rate:
            # So as not to cut a word, end in the quietest tenth of a second from 20 s to 28 s.
            tenths = np.array_split(wave[20 * rate : 28 * rate], 80)
            end = 20 * rate + int((np.argmin([x.var() for x in tenths]) + 0.5) * rate / 10)
        part, wave = wave[:end], wave[end:]
        length = max(1, round(end * RATE / rate))
        yield np.fft.irfft(np.fft.rfft(part), length) * (length / end)


def mel_filters(count):
    """Triangles of equal area, on Slaney's scale: linear up to 1 kHz, and then logarithmic."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2000) / step, count + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) * step))[:, None]
    low, middle, high = edges[:-2], edges[1:-1], edges[2:]
    hertz = np.fft.rfftfreq(FRAME, 1 / RATE)
    sides = np.minimum((hertz - low) / (middle - low), (high - hertz) / (high - middle))
    return np.maximum(sides, 0) * 2 / (high - low)


def features(wave, count):
    """The log-mel spectrogram of one window."""
    wave = np.pad(np.pad(wave, (0, WINDOW * RATE - len(wave))), FRAME // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(wave, FRAME)[:-1:HOP]
    power = np.abs(np.fft.rfft(frames * np.hanning(FRAME + 1)[:-1])) ** 2
    logs = np.log10(np.maximum(mel_filters(count) @ power.T, 1e-10))
    return (np.maximum(logs, logs.max() - 8)[None] / 4 + 1).astype(np.float32)


class Whisper:
    def __init__(self, folder, load):
        self.config = json.loads((folder / "generation_config.json").read_text())
        sizes = json.loads((folder / "config.json").read_text())
        self.mels = sizes["num_mel_bins"]
        below = folder / "onnx" if (folder / "onnx").is_dir() else folder
        # Some exports also return attention's scores, which are dear to store.
        self.encoder = load(below / ENCODER, outputs=["last_hidden_state"])
        kinds = "decoder.key", "decoder.value", "encoder.key", "encoder.value"
        cache = [f"present.{n}.{kind}" for n in range(sizes["decoder_layers"]) for kind in kinds]
        # The keys and values of the text so far stay in the model.
        self.decoder = load(below / DECODER, outputs=["logits", *cache], state="auto")

    def tokens(self, spectrogram, language=None):
        """Those of the text in one window, always taking the likeliest."""
        config = self.config
        heard = self.encoder.run([spectrogram])["last_hidden_state"]
        feeds = {"encoder_hidden_states": heard, "use_cache_branch": np.array([False])}
        # The keys and values of the sound are computed at the first step, and passed to the others.
        past = [x for x in self.decoder.inputs if x.name.startswith("past")]
        unread = np.zeros((1, past[0].shape[1], heard.shape[1], past[0].shape[3]), heard.dtype)
        feeds |= {x.name: unread for x in past}

        def step(token):
            results = self.decoder.run({**feeds, "input_ids": np.array([[token]])})
            if not feeds["use_cache_branch"]:
                for x in past:
                    feeds[x.name] = results[x.name.replace("past_key_values", "present")]
                feeds["use_cache_branch"] = np.array([True])
            return results["logits"][0, -1]

        self.decoder.reset()
        logits, prompt = step(config["decoder_start_token_id"]), []
        if languages := config.get("lang_to_id"):
            likeliest = max(languages.values(), key=lambda token: logits[token])
            prompt.append(languages[f"<|{language}|>"] if language else likeliest)
            prompt.append(config["task_to_id"]["transcribe"])
        for token in (*prompt, config["no_timestamps_token_id"]):
            logits = step(token)
        logits[config["begin_suppress_tokens"]] = -np.inf
        end, found = config["eos_token_id"], []
        while len(found) < config["max_length"] - 4:
            logits[config["suppress_tokens"]] = -np.inf
            if (token := int(logits[: end + 1].argmax())) == end:  # The tokens above are not text.
                break
            found.append(token)
            logits = step(token)
        return found


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sound", help="a WAV, FLAC, Ogg or MP3 file")
    parser.add_argument("--model", type=Path, help=f"a folder; by default, {REPOSITORY}")
    parser.add_argument("--language", help="such as en or de; by default, the model's guess")
    parser.add_argument("--backend", default="auto")
    args = parser.parse_args()

    try:
        sound = soundfile.SoundFile(args.sound)
        wanted = ["*.json", f"onnx/{ENCODER}", f"onnx/{DECODER}"]
        folder = args.model or Path(snapshot_download(REPOSITORY, allow_patterns=wanted))
        whisper = Whisper(folder, lambda path, **options: ef.load(path, args.backend, **options))
    except (soundfile.LibsndfileError, OSError, ef.Error) as error:
        parser.error(str(error))
    if args.language and f"<|{args.language}|>" not in whisper.config.get("lang_to_id", ["<|en|>"]):
        parser.error(f"the model has no language with the code {args.language}")
    tokenizer = Tokenizer.from_file(folder / "tokenizer.json").compile()

    with sound:
        for wave in windows(sound):
            if np.abs(wave).max() < 1e-4:  # Whisper makes words up for silence.
                continue
            text = tokenizer.decode(whisper.tokens(features(wave, whisper.mels), args.language))
            print("".join(c if c.isprintable() else " " for c in text).strip(), flush=True)


if __name__ == "__main__":
    main()
