"""The vision transformer (Dosovitskiy et al., 2021), in CLIP's layout or SigLIP's."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, interpolate

from data_pipelines.batch import Tokens
from data_pipelines.preprocess import Preprocess, patch_grids
from vlp.encoders.attention import Layout, working_dtype
from vlp.encoders.settings import VitSettings
from vlp.encoders.tower import Normalise, Tower, at_stride
from vlp.encoders.transformer import FeedForward, QueryKeyValue, Transformer


class PatchEmbedding(nn.Module):
    def __init__(self, settings: VitSettings, preprocess: Preprocess) -> None:
        super().__init__()
        self.patch_size, self.side = settings.patch_size, preprocess.size // settings.patch_size
        width, has_class = settings.width, settings.pool == "class"
        self.normalise = Normalise(preprocess)
        # A matrix product over (row, column, channel) of each patch: faster than the usual convolution.
        self.project = nn.Linear(3 * self.patch_size**2, width, bias=not has_class)
        self.class_token = nn.Parameter(torch.randn(width) * width**-0.5) if has_class else None
        self.positions = nn.Parameter(torch.randn(self.side**2 + has_class, width) * width**-0.5)
        self.norm = nn.LayerNorm(width, settings.norm_eps) if has_class else nn.Identity()

    def forward(self, images: Tensor, kept: Tensor | None = None) -> Tensor:
        """(B, H, H, 3) uint8 of any size to (B, tokens, width). With `kept` (B, K), of those patches alone."""
        patches, dtype = as_patches(images, self.patch_size), working_dtype(self.positions)
        leading, positions = self.positions.split([len(self.positions) - self.side**2, self.side**2])
        if (side := images.shape[1] // self.patch_size) != self.side:
            positions = self._resampled(positions, [side, side], "bicubic")
        if kept is not None:
            patches = patches[torch.arange(len(kept), device=kept.device)[:, None], kept]
            positions = embedding(kept, positions)
        x = self.project(self.normalise(patches).to(dtype).flatten(2)) + positions
        if self.class_token is not None:
            x = torch.cat([(self.class_token.to(dtype) + leading).expand(x.shape[0], 1, -1), x], dim=1)
        return self.norm(x).to(dtype)

    def _resampled(self, positions: Tensor, grid: list[int], mode: str) -> Tensor:
        """(side * side, width) to (rows * columns, width)."""
        plane = positions.float().T.reshape(1, -1, self.side, self.side)
        return interpolate(plane, grid, mode=mode, antialias=True)[0].flatten(1).T.to(positions.dtype)


def as_patches(images: Tensor, size: int) -> Tensor:
    """(B, H, H, 3) to (B, patches, size * size, 3), row by row."""
    side = images.shape[1] // size
    patches = images[:, : side * size, : side * size].reshape(-1, side, size, side, size, 3).transpose(2, 3)
    return patches.reshape(-1, side * side, size * size, 3)


class ShapedPatchEmbedding(PatchEmbedding):
    """For images that keep their shapes (NaFlex; Tschannen et al., 2025). The positions are resized to each."""

    def forward(self, images: Tensor, grids: list[list[int]]) -> Tensor:  # type: ignore[override]
        """(B, 1 + most patches, P * P, 3) uint8 to (T, width)."""
        dtype = working_dtype(self.positions)
        patches = torch.cat(
            [image[1 : 1 + rows * columns] for image, (rows, columns) in zip(images, grids, strict=True)]
        )
        positions = [self._resampled(self.positions, grid, "bilinear") for grid in grids]
        return (self.project(self.normalise(patches).to(dtype).flatten(1)) + torch.cat(positions)).to(dtype)


class AttentionPool(nn.Module):
    """One learned query reads all the tokens (Zhai et al., 2022)."""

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


class VisionTransformer(Tower):
    def __init__(self, settings: VitSettings, preprocess: Preprocess) -> None:
        super().__init__()
        self.width = settings.width
        self.heads = settings.heads
        self.embed = (ShapedPatchEmbedding if preprocess.resize == "patches" else PatchEmbedding)(settings, preprocess)
        self.stack = Transformer(settings)
        self.pool = AttentionPool(settings) if settings.pool == "attention" else None

    def recompute_activations(self) -> None:
        self.stack.recompute = True

    def compile_blocks(self) -> None:
        if not isinstance(self.embed, ShapedPatchEmbedding):
            self.embed.compile(dynamic=False)
        self.stack.compile_blocks()

    def forward(self, images: Tensor, kept: Tensor | None = None) -> Tensor:
        if isinstance(self.embed, ShapedPatchEmbedding):
            grids = patch_grids(images)
            x = self.embed(images, grids)
            places = Tokens.spanning([rows * columns for rows, columns in grids]).map(lambda t: t.to(x.device))
            layout = Layout.of(places, self.embed.side**2, False, x.dtype, self.width // self.heads)
        else:
            tokens = self.embed(images, kept)
            x, layout = tokens.flatten(0, 1), Layout(images.shape[0])  # `len` would fix the size of a traced batch.
        if self.pool is not None:
            return self.pool(self.stack(x, layout), layout)
        return self.stack(x, layout, pooled=torch.arange(layout.sequences, device=x.device) * tokens.shape[1])


class VitMaps(VisionTransformer):
    """Gives the last layer's patches as a (B, H, W, width) map for each stride."""

    def __init__(self, settings: VitSettings, preprocess: Preprocess, strides: Sequence[int], owl: bool) -> None:
        """For `owl`, each patch is multiplied by the class token."""
        super().__init__(settings, preprocess)
        self.pool, self.strides, self.owl, self.channels = None, strides, owl, [self.width] * len(strides)

    def forward(self, images: Tensor) -> list[Tensor]:  # type: ignore[override]
        side, tokens = (
            self.embed.side,
            self.stack(self.embed(images).flatten(0, 1), Layout(len(images))).unflatten(0, (len(images), -1)),
        )
        patches = tokens[:, 1:] * tokens[:, :1] if self.owl else tokens[:, -side * side :]
        return [at_stride(patches.unflatten(1, (side, side)), images.shape[1], stride) for stride in self.strides]
