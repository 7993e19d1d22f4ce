"""The vision transformer (Dosovitskiy et al., 2021), in CLIP's layout, SigLIP's, or one that its options make."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake

from data_pipelines.transforms.preprocess import Preprocess
from vlp.encoders.attention import Grid, Layout
from vlp.encoders.settings import VitSettings
from vlp.encoders.tower import MapTower
from vlp.encoders.transformer import Block, FeedForward, QueryKeyValue, StackTower, Transformer
from vlp.encoders.vision.feature_maps import at_stride, nearest_stages
from vlp.encoders.vision.grid_blocks import GridBlock
from vlp.encoders.vision.patches import PatchEmbedding, ShapedPatchEmbedding


class AttentionPool(nn.Module):
    """SigLIP's attention pooling (MAP): one learned query attends to all the tokens (Zhai et al., 2022)."""

    def __init__(self, settings: VitSettings) -> None:
        super().__init__()
        self.probe = nn.Parameter(torch.randn(settings.width) * settings.width**-0.5)
        self.qkv = QueryKeyValue(settings.width, settings.heads)
        self.out = nn.Linear(settings.width, settings.width)
        self.mlp = FeedForward(settings)

    def forward(self, tokens: Tensor, layout: Layout) -> Tensor:
        """(T, width) to (B, width)."""
        query, key, value = self.qkv(tokens, self.probe.repeat(layout.sequences, 1))
        return self.mlp(self.out(layout.attend(query, key, value, Layout(layout.sequences)).flatten(1)))


class SequencePool(nn.Module):
    """CCT's mean, in which each token gives itself its weight (Hassani et al., 2021)."""

    def __init__(self, settings: VitSettings) -> None:
        super().__init__()
        self.score = nn.Linear(settings.width, 1, bias=False)

    def forward(self, tokens: Tensor, layout: Layout) -> Tensor:
        tokens = tokens.unflatten(0, (layout.sequences, -1))
        return (self.score(tokens).softmax(1) * tokens).sum(1)


_POOLS = {"attention": AttentionPool, "sequence": SequencePool, "layers": Block}


class VisionTransformer(StackTower):
    """A ViT image encoder: (B, H, H, 3) uint8 to (B, width). With `kept` (B, K), it sees only those patches."""

    def __init__(self, settings: VitSettings, preprocess: Preprocess) -> None:
        super().__init__()
        self.settings, self.width = settings, settings.width
        self.embed = (ShapedPatchEmbedding if preprocess.resize == "patches" else PatchEmbedding)(settings, preprocess)
        self.stack = Transformer(settings, block_at=None if settings.has_plain_blocks else partial(GridBlock, settings))
        self.pool: nn.Module | None = _POOLS[settings.pool](settings) if settings.pool in _POOLS else None

    def repeated_blocks(self) -> list[nn.Module]:
        if isinstance(self.embed, ShapedPatchEmbedding):
            return super().repeated_blocks()
        return [self.embed, *super().repeated_blocks()]

    def forward(self, images: Tensor, kept: Tensor | None = None) -> Tensor:
        if isinstance(self.embed, ShapedPatchEmbedding):
            return self._of_any_shape(images)
        if self.settings.pool != "class" or self.settings.distillation_token:
            return self.features(images, kept)[0]
        tokens = self.embed(images, kept)
        layout = Layout(images.shape[0])  # `len` would fix the size of a traced batch.
        class_indices = torch.arange(layout.sequences, device=tokens.device) * tokens.shape[1]
        return self.stack(tokens.flatten(0, 1), layout, pooled=class_indices)

    def features(self, images: Tensor, kept: Tensor | None = None) -> tuple[Tensor, Tensor]:
        if self.settings.pool == "layers":
            return self.read_out(self.layers(images, kept))
        return self.with_pooled(self.tokens(images, kept))

    def tokens(self, images: Tensor, kept: Tensor | None = None, masked: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """(B, leading + patches, width) after the last norm. The arguments are `PatchEmbedding`'s."""
        x = self.embed(images, kept, masked)
        return self.stack(x.flatten(0, 1), Layout(x.shape[0])).unflatten(0, x.shape[:2])

    def layers(self, images: Tensor, kept: Tensor | None = None) -> list[Tensor]:
        """As `tokens`, for each block and before that norm."""
        x = self.embed(images, kept)
        return [layer.unflatten(0, x.shape[:2]) for layer in self.stack.each_layer(x.flatten(0, 1), Layout(x.shape[0]))]

    def read_out(self, layers: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """`features`, from what `layers` gives."""
        if not isinstance(self.pool, Block):
            return self.with_pooled(self.stack.norm(layers[-1]))
        # CeiT: the last class token attends to those of all the layers.
        class_tokens = torch.stack([layer[:, 0] for layer in layers], 1)
        images = layers[0].shape[0]
        last_indices = (1 + torch.arange(images, device=class_tokens.device)) * len(layers) - 1
        pooled = self.pool(class_tokens.flatten(0, 1), Layout(images), last_indices)
        return self.stack.norm(pooled), self.stack.norm(layers[-1][:, 1:])

    def with_pooled(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """`features`, from what `tokens` gives."""
        leading, patches = tokens[:, : self.embed.leading], tokens[:, self.embed.leading :]
        if self.pool is not None:
            return self.pool(tokens.flatten(0, 1), Layout(tokens.shape[0])), patches
        return (patches if self.settings.pool == "mean" else leading).mean(1), patches

    def _of_any_shape(self, images: Tensor) -> Tensor:
        """NaFlex: (B, 1 + N, P * P, 3) uint8, as `Preprocess` lays patches out, to (B, width)."""
        assert self.pool is not None
        tokens, token_mask = self.embed(images)
        if _is_on_host(images):
            x = tokens[token_mask]
            layout = Layout.over(token_mask.sum(1).tolist(), x, self.settings.heads)
        else:  # To learn the lengths, the host would wait for the device. So the padding stays, under a mask.
            x, cells = tokens.flatten(0, 1), torch.arange(token_mask.numel(), device=token_mask.device)
            layout = Layout(len(images), grid=Grid(cells, token_mask, cells))
        return self.pool(self.stack(x, layout), layout)


def _is_on_host(images: Tensor) -> bool:
    return images.device.type == "cpu" and not is_fake(images)


class VitMaps(VisionTransformer, MapTower):
    """A ViT as a backbone: the last layer's patch tokens, resampled to a feature map for each stride.

    A stride that repeats takes earlier layers too.
    """

    def __init__(self, settings: VitSettings, preprocess: Preprocess, strides: Sequence[int], owl: bool) -> None:
        """For `owl`, each patch is multiplied by the class token."""
        super().__init__(settings, preprocess)
        self.pool = None
        self.strides = strides
        self.stages = nearest_stages([settings.patch_size] * settings.layers, strides)
        self.owl = owl
        self.channels = [self.width] * len(strides)

    def forward(self, images: Tensor) -> list[Tensor]:  # type: ignore[override]
        last = self.settings.layers - 1
        if set(self.stages) == {last}:
            by_stage = {last: self.tokens(images)}
        else:
            layers = self.layers(images)
            by_stage = dict(enumerate(layers)) | {last: self.stack.norm(layers[last])}
        planes = {stage: self._plane(by_stage[stage]) for stage in dict.fromkeys(self.stages)}
        wanted = zip(self.stages, self.strides, strict=True)
        return [at_stride(planes[stage], images.shape[1:3], stride) for stage, stride in wanted]

    def _plane(self, tokens: Tensor) -> Tensor:
        side = self.embed.side
        patches = tokens[:, -side * side :]
        if self.owl:
            patches = patches * tokens[:, :1]
        return patches.unflatten(1, (side, side))
