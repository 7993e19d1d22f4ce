"""A form's images and lines of text, held to their limits."""

from collections.abc import Callable
from concurrent.futures import Executor
from typing import Annotated, TypeVar

from fastapi import File, Form, HTTPException, UploadFile
from PIL import Image

from data_pipelines.errors import InputError, UnusableSample
from data_pipelines.images.decoding import as_viewed, open_image
from data_pipelines.images.input_batches import Size
from vlp.serve.batching import in_pool

P = TypeVar("P")

MAX_IMAGES, MAX_PIXELS, MAX_LINE_CHARACTERS = 16, 50_000_000, 200
Uploads = Annotated[list[UploadFile], File(description="An image file; repeat it for several.")]
Labels = Annotated[list[str], Form(description="One label a line, or repeat the field.")]
Templates = Annotated[
    list[str] | None, Form(description="A prompt with {} for the label; repeat it to average several.")
]


def distinct_lines(fields: list[str], most: int, noun: str) -> list[str]:
    refusal = InputError(f"A request takes 1 to {most:,} {noun}s, each of at most {MAX_LINE_CHARACTERS} characters.")
    if sum(map(len, fields)) > most * (MAX_LINE_CHARACTERS + 2):  # Splitting megabytes would hold up other clients.
        raise refusal
    lines = list(dict.fromkeys(filter(None, (line.strip() for field in fields for line in field.splitlines()))))
    if not 1 <= len(lines) <= most or max(map(len, lines)) > MAX_LINE_CHARACTERS:
        raise refusal
    return lines


async def prepared(
    uploads: list[UploadFile], preprocess: Callable[[Image.Image], P], pool: Executor
) -> tuple[list[P], list[Size]]:
    """Decodes and preprocesses the uploads in `pool`. Returns the model's inputs and the original sizes."""
    if len(uploads) > MAX_IMAGES:
        raise InputError(f"A request takes at most {MAX_IMAGES} images.")
    read = [await in_pool(pool, _read, upload, preprocess) for upload in uploads]
    return [pixels for pixels, _ in read], [size for _, size in read]


def _read(upload: UploadFile, preprocess: Callable[[Image.Image], P]) -> tuple[P, Size]:
    try:
        image = as_viewed(open_image(upload.file.read(), MAX_PIXELS))
        size = image.size  # `preprocess` may shrink it in place.
        return preprocess(image), size
    except UnusableSample as error:
        if error.cause == "too many pixels":
            remedy = "Shrink it first: 2,048 pixels on its longer side is plenty."
            raise HTTPException(413, f"{upload.filename} has more than {MAX_PIXELS:,} pixels. {remedy}") from error
        raise InputError(f"{upload.filename}: {error}. Choose another file, or save it again as a JPEG.") from error
