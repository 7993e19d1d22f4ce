"""A grounding model's passes over one image and padded tokens, in a form that can be traced."""

import torch
from torch import Tensor

from grounding.heads.base import Candidates, TextFeatures
from grounding.heads.owl import OwlHead
from vlp.encoders.attention import Layout
from vlp.encoders.text import TextTransformer
from vlp.encoders.tokenizer import HubTokenizer
from vlp.families.grounding.model import GroundingModel
from vlp.hub.onnx.inputs import known_ids


def finished_tokens(module: GroundingModel, ids: Tensor, token_mask: Tensor) -> tuple[Tensor, Tensor]:
    """The (B, L) ids and bool mask that our tokenizer gives, from those of the exported one."""
    ids = known_ids(module, ids)
    if isinstance(module.tokenizer, HubTokenizer) and module.settings.tokenizer.end == "first":
        is_end = ((ids == module.tokenizer.theirs.eos_token_id) & (torch.arange(ids.shape[1]) > 0)).long()
        token_mask = token_mask & (is_end.cumsum(1) == is_end)
    return ids, token_mask


def encode_text(module: GroundingModel, ids: Tensor, token_mask: Tensor) -> Tensor:
    """Two (B, L) to (B, L, width) tokens. For OWL-ViT, each text is a phrase, and gives its (B, width) query."""
    tower = module.text
    if isinstance(tower, TextTransformer):
        causal = tower.settings.causal
        layout = Layout(ids.shape[0], causal, attention_mask=None if causal else token_mask[:, None, None])
        x = tower.words(ids) + tower.positions(torch.arange(ids.shape[1]))
        x = tower.stack(x.flatten(0, 1), layout).unflatten(0, ids.shape)
        if module.encode.separately:
            x = x.gather(1, (token_mask.sum(1) - 1)[:, None, None].expand(-1, 1, tower.width))[:, 0]
    else:
        x = tower.padded(ids, token_mask)  # type: ignore[operator]
    return module.head.embed_text(x) if isinstance(module.head, OwlHead) else x


def query_candidates(module: GroundingModel, pixels: Tensor, queries: Tensor) -> Candidates:
    """OWL-ViT's, for (H, W, 3) pixels and (P, width) queries."""
    assert isinstance(module.head, OwlHead)
    patches, boxes = module.head.patches_and_boxes(module.image(pixels[None])[0])
    return Candidates(boxes, module.head.logits(patches, queries[None]).sigmoid())


def prompt_candidates(
    module: GroundingModel, pixels: Tensor, tokens: Tensor, ids: Tensor, token_mask: Tensor, phrases: Tensor
) -> Candidates:
    """For (H, W, 3) pixels and one prompt: its (1, L, width) `tokens`, (1, L) ids and mask, and (1, P, L) phrases."""
    maps = module.image(pixels[None])
    if hasattr(module, "padded_candidates"):  # Grounding DINO's head reads the ids too.
        return module.padded_candidates(maps, tokens, ids, token_mask, phrases)  # type: ignore[operator]
    return module.head(maps, TextFeatures(tokens, token_mask, phrases), None, module.loss_settings)
