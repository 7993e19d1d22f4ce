"""Builds the image tower that a recipe describes, and refuses one that cannot take its images."""

from collections.abc import Sequence

from data_pipelines.preprocess import Preprocess
from vlp.encoders.settings import TimmNetwork, TransformersSettings, VitSettings
from vlp.encoders.timm_tower import TimmMaps, TimmTower
from vlp.encoders.tower import MapTower, Tower
from vlp.encoders.transformers_towers import TransformersImageTower, TransformersMaps
from vlp.encoders.vit import VisionTransformer, VitMaps

Backbone = VitSettings | TimmNetwork | TransformersSettings


def image_tower(settings: Backbone, preprocess: Preprocess, fresh: bool) -> Tower:
    """`fresh` is false when saved weights will follow."""
    if isinstance(settings, VitSettings):
        return VisionTransformer(settings, preprocess)
    tower: Tower
    if isinstance(settings, TimmNetwork):
        tower = TimmTower(settings, preprocess, fresh)
    else:
        tower = TransformersImageTower(settings, preprocess)
    tower.lock_unused([tower.tried(preprocess.size)])
    return tower


def map_tower(settings: Backbone, preprocess: Preprocess, fresh: bool, strides: Sequence[int]) -> MapTower:
    if isinstance(settings, VitSettings):
        return VitMaps(settings, preprocess, strides, owl=False)
    tower: MapTower
    if isinstance(settings, TimmNetwork):
        tower = TimmMaps(settings, preprocess, fresh, strides)
    else:
        tower = TransformersMaps(settings, preprocess, strides)
    tower.lock_unused(tower.tried(preprocess.size))
    return tower
