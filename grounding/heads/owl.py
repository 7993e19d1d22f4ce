"""OWL-ViT's heads (Minderer et al., 2022): every patch gives a box, and a vector to compare with each phrase's."""

import torch
from torch import Tensor, nn
from torch.nn.functional import elu, normalize

from grounding.heads.base import Candidates, GroundingHead, Losses, Masks, TextFeatures
from grounding.heads.encoder import cell_boxes
from grounding.losses import Predictions, assign, set_losses, without_autocast
from grounding.scoring import Focal
from grounding.settings import LossWeights
from grounding.targets import Targets


class OwlHead(GroundingHead):
    """OWL-ViT's box and class heads. There is no decoder, and the image never attends to the text."""

    def __init__(self, width: int, text_width: int, norm_eps: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width, norm_eps)
        self.embed, self.embed_text = nn.Linear(width, text_width), nn.Linear(text_width, text_width, bias=False)
        self.shift, self.scale = nn.Linear(width, 1), nn.Linear(width, 1)
        self.box = nn.Sequential(
            nn.Linear(width, width), nn.GELU(), nn.Linear(width, width), nn.GELU(), nn.Linear(width, 4)
        )

    def forward(
        self,
        maps: list[Tensor],
        words: TextFeatures,
        targets: Targets | None,
        weights: LossWeights,
        masks: Masks = None,
    ) -> Candidates | Losses:
        """Takes one map: the patches, each times the class token. It sees any padding, so it takes no masks."""
        assert masks is None
        patches, boxes = self.patches_and_boxes(maps[0])
        logits = self.logits(patches, self.embed_text(words.phrase_vectors()))
        if targets is None:
            return Candidates(boxes, Focal().scores(logits, words.phrases))
        predictions = Predictions(boxes[None], logits[None])
        return set_losses(predictions, assign([predictions], targets, Focal(), weights)[0], targets, Focal(), weights)

    def patches_and_boxes(self, feature_map: Tensor) -> tuple[Tensor, Tensor]:
        """(B, H, W, width) to the normalised patches (B, H * W, width), and their boxes (B, H * W, 4) as cxcywh."""
        patches = self.norm(feature_map).flatten(1, 2)
        cells = cell_boxes(feature_map.shape[1], feature_map.shape[2], patches.device)
        bottom_right = cells[:, :2] + cells[:, 2:] / 2
        box_bias = torch.cat([bottom_right, cells[:, 2:]], 1).clamp(max=1)
        return patches, (self.box(patches).float() + (box_bias + 1e-4).log() - (1e-4 - box_bias).log1p()).sigmoid()

    def logits(self, patches: Tensor, queries: Tensor) -> Tensor:
        """(B, patches, P), for (B, P, text_width) query embeddings: those of phrases, or of example crops."""
        embeddings, queries = (normalize(part.float(), dim=-1) for part in (self.embed(patches), queries))
        cosines = without_autocast(torch.matmul)(embeddings, queries.mT)
        return (cosines + self.shift(patches)) * (elu(self.scale(patches).float()) + 1)
