"""The shipped fused and generative recipes at a size for generated scenes. The tests train them too."""

from vlp.config.recipe import load_recipe
from vlp.config.recipe_files import shipped_recipes
from vlp.families.fusion.settings import FusionSettings

_OFFLINE = [name for name in shipped_recipes() if name != "lit"]  # Loading that one reads the Hub.
RECIPES = [name for name in _OFFLINE if isinstance(load_recipe(name).model, FusionSettings)]


def overrides(name, width, heads, layers, samples=""):
    """All else stays: the objectives, their weights, the layout of the blocks, and what is known of a region."""
    recipe, size = load_recipe(name), f":{samples}" * bool(samples)
    model, loss = recipe.model, recipe.loss
    sources = [f"scenes:vqa{size}"] * (loss.objectives != ["nlvr2"]) + [f"scenes:pairs{size}"] * bool(loss.nlvr2)
    changes = [
        f"model.fusion={{width: {width}, heads: {heads}, layers: {layers}, mlp_ratio: 2}}",
        "model.fusion={dropout: 0, pretrained: null}",
        "model.tokenizer={name: scenes, length: 40}",
        f"data.train={sources}",
        "data.workers=0",
        "train.micro_batch_size=null",
    ]
    if model.fusion.kind == "co-attention":
        changes.append(f"model.fusion={{layers: 1, text_layers: 1, image_layers: {min(1, model.fusion.image_layers)}}}")
    if model.image.kind == "patches":
        changes.append("model.preprocess={size: 32, patch_size: 8, mean: [0.25, 0.25, 0.25], std: [0.25, 0.25, 0.25]}")
    if model.image.kind == "timm":
        changes += ["model.image={name: test_resnet, stride: 8}", "model.preprocess.size=32"]
    return changes + [f"model.decoder_layers={layers}"] * bool(model.decoder_layers)
