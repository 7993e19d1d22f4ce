"""Grounding DINO (Liu et al., 2023) and MM-Grounding-DINO (Zhao et al., 2024), with their loss."""

from typing import Any

import torch
from torch import Tensor, nn

from data_pipelines.streaming.batch import Tokens
from grounding.heads.base import Candidates, HeadLayer, Losses
from grounding.losses import Predictions, assign, set_losses
from grounding.scoring import Focal
from grounding.settings import LossWeights
from grounding.targets import Targets
from vlp.encoders.tokenizer import Tokenizer
from vlp.families.grounding.collator import GroundingBatch
from vlp.families.grounding.grounding_dino.head import GroundingDinoHead
from vlp.families.grounding.grounding_dino.layers import PromptLayout
from vlp.families.grounding.grounding_dino.prompts import DelimitedPromptEncoder, phrase_attention
from vlp.families.grounding.grounding_dino.settings import GroundingDinoSettings
from vlp.families.grounding.grounding_dino.towers import PhraseBert, SwinMaps
from vlp.families.grounding.model import GroundingModel
from vlp.modeling.module import Outputs, PerSampleLossModule


class GroundingDino(GroundingModel):
    """Swin and BERT under a DINO detector that fuses them, and scores each box against each token of the prompt."""

    settings: GroundingDinoSettings
    encode: DelimitedPromptEncoder
    image: SwinMaps
    text: PhraseBert
    head: GroundingDinoHead  # type: ignore[assignment]

    def __init__(self, settings: GroundingDinoSettings, tokenizer: Tokenizer, fresh: bool = True) -> None:
        PerSampleLossModule.__init__(self, settings, tokenizer)  # None of the base class's parts is wanted.
        self.encode = DelimitedPromptEncoder.of(tokenizer)
        self.image = SwinMaps(settings.image, settings.preprocess, settings.head.strides)
        self.text = PhraseBert(settings.text, tokenizer.vocabulary, settings.tokenizer.length, self.encode.delimiters)
        self.head = GroundingDinoHead(settings.head, self.image.channels, self.text.width)

    def towers(self) -> list[Any]:
        """With the head, whose feature enhancer holds most of the activations that checkpointing can save."""
        return [self.image, self.text, self.head]

    def repeated_blocks(self) -> list[nn.Module]:
        return [layer for layer in self.head.modules() if isinstance(layer, HeadLayer)]

    def forward(self, batch: GroundingBatch) -> Outputs:
        tokens, maps = self.text(batch.text), self.image(batch.images)
        prompt = self.prompt_layout(*batch.text.padded())
        predictions = self.head(maps, tokens, prompt, batch.image_sizes, tuple(batch.images.shape[1:3]))
        features = self.features(
            image=lambda: _mean(maps[-1].flatten(1, 2), batch.mask_of(maps[-1])),
            text=lambda: _mean(tokens, prompt.token_mask),
        )
        return token_losses(predictions, batch.targets, prompt.token_mask, self.loss_settings) | features

    def candidates(self, maps: list[Tensor], text: Tokens, phrases: Tensor) -> Candidates:
        return self.padded_candidates(maps, self.text(text), *text.padded(), phrases)

    def padded_candidates(
        self, maps: list[Tensor], tokens: Tensor, ids: Tensor, token_mask: Tensor, phrases: Tensor
    ) -> Candidates:
        """As `candidates`, from the text tower's (B, L, width) `tokens`. A phrase scores as its best token does."""
        boxes, logits, _ = self.head(maps, tokens, self.prompt_layout(ids, token_mask))
        scores = (logits[-1, :, :, None].sigmoid() * phrases[:, None]).amax(3)
        return Candidates(boxes[-1], scores)

    def prompt_layout(self, ids: Tensor, token_mask: Tensor) -> PromptLayout:
        return PromptLayout(token_mask, *phrase_attention(ids, token_mask, self.encode.delimiters))


def token_losses(predictions: Predictions, targets: Targets, token_mask: Tensor, weights: LossWeights) -> Losses:
    """The set losses, with a focal loss on every token. Those of the phrases that name a box are its positives."""
    positive_map = (targets.positive_map[..., None] & targets.phrases[:, None]).any(2)
    by_token = targets._replace(phrases=token_mask[..., None], positive_map=positive_map)
    (assigned,) = assign([predictions], by_token, Focal(), weights.model_copy(update={"token": weights.token / 2}))
    return set_losses(predictions, assigned, by_token, Focal(), weights)


def _mean(x: Tensor, mask: Tensor | None) -> Tensor:
    """(B, N, width) to (B, width), without the padding."""
    if mask is None:
        return x.mean(1)
    mask = mask.flatten(1)[..., None]
    return torch.where(mask, x, 0).sum(1) / mask.sum(1)
