"""The mean and standard deviation that a recipe's pretrained image backbone was trained with."""

import math

from torch import Tensor

from data_pipelines.errors import first_words
from vlp.config.model import ModelSettings
from vlp.encoders.settings import TimmNetwork, TransformersSettings
from vlp.hub.encoders.image import read_image_encoder
from vlp.hub.transformers.files import read_config
from vlp.hub.transformers.processor import normalisation_of
from vlp.modeling.family import family_of
from vlp.notes import note
from vlp.quiet import quiet_transformers

Normalisation = dict[str, tuple[float, ...]]
KEYS = ("mean", "std")


def with_backbones_normalisation(settings: ModelSettings) -> ModelSettings:
    """A `mean` or `std` that the user has set stays, with a warning if it is not the backbone's."""
    if not (backbone := _backbone(settings)):
        return settings
    name, published = backbone
    preprocess = settings.preprocess
    differing = {key: values for key, values in published.items() if not _close(values, getattr(preprocess, key))}
    taken = {key: values for key, values in differing.items() if key not in preprocess.model_fields_set}
    if taken:
        note(f"Images are normalised as for {name}: {_as_overrides(taken)}.")
    if kept := {key: values for key, values in differing.items() if key not in taken}:
        note(
            f"Warning: the recipe sets another normalisation than {name} was trained with, which is "
            f"{_as_overrides(kept)}."
        )
    return with_normalisation(settings, taken)


def with_normalisation(settings: ModelSettings, changes: Normalisation) -> ModelSettings:
    """Both keys then count as set."""
    values = settings.preprocess.model_dump(include=set(KEYS)) | changes
    return settings.model_copy(update={"preprocess": settings.preprocess.model_copy(update=values)})


def has_own_normalisation(settings: ModelSettings) -> bool:
    return settings.preprocess.model_fields_set >= set(KEYS)


def _backbone(settings: ModelSettings) -> tuple[str, Normalisation] | None:
    """The published model whose weights will be the first to read the pixels."""
    image = settings.image
    name = family_of(settings).pretrained_pixel_reader(settings)
    if not name and isinstance(image, TimmNetwork) and image.pretrained:
        if isinstance(image.pretrained, str):
            published = read_image_encoder(image.pretrained).preprocess
            return image.pretrained, {key: tuple(published[key]) for key in KEYS if key in published}
        return image.name, _of_timm(image.name)
    if not name and isinstance(image, TransformersSettings):
        name = image.pretrained
    if not name:
        return None
    read_config(name)  # A wrong name is an error, and no cause for a warning.
    return name, _of_transformers(name, needed=not has_own_normalisation(settings))


def _of_timm(name: str) -> Normalisation:
    import timm

    try:
        config = timm.get_pretrained_cfg(name)
    except RuntimeError:  # Building the tower reports a wrong name.
        return {}
    return {key: tuple(getattr(config, key)) for key in KEYS} if config else {}


@quiet_transformers()
def _of_transformers(name: str, needed: bool) -> Normalisation:
    from transformers import AutoImageProcessor

    try:
        processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        mean, std = normalisation_of(processor)
    except Exception as error:  # A folder may have no processor, and each processor fails in its own way.
        if needed:
            note(
                f"Warning: cannot tell how {name} normalises images, so the recipe's way stays. Set "
                f"model.preprocess.mean and model.preprocess.std. Its image processor: {first_words(error)[:120]}"
            )
        return {}
    if getattr(processor, "do_flip_channel_order", False):
        note(f"Warning: {name} was trained on BGR images, and vlp gives it RGB. Its first layer must learn the change.")
    return {"mean": _rounded(mean), "std": _rounded(std)}


def _rounded(values: Tensor) -> tuple[float, ...]:
    return tuple(round(value, 6) or 0.0 for value in values.tolist())  # Never -0.0.


def _close(first: tuple[float, ...], second: tuple[float, ...]) -> bool:
    return all(math.isclose(a, b, abs_tol=1e-5) for a, b in zip(first, second, strict=True))


def _as_overrides(normalisation: Normalisation) -> str:
    return " ".join(f"model.preprocess.{key}=[{','.join(map(str, values))}]" for key, values in normalisation.items())
