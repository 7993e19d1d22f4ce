"""Writes a model, with its card, in our format or in another library's."""

import copy
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Literal, get_args

import torch

from data_pipelines.errors import InputError, first_words
from vlp.hub import export_vilt, to_onnx, to_open_clip, to_transformers
from vlp.hub.card import CARD_NAME, card
from vlp.hub.export_check import Exported, refusal
from vlp.hub.folder import open_like_its_folder, write_config, write_model
from vlp.hub.privacy import public_settings
from vlp.methods.dual import DualEncoder
from vlp.methods.fused import Fused
from vlp.methods.grounded import Grounder
from vlp.methods.image_method import ImageMethod
from vlp.methods.method import Method
from vlp.quiet import quiet_transformers

Format = Literal["vlp", "transformers", "open_clip", "onnx"]


@torch.no_grad()
@quiet_transformers()
def export(method: Method, folder: Path, format: Format, repository: str | None = None) -> Exported:
    """Into a new folder. Any format but ours is loaded by its own library, which must give our outputs."""
    if format not in get_args(Format):
        raise InputError(f"Unknown format {format!r}. Choose from: {', '.join(get_args(Format))}.")
    if format == "vlp":
        exported = _write_ours(method, folder)
    else:
        folder.mkdir(parents=True, exist_ok=True)
        on_cpu = method if next(method.parameters()).is_cpu else copy.deepcopy(method).cpu()
        try:
            with redirect_stdout(sys.stderr):  # transformers imports DeepSpeed, which logs to standard output.
                exported = _write_theirs(on_cpu.eval(), folder, format, repository or ".")
        except (InputError, OSError):
            raise
        except Exception as error:  # Each library refuses a design in its own way.
            raise refusal(format, first_words(error)) from error
        for weights in folder.rglob("*.safetensors"):
            open_like_its_folder(weights)
    (folder / CARD_NAME).write_text(card(method, format, repository, exported), encoding="utf-8")
    return exported


def _write_ours(method: Method, folder: Path) -> Exported:
    write_model(folder, method, method.state_dict())
    write_config(folder, settings := public_settings(method.settings), method.provenance)
    lost = getattr(method.settings.image, "detector", None) and not settings["image"]["detector"]
    return Exported(notes=["Its detector was a local folder, so this copy takes no plain images."] * bool(lost))


def _write_theirs(method: Method, folder: Path, format: Format, name: str) -> Exported:
    if isinstance(method, ImageMethod):
        raise InputError(f"An image tower alone cannot be exported to {format}. Use --format vlp.")
    if format != "onnx" and (designs := getattr(method.settings.image, "own_designs", None)):
        raise refusal(format, f"its vision transformer has nothing like this model's image.{designs[0]}")
    if format == "transformers" and isinstance(method, Fused):
        return export_vilt.write(method, folder)
    if format == "transformers" and isinstance(method, DualEncoder | Grounder):
        return to_transformers.write(method, folder)
    if not isinstance(method, DualEncoder):
        raise InputError(
            f"Only dual encoders can be exported to {format}, and this is a {method.settings.method} model."
        )
    return to_onnx.write(method, folder) if format == "onnx" else to_open_clip.write(method, folder, name)
