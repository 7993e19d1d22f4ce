"""Choosing between an image's true caption and a hard false one, in the files of SugarCrepe (Hsieh et al., 2023)."""

from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from data_pipelines.dataset.catalog import Catalog
from data_pipelines.dataset.scan import ScannedSample
from data_pipelines.errors import InputError
from data_pipelines.files import user_path
from data_pipelines.sample import Dataset
from data_pipelines.sources.folders.listing import image_folder, image_path, visible
from data_pipelines.sources.record import Options, Record, Source
from data_pipelines.sources.text_files import read_json
from vlp.config.evaluation import EvalSettings
from vlp.evaluation import chance
from vlp.evaluation.evaluators.embedding import EmbeddingEvaluator
from vlp.evaluation.evaluators.per_sample import PerSampleEvaluator
from vlp.evaluation.intervals import proportion
from vlp.evaluation.result import MISTAKES_SHOWN, Mistake, Result
from vlp.evaluation.task import Task, TaskData, TaskScorer
from vlp.modeling.abilities import EmbedsTexts, Matches
from vlp.registry import TASKS

_KEYS = ("filename", "caption", "negative_caption")
_USUAL_FOLDERS = ("val2017", "images/val2017", "coco/images/val2017")


class Choice(NamedTuple):
    """An image's file name with its true caption and a hard negative."""

    kind: str
    """The name of its file."""
    image: str
    true: str
    false: str


def read(data: str, options: Options) -> tuple[Dataset, list[Choice]]:
    """One JSON file, or a folder of them. Each image is in the data set once."""
    path = user_path(data)
    choices = []
    files = [file for file in visible(path) if file.suffix.lower() == ".json"] if path.is_dir() else [path]
    for file in files:
        content = read_json(file, None)
        if not isinstance(content, dict):
            content = dict(enumerate(content if isinstance(content, list) else [content]))
        for name, entry in content.items():
            if not isinstance(entry, dict) or not all(isinstance(entry.get(key), str) for key in _KEYS):
                raise InputError(f"{file}: entry {name!s:.100} needs the texts {', '.join(_KEYS)}.")
            choices.append(Choice(file.stem, *(entry[key].strip() for key in _KEYS)))
    if not choices:
        raise InputError(f"{data} holds no choices in SugarCrepe's format.")
    folder = image_folder(files[0], [choice.image for choice in choices[:100]], options, _USUAL_FOLDERS)
    records = (Record(choice.image, image_path(folder, choice.image), (choice.true,)) for choice in choices)
    return Catalog(data, Source(records)), choices


def evaluate(evaluator: EmbeddingEvaluator, dataset: Dataset, choices: list[Choice]) -> Result:
    embedded = evaluator.images(dataset, "captions")
    usable, images = _usable_choices(embedded.scanned, choices)
    texts = evaluator.texts([text for choice in usable for text in (choice.true, choice.false)])
    margins = (embedded.images[images] * (texts[0::2] - texts[1::2])).sum(1)
    return _result(embedded.scanned, choices, margins, embedded.counts)


def evaluate_by_matching(evaluator: PerSampleEvaluator, dataset: Dataset, choices: list[Choice]) -> Result:
    """By the ITM logits of the two captions."""
    predictor = evaluator.predictor
    texts = defaultdict[str, list[str]](list)
    for choice in choices:
        texts[choice.image] += choice.true, choice.false

    def predict(batch: list[ScannedSample], inputs: list[Any]) -> list[Tensor]:
        return predictor.match(inputs, [predictor.token_ids(texts[item.sample.key]) for item in batch])

    scanned, logits, counts = evaluator.logits(dataset, "captions", predict)
    margins_by_image = {
        item.sample.key: iter(image_logits[0::2] - image_logits[1::2])
        for item, image_logits in zip(scanned, logits, strict=True)
    }
    usable, _ = _usable_choices(scanned, choices)
    margins = torch.stack([next(margins_by_image[choice.image]) for choice in usable])
    return _result(scanned, choices, margins, counts)


def _usable_choices(scanned: list[ScannedSample], choices: list[Choice]) -> tuple[list[Choice], Tensor]:
    """The N choices whose image could be read, and the (N,) numbers of their images."""
    numbers = {item.sample.key: number for number, item in enumerate(scanned)}
    usable = [choice for choice in choices if choice.image in numbers]
    return usable, torch.tensor([numbers[choice.image] for choice in usable])


def _result(scanned: list[ScannedSample], choices: list[Choice], margins: Tensor, counts: dict[str, Any]) -> Result:
    """`margins` is (N,): by how much each usable choice's true caption beats its negative."""
    usable, images = _usable_choices(scanned, choices)
    estimates = {"accuracy": proportion(margins > 0, images)}
    kinds = dict.fromkeys(choice.kind for choice in usable)
    if len(kinds) > 1:
        for kind in kinds:
            of_kind = torch.tensor([choice.kind == kind for choice in usable])
            estimates[f"accuracy_{kind}"] = proportion(margins[of_kind] > 0, images[of_kind])
    worst = [number for number in margins.argsort()[:MISTAKES_SHOWN].tolist() if not margins[number] > 0]
    mistakes = [Mistake(scanned[images[n]].place, f"True: {usable[n].true}\nChose: {usable[n].false}") for n in worst]
    protocol = {**counts, "choices": len(usable), "skipped_choices": len(choices) - len(usable)}
    return Result(estimates, protocol, mistakes, chance=dict.fromkeys(estimates, chance.TWO_CHOICES))


def _open(settings: EvalSettings, options: Options) -> TaskData:
    dataset, choices = read(settings.data, options)
    return TaskData(settings, dataset, extra=choices)


_SCORERS: dict[type, TaskScorer] = {
    EmbedsTexts: lambda predictor, data, workers: evaluate(
        EmbeddingEvaluator(predictor, workers), data.dataset, data.extra
    ),
    Matches: lambda predictor, data, workers: evaluate_by_matching(
        PerSampleEvaluator(predictor, workers), data.dataset, data.extra
    ),
}
TASKS.add("caption-choice", Task("captions", _SCORERS, ("shuffle_images",), has_splits=False, open=_open), __name__)
