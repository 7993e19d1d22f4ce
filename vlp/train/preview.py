"""What a recipe's model will be shown."""

from pathlib import Path
from random import Random

from PIL import Image

from data_pipelines.batch import random_caption
from data_pipelines.contact_sheet import Captioned, check_sheet_name, write_sheet
from data_pipelines.sample import Collection, Sample
from data_pipelines.stream import Stream
from vlp.train.recipe import load_recipe

_PICTURES = 32


def draw_preview(path: Path, collection: Collection, recipe_name: str) -> None:
    check_sheet_name(path)
    recipe, count = load_recipe(recipe_name), min(_PICTURES, sum(collection.counts))

    def prepare(sample: Sample, random: Random) -> Captioned:
        sample.require("captions")
        pixels = recipe.data.augment(sample.image, recipe.model.preprocess, random)
        return Image.fromarray(pixels.numpy()), random_caption(sample, random)

    write_sheet(path, Stream([(collection, 1)], recipe.seed, count).read(1, range(count), prepare)[0])
