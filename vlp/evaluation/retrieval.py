"""Retrieval both ways. An image is a hit if any one of its captions is in the top k."""

import torch

from data_pipelines.sample import Collection
from vlp.evaluation.embedding import embed_collection, embed_texts
from vlp.evaluation.ranking import best_ranks
from vlp.evaluation.result import Result
from vlp.model import Model


def evaluate(model: Model, collection: Collection, workers: int) -> Result:
    embedded = embed_collection(model, collection, "captions", workers)
    texts = embed_texts(model, [caption for sample in embedded.samples for caption in sample.captions])
    images = torch.arange(len(embedded.samples))
    owners = images.repeat_interleave(torch.tensor([len(sample.captions) for sample in embedded.samples]))
    directions = {
        "text_to_image": best_ranks(texts, owners, embedded.images, images),
        "image_to_text": best_ranks(embedded.images, images, texts, owners),
    }
    metrics = {
        f"{way}_r{k}": (ranks < k).double().mean().item() for way, ranks in directions.items() for k in (1, 5, 10)
    }
    return Result(metrics, {**embedded.counts(), "captions": len(texts)})
