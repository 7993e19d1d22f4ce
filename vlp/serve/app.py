"""The application: the routes that the model can serve, its health, and the page."""

from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from types import ModuleType
from typing import Literal

from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi.security import HTTPBearer
from pydantic import BaseModel, Field

from data_pipelines.errors import InputError
from vlp.methods.grounded import Grounder
from vlp.model import Model
from vlp.serve import dual_routes, fused_routes, grounding_routes
from vlp.serve.forms import MAX_IMAGES, MAX_PIXELS
from vlp.serve.gate import MAX_BODY_BYTES, Gate


class Refusal(BaseModel):
    detail: str


class Health(BaseModel):
    status: str = "ok"
    abilities: list[Literal["classify", "embed", "ground", "caption", "answer"]]
    score: str | None = Field(default=None, description="What the scores of `classify` mean: softmax or sigmoid.")
    threshold: float | None = Field(default=None, description="The one that `ground` uses unless it is given another.")


def create_app(model: Model, api_key: str | None = None, max_queue: int = 128) -> FastAPI:
    offered: ModuleType
    if model._fused:
        offered, predicts = fused_routes, model._fused.method.settings.predicts
        abilities = [ability for head, ability in fused_routes.ABILITIES.items() if head in predicts]
        if not abilities:
            raise InputError("This model has nothing to serve: it does not classify, caption or answer.")
        state = Health(abilities=abilities, score="sigmoid")
    elif isinstance(model._method, Grounder):
        offered = grounding_routes
        state = Health(abilities=["ground"], threshold=model._method.settings.threshold)
    else:
        offered = dual_routes
        state = Health(abilities=["classify", "embed"], score=model._dual.method.settings.score)
    description = (
        f"Limits for one request: {MAX_BODY_BYTES >> 20} MiB; {MAX_IMAGES} images of {MAX_PIXELS:,} pixels; "
        f"{offered.LIMITS}. A full queue gives 503."
    )
    app = FastAPI(title="vlp", description=description, redoc_url=None, responses={"4XX": {"model": Refusal}})
    app.add_middleware(Gate, api_key=api_key, max_queue=max_queue)
    keyed = [Depends(HTTPBearer(auto_error=False))] if api_key else []  # For the docs; the gate does the check.
    # Few decoders, because each can hold a whole photo. One thread owns the model and its tokenizer.
    app.include_router(offered.router(model, ThreadPoolExecutor(4), ThreadPoolExecutor(1)), dependencies=keyed)
    served = [path for path in offered.PATHS if path.split("/")[1] in state.abilities]

    async def unable() -> None:
        raise HTTPException(404, f"This model cannot do that. It serves {', '.join(served)}.")

    for path in {*dual_routes.PATHS, *fused_routes.PATHS, *grounding_routes.PATHS} - set(served):
        app.post(path, include_in_schema=False)(unable)

    @app.get("/health", response_model_exclude_none=True)
    async def health() -> Health:
        return state

    @app.get("/", include_in_schema=False)
    async def page() -> HTMLResponse:
        return HTMLResponse(files("vlp.serve").joinpath("page.html").read_bytes())

    app.add_exception_handler(InputError, _refuse)
    app.add_exception_handler(RequestValidationError, _refuse)
    return app


async def _refuse(_request: Request, error: Exception) -> JSONResponse:
    """One sentence. FastAPI's own answer would send the whole input back."""
    detail = str(error) if isinstance(error, InputError) else ""
    if isinstance(error, RequestValidationError):
        problem = error.errors()[0]
        detail = f"{'.'.join(map(str, problem['loc'][1:])) or 'body'}: {problem['msg']}."
        if "UploadFile" in problem["msg"]:
            detail = "image: send the file itself, not its name. In curl, that is -F image=@PATH."
    return JSONResponse({"detail": detail.encode(errors="replace").decode()}, 422)
