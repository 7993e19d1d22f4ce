"""Draws a contact sheet of samples as a recipe's model sees them in training, after augmentation."""

from functools import partial
from pathlib import Path
from random import Random

from PIL import ImageOps

from data_pipelines.dataset.opening import has_field, require_field
from data_pipelines.fields.box_drawing import PAGE_SIDE
from data_pipelines.fields.table import FIELD_TYPES
from data_pipelines.images.decoding import open_image, upright_size
from data_pipelines.sample import Dataset, Field, Sample
from data_pipelines.streaming.batch import random_caption
from data_pipelines.streaming.stream import Stream
from data_pipelines.tools.contact_sheet import Captioned, write_sheet
from data_pipelines.transforms.augment import Augment
from data_pipelines.transforms.preprocess import Preprocess
from vlp.config.recipe import load_recipe
from vlp.modeling.family import family_of
from vlp.registry import FAMILIES

_DEFAULT_RECIPE = "clip-vit-b32"
_SAMPLES = 32
_TEXTS: tuple[Field, ...] = ("captions", "questions", "statements")


def draw_preview(path: Path, dataset: Dataset, recipe_name: str | None) -> None:
    recipe = load_recipe(recipe_name or _DEFAULT_RECIPE)
    count = min(_SAMPLES, sum(dataset.counts))
    stream = Stream([(dataset, 1)], recipe.seed, count)
    title = f"{count:,} of the {sum(dataset.counts):,} samples of {dataset.name}"
    families = [family_of(recipe.model)] if recipe_name else FAMILIES.all().values()
    for family in families:
        if preview := family.preview(recipe if recipe_name else None, dataset):
            draw, side = preview
            return write_sheet(path, stream.read(1, range(count), draw)[0], side, title)
    if recipe_name and family_of(recipe.model).trains_on_masks(recipe.model):
        require_field(dataset, "masks", "this recipe")
        draw = partial(_with_masks, recipe.model.preprocess, recipe.data.augment)
        return write_sheet(path, stream.read(1, range(count), draw)[0], PAGE_SIDE, title)
    shows_text = recipe.model.tokenizer_settings if recipe_name else any(has_field(dataset, field) for field in _TEXTS)
    draw = partial(_with_caption if shows_text else _with_key, recipe.model.preprocess, recipe.data.augment)
    write_sheet(path, stream.read(1, range(count), draw)[0], title=title)


def _with_key(preprocess: Preprocess, augment: Augment, sample: Sample, random: Random) -> Captioned:
    return preprocess.to_image(augment(sample.image, preprocess, random)), sample.key


def _with_masks(preprocess: Preprocess, augment: Augment, sample: Sample, random: Random) -> Captioned:
    sample.require("masks")
    image = open_image(sample.image)
    FIELD_TYPES["masks"].check(sample, *upright_size(image))
    pixels, moved = augment.with_fields(image, sample, preprocess, random)
    picture = ImageOps.contain(preprocess.to_image(pixels), (PAGE_SIDE, PAGE_SIDE))
    return FIELD_TYPES["boxes"].draw(moved, picture), sample.key


def _with_caption(preprocess: Preprocess, augment: Augment, sample: Sample, random: Random) -> Captioned:
    if not sample.queries:
        sample.require("captions")
    image = preprocess.to_image(augment(sample.image, preprocess, random))
    if sample.captions:
        return image, f"{sample.key}\n{random_caption(sample, random)}"
    query = random.choice(sample.queries)
    return image, f"{sample.key}\n{query.text} {query.answers[0]}"
