"""Exports models, and compares their outputs with those of other libraries, in a process without vlp.

    python -m benchmarks.exports MODEL... --images FOLDER [--count 4] [--phrase P ...] [--open-text] [--threshold T]
    python -m benchmarks.exports --sweep [NAME ...]

A dual encoder goes to three libraries. The first images are scored as they are, and resized beforehand so that no
library's own resizing plays a part. A detector goes to ONNX, and its card's program is timed beside `Model.ground`.
The sweep exports a tiny model of every grounding head and every fusion recipe to ONNX, each with the export's check.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

FORMATS = ("transformers", "open_clip", "onnx")
OWN_TRANSFORM = "open_clip with its own transform"
LABELS = ["red circle", "blue ring", "person", "t-shirt", "sneaker", "man's dog", "kitchen, with food"]
TEXTS = [f"a photo of a {label}." for label in LABELS]
SWEPT_CLASSES = ["red ring", "a blue square", "ring", "circle", "green triangle"]
# Runs a card's program where only onnxruntime, NumPy, Pillow and tokenizers can be imported.
DEPLOYER = """
import json, sys, time
from functools import partial

sys.modules.update(dict.fromkeys(["torch", "transformers", "vlp", "onnx"]))
import onnxruntime

program, files, arguments, threads = json.load(sys.stdin)
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = threads
onnxruntime.InferenceSession = partial(onnxruntime.InferenceSession, sess_options=options)
exec(program, card := {})
start = time.process_time()
found = [card["detect"](file, *arguments) for file in files]
print(json.dumps([found, time.process_time() - start]))
"""


def their_scores(folder, files):
    import onnxruntime
    import open_clip
    import torch
    from transformers import AutoImageProcessor, AutoTokenizer, pipeline

    torch.set_grad_enabled(False)
    images, scoring = (
        [Image.open(file).convert("RGB") for file in files],
        json.loads((folder / "onnx/scoring.json").read_text()),
    )

    def scored(logits):
        return (logits.sigmoid() if scoring["score"] == "sigmoid" else logits.softmax(1)).tolist()

    results = pipeline("zero-shot-image-classification", str(folder / "transformers"))(
        images, candidate_labels=TEXTS, hypothesis_template="{}"
    )
    found = {"transformers": [[{one["label"]: one["score"] for one in own}[text] for text in TEXTS] for own in results]}
    model, transform = open_clip.create_model_from_pretrained(name := f"local-dir:{folder}/open_clip")
    pixels = {OWN_TRANSFORM: torch.stack(list(map(transform, images)))}
    pixels["open_clip"] = pixels[OWN_TRANSFORM]
    if (folder / "open_clip/preprocessor_config.json").exists():  # As its card says.
        pixels["open_clip"] = AutoImageProcessor.from_pretrained(folder / "open_clip")(images, return_tensors="pt")[
            "pixel_values"
        ]
    found |= {
        way: scored(model.eval().get_logits(own, open_clip.get_tokenizer(name)(TEXTS))[0])
        for way, own in pixels.items()
    }
    inputs = {
        "image": AutoImageProcessor.from_pretrained(folder / "onnx")(images, return_tensors="np"),
        "text": AutoTokenizer.from_pretrained(folder / "onnx")(TEXTS, padding="max_length", return_tensors="np"),
    }
    image, text = (
        onnxruntime.InferenceSession(folder / f"onnx/{n}_model.onnx").run(None, dict(inputs[n]))[0] for n in inputs
    )
    found["onnx"] = scored(torch.tensor(scoring["scale"] * image @ text.T + scoring["bias"]))
    assert "vlp" not in sys.modules
    (folder / "scores.json").write_text(json.dumps(found))


def dual_encoder_gaps(model, photos, folder):
    """For each library: on the resized images, and on the photos."""
    from vlp.hub.exporting import export

    resized = [folder / f"{number}.png" for number in range(len(photos))]
    for photo, file in zip(photos, resized, strict=True):
        model.module.preprocess.to_image(model.module.preprocess(Image.open(photo).convert("RGB"))).save(file)
    for format in FORMATS:
        export(model.module, folder / format, format)
    ours = [
        [{one.label: one.score for one in own}[label] for label in LABELS]
        for own in model.classify(resized + photos, LABELS)
    ]
    subprocess.run([sys.executable, "-I", __file__, "theirs", folder, *resized, *photos], check=True)
    theirs = json.loads((folder / "scores.json").read_text())
    return {format: np.abs(np.subtract(theirs[format], ours)).reshape(2, -1).max(1) for format in theirs}


def card_program(folder):
    return re.search("```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1]


def detection_gaps(ours, theirs):
    """For one image: the scores of boxes that only one side has, and the others' largest gaps in pixels and score."""
    left, pixels, score, unpaired = list(theirs), 0.0, 0.0, []
    for one in ours:
        distances = [np.abs(np.subtract(one.box, box)).max() if name == one.phrase else np.inf for name, _, box in left]
        if min(distances, default=np.inf) > 1:
            unpaired.append(one.score)
            continue
        pixels, score = max(pixels, min(distances)), max(score, abs(one.score - left.pop(np.argmin(distances))[1]))
    return unpaired + [their_score for _, their_score, _ in left], pixels, score


def detector_result(model, photos, folder, phrases, open_text):
    """A line of figures, and whether the boxes agree to half a pixel, but for those at the threshold."""
    import torch

    from vlp.hub.exporting import export

    start = time.process_time()
    export(model.module, folder, "onnx", phrases=None if open_text else phrases, open_text=open_text)
    exporting = time.process_time() - start
    megabytes = sum(path.stat().st_size for path in folder.glob("model.onnx*")) / 1e6
    Image.open(photos[0]).convert("RGB").save(folder / "photo.jpg")
    arguments = [phrases or model.module.settings.classes] if open_text else []
    job = [card_program(folder), [str(photo.resolve()) for photo in photos], arguments, torch.get_num_threads()]
    printed = subprocess.check_output(
        [sys.executable, "-I", "-c", DEPLOYER], input=json.dumps(job), text=True, cwd=folder
    )
    theirs, their_seconds = json.loads(printed.splitlines()[-1])
    model.ground(photos[0], phrases)
    start = time.process_time()
    ours = [model.ground(photo, phrases) for photo in photos]
    our_seconds = time.process_time() - start
    unpaired, pixels, score = zip(*map(detection_gaps, ours, theirs), strict=True)
    margins = [one - model.predictor.threshold for of_image in unpaired for one in of_image]
    above = f" (at most {max(margins):.0e} above the threshold)" if margins else ""
    line = (
        f"{sum(map(len, ours))} boxes in {len(photos)} images, {len(margins)} on one side only{above}; "
        f"largest gaps {max(pixels):.1e} pixels and {max(score):.1e} in score; "
        f"{megabytes:.0f} MB, exported in {exporting:.0f} s; "
        f"{their_seconds / len(photos):.2f} s an image, and {our_seconds / len(photos):.2f} s in torch (CPU time)"
    )
    return line, any(ours) and max(margins, default=0) <= max(score) and max(pixels) <= 0.5


def swept_models():
    """By name: a recipe, and the options of its export."""
    from tests.support import fused, grounding_dino, heads, runs

    any_shape = (*heads.BORROWED, "model.preprocess.resize=keep_ratio")
    detectors = heads.HEADS | {
        "owlv2": (*heads.HEADS["owl"], "model.preprocess={resize: pad, pad_value: 128, interpolation: bilinear}"),
        "mdetr-r50": any_shape,
        "mdetr-fast": (*any_shape, *heads.HEADS["dino"], "model.head.strides=[16, 32, 64]"),
        "grounding-dino": (
            *grounding_dino.OVERRIDES,  # With the stages, the windows and the strides of Swin-T.
            "model.image.config={depths: [2, 2, 2, 2], num_heads: [1, 1, 1, 1], window_size: 7}",
            "model={head: {strides: [8, 16, 32, 64], queries: 30}, preprocess: {size: 250}}",
        ),
    }
    models = {name: (fused.tiny(name), {}) for name in fused.RECIPES}
    for name, overrides in detectors.items():
        recipe = runs.tiny(*overrides, recipe=runs.GROUNDING)
        models |= {f"{name}:fixed": (recipe, {"phrases": SWEPT_CLASSES}), f"{name}:open": (recipe, {})}
    return models


def sweep(names):
    """Returns the names of those that fail."""
    import torch

    from data_pipelines.errors import InputError
    from tests.support import foreign
    from vlp.hub.exporting import export
    from vlp.train.setup import starting_module

    models, failed = swept_models(), []
    for name in names or models:
        (recipe, options), start = models[name], time.process_time()
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as folder:
            try:
                export(foreign.shaken(starting_module(recipe)), Path(folder), "onnx", **options)
                print(f"RESULT {name}: passed its check, in {time.process_time() - start:.0f} s", flush=True)
            except InputError as error:
                print(f"RESULT {name}: {error}", flush=True)
                failed.append(name)
    return failed


def compare(name, options):
    """Returns the exports that miss their target."""
    import vlp
    from vlp.modeling.abilities import Grounds

    model, photos = vlp.load(name, device="cpu"), sorted(options.images.iterdir())[: options.count]
    with tempfile.TemporaryDirectory() as folder:
        if model.predictor.can(Grounds):
            if options.threshold is not None:
                model.module.settings = model.module.settings.model_copy(update={"threshold": options.threshold})
            line, is_same = detector_result(model, photos, Path(folder), options.phrase, options.open_text)
            print(f"RESULT {name} in onnx: {line}", flush=True)
            return [] if is_same else [f"{name} in onnx"]
        gaps = dual_encoder_gaps(model, photos, Path(folder))
    for format, (resized, whole) in gaps.items():
        print(f"RESULT {name} in {format}: {resized:.1e} resized beforehand, {whole:.1e} on the photos", flush=True)
    return [f"{name} in {format}" for format, gap in gaps.items() if max(gap) > 1e-4]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--images", type=Path)
    parser.add_argument("--count", type=int, default=4)
    parser.add_argument("--phrase", action="append")
    parser.add_argument("--open-text", action="store_true")
    parser.add_argument("--threshold", type=float)
    parser.add_argument("--sweep", action="store_true")
    options = parser.parse_args()
    if not options.sweep and not (options.models and options.images):
        parser.error("give models and --images, or --sweep")
    missed = (
        sweep(options.models) if options.sweep else [one for name in options.models for one in compare(name, options)]
    )
    sys.exit(f"Target missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    their_scores(Path(sys.argv[2]), sys.argv[3:]) if sys.argv[1:2] == ["theirs"] else main()
