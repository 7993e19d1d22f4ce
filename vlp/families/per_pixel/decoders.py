"""The convolutional decoders of SETR (Zheng et al., 2021), SegFormer (Xie et al., 2021) and TransUNet (Chen et al.,
2021).

Each takes a backbone's (B, H, W, channels) maps, the finest first, and gives one (B, width, H, W) map to classify.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from grounding.heads.layers import sincos_embedding
from vlp.encoders.attention import Layout
from vlp.encoders.transformer import Transformer
from vlp.families.per_pixel.settings import (
    AllMlpSettings,
    CascadedSettings,
    MultiLevelSettings,
    NaiveSettings,
    ProgressiveSettings,
)

_GROUPS = 8
_SINCOS_TEMPERATURE = 10_000


def resampled(planes: Tensor, size: Sequence[int]) -> Tensor:
    """(B, channels, H, W) at this (height, width), by bilinear interpolation."""
    if tuple(planes.shape[2:]) == tuple(size):
        return planes
    return interpolate(planes, tuple(size), mode="bilinear")


def _planes(feature_map: Tensor) -> Tensor:
    return feature_map.permute(0, 3, 1, 2)


def _conv_norm_relu(inputs: int, outputs: int, kernel: int, norm: str) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False),
        nn.BatchNorm2d(outputs) if norm == "batch" else nn.GroupNorm(math.gcd(outputs, _GROUPS), outputs),
        nn.ReLU(),
    )


class PixelMapDecoder(nn.Module):
    """The base of the decoders here."""

    width: int
    """The channels of the map that it gives."""


class NaiveDecoder(PixelMapDecoder):
    """SETR-Naive: one 1 x 1 convolution, at the backbone's resolution."""

    def __init__(self, settings: NaiveSettings, channels: Sequence[int]) -> None:
        super().__init__()
        self.width = settings.width
        self.norm = nn.LayerNorm(channels[0])
        self.project = _conv_norm_relu(channels[0], self.width, 1, settings.norm)

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        return self.project(_planes(self.norm(maps[0])))


class ProgressiveDecoder(PixelMapDecoder):
    """SETR-PUP: 3 x 3 convolutions that alternate with upsampling by two."""

    def __init__(self, settings: ProgressiveSettings, channels: Sequence[int]) -> None:
        super().__init__()
        self.width = settings.width
        self.norm = nn.LayerNorm(channels[0])
        inputs = [channels[0], *[self.width] * (settings.stages - 1)]
        self.stages = nn.ModuleList(_conv_norm_relu(width, self.width, 3, settings.norm) for width in inputs)

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        first, *later = self.stages
        x = first(_planes(self.norm(maps[0])))
        for stage in later:
            x = stage(resampled(x, [2 * side for side in x.shape[2:]]))
        return x


class MultiLevelDecoder(PixelMapDecoder):
    """SETR-MLA: a stream for each of several layers. The streams are summed top-down, refined and concatenated."""

    def __init__(self, settings: MultiLevelSettings, channels: Sequence[int]) -> None:
        super().__init__()
        width, half, norm = settings.width, max(1, settings.width // 2), settings.norm
        self.width = half * len(channels)
        self.norms = nn.ModuleList(nn.LayerNorm(inputs) for inputs in channels)
        self.laterals = nn.ModuleList(_conv_norm_relu(inputs, width, 1, norm) for inputs in channels)
        widths = ((width, width), (width, half), (half, half))
        self.streams = nn.ModuleList(
            nn.Sequential(*(_conv_norm_relu(*pair, 3, norm) for pair in widths)) for _ in channels
        )

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        refined, above = [], None
        for level in reversed(range(len(maps))):
            x = self.laterals[level](_planes(self.norms[level](maps[level])))
            above = x if above is None else x + resampled(above, x.shape[2:])
            refined.append(resampled(self.streams[level](above), maps[0].shape[1:3]))
        return torch.cat(refined, 1)


class AllMlpDecoder(PixelMapDecoder):
    """SegFormer's decoder: each map is projected and upsampled to the finest, and one linear layer fuses them."""

    def __init__(self, settings: AllMlpSettings, channels: Sequence[int]) -> None:
        super().__init__()
        self.width = settings.width
        self.projections = nn.ModuleList(nn.Linear(inputs, self.width) for inputs in channels)
        self.fuse = _conv_norm_relu(len(channels) * self.width, self.width, 1, settings.norm)

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        projected = [
            resampled(_planes(project(level)), maps[0].shape[1:3])
            for project, level in zip(self.projections, maps, strict=True)
        ]
        return self.fuse(torch.cat(projected[::-1], 1))


class CascadedDecoder(PixelMapDecoder):
    """TransUNet: a transformer over the coarsest map, then a U-Net decoder whose width halves at each finer one."""

    def __init__(self, settings: CascadedSettings, channels: Sequence[int]) -> None:
        super().__init__()
        self.embed = nn.Linear(channels[-1], settings.transformer.width)
        self.stack = Transformer(settings.transformer)
        self.width = settings.width
        self.project = _conv_norm_relu(settings.transformer.width, self.width, 3, settings.norm)
        self.stages = nn.ModuleList()
        for skip in reversed(channels[:-1]):
            inputs, self.width = self.width + skip, max(1, self.width // 2)
            widths = ((inputs, self.width), (self.width, self.width))
            self.stages.append(nn.Sequential(*(_conv_norm_relu(*pair, 3, settings.norm) for pair in widths)))

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        tokens = self.embed(maps[-1])
        images, rows, columns, width = tokens.shape
        across, down = ((torch.arange(cells, device=tokens.device) + 0.5) / cells for cells in (columns, rows))
        centres = torch.stack(torch.meshgrid(across, down, indexing="xy"), 2)
        tokens = tokens + sincos_embedding(centres, width, _SINCOS_TEMPERATURE).to(tokens.dtype)
        x = self.project(_planes(self.stack(tokens.flatten(0, 2), Layout(images)).view_as(tokens)))
        for stage, skip in zip(self.stages, reversed(maps[:-1]), strict=True):
            x = stage(torch.cat([resampled(x, skip.shape[1:3]), _planes(skip)], 1))
        return x


DECODERS: dict[str, Callable[..., PixelMapDecoder]] = {
    "naive": NaiveDecoder,
    "progressive": ProgressiveDecoder,
    "multi_level": MultiLevelDecoder,
    "all_mlp": AllMlpDecoder,
    "cascaded": CascadedDecoder,
}
