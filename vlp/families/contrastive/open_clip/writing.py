"""Writes a dual encoder as a folder that open_clip loads, and checks it there."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from PIL import Image

from data_pipelines.transforms.preprocess import Preprocess
from vlp.config.recipe_files import Tree
from vlp.encoders.adapters.transformers_towers import TransformersTextTower
from vlp.encoders.settings import (
    BlockSettings,
    OpenClipSettings,
    TextSettings,
    TimmSettings,
    TransformersSettings,
    VitSettings,
)
from vlp.families.contrastive.export_check import require_same_vectors
from vlp.families.contrastive.export_obstacles import quick_gelu
from vlp.families.contrastive.model import DualEncoder
from vlp.families.contrastive.open_clip import layout as open_clip_layout
from vlp.families.contrastive.open_clip.settings import EXPORTED_MARGIN, OPEN_CLIP_POOLERS
from vlp.families.contrastive.open_clip.timm_trunks import timm_tower
from vlp.hub.download import HUB_NAME
from vlp.hub.export_check import (
    EXAMPLE_LABELS,
    TEXTS,
    Exported,
    probe_image,
    require_same,
    resizing_in_bytes,
    resizing_like,
)
from vlp.hub.folder import write_tensors
from vlp.hub.open_clip_files import CONFIG_NAME, WEIGHT_NAMES
from vlp.hub.privacy import public_name
from vlp.hub.transformers.export_inputs import image_processor_of
from vlp.hub.transformers.files import plain_config
from vlp.hub.weight_table import WeightMapping, to_theirs

_LIBRARY = "open_clip"
_EXAMPLE = """
import open_clip
from PIL import Image
{imports}
model, transform = open_clip.create_model_from_pretrained({name!r})
photo = Image.open("photo.jpg")
pixels = {pixels}
image = model.eval().encode_image(pixels, normalize=True)
texts = model.encode_text(open_clip.get_tokenizer({name!r})({labels}), normalize=True)
print(({logits}).{score})
"""


def write(module: DualEncoder, folder: Path, repository: str | None, more_config: Tree | None = None) -> Exported:
    """open_clip looks for the tokenizer in `repository`. `more_config` describes the module's `text_decoder`."""
    name = repository or "."
    settings = module.settings
    ours = {**module.state_dict(), "log_scale.weight": module.scale().log()}
    if isinstance(settings.image, TimmSettings | TransformersSettings):
        vision, weights = timm_tower(module)
    else:
        vision, weights = _image(module), {}
    is_borrowed = isinstance(settings.text, TransformersSettings)
    custom_text = is_borrowed or settings.tokenizer.pad or settings.text.projection != "linear"
    text = _text(module, name)
    config = {"embed_dim": settings.embed_dim, "vision_cfg": vision, "text_cfg": text}
    config |= {"quick_gelu": any(quick_gelu(settings).values()), "custom_text": custom_text, **(more_config or {})}
    if module.bias is not None:
        config["init_logit_bias"] = settings.bias
    stored = {"model_cfg": config, "preprocess_cfg": _preprocess(module)}
    if _has_margin(module.preprocess):
        stored[EXPORTED_MARGIN] = module.preprocess.model_dump(include={"resize_to", "like"})
    if settings.tokenizer.name != "clip":
        module.tokenizer.save(folder)
    if weights:  # The image tower's are converted already.
        ours = {key: weight for key, weight in ours.items() if not key.startswith(("image.", "image_projection."))}
    table = open_clip_layout.weight_table(settings, _their_names(module, ours, custom_text))
    table += [WeightMapping(key, key) for key in ours if key.startswith("text_decoder.")]
    weights |= to_theirs(table, ours)
    write_tensors(folder / WEIGHT_NAMES[0], {key: weight.clone() for key, weight in weights.items()})

    if isinstance(module.text, TransformersTextTower):  # The check reads the configuration in the folder.
        module.text.config.save_pretrained(folder)
        text["hf_model_name"] = str(folder)
    (folder / CONFIG_NAME).write_text(json.dumps(stored, indent=1), encoding="utf-8")
    notes = _checked(module, folder)
    if isinstance(settings.text, TransformersSettings):
        text["hf_model_name"] = repository or _hub_name(settings.text.pretrained) or "."
        (folder / CONFIG_NAME).write_text(json.dumps(stored, indent=1), encoding="utf-8")
        if text["hf_model_name"] == ".":
            notes.append(
                "The text encoder has no Hub name, so load the model from inside its folder, or set hf_model_name in "
                f"{CONFIG_NAME} to the folder's path."
            )
    return Exported(notes=notes, example=_example(repository, settings.score, module.preprocess))


def _their_names(module: DualEncoder, ours: Collection[str], custom_text: bool) -> list[str]:
    """open_clip's names for the weights of the towers that we use as they are."""
    prefixes = {"image.network.": "visual.", "text.network.": "text."}
    if isinstance(module.settings.text, TransformersSettings):
        prefixes |= {"text.network.": "text.transformer.", "text_projection.": "text.proj."}
    names = [new + key.removeprefix(old) for old, new in prefixes.items() for key in ours if key.startswith(old)]
    if custom_text and isinstance(module.settings.text, TextSettings):
        names.append("text.")  # Tells the table that their text tower is under that name.
    return names


def _checked(module: DualEncoder, folder: Path) -> list[str]:
    """Loads the folder in open_clip, and compares its outputs. Returns notes on where its own transform differs."""
    import open_clip

    model, _, transform = open_clip.create_model_and_transforms(f"local-dir:{folder}")
    image = model.eval().encode_image(transform(probe_image())[None], normalize=True)
    texts = model.encode_text(open_clip.get_tokenizer(f"local-dir:{folder}")(TEXTS), normalize=True)
    bias = 0 if model.logit_bias is None else model.logit_bias
    logits = model.logit_scale.exp() * image @ texts.T + bias
    rule = module.preprocess
    preprocess, notes = resizing_like(rule.model_copy(update={"resize_to": None}), "open_clip")
    require_same_vectors(_LIBRARY, module, preprocess, image, texts, logits)
    if _has_margin(rule):
        notes = [f"This model resizes to {rule.resize_to} and crops {rule.size}. open_clip's transform has no margin."]
    if not notes:
        return notes
    if rule.like == "open_clip":
        pixels = transform(_cropped(probe_image(), rule))[None]
        notes.append("For the model's exact scores, crop each image first, as the card does.")
    else:
        (processor := image_processor_of(module)).save_pretrained(folder)
        with resizing_in_bytes():
            pixels = processor(probe_image(), return_tensors="pt")["pixel_values"]
        notes.append("For the model's exact scores, use the image processor in the folder, as the card does.")
    ours = module.encode_image(rule(probe_image())[None])
    require_same(_LIBRARY, "image vectors", ours, model.encode_image(pixels, normalize=True))
    return notes


def _has_margin(rule: Preprocess) -> bool:
    return (rule.resize_to or rule.size) != rule.size


def _resize_arguments(rule: Preprocess) -> tuple[Any, int]:
    """The size and the filter for torchvision's `resize`."""
    size = [rule.resize_to] * 2 if rule.resize == "squash" else rule.resize_to
    return size, int(Image.Resampling[rule.interpolation.upper()])


def _cropped(image: Image.Image, rule: Preprocess) -> Image.Image:
    """As the card's example does it."""
    from torchvision.transforms.functional import center_crop, resize

    return center_crop(resize(image, *_resize_arguments(rule)), rule.size)


def _hub_name(name: str | None) -> str | None:
    return name if name and HUB_NAME.fullmatch(name) and public_name(name) == name else None


def _image(module: DualEncoder) -> Tree:
    image, size = module.settings.image, module.preprocess.size
    if isinstance(image, OpenClipSettings):
        return {**image.config, **({"timm_model_pretrained": False} if image.config.get("timm_model_name") else {})}
    assert isinstance(image, VitSettings)
    if image.pool == "class":
        return {
            **_blocks(image),
            "head_width": image.width // image.heads,
            "patch_size": image.patch_size,
            "image_size": size,
        }
    sizes = {"embed_dim": image.width, "depth": image.layers, "num_heads": image.heads, "mlp_ratio": _mlp_ratio(image)}
    return {
        "image_size": size,
        "timm_model_name": "vit_base_patch16_siglip_224",
        "timm_pool": "map",
        "timm_proj": "none",
        "timm_model_kwargs": {**sizes, "img_size": size, "patch_size": image.patch_size, "act_layer": image.activation},
    }


def _text(module: DualEncoder, name: str) -> Tree:
    text, tokens = module.settings.text, module.settings.tokenizer
    config: Tree = {"context_length": tokens.length}
    if tokens.name != "clip":
        options = {
            "clean": tokens.clean or "whitespace",
            **({"strip_sep_token": True} if tokens.end == "blank" else {}),
        }
        config |= {"hf_tokenizer_name": name, "tokenizer_kwargs": options}
    if isinstance(text, OpenClipSettings):
        return {**text.config, **config}
    if isinstance(text, TransformersSettings):
        return config | _transformers_text(module)
    if tokens.pad:
        config |= {"no_causal_mask": not text.causal, "pool_type": "last"}
    elif tokens.name != "clip":
        config |= {"pool_type": "eos", "eos_id": module.tokenizer([""])[0][-1]}
    words = module.get_parameter("text.words.weight")
    return {
        **_blocks(text),
        "heads": text.heads,
        "vocab_size": len(words),
        "proj_bias": text.projection == "affine",
        **config,
    }


def _transformers_text(module: Any) -> Tree:
    text = module.settings.text
    # open_clip finds the padding by this id, and some configurations do not have their tokenizer's.
    padding = {"pad_token_id": module.tokenizer.theirs.pad_token_id}
    config = text.config | plain_config(module.text.config) | padding
    config.pop("is_encoder_decoder", None)  # The model type's own value tells open_clip to take the encoder.
    return {
        "hf_model_pretrained": False,
        "hf_model_config": config,
        "hf_pooler_type": OPEN_CLIP_POOLERS[text.pool],
        "hf_proj_type": None if text.projection == "none" else text.projection,
    }


def _blocks(settings: BlockSettings) -> Tree:
    tanh = {"act_kwargs": {"approximate": "tanh"}} if settings.activation == "gelu_tanh" else {}
    sizes = {"width": settings.width, "layers": settings.layers, "mlp_ratio": _mlp_ratio(settings)}
    return {**sizes, "norm_kwargs": {"eps": settings.norm_eps}, **tanh}


def _mlp_ratio(settings: BlockSettings) -> float:
    """They round the hidden width down, and we to the nearest."""
    hidden = round(settings.width * settings.mlp_ratio)
    return settings.mlp_ratio if int(settings.width * settings.mlp_ratio) == hidden else (hidden + 0.5) / settings.width


def _preprocess(module: DualEncoder) -> Tree:
    preprocess = module.preprocess
    mode = "squash" if preprocess.resize == "squash" else "shortest"
    return {
        "mean": preprocess.mean,
        "std": preprocess.std,
        "interpolation": preprocess.interpolation,
        "resize_mode": mode,
    }


def _example(repository: str | None, score: str, rule: Preprocess) -> str:
    imports, pixels = "", "transform(photo)[None]"
    if rule.like != "open_clip":
        imports = "from transformers import AutoImageProcessor\n"
        processor = f"AutoImageProcessor.from_pretrained({repository or '.'!r})"
        differs = "has no margin" if _has_margin(rule) else "rounds otherwise"
        pixels = f'{processor}(photo, return_tensors="pt")["pixel_values"]  # `transform` {differs}.'
    elif _has_margin(rule):
        imports = "from torchvision.transforms.functional import center_crop, resize\n"
        size, interpolation = _resize_arguments(rule)
        pixels = f"transform(center_crop(resize(photo, {size}, interpolation={interpolation}), {rule.size}))[None]"
    logits = "model.logit_scale.exp() * image @ texts.T"
    if score == "sigmoid":
        logits += " + model.logit_bias"
    return _EXAMPLE.format(
        imports=imports,
        name=f"hf-hub:{repository}" if repository else "local-dir:.",
        pixels=pixels,
        labels=EXAMPLE_LABELS,
        logits=logits,
        score="sigmoid()" if score == "sigmoid" else "softmax(1)",
    )
