"""Trains a detector from captions alone, through `vlp label`, and scores it on true boxes beside its teacher.

    python -m benchmarks.grounding.from_captions --train TRAIN --val VAL [--precision bf16]

Both are folders with COCO's captions.json and `images`. VAL also has instances.json, whose boxes judge the models and
the absent phrases. The student is the teacher at half its image size. Finished stages are not repeated.
"""

import argparse
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from data_pipelines.dataset.mapped import MappedDataset
from data_pipelines.dataset.opening import open_dataset
from data_pipelines.sample import stored_entries
from data_pipelines.tools.pack import Packer
from grounding.labelling.absent_phrases import PhrasePool
from grounding.labelling.english import PEOPLE, singular

VLP = [sys.executable, "-m", "vlp"]
TEACHER = "google/owlvit-base-patch32"
STUDENT = ["tune.image_size=384", "train.batch_size=4", "optim.trained_layers=6", "data.workers=0"]
TRAINED = ["train.steps=200", "optim.lr=0.0002"]
SYNONYMS = dict.fromkeys(PEOPLE, "person") | {
    "plane": "airplane",
    "jet": "airplane",
    "bike": "bicycle",
    "table": "dining table",
    "phone": "cell phone",
    "cellphone": "cell phone",
    "television": "tv",
    "monitor": "tv",
    "sofa": "couch",
    "fridge": "refrigerator",
    "hydrant": "fire hydrant",
    "ball": "sports ball",
    "racket": "tennis racket",
    "bat": "baseball bat",
    "ski": "skis",
    "scissor": "scissors",
    "doughnut": "donut",
    "kitten": "cat",
}


class WithoutAbsent(MappedDataset):
    def _map(self, sample, part, place):
        return replace(sample, absent=())


def coco_class(phrase, classes):
    """The class that the phrase's last words name, if any. "Red bus" counts as any bus."""
    *before, head = phrase.split()
    names = [" ".join([*before[-1:], singular(head)]), singular(head), SYNONYMS.get(singular(head))]
    return next((name for name in names if name in classes), None)


def presence(phrases_by_key, instances):
    """How many of the phrases name a class of COCO's, and how many of those have a true box in their image."""
    truth = open_dataset(str(instances))
    present = {sample.key: {truth.classes[box.label] for box in sample.boxes} for sample in stored_entries(truth)}
    named = [(key, coco_class(phrase, truth.classes)) for key, phrases in phrases_by_key.items() for phrase in phrases]
    judged = [name in present[key] for key, name in named if name]
    return f"{len(named):,} phrases, {len(judged):,} of COCO's classes, {sum(judged):,} of those present"


def report_absent(labelled, folder):
    samples = list(stored_entries(open_dataset(str(labelled))))
    captioned = open_dataset(str(folder / "captions.json"))
    in_order = (captioned.read(part, number, number + 1)[0] for part, number in captioned.shuffled())
    pool = PhrasePool(text for sample in in_order for text in sample.captions)
    for name, phrases_of in {"unmentioned": pool.unmentioned, "absent": lambda sample: sample.absent}.items():
        phrases = {sample.key: phrases_of(sample) for sample in samples}
        print(f"RESULT {name}: {presence(phrases, folder / 'instances.json')}", flush=True)


def trained(name, data, overrides, options):
    out = options.work / name
    if not (out / "model").exists():
        settings = [f"data.train={data}", f"out={out}", f"train.precision={options.precision}"]
        subprocess.run([*VLP, "train", "owlvit", *STUDENT, *settings, *overrides], check=True)
    return out / "model"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--train", type=Path, required=True)
    parser.add_argument("--val", type=Path, required=True)
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--work", type=Path, default="runs/from-captions")
    options = parser.parse_args()
    precision = ["--precision", options.precision]
    labelled, control = options.work / "labelled", options.work / "labelled-without-absent"
    for folder, out in {options.train: labelled, options.val: options.work / "labelled-val"}.items():
        subprocess.run([*VLP, "label", TEACHER, folder / "captions.json", out, *precision], check=True)
    report_absent(options.work / "labelled-val", options.val)
    Packer().pack(lambda: WithoutAbsent(open_dataset(str(labelled))), control)
    models = {
        "teacher": TEACHER,
        "untrained": trained("untrained", labelled, ["train.steps=1", "optim.lr=1e-30"], options),
        "student": trained("student", labelled, TRAINED, options),
        "without absent phrases": trained("control", control, TRAINED, options),
    }
    evaluations = {name: (model, ["--threshold", "0.1"]) for name, model in models.items()}
    evaluations["student at its own threshold"] = models["student"], []
    ap = {}
    for name, (model, threshold) in evaluations.items():
        command = [*VLP, "eval", model, "detection", options.val / "instances.json", *precision, *threshold, "--json"]
        result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        (options.work / f"{name}.json").write_text(json.dumps(result))
        print(f"RESULT {name}: {result['metrics']}", flush=True)
        ap[name] = result["metrics"]["ap"]
    sys.exit(0 if ap["student"] > ap["untrained"] else "Target missed: the labels taught the student nothing")


if __name__ == "__main__":
    main()
