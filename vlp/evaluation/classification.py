"""Zero-shot classification: each image against the prompts of every class."""

from collections.abc import Sequence

import torch

from data_pipelines.errors import InputError
from data_pipelines.progress import console
from data_pipelines.sample import Collection
from vlp import ranks
from vlp.evaluation.embedding import embed_collection
from vlp.evaluation.ranking import best_ranks
from vlp.evaluation.result import Result
from vlp.model import Model


def evaluate(model: Model, collection: Collection, templates: Sequence[str], workers: int) -> Result:
    embedded = embed_collection(model, collection, "label", workers)
    labels = torch.tensor([sample.label for sample in embedded.samples])
    names = collection.classes or [str(number) for number in range(int(labels.max()) + 1)]
    if not collection.classes and ranks.is_first():
        console.print(
            f"Warning: {collection.name} has no class names, so the prompts hold the labels' numbers. Put a "
            "classnames.txt, with one name a line, beside the shards."
        )
    if not 0 <= labels.min() <= labels.max() < len(names):
        raise InputError(
            f"{collection.name} has labels {labels.min()} to {labels.max()}, but {len(names)} class names."
        )
    places = best_ranks(embedded.images, labels, model._embed_labels(names, templates), torch.arange(len(names)))
    hits, sizes = labels[places == 0].bincount(minlength=len(names)), labels.bincount(minlength=len(names))
    metrics = {
        "top1": (places < 1).double().mean().item(),
        "top5": (places < 5).double().mean().item(),
        "mean_per_class_recall": (hits.double() / sizes)[sizes > 0].mean().item(),
    }
    return Result(
        metrics,
        {
            **embedded.counts(),
            "classes": len(names),
            "named_classes": bool(collection.classes),
            "templates": list(templates),
        },
    )
