"""Writes a fusion model's files: one for the heads that read an image with texts, one for NLVR2, two for captions."""

import json
from pathlib import Path

import torch
from torch import Tensor

from vlp.families.fusion.encoder.settings import RegionSettings
from vlp.families.fusion.generative import GenerativeModel
from vlp.families.fusion.model import FusionModel
from vlp.families.fusion.settings import Head
from vlp.families.fusion.to_onnx.padded import caption_context, embed_image, next_token_logits, text_states
from vlp.hub.onnx.builder import FLOAT, INT64, OnnxBuilder, Symbol
from vlp.hub.onnx.inputs import MODEL_NAME, save_tokenizer, standalone_tokenizer
from vlp.hub.onnx.resizing import image_input, preprocessed, sides, vector

NLVR2_NAME, ENCODER_NAME, DECODER_NAME = "nlvr2.onnx", "caption_encoder.onnx", "caption_decoder.onnx"
OUTPUTS: dict[Head, str] = {"matching": "itm_logits", "answer": "vqa_logits", "words": "mlm_logits"}
SIDES = ("left_", "right_")


def write_files(module: FusionModel, folder: Path) -> None:
    tokenizer = standalone_tokenizer(module, cleans=False)
    tokenizer.enable_truncation(module.settings.tokenizer.length)
    tokenizer.enable_padding()  # With any token, since the mask hides it.
    save_tokenizer(tokenizer, folder)
    if heads := [head for head in OUTPUTS if head in module.settings.predicts]:
        _write_heads(module, heads, folder / MODEL_NAME)
    if "pair" in module.settings.predicts:
        _write_nlvr2(module, folder / NLVR2_NAME)
    if "captions" in module.settings.predicts:
        assert isinstance(module, GenerativeModel)
        _write_captioning(module, folder)


def _write_heads(module: FusionModel, heads: list[Head], path: Path) -> None:
    def logits(input_ids: Tensor, attention_mask: Tensor, **image: Tensor) -> list[Tensor]:
        states = text_states(module, embed_image(module, False, **image), input_ids, attention_mask)
        results = {head: module.predict(head, states if head == "words" else states[:, 0]) for head in heads}
        return [result[:, 0] if head == "matching" else result for head, result in results.items()]

    op, answers = OnnxBuilder(), module.settings.answers
    _add_image(op, module)
    _add_texts(op)
    shapes: dict[Head, list[int | str]] = {
        "matching": ["texts"],
        "answer": ["texts", len(answers)],
        "words": ["texts", "tokens", module.tokenizer.vocabulary],
    }
    for head, result in zip(heads, op.network(module, logits), strict=True):
        op.output(OUTPUTS[head], result, FLOAT, shapes[head])
    op.save(path, {"answers": json.dumps(answers)} if "answer" in heads else None)


def _write_nlvr2(module: FusionModel, path: Path) -> None:
    def logits(input_ids: Tensor, attention_mask: Tensor, **images: Tensor) -> Tensor:
        states = []
        for side in SIDES:
            image = {name.removeprefix(side): value for name, value in images.items() if name.startswith(side)}
            embedded = embed_image(module, side == SIDES[1], **image)
            states.append(text_states(module, embedded, input_ids, attention_mask)[:, 0])
        return module.predict("pair", torch.stack(states, 1).flatten(0, 1))

    op = OnnxBuilder()
    for side in SIDES:
        _add_image(op, module, side)
    _add_texts(op)
    op.output("nlvr2_logits", op.network(module, logits)[0], FLOAT, ["texts", 2])
    op.save(path)


def _write_captioning(module: GenerativeModel, folder: Path) -> None:
    fusion, layers = module.settings.fusion, module.settings.decoder_layers or module.settings.fusion.layers
    head_width = fusion.width // fusion.heads
    shapes: dict[str, list[int | str]] = {
        "keys_values": [layers, 2, fusion.heads, "image_tokens", head_width],
        "whole_image": [fusion.width],
    }
    op = OnnxBuilder()
    _add_image(op, module)
    context = op.network(module, lambda **image: caption_context(module, embed_image(module, False, **image)))
    for (name, shape), value in zip(shapes.items(), context, strict=True):
        op.output(name, value, FLOAT, shape)
    op.save(folder / ENCODER_NAME)

    op = OnnxBuilder()
    for name, shape in shapes.items():
        op.network_input(name, FLOAT, shape)
    op.network_input("input_ids", INT64, ["tokens"])
    (logits,) = op.network(module, lambda **inputs: next_token_logits(module, **inputs))
    op.output("logits", logits, FLOAT, [module.tokenizer.vocabulary])
    op.save(folder / DECODER_NAME)


def _add_image(op: OnnxBuilder, module: FusionModel, side: str = "") -> None:
    """The inputs of `embed_image`."""
    settings, rule = module.settings.image, module.preprocess
    if isinstance(settings, RegionSettings):
        op.network_input(f"{side}features", FLOAT, [f"{side}regions", settings.features])
        op.network_input(f"{side}boxes", FLOAT, [f"{side}regions", 4])
        if settings.tags:
            op.network_input(f"{side}tag_ids", INT64, [f"{side}tags"])
        return
    pixels = op.named(f"{side}resized", preprocessed(image_input(op, f"{side}image"), rule))
    if patch := rule.patch_size:
        example = torch.zeros(2, 3, patch * patch, 3, dtype=torch.uint8)
        op.feed(f"{side}patches", _patches(pixels, patch), example, {0: f"{side}rows", 1: f"{side}columns"})
    else:
        op.feed(f"{side}pixels", pixels, torch.zeros(rule.size, rule.size, 3, dtype=torch.uint8))


def _add_texts(op: OnnxBuilder) -> None:
    for name in ("input_ids", "attention_mask"):
        op.network_input(name, INT64, ["texts", "tokens"])


def _patches(pixels: Symbol, patch: int) -> Symbol:
    """(H, W, 3) to (rows, columns, patch * patch, 3)."""
    op = pixels.op
    rows = (sides(pixels)[0] / float(patch)).to(INT64)
    grid = op.Transpose(op.Reshape(pixels, vector(op, rows, patch, -1, patch, 3)), perm=[0, 2, 1, 3, 4])
    return op.Reshape(grid, vector(op, rows, -1, patch * patch, 3))
