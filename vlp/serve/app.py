"""The routes."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from importlib.resources import files
from typing import Annotated, Any, TypeVar

import torch
from fastapi import Depends, FastAPI, File, Form, HTTPException, Request, UploadFile
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi.security import HTTPBearer
from pydantic import BaseModel, Field
from torch import Tensor

from data_pipelines.errors import InputError, UnusableSample
from data_pipelines.images import as_viewed, check_size, open_image
from data_pipelines.sample import DEFAULT_TEMPLATE
from vlp.model import Model, Prediction
from vlp.prompts import expanded_templates
from vlp.serve.batching import Batcher
from vlp.serve.gate import MAX_BODY_BYTES, Gate

T = TypeVar("T")

MAX_IMAGES, MAX_PIXELS, MAX_TEXTS, MAX_CHARACTERS = 16, 50_000_000, 256, 2000
MAX_LABELS, MAX_PROMPTS, MAX_LABEL_CHARACTERS = 1000, 2000, 200
_DESCRIPTION = (
    f"Limits for one request: {MAX_BODY_BYTES >> 20} MiB; {MAX_IMAGES} images of {MAX_PIXELS:,} pixels; "
    f"{MAX_LABELS:,} labels of {MAX_LABEL_CHARACTERS} characters, and {MAX_PROMPTS:,} labels times templates; "
    f"{MAX_TEXTS} texts of {MAX_CHARACTERS:,} characters. A full queue gives 503."
)
Uploads = Annotated[list[UploadFile], File(description="An image file; repeat it for several.")]


class Classified(BaseModel):
    image: str
    predictions: list[Prediction]


class Classifications(BaseModel):
    results: list[Classified]


class Refusal(BaseModel):
    detail: str


class Texts(BaseModel):
    texts: list[Annotated[str, Field(max_length=MAX_CHARACTERS)]] = Field(min_length=1, max_length=MAX_TEXTS)


class Embeddings(BaseModel):
    embeddings: list[list[float]] = Field(description="Unit vectors, in the order of the inputs.")


def create_app(model: Model, api_key: str | None = None, max_queue: int = 128) -> FastAPI:
    app = FastAPI(title="vlp", description=_DESCRIPTION, redoc_url=None, responses={"4XX": {"model": Refusal}})
    app.add_middleware(Gate, api_key=api_key, max_queue=max_queue)
    keyed = [Depends(HTTPBearer(auto_error=False))] if api_key else []  # For the docs; the gate does the check.
    # Few decoders, because each can hold a whole photo. One thread owns the model and its tokenizer.
    decoders, model_thread = ThreadPoolExecutor(4), ThreadPoolExecutor(1)
    pixel_batcher = Batcher[Tensor](lambda pixels: model._embed_pixels(torch.stack(pixels)), 64, model_thread)
    text_batcher = Batcher[str](model.embed_texts, MAX_TEXTS, model_thread)

    async def image_vectors(uploads: list[UploadFile]) -> Tensor:
        if len(uploads) > MAX_IMAGES:
            raise InputError(f"A request takes at most {MAX_IMAGES} images.")
        return await pixel_batcher([await _in(decoders, _pixels, model, upload) for upload in uploads])

    @app.post("/classify", dependencies=keyed)
    async def classify(
        image: Uploads,
        labels: Annotated[list[str], Form(description="One label a line, or repeat the field.")],
        template: Annotated[list[str] | None, Form(description="A prompt with {} for the label.")] = None,
        multi_label: Annotated[bool, Form(description="Score each label on its own.")] = False,
        top_k: Annotated[int | None, Form(ge=1)] = None,
    ) -> Classifications:
        """Each image's labels with their scores, best first."""
        names, templates = _checked_prompts(labels, template or [])
        ranked = await _in(
            model_thread, model._ranked, await image_vectors(image), names, templates, multi_label, top_k
        )
        results = zip(image, ranked, strict=True)
        return Classifications(
            results=[Classified(image=file.filename or "", predictions=own) for file, own in results]
        )

    @app.post("/embed/images", dependencies=keyed)
    async def embed_images(image: Uploads) -> Embeddings:
        return Embeddings(embeddings=(await image_vectors(image)).tolist())

    @app.post("/embed/texts", dependencies=keyed)
    async def embed_texts(body: Texts) -> Embeddings:
        return Embeddings(embeddings=(await text_batcher(body.texts)).tolist())

    @app.get("/health")
    async def health() -> dict[str, str]:
        """`score` says what the model's scores mean: softmax or sigmoid."""
        return {"status": "ok", "score": model._method.settings.score}

    @app.get("/", include_in_schema=False)
    async def page() -> HTMLResponse:
        return HTMLResponse(files("vlp.serve").joinpath("page.html").read_bytes())

    app.add_exception_handler(InputError, _refuse)
    app.add_exception_handler(RequestValidationError, _refuse)
    return app


def _checked_prompts(labels: list[str], templates: list[str]) -> tuple[list[str], tuple[str, ...]]:
    if sum(map(len, labels)) > MAX_LABELS * (MAX_LABEL_CHARACTERS + 2):
        raise InputError(f"A request takes at most {MAX_LABELS:,} labels of {MAX_LABEL_CHARACTERS} characters.")
    names = list(dict.fromkeys(filter(None, (line.strip() for field in labels for line in field.splitlines()))))
    prompts = expanded_templates(list(filter(None, templates)) or DEFAULT_TEMPLATE)
    if not 1 <= len(names) <= MAX_LABELS or len(names) * len(prompts) > MAX_PROMPTS:
        raise InputError(f"A request takes 1 to {MAX_LABELS:,} labels, and {MAX_PROMPTS:,} labels times templates.")
    if max(map(len, [*names, *prompts])) > MAX_LABEL_CHARACTERS:
        raise InputError(f"A label or a template has at most {MAX_LABEL_CHARACTERS} characters.")
    return names, prompts


def _pixels(model: Model, upload: UploadFile) -> Tensor:
    try:
        return model._preprocess(as_viewed(check_size(open_image(upload.file.read()), MAX_PIXELS)))
    except UnusableSample as error:
        if error.cause == "too many pixels":
            raise HTTPException(413, f"{upload.filename} has more than {MAX_PIXELS:,} pixels.") from error
        raise InputError(f"{upload.filename}: {error}.") from error


async def _in(pool: Executor, work: Callable[..., T], *arguments: Any) -> T:
    return await asyncio.wrap_future(pool.submit(work, *arguments))


async def _refuse(_request: Request, error: Exception) -> JSONResponse:
    """One sentence. FastAPI's own answer would send the whole input back."""
    detail = str(error) if isinstance(error, InputError) else ""
    if isinstance(error, RequestValidationError):
        problem = error.errors()[0]
        detail = f"{'.'.join(map(str, problem['loc'][1:])) or 'body'}: {problem['msg']}."
    return JSONResponse({"detail": detail.encode(errors="replace").decode()}, 422)
