"""A model's tokenizer and resize rule, as objects of transformers."""

import json
import re
import string
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from data_pipelines.transforms.preprocess import Preprocess
from vlp.encoders.tokenizer import ClipTokenizer, HubTokenizer
from vlp.hub.transformers.authors_preprocessing import EXPORTED_CLEANING, EXPORTED_PAD_VALUE
from vlp.modeling.abilities import Grounds
from vlp.modeling.family import family_of
from vlp.modeling.module import TrainingModule


def tokenizer_of(module: TrainingModule) -> Any:
    import transformers

    settings = module.settings.tokenizer_settings
    if isinstance(module.tokenizer, ClipTokenizer):
        bpe = json.loads(module.tokenizer.bpe.to_str())["model"]
        words = {re.sub(r"^<(start|end)_of_text>$", r"<|\1oftext|>", word): n for word, n in bpe["vocab"].items()}
        # Where ours pads, it does so with token 0, which is also an ordinary "!".
        padding = {"pad_token": "!", "split_special_tokens": True} if settings.pad else {}
        tokenizer = transformers.CLIPTokenizer(words, list(map(tuple, bpe["merges"])), **padding)
    else:
        assert isinstance(module.tokenizer, HubTokenizer)
        tokenizer = module.tokenizer.copy_of_theirs()
        is_cleaned = settings.clean in ("whitespace", "lower") and isinstance(tokenizer, transformers.CLIPTokenizer)
        if settings.clean and tokenizer.is_fast and not is_cleaned:
            tokenizer = _cleaning(tokenizer, settings.clean)
    is_clip_bpe = isinstance(module.tokenizer, ClipTokenizer)
    clip_cleaning = None if finds_boxes(module) else "whitespace"
    tokenizer.init_kwargs[EXPORTED_CLEANING] = (clip_cleaning if is_clip_bpe else settings.clean) or "none"
    tokenizer.model_max_length = settings.length
    tokenizer.init_kwargs["padding_side"] = "right"  # Gemma's class would go back to the left.
    # A model that was trained to attend to its padding must not be handed a mask.
    inputs = ["input_ids"] if settings.pad else ["input_ids", "attention_mask"]
    tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = inputs
    return tokenizer


def cleaning_notes(module: TrainingModule) -> list[str]:
    """A sentencepiece tokenizer has no place for our cleaning. SigLIP's does all of it but for this."""
    is_slow = isinstance(module.tokenizer, HubTokenizer) and not module.tokenizer.theirs.is_fast
    if is_slow and module.settings.tokenizer_settings.clean in ("canonicalize", "whitespace_underscore"):
        return [
            "Replace underscores with spaces in your texts. vlp does that itself, but the exported tokenizer does not."
        ]
    return []


def image_processor_of(module: TrainingModule) -> Any:
    grounds = finds_boxes(module)
    processor = _image_processor(module.preprocess, grounds)
    if grounds:
        setattr(processor, EXPORTED_PAD_VALUE, module.preprocess.pad_value)
    return processor


def _image_processor(rule: Preprocess, grounds: bool) -> Any:
    import transformers

    colours = {
        "image_mean": rule.mean,
        "image_std": rule.std,
        "resample": int(Image.Resampling[rule.interpolation.upper()]),
    }
    side = rule.resize_to or rule.size
    square = {"height": rule.size, "width": rule.size}
    if rule.patch_size and rule.resize == "fit":
        return transformers.ViltImageProcessor(size={"shortest_edge": side}, size_divisor=rule.patch_size, **colours)
    if rule.patch_size:
        patches = (rule.size // rule.patch_size) ** 2
        return transformers.Siglip2ImageProcessor(patch_size=rule.patch_size, max_num_patches=patches, **colours)
    if rule.resize == "pad":
        return transformers.Owlv2ImageProcessor(size=square, **colours)
    if rule.resize == "squash" and side == rule.size:
        squashing = transformers.OwlViTImageProcessor if grounds else transformers.SiglipImageProcessor
        return squashing(size=square, **colours)
    size = {"shortest_edge": side} if rule.resize == "crop" else {"height": side, "width": side}
    return transformers.CLIPImageProcessor(size=size, crop_size=square, **colours)


def as_levels(pixel_values: Tensor, preprocess: Preprocess) -> Tensor:
    """A processor's normalised (B, 3, H, W) as the (B, H, W, 3) from 0 to 255 that our towers take."""
    return (pixel_values.permute(0, 2, 3, 1) * torch.tensor(preprocess.std) + torch.tensor(preprocess.mean)) * 255


def _cleaning(tokenizer: Any, clean: str) -> Any:
    """We clean a text before we tokenize it. The same steps, but for mending broken Unicode, go inside."""
    from tokenizers import Regex, normalizers
    from transformers import PreTrainedTokenizerFast

    steps: list[Any] = []
    if clean in ("canonicalize", "whitespace_underscore"):
        steps.append(normalizers.Replace("_", " "))
    if clean == "canonicalize":
        steps.append(normalizers.Replace(Regex(f"[{re.escape(string.punctuation)}]"), ""))
    if clean == "alphanumeric":
        steps.append(normalizers.Replace(Regex(r"[^\p{L}\p{M}\p{N}-]"), " "))
    if clean in ("canonicalize", "lower"):
        steps.append(normalizers.Lowercase())
    steps += [normalizers.Replace(Regex(r"\s+"), " "), normalizers.Strip()]
    backend = tokenizer.backend_tokenizer
    backend.normalizer = normalizers.Sequence([*steps, *filter(None, [backend.normalizer])])
    return PreTrainedTokenizerFast(tokenizer_object=backend, **tokenizer.special_tokens_map)


def finds_boxes(module: TrainingModule) -> bool:
    return family_of(module.settings).predictor(module).can(Grounds)
