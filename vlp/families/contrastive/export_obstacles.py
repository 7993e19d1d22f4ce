"""What keeps a dual encoder out of transformers' or open_clip's format, and the recipe keys that would let it in.

A run asks this before its first step, so nothing here imports open_clip or writes a file.
"""

from collections.abc import Iterator
from functools import reduce
from typing import Any

from vlp.config.recipe_files import Tree
from vlp.encoders.settings import OpenClipSettings, TextSettings, TimmSettings, TransformersSettings, VitSettings
from vlp.families.contrastive.model import DualEncoder
from vlp.families.contrastive.open_clip.settings import OPEN_CLIP_POOLERS
from vlp.families.contrastive.open_clip.timm_trunks import has_timm_twin, mlp_fits
from vlp.families.contrastive.settings import ContrastiveSettings
from vlp.modeling.family import ExportObstacle

OPEN_CLIP_TEXT_TYPES = ("bert", "m2m_100", "modernbert", "mt5", "roberta", "xlm-roberta")
_SIGLIP_EPS = 1e-6
_LINEAR = {"image.projection": "linear", "text.projection": "linear"}
_CLIP = {"image.pool": "class", "text.causal": True, "tokenizer.pad": False, **_LINEAR, "score": "softmax"}
_SIGLIP = {
    "image.pool": "attention",
    "text.causal": False,
    "tokenizer.pad": True,
    "image.projection": "none",
    "text.projection": "affine",
    "score": "sigmoid",
}
_ALIGN = {"text.pool": "first", "image.projection": "none", "text.projection": "affine", "score": "softmax"}
_DINOV2, _BERT = "facebook/dinov2-small", "google-bert/bert-base-uncased"


def transformers_type(settings: ContrastiveSettings) -> str:
    """The `model_type` of a model with no obstacle."""
    if isinstance(settings.image, TransformersSettings):
        return "align" if _is_align(settings) else "vision-text-dual-encoder"
    if settings.score == "softmax":
        return "clip"
    return "siglip2" if settings.preprocess.patch_size else "siglip"


def in_transformers(module: DualEncoder) -> Iterator[ExportObstacle]:
    settings, image, text = module.settings, module.settings.image, module.settings.text
    if _is_align(settings):
        return
    mixed = f"it has no model with a `{image.kind}` image tower and a `{text.kind}` text tower"
    if isinstance(image, TransformersSettings) or isinstance(text, TransformersSettings):
        yield from _in_vision_text_dual_encoder(module, mixed)
        return
    own = {"image": VitSettings, "text": TextSettings}
    if replaced := {key: kind() for key, kind in own.items() if not isinstance(getattr(settings, key), kind)}:
        yield ExportObstacle(mixed, {f"model.{key}": {"kind": tower.kind} for key, tower in replaced.items()})
        settings = settings.model_copy(update=replaced)
    assert isinstance(settings.image, VitSettings)
    yield from _extra_options(settings)
    yield from _nearest(
        settings,
        "its CLIP has a class token, causal text, linear projections and the softmax loss; its SigLIP has "
        "attention pooling with no projection, padded text that is not causal with an affine one, and the sigmoid",
        _CLIP,
        _SIGLIP | {"embed_dim": settings.image.width},
    )


def _is_align(settings: ContrastiveSettings) -> bool:
    if not (isinstance(settings.image, TransformersSettings) and isinstance(settings.text, TransformersSettings)):
        return False
    is_plain = not (settings.text.dense or settings.text.normalize or _changes(settings, _ALIGN))
    return settings.image.config["model_type"] == "align_vision_model" and is_plain


def _in_vision_text_dual_encoder(module: Any, mixed: str) -> Iterator[ExportObstacle]:
    settings = module.settings
    wanted: Tree = {"score": "softmax"}
    for key, other in (("image", _DINOV2), ("text", _BERT)):
        tower, built = getattr(settings, key), getattr(module, key)
        pool = {"text.pool": "pooler"} if key == "text" else {}
        if isinstance(tower, TransformersSettings) and built.has_pooler and hasattr(built.config, "hidden_size"):
            wanted |= {f"{key}.projection": "linear", f"{key}.dense": [], **pool}
            if tower.pool == "class":
                wanted[f"{key}.pool"] = "pooler"
            continue
        reason = mixed
        if isinstance(tower, TransformersSettings):
            reason = f"VisionTextDualEncoder cannot pool a {built.config.model_type} {key} tower"
        yield ExportObstacle(reason, {f"model.{name}": value for name, value in {key: other, **pool}.items()})
    reason = "VisionTextDualEncoder has each tower's own pooler, linear projections and the softmax loss"
    yield from _nearest(settings, reason, wanted)


def in_open_clip(module: DualEncoder) -> Iterator[ExportObstacle]:
    settings = module.settings
    yield from _image_in_open_clip(module)
    yield from _text_in_open_clip(settings)
    if settings.tokenizer.name != "clip" and settings.tokenizer.clean == "alphanumeric":
        yield ExportObstacle("it has no `alphanumeric` cleaning of texts", {"model.tokenizer.clean": None})
    if len(set(quick_gelu(settings).values())) > 1:
        keys = {"image": settings.image, "text": settings.text}
        changes = [
            (f"model.{key}.quick_gelu", False)
            if isinstance(tower, OpenClipSettings)
            else (f"model.{key}.activation", "gelu")
            for key, tower in keys.items()
            if quick_gelu(settings)[key]
        ]
        yield ExportObstacle("QuickGELU is in both of its towers or in neither", dict(changes))
    resizing: Tree = {}
    if settings.preprocess.resize not in ("crop", "squash"):
        resizing |= {"preprocess.resize": "squash", "preprocess.patch_size": None, "preprocess.pad_value": 0}
    if settings.preprocess.interpolation == "nearest":
        resizing["preprocess.interpolation"] = "bicubic"
    yield from _nearest(settings, "it squashes or crops an image, by bilinear or bicubic resizing", resizing)


def quick_gelu(settings: ContrastiveSettings) -> dict[str, bool]:
    """Whether each tower has QuickGELU. open_clip has one switch for both, which timm's and transformers' ignore."""
    towers = {"image": settings.image, "text": settings.text}
    return {
        key: tower.quick_gelu if isinstance(tower, OpenClipSettings) else tower.activation == "quick_gelu"
        for key, tower in towers.items()
        if isinstance(tower, OpenClipSettings | VitSettings | TextSettings)
    }


def _image_in_open_clip(module: Any) -> Iterator[ExportObstacle]:
    settings, image = module.settings, module.settings.image
    if isinstance(image, VitSettings):
        yield from _extra_options(settings)
        yield from _nearest(
            settings,
            "its ViT has a class token and a linear projection, or is SigLIP's, with norm_eps 1e-6",
            {"image.pool": "class", "image.projection": "linear"},
            {"image.pool": "attention", "image.projection": "none", "image.norm_eps": _SIGLIP_EPS}
            | {"embed_dim": image.width},
        )
    elif isinstance(image, TimmSettings) or (isinstance(image, TransformersSettings) and has_timm_twin(module.image)):
        if image.projection == "mlp" and not mlp_fits(module.image, settings.embed_dim):
            yield ExportObstacle("its MLP cannot hold this image projection", {"model.image.projection": "linear"})
    elif not isinstance(image, OpenClipSettings):
        kind = image.config["model_type"] if isinstance(image, TransformersSettings) else image.kind
        reason = f"its image towers are its own and timm's, and none is the same as this `{kind}` one"
        yield ExportObstacle(reason, {"model.image": _DINOV2})


def _text_in_open_clip(settings: ContrastiveSettings) -> Iterator[ExportObstacle]:
    text = settings.text
    wanted: Tree = {}
    if isinstance(text, TextSettings):
        if text.projection not in ("linear", "affine"):
            wanted["text.projection"] = "linear"
        if not text.causal:
            wanted["tokenizer.pad"] = True
        reason = "its text tower has a linear or affine projection, and is causal or reads padded text"
        yield from _nearest(settings, reason, wanted)
    elif isinstance(text, TransformersSettings) and text.config["model_type"] not in OPEN_CLIP_TEXT_TYPES:
        reason = (
            f"of transformers' text towers it has {', '.join(OPEN_CLIP_TEXT_TYPES)}, not {text.config['model_type']}"
        )
        yield ExportObstacle(reason, {"model.text": _BERT})
    elif isinstance(text, TransformersSettings):
        wanted = {"text.dense": [], "tokenizer.pad": False}
        if settings.tokenizer.name == "clip":
            wanted["tokenizer.name"] = _BERT
        if text.pool not in OPEN_CLIP_POOLERS:
            wanted["text.pool"] = "mean"
        if text.projection == "affine":
            wanted["text.projection"] = "linear"
        elif text.projection == "mlp":  # Before a linear one, scaling to unit length changes no result.
            wanted["text.normalize"] = False
        reason = (
            "a text tower of transformers has a tokenizer of transformers there, masks its padding, and goes straight "
            "from first, mean, max or pooler pooling to a projection with no bias"
        )
        yield from _nearest(settings, reason, wanted)


def _extra_options(settings: ContrastiveSettings) -> Iterator[ExportObstacle]:
    assert isinstance(settings.image, VitSettings)
    if options := [option for option in settings.image.extra_options if option != "pool"]:
        changes = {f"model.image.{option}": getattr(VitSettings(), option) for option in options}
        yield ExportObstacle(f"its vision transformer has nothing like this model's image.{options[0]}", changes)


def _nearest(settings: ContrastiveSettings, reason: str, *designs: Tree) -> Iterator[ExportObstacle]:
    """The way to the design that needs the fewest changes. Nothing, if the model has one of them."""
    if changes := min((_changes(settings, design) for design in designs), key=len):
        yield ExportObstacle(reason, changes)


def _changes(settings: ContrastiveSettings, design: Tree) -> Tree:
    return {
        f"model.{key}": value for key, value in design.items() if reduce(getattr, key.split("."), settings) != value
    }
