"""The route of a model that finds boxes."""

from concurrent.futures import Executor
from typing import Annotated

from fastapi import APIRouter, Form
from pydantic import BaseModel
from torch import Tensor

from data_pipelines.input_batches import Size
from vlp.locator import Detection
from vlp.model import Model
from vlp.serve.batching import in_pool
from vlp.serve.forms import MAX_LINE_CHARACTERS, Uploads, distinct_lines, prepared

MAX_PHRASES, MAX_BOXES = 100, 1000
PATHS = ("/ground",)
LIMITS = f"{MAX_PHRASES} phrases of {MAX_LINE_CHARACTERS} characters; the best {MAX_BOXES:,} boxes of each image"


class Grounded(BaseModel):
    image: str
    boxes: list[Detection]


class Groundings(BaseModel):
    results: list[Grounded]


def router(model: Model, decoders: Executor, model_thread: Executor) -> APIRouter:
    routes, locator = APIRouter(), model._locator

    def best(pixels: Tensor, size: Size, phrases: list[str], threshold: float | None) -> list[Detection]:
        return locator.ground(pixels[None], [size], phrases, threshold)[0][:MAX_BOXES]

    @routes.post("/ground")
    async def ground(
        image: Uploads,
        phrases: Annotated[list[str], Form(description="One phrase a line, or repeat the field.")],
        threshold: Annotated[float | None, Form(ge=0, le=1, description="By default, the model's own.")] = None,
    ) -> Groundings:
        """Each image's boxes, best first and perhaps none: (x0, y0, x1, y1) in its pixels, as a viewer shows it."""
        asked, results = distinct_lines(phrases, MAX_PHRASES, "phrase"), []
        for file, pixels, size in zip(image, *await prepared(image, model._preprocess, decoders), strict=True):
            # An image at a time, so that a large request takes turns with the small ones.
            boxes = await in_pool(model_thread, best, pixels, size, asked, threshold)
            results.append(Grounded(image=file.filename or "", boxes=boxes))
        return Groundings(results=results)

    return routes
