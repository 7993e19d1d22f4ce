"""The routes of a fused model: those that it has the heads for."""

from collections.abc import Callable
from concurrent.futures import Executor
from typing import Annotated, TypeVar

from fastapi import APIRouter, Form
from pydantic import BaseModel

from data_pipelines.errors import InputError
from data_pipelines.pictures import Picture
from vlp.beam_search import MAX_BEAMS
from vlp.methods.fused_settings import Head
from vlp.model import Model
from vlp.serve.batching import in_pool
from vlp.serve.dual_routes import Classifications, Classified, checked_prompts
from vlp.serve.forms import MAX_LINE_CHARACTERS, Labels, Templates, Uploads, prepared

T = TypeVar("T")

MAX_PROMPTS = 100
ABILITIES: dict[Head, str] = {"matching": "classify", "captions": "caption", "answer": "answer"}
PATHS = tuple(f"/{ability}" for ability in ABILITIES.values())
LIMITS = f"{MAX_PROMPTS} labels times templates; labels and questions of {MAX_LINE_CHARACTERS} characters"


class Captioned(BaseModel):
    image: str
    caption: str


class Captions(BaseModel):
    results: list[Captioned]


def router(model: Model, decoders: Executor, model_thread: Executor) -> APIRouter:
    routes, reader = APIRouter(), model._fused
    assert reader is not None
    make_picture = reader.picture_maker()

    async def each(uploads: Uploads, work: Callable[[list[Picture]], list[T]]) -> list[tuple[str, T]]:
        """An image at a time, so that a large request takes turns with the small ones."""
        pictures, _ = await prepared(uploads, make_picture, decoders)
        results = [(await in_pool(model_thread, work, [picture]))[0] for picture in pictures]
        return [(file.filename or "", result) for file, result in zip(uploads, results, strict=True)]

    async def classify(
        image: Uploads,
        labels: Labels,
        template: Templates = None,
        top_k: Annotated[int | None, Form(ge=1)] = None,
    ) -> Classifications:
        """Each image's labels, best first, each scored on its own."""
        names, templates = checked_prompts(labels, template or [])
        if len(names) * len(templates) > MAX_PROMPTS:
            raise InputError(f"A fused model reads each pair anew, so it takes {MAX_PROMPTS} labels times templates.")
        results = await each(image, lambda pictures: reader.classify(pictures, names, templates, top_k))
        return Classifications(results=[Classified(image=name, predictions=own) for name, own in results])

    async def caption(image: Uploads, beams: Annotated[int, Form(ge=1, le=MAX_BEAMS)] = 1) -> Captions:
        results = await each(image, lambda pictures: reader.caption(pictures, beams))
        return Captions(results=[Captioned(image=name, caption=text) for name, text in results])

    async def answer(
        image: Uploads,
        question: Annotated[str, Form(max_length=MAX_LINE_CHARACTERS, pattern=r"\S")],
        top_k: Annotated[int, Form(ge=1)] = 5,
    ) -> Classifications:
        """Each image's best answers."""
        results = await each(image, lambda pictures: reader.answer(pictures, [(0, question)], top_k))
        return Classifications(results=[Classified(image=name, predictions=own) for name, own in results])

    offered: list[Callable[..., object]] = [classify, caption, answer]
    for (head, ability), route in zip(ABILITIES.items(), offered, strict=True):
        if head in reader.method.settings.predicts:
            routes.post(f"/{ability}")(route)
    return routes
