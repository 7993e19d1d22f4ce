"""The routes of a model that classifies and embeds."""

from concurrent.futures import Executor
from typing import Annotated

import torch
from fastapi import APIRouter, Form
from pydantic import BaseModel, Field
from torch import Tensor

from data_pipelines.errors import InputError
from data_pipelines.sample import DEFAULT_TEMPLATE
from vlp.model import Model
from vlp.predictions import Prediction
from vlp.prompts import expanded_templates
from vlp.serve.batching import Batcher, in_pool
from vlp.serve.forms import MAX_LINE_CHARACTERS, Labels, Templates, Uploads, distinct_lines, prepared

MAX_TEXTS, MAX_CHARACTERS, MAX_LABELS, MAX_PROMPTS = 256, 2000, 1000, 2000
PATHS = ("/classify", "/embed/images", "/embed/texts")
LIMITS = (
    f"{MAX_LABELS:,} labels of {MAX_LINE_CHARACTERS} characters, and {MAX_PROMPTS:,} labels times templates; "
    f"{MAX_TEXTS} texts of {MAX_CHARACTERS:,} characters"
)


class Classified(BaseModel):
    image: str
    predictions: list[Prediction]


class Classifications(BaseModel):
    results: list[Classified]


class Texts(BaseModel):
    texts: list[Annotated[str, Field(max_length=MAX_CHARACTERS)]] = Field(min_length=1, max_length=MAX_TEXTS)


class Embeddings(BaseModel):
    embeddings: list[list[float]] = Field(description="Unit vectors, in the order of the inputs.")


def router(model: Model, decoders: Executor, model_thread: Executor) -> APIRouter:
    routes = APIRouter()
    pixel_batcher = Batcher[Tensor](lambda pixels: model._dual.embed_pixels(torch.stack(pixels)), 64, model_thread)
    text_batcher = Batcher[str](model.embed_texts, MAX_TEXTS, model_thread)

    async def image_vectors(uploads: Uploads) -> Tensor:
        pixels, _ = await prepared(uploads, model._preprocess, decoders)
        return await pixel_batcher(pixels)

    @routes.post("/classify")
    async def classify(
        image: Uploads,
        labels: Labels,
        template: Templates = None,
        multi_label: Annotated[bool, Form(description="Score each label on its own.")] = False,
        top_k: Annotated[int | None, Form(ge=1)] = None,
    ) -> Classifications:
        """Each image's labels with their scores, best first."""
        names, templates = checked_prompts(labels, template or [])
        ranked = await in_pool(
            model_thread, model._dual.ranked, await image_vectors(image), names, templates, multi_label, top_k
        )
        results = zip(image, ranked, strict=True)
        return Classifications(
            results=[Classified(image=file.filename or "", predictions=own) for file, own in results]
        )

    @routes.post("/embed/images")
    async def embed_images(image: Uploads) -> Embeddings:
        return Embeddings(embeddings=(await image_vectors(image)).tolist())

    @routes.post("/embed/texts")
    async def embed_texts(body: Texts) -> Embeddings:
        return Embeddings(embeddings=(await text_batcher(body.texts)).tolist())

    return routes


def checked_prompts(labels: list[str], templates: list[str]) -> tuple[list[str], tuple[str, ...]]:
    names = distinct_lines(labels, MAX_LABELS, "label")
    prompts = expanded_templates(list(filter(None, templates)) or DEFAULT_TEMPLATE)
    if len(names) * len(prompts) > MAX_PROMPTS:
        raise InputError(f"A request takes at most {MAX_PROMPTS:,} labels times templates.")
    if max(map(len, prompts)) > MAX_LINE_CHARACTERS:
        raise InputError(f"A template has at most {MAX_LINE_CHARACTERS} characters.")
    return names, prompts
