"""Grounding DINO's backbones: transformers' Swin at any image size, and its BERT with attention within phrases."""

from collections.abc import Sequence

from torch import Tensor, nn

from data_pipelines.errors import InputError
from data_pipelines.transforms.preprocess import Preprocess
from vlp.encoders.adapters.transformers_towers import TransformersTextTokens, TransformersTower
from vlp.encoders.settings import TransformersSettings
from vlp.encoders.tower import MapTower, Normalise, any_weight
from vlp.families.grounding.grounding_dino.prompts import phrase_attention


class SwinMaps(TransformersTower, MapTower):
    """Swin as a detection backbone: a normalised (B, H, W, channels) map of each stage whose stride is wanted."""

    def __init__(self, settings: TransformersSettings, preprocess: Preprocess, strides: Sequence[int]) -> None:
        super().__init__("model.image.config", dict(settings.config))
        config = self.config
        if config.model_type != "swin" or config.use_absolute_embeddings:
            raise InputError("Grounding DINO needs a Swin without absolute position embeddings as model.image.")
        own_strides = [config.patch_size << stage for stage in range(len(config.depths))]
        if strides[0] not in own_strides or own_strides[-1] not in strides:
            raise InputError(f"model.head.strides must start at one of {own_strides}, and include the last of these.")
        self.stages = range(own_strides.index(strides[0]), len(own_strides))
        self.channels = [config.embed_dim << stage for stage in self.stages]
        self.network.layernorm, self.network.pooler = nn.Identity(), None  # A weight without a gradient stalls DDP.
        self.normalise = Normalise(preprocess)
        self.norms = nn.ModuleDict(
            {f"stage{stage + 1}": nn.LayerNorm(count) for stage, count in zip(self.stages, self.channels, strict=True)}
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        pixels = self.normalise(images).to(any_weight(self.network).dtype).permute(0, 3, 1, 2)
        # Swin would pad to whole patches itself, but under a condition that tracing fixes.
        patch = self.config.patch_size
        rows, columns = ((side + patch - 1) // patch * patch - side for side in pixels.shape[2:])
        pixels = nn.functional.pad(pixels, (0, columns, 0, rows))
        # Without `always_partition`, one small image would shrink the windows for good.
        _, *planes = self.network(
            pixels, always_partition=True, output_hidden_states=True, output_hidden_states_before_downsampling=True
        ).reshaped_hidden_states
        wanted = zip(self.norms.values(), self.stages, strict=True)
        return [norm(planes[stage].permute(0, 2, 3, 1)) for norm, stage in wanted]


class PhraseBert(TransformersTextTokens):
    """BERT that encodes each phrase of a prompt apart from the others: the paper's sub-sentence representation."""

    def __init__(self, settings: TransformersSettings, vocabulary: int, length: int, delimiters: Sequence[int]) -> None:
        super().__init__(settings, vocabulary, length)
        if self.config.model_type != "bert" or self.config.is_decoder:
            raise InputError("Grounding DINO needs a BERT encoder as model.text.")
        self.network.pooler = None
        self.delimiters = delimiters

    def padded(self, ids: Tensor, token_mask: Tensor) -> Tensor:
        attention_mask, positions = phrase_attention(ids, token_mask, self.delimiters)
        # Eager attention adds its mask to the scores, and PyTorch's takes that form too.
        blocked = ~attention_mask[:, None]
        bias = any_weight(self.network).new_zeros(blocked.shape).masked_fill(blocked, -float("inf"))
        return self.network(ids, attention_mask=bias, position_ids=positions, use_cache=False).last_hidden_state
