"""Models that regress one box for each phrase: TransVG, VGTR and Referring Transformer.

The papers take it that the thing is there. Ours also predict whether it is, so that "nothing here" is an answer.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from grounding.boxes import enclosing
from grounding.heads.base import Candidates, Losses, Masks, TextFeatures
from grounding.heads.decoder import DecoderLayer, Queries
from grounding.heads.encoder import EncoderOutput, GuidedLayer, JointEncoder, JointLayer
from grounding.heads.layers import mlp
from grounding.heads.query_head import Decoded, QueryHead
from grounding.losses import box_losses
from grounding.settings import DetrSettings, JointEncoderSettings, LossWeights, ReferringSettings
from grounding.targets import Targets

_VGTR_QUERIES = 4


class OneBoxHead(QueryHead):
    """A head that regresses one box and a presence logit for each phrase, with no matching."""

    def __init__(self, settings: ReferringSettings, channels: Sequence[int], text_width: int) -> None:
        super().__init__()
        layer = GuidedLayer if settings.kind == "vgtr" else JointLayer
        width = settings.width
        self.encoder = JointEncoder(settings, layer, channels, text_width, as_detr=False)
        self.box = mlp(width * (_VGTR_QUERIES if settings.kind == "vgtr" else 1), width, width, 5, start_at_zero=True)

    def decode(self, maps: list[Tensor], words: TextFeatures, targets: Targets | None, masks: Masks) -> Decoded:
        memory, features = self._features(maps, words, masks)
        outputs = self.box(features).float()
        return Decoded(memory, features, outputs[..., :4].sigmoid(), features.shape[2], presence=outputs[..., 4])

    def candidates(self, decoded: Decoded) -> Candidates:
        assert decoded.presence is not None
        is_phrase = decoded.memory.words.phrases.any(2)
        return Candidates(decoded.boxes[-1], (decoded.presence[-1].sigmoid() * is_phrase).diag_embed())

    def losses(
        self, decoded: Decoded, targets: Targets, weights: LossWeights, mask_cost: Tensor | None = None
    ) -> tuple[Losses, None]:
        boxes, presence, is_phrase = decoded.boxes, decoded.presence, targets.phrases.any(2)
        assert presence is not None
        has_box = targets.positive_map.any(1).float()
        presence_loss = binary_cross_entropy_with_logits(presence, has_box.expand_as(presence), reduction="none")
        xyxy = enclosing(targets.xyxy[:, None], targets.positive_map.mT)
        token = weights.token * (presence_loss * is_phrase).sum()
        return {"token": token, **box_losses(boxes, xyxy, has_box, weights)}, None

    def _features(self, maps: list[Tensor], words: TextFeatures, masks: Masks) -> tuple[EncoderOutput, Tensor]:
        """The encoder's output, and (D, B, P, width) features for each layer that has a loss."""
        raise NotImplementedError


class TransVG(OneBoxHead):
    """A regression token goes through the joint encoder (Deng et al., 2021). Ours has one for each phrase."""

    def __init__(self, settings: ReferringSettings, channels: Sequence[int], text_width: int) -> None:
        super().__init__(settings, channels, text_width)
        self.regression_token = nn.Linear(text_width, text_width)

    def _features(self, maps: list[Tensor], words: TextFeatures, masks: Masks) -> tuple[EncoderOutput, Tensor]:
        tokens = torch.cat([words.tokens, self.regression_token(words.phrase_vectors())], 1)
        longer = TextFeatures(tokens, torch.cat([words.token_mask, words.phrases.any(2)], 1), words.phrases)
        memory = self.encoder(maps, longer, masks)
        return memory, memory.words.tokens[None, :, words.tokens.shape[1] :]


class _WithDecoder(OneBoxHead):
    def __init__(self, settings: ReferringSettings, channels: Sequence[int], text_width: int) -> None:
        super().__init__(settings, channels, text_width)
        plain = DetrSettings(**settings.model_dump(include=set(JointEncoderSettings.model_fields)))
        self.layers = nn.ModuleList(DecoderLayer(plain) for _ in range(settings.decoder_layers))

    def _decode(self, content: Tensor, is_query: Tensor, memory: EncoderOutput) -> Tensor:
        """(B, Q, width) queries, of which a (B, Q) bool marks the real ones, to (D, B, Q, width)."""
        attention_mask = is_query[:, None] | torch.eye(is_query.shape[1], dtype=torch.bool, device=is_query.device)
        features = [content]
        for layer in self.layers:
            queries = Queries(features[-1], torch.empty(0), None, attention_mask)
            features.append(layer(queries, content, None, memory))
        return torch.stack(features[1:])


class Vgtr(_WithDecoder):
    """Four weighted means of a phrase's words query a text-guided image (Du et al., 2022)."""

    def __init__(self, settings: ReferringSettings, channels: Sequence[int], text_width: int) -> None:
        super().__init__(settings, channels, text_width)
        self.weigh = nn.Linear(settings.width, _VGTR_QUERIES, bias=False)

    def _features(self, maps: list[Tensor], words: TextFeatures, masks: Masks) -> tuple[EncoderOutput, Tensor]:
        memory = self.encoder(maps, words, masks)
        tokens, phrases = memory.words.tokens, words.phrases
        token_weights = self.weigh(tokens).mT[:, None].where(phrases[:, :, None], -1e4).softmax(-1)
        is_query = phrases.any(2).repeat_interleave(_VGTR_QUERIES, 1)
        decoded = self._decode(token_weights.flatten(1, 2).to(tokens.dtype) @ tokens, is_query, memory)
        return memory, decoded[-1:].unflatten(2, (-1, _VGTR_QUERIES)).flatten(3)


class ReferringTransformer(_WithDecoder):
    """A query for each phrase, made of the phrase alone and in its context (Li and Sigal, 2021)."""

    def __init__(self, settings: ReferringSettings, channels: Sequence[int], text_width: int) -> None:
        super().__init__(settings, channels, text_width)
        width = settings.width
        self.ask = nn.Sequential(mlp(text_width + width, width, width), nn.LayerNorm(width))

    def _features(self, maps: list[Tensor], words: TextFeatures, masks: Masks) -> tuple[EncoderOutput, Tensor]:
        memory = self.encoder(maps, words, masks)
        content = self.ask(torch.cat([words.phrase_vectors(), memory.words.phrase_vectors()], 2))
        return memory, self._decode(content, words.phrases.any(2), memory)


ONE_BOX_HEADS = {"transvg": TransVG, "vgtr": Vgtr, "reftr": ReferringTransformer}
