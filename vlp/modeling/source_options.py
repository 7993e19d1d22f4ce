"""How a recipe's model reads a source of training data."""

from dataclasses import replace

from data_pipelines.sources.record import Options
from vlp.config.schema import Recipe, WeightedSource
from vlp.modeling.family import family_of


def source_options(recipe: Recipe, source: WeightedSource) -> Options:
    family = family_of(recipe.model)
    options = source.options(bare_images=not family.needs_annotations)
    masks = family.trains_on_masks(recipe.model)
    return replace(options, prefers_labels="boxes" not in family.module.needs, masks=masks)
