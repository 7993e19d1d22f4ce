"""Writes a model, with its card, in our format or in another library's."""

import copy
import shlex
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Literal, get_args

import torch
import yaml

from data_pipelines.errors import InputError, first_words
from vlp.encoders.settings import VitSettings
from vlp.hub.card import CARD_NAME, card
from vlp.hub.export_check import Exported, refusal
from vlp.hub.folder import open_like_its_folder, write_config, write_model
from vlp.hub.privacy import public_settings
from vlp.modeling.abilities import Grounds, require
from vlp.modeling.family import ExportObstacle, family_of
from vlp.modeling.module import TrainingModule
from vlp.modeling.prompts import checked_texts
from vlp.quiet import quiet_transformers

Format = Literal["vlp", "transformers", "open_clip", "onnx"]


@torch.no_grad()
@quiet_transformers()
def export(
    module: TrainingModule,
    folder: Path,
    format: Format,
    repository: str | None = None,
    phrases: Sequence[str] | None = None,
    open_text: bool = False,
) -> Exported:
    """Into a new folder. Any format but ours is loaded by its own library, which must give our outputs.

    The ONNX file of a model that finds boxes looks for `phrases`, or else for its own classes unless `open_text`.
    """
    if format not in get_args(Format):
        raise InputError(f"Unknown format {format!r}. Choose from: {', '.join(get_args(Format))}.")
    options = _phrase_options(module, format, phrases, open_text)
    if format == "vlp":
        exported = _write_ours(module, folder)
    else:
        folder.mkdir(parents=True, exist_ok=True)
        on_cpu = module if next(module.parameters()).is_cpu else copy.deepcopy(module).cpu()
        try:
            with redirect_stdout(sys.stderr):  # transformers imports DeepSpeed, which logs to standard output.
                exported = _write_theirs(on_cpu.eval(), folder, format, repository, options)
        except (InputError, OSError):
            raise
        except Exception as error:  # Each library refuses a design in its own way.
            raise refusal(format, first_words(error)) from error
        for weights in folder.rglob("*.safetensors"):
            open_like_its_folder(weights)
    (folder / CARD_NAME).write_text(card(module, format, repository, exported), encoding="utf-8")
    return exported


def _phrase_options(
    module: TrainingModule, format: Format, phrases: Sequence[str] | None, open_text: bool
) -> dict[str, Sequence[str]]:
    """The exporter's further arguments. No phrases stand for open text."""
    if phrases is None and not open_text:
        return {}
    if format != "onnx":
        raise InputError("Fixed phrases and open text are options of ONNX alone. Add --format onnx, or leave them out.")
    require(family_of(module.settings).predictor(module), Grounds)
    if phrases is None:
        return {"phrases": []}
    if open_text:
        raise InputError("An export has either fixed phrases or open text. Leave out one of the two.")
    if not (phrases := checked_texts([phrases] if isinstance(phrases, str) else list(phrases))):
        raise InputError("Give at least one phrase that is not blank.")
    return {"phrases": phrases}


def _write_ours(module: TrainingModule, folder: Path) -> Exported:
    write_model(folder, module, module.state_dict())
    settings = public_settings(module.settings)
    write_config(folder, settings, module.provenance)
    if getattr(module.settings.image, "detector", None) and not settings["image"]["detector"]:
        return Exported(notes=["Its detector was a local folder, so this copy takes no plain images."])
    return Exported()


def _write_theirs(
    module: TrainingModule, folder: Path, format: Format, repository: str | None, options: dict[str, Sequence[str]]
) -> Exported:
    family = family_of(module.settings)
    exporters = family.exporters
    if format not in exporters:
        formats = " or ".join([*exporters, "vlp"])
        raise InputError(f"This {module.settings.family} model cannot be exported to {format}. Use --format {formats}.")
    obstacles = family.export_obstacles(module, format)
    if not obstacles and format != "onnx" and (extra := getattr(module.settings.image, "extra_options", None)):
        changes = {f"model.image.{option}": getattr(VitSettings(), option) for option in extra}
        obstacles = [ExportObstacle(f"its vision transformer has nothing like this model's image.{extra[0]}", changes)]
    if obstacles:
        reasons = "; ".join(dict.fromkeys(obstacle.reason for obstacle in obstacles))
        fitting = [other for other in exporters if other != format and not family.export_obstacles(module, other)]
        others = " or ".join([*fitting, "vlp"])
        keys = _as_typed(obstacles, module.provenance.get("recipe", {}).get("init_image"))
        raise refusal(format, f"{reasons}. Train it with {keys}, or use --format {others}")
    return exporters[format](module, folder, repository, **options)


def export_notice(module: TrainingModule, init_image: str | None = None) -> str | None:
    """One line for the start of a run, on the family's formats that this model will not fit."""
    family = family_of(module.settings)
    blocked = [
        f"{format} (that needs {_as_typed(obstacles, init_image)})"
        for format in family.exporters
        if (obstacles := family.export_obstacles(module, format))
    ]
    return f"This model will not export to {' or '.join(blocked)}." if blocked else None


def _as_typed(obstacles: Sequence[ExportObstacle], init_image: str | None) -> str:
    """As overrides for a shell."""
    changes = {key: value for obstacle in obstacles for key, value in obstacle.changes.items()}
    if init_image and "model.image" in changes:  # Or it would take that tower's place.
        changes = {"init_image": None} | changes
    texts = {key: yaml.safe_dump([value], default_flow_style=True).strip()[1:-1] for key, value in changes.items()}
    return " ".join(f"{key}={shlex.quote(text)}" for key, text in texts.items())
