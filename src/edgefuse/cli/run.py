"""`edgefuse run`"""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from edgefuse.cli import arguments, files, loading, results, terminal
from edgefuse.cli.data.labels import read_labels
from edgefuse.cli.data.samples import Feeder, Sample
from edgefuse.errors import InputError
from edgefuse.importers import ModelFile

SUMMARY = "run a model on images, sounds, arrays or seeded data"
EXAMPLES = """
  edgefuse run hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx
  edgefuse run mobilenet.tflite cat.jpg --labels labels.txt
  edgefuse run resnet.onnx photos/ --normalize imagenet --top 1 --save results/
  edgefuse run vad.onnx speech.wav state=0 sr=16000 --shape input=1,576 --shape state=2,1,128
"""


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_model(parser)
    arguments.add_inputs(parser)
    group = parser.add_argument_group("results")
    group.add_argument(
        "--labels",
        type=Path,
        metavar="FILE",
        help="class names, one to a line, CSV or JSON; by default, those inside the model",
    )
    group.add_argument(
        "--top", type=arguments.at_least(1), metavar="K", help="list the K best classes"
    )
    group.add_argument(
        "-o",
        "--save",
        type=Path,
        metavar="PATH",
        help="write the outputs to a .npz or .npy file, or to a folder with a .npz for each input",
    )
    arguments.add_compilation(parser)


def execute(args: Namespace) -> dict[str, Any]:
    labels = read_labels(args.labels) if args.labels else []
    file = loading.open_file(args)
    labels = labels or loading.metadata(file).get("labels", [])
    feeder = Feeder(file, args)
    destinations = _destinations(args.save, file, feeder.samples)
    sources = [*loading.files_of(file, args), *feeder.paths, *filter(None, [args.labels])]
    files.refuse_overwriting(destinations, sources)
    model, entries = None, []
    with terminal.progress("Compiling") as update:
        for done, sample in enumerate(feeder.samples):
            entry: dict[str, Any] = {"input": sample.path and str(sample.path)}
            entries.append(entry)
            try:
                feeds = feeder.feeds(sample)
            except InputError as error:
                if len(feeder.samples) == 1:
                    raise
                # One damaged photo must not cost the results of a thousand others.
                entry["error"] = str(error)
                terminal.note(f"InputError: {error}")
                continue
            with feeder.suggesting_shapes():
                model = model or loading.load_for(args, feeds)
                update("Running", done, len(feeder.samples))
                model.reset()
                outputs = model.run(feeds)
            try:
                entry.update(results.summarize(file, outputs, labels, args.top))
            except results.MismatchError as error:
                if args.labels:
                    raise InputError(f"{args.labels} {error}") from error
                terminal.note(f"The model's own list of labels is left out: it {error}.")
                entry.update(results.summarize(file, outputs, [], args.top))
            if destinations:
                files.save_arrays(destinations[done], outputs)
                entry["saved"] = str(destinations[done])
    placement = loading.placement(model) if model else {}
    if placement:
        terminal.note(f"Ran on {loading.where(placement)}.")
    return {
        "model": args.model,
        **placement,
        "seeded": feeder.seeded,
        "results": entries,
        "status": 2 if any("error" in entry for entry in entries) else 0,
    }


def _destinations(path: Path | None, file: ModelFile, samples: list[Sample]) -> list[Path]:
    if path is None:
        return []
    if path.suffix not in (".npy", ".npz"):
        # The input's own suffix stays, so that cat.jpg and cat.png do not meet.
        paths = [path / f"{sample.name or 'outputs'}.npz" for sample in samples]
        if len(set(paths)) < len(paths):
            raise InputError(f"two inputs have the same name, so one would be lost in {path}")
        return paths
    if len(samples) > 1:
        raise InputError(f"--save needs a folder for {len(samples):,} inputs, not {path}")
    if path.suffix == ".npy" and len(file.outputs) != 1:
        raise InputError(f"the model has {len(file.outputs)} outputs: save them as .npz, not .npy")
    return [path]


def show(report: dict[str, Any], args: Namespace) -> None:
    entries = [entry for entry in report["results"] if "error" not in entry]
    for entry in entries:
        if len(report["results"]) > 1:
            terminal.heading(entry["input"])
        results.show(entry)
        if "saved" in entry:
            terminal.line(f"Saved {entry['saved']}")
