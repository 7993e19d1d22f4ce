"""How a query says which phrase names its box: MDETR's soft token prediction, or a sigmoid with the focal loss."""

import math
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from grounding.heads.base import TextFeatures
from grounding.settings import LossWeights
from grounding.targets import Targets

_FOCAL_ALPHA = 0.25
_PRIOR_LOGIT = -math.log(99)
"""The logit of 1%. Starting there, the many empty queries do not swamp the first steps (Lin et al., 2017)."""


class Scoring(Protocol):
    """Turns (..., B, Q, K) fp32 logits into scores, costs and losses. `phrases` is the (B, P, L) bool token mask."""

    def scores(self, logits: Tensor, phrases: Tensor) -> Tensor:
        """(..., B, Q, P), from 0 to 1."""

    def cost(self, logits: Tensor, targets: Targets) -> Tensor:
        """(..., B, Q, M), the matcher's classification cost."""

    def loss(self, logits: Tensor, positive_map: Tensor, phrases: Tensor, weights: LossWeights) -> Tensor:
        """(..., B, Q), given the (..., B, Q, P) row of the positive map for each query."""


class SoftTokens(nn.Linear):
    """MDETR's soft token prediction: a softmax over token positions and a last "no object" (Kamath et al., 2021)."""

    def __init__(self, width: int, length: int) -> None:
        super().__init__(width, length + 1)

    def forward(self, queries: Tensor, words: TextFeatures) -> Tensor:  # type: ignore[override]
        return super().forward(queries).float()

    def scores(self, logits: Tensor, phrases: Tensor) -> Tensor:
        return torch.einsum("...bql,bpl->...bqp", logits.softmax(-1)[..., : phrases.shape[2]], phrases.float())

    def cost(self, logits: Tensor, targets: Targets) -> Tensor:
        return -self.scores(logits, _token_positive_map(targets.positive_map, targets.phrases))

    def loss(self, logits: Tensor, positive_map: Tensor, phrases: Tensor, weights: LossWeights) -> Tensor:
        nll = -logits.log_softmax(-1)
        on_tokens = (nll[..., : phrases.shape[2]] * _token_positive_map(positive_map, phrases)).sum(-1)
        return on_tokens.where(positive_map.any(-1), weights.no_object * nll[..., -1])


class Focal:
    """A sigmoid for each phrase, with the focal loss (Lin et al., 2017)."""

    def scores(self, logits: Tensor, phrases: Tensor) -> Tensor:
        return logits.sigmoid() * phrases.any(2)[:, None]

    def cost(self, logits: Tensor, targets: Targets) -> Tensor:
        if_positive, if_negative = focal_terms(logits)
        return (if_positive - if_negative) @ (
            targets.positive_map / targets.positive_map.sum(2, keepdim=True).clamp(min=1)
        ).mT

    def loss(self, logits: Tensor, positive_map: Tensor, phrases: Tensor, weights: LossWeights) -> Tensor:
        return (torch.where(positive_map, *focal_terms(logits)) * phrases.any(2)[:, None]).sum(-1)


class PhraseSimilarity(nn.Linear, Focal):
    """The product of a query and a phrase's vector, as in GLIP (Li et al., 2022), but for whole phrases."""

    def __init__(self, width: int) -> None:
        super().__init__(width, width)

    def forward(self, queries: Tensor, words: TextFeatures) -> Tensor:  # type: ignore[override]
        return (super().forward(queries) @ words.phrase_vectors().mT).float() / self.in_features**0.5 + _PRIOR_LOGIT


def _token_positive_map(positive_map: Tensor, phrases: Tensor) -> Tensor:
    """A (..., B, N, P) positive map over phrases to MDETR's (..., B, N, L) over tokens, whose rows sum to 1 or 0."""
    tokens = positive_map.float() @ phrases.float() > 0
    return tokens / tokens.sum(-1, keepdim=True).clamp(min=1)


def focal_terms(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The focal loss of each logit if it is a positive, and if it is a negative."""
    p = logits.sigmoid()
    return -_FOCAL_ALPHA * (1 - p) ** 2 * logsigmoid(logits), (_FOCAL_ALPHA - 1) * p**2 * logsigmoid(-logits)
