"""The interface of a grounding head: image feature maps and text features in, boxes or losses out."""

from typing import NamedTuple

from torch import Tensor, nn

from grounding.settings import LossWeights
from grounding.targets import Targets

Losses = dict[str, Tensor]
"""Weighted sums over a batch. The caller divides by the number of boxes."""
Masks = list[Tensor] | None
"""A (B, H, W) bool for each feature map, false for the padding below and to the right of an image. None if unpadded."""


class TextFeatures(NamedTuple):
    """The text encoder's features for B prompts of up to L tokens and P phrases."""

    tokens: Tensor
    """(B, L, width)"""
    token_mask: Tensor
    """(B, L) bool, false for padding."""
    phrases: Tensor
    """(B, P, L) bool, the tokens of each phrase."""

    def phrase_vectors(self) -> Tensor:
        """(B, P, width), the mean of each phrase's tokens."""
        return (self.phrases / self.phrases.sum(2, keepdim=True).clamp(min=1)).to(self.tokens.dtype) @ self.tokens


class Candidates(NamedTuple):
    """A head's output at inference: Q boxes for each of B images, scored against P phrases."""

    boxes: Tensor
    """(B, Q, 4) fp32 cxcywh, as fractions of the model's input."""
    scores: Tensor
    """(B, Q, P) fp32 from 0 to 1, of each box for each phrase."""


class HeadLayer(nn.Module):
    """A layer of a head's encoder or decoder."""

    dynamic_shapes = True
    """For compiling: the numbers of tokens and of phrases change from batch to batch."""


class GroundingHead(nn.Module):
    """The part of a grounding model that follows its image and text encoders."""

    def forward(
        self,
        maps: list[Tensor],
        words: TextFeatures,
        targets: Targets | None,
        weights: LossWeights,
        masks: Masks = None,
    ) -> Candidates | Losses:
        """`maps` are (B, H, W, channels). Returns the losses if there are `targets`, and else scored boxes.

        With `masks`, boxes are fractions of each image without its padding.
        """
        raise NotImplementedError
