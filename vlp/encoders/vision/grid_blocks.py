"""The ViT block with the options of later papers: convolutions, LayerScale, stochastic depth, re-attention."""

import math
from collections.abc import Callable

from torch import Tensor, cat, nn

from vlp.encoders.attention import Layout
from vlp.encoders.settings import VitSettings
from vlp.encoders.transformer import Block

_EXPANSION, _GATE_CHANNELS = 3, 4


class GridBlock(Block):
    """A ViT block that knows the patch grid. Its sequences are a few leading tokens, then a square of patches."""

    def __init__(self, settings: VitSettings, depth: int) -> None:
        from timm.layers import DropPath, LayerScale

        super().__init__(settings)
        width, scale = settings.width, settings.layer_scale
        self.leading = settings.leading_tokens
        self.maps = None if settings.attention == "plain" else _MapMixer(settings)
        self.local = None if settings.feed_forward == "plain" else _local_feed_forward(settings)
        if self.local is not None:
            del self.mlp.up, self.mlp.down
        self.scales = nn.ModuleList(LayerScale(width, scale) if scale else nn.Identity() for _ in range(2))
        self.drop_path = DropPath(settings.drop_path * depth / max(1, settings.layers - 1))
        # CPVT (Chu et al., 2021): the zeros that pad this convolution tell each patch where it is.
        encodes_positions = settings.positions == "convolution" and depth == 0
        self.places = nn.Conv2d(width, width, 3, padding=1, groups=width) if encodes_positions else None

    def forward(self, x: Tensor, layout: Layout, pooled: Tensor | None = None, kept: None = None) -> Tensor:  # type: ignore[override]
        by_image = (layout.sequences, -1)
        if self.maps is None:
            attended = self._self_attention(self.norm(x), layout)
        else:
            qkv = self.qkv(self.norm(x))
            attended = self.maps(*(part.unflatten(0, by_image).transpose(1, 2) for part in qkv)).transpose(1, 2)
        x = x.unflatten(0, by_image)
        x = self._added(x, self.out(attended.reshape(x.shape)), 0)
        normed = self.mlp.norm(x)
        x = self._added(x, self.mlp.change(normed) if self.local is None else self._on_grid(self.local, normed), 1)
        if self.places is not None:
            x = x + self._on_grid(self.places, x)
        return x.flatten(0, 1) if pooled is None else x.flatten(0, 1).index_select(0, pooled)

    def _added(self, x: Tensor, change: Tensor, part: int) -> Tensor:
        return x + self.drop_path(self.scales[part](self.dropout(change))).to(x.dtype)

    def _on_grid(self, layer: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """(B, tokens, width) to the same, with zeros for the leading tokens."""
        side = math.isqrt(x.shape[1] - self.leading)
        change = layer(x[:, self.leading :].mT.unflatten(2, (side, side))).flatten(2).mT
        return cat([change.new_zeros(len(x), self.leading, x.shape[2]), change], 1)


class _MapMixer(nn.Module):
    """Mixes the heads' attention maps: DeepViT's re-attention, or the Refiner's (Zhou et al., 2021, both)."""

    def __init__(self, settings: VitSettings) -> None:
        super().__init__()
        heads, expanded = settings.heads, _EXPANSION * settings.heads
        self.mix = nn.Sequential(nn.Conv2d(heads, heads, 1), nn.BatchNorm2d(heads))
        if settings.attention == "refined":
            self.mix = nn.Sequential(
                *_normed(nn.Conv2d(heads, expanded, 1, bias=False), nn.ReLU6()),
                *_normed(nn.Conv2d(expanded, expanded, 3, padding=1, groups=expanded, bias=False), nn.ReLU6()),
                *_normed(nn.Conv2d(expanded, heads, 1, bias=False)),
            )

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Each is (B, heads, tokens, D)."""
        scale = query.shape[3] ** -0.5
        return (self.mix((query * scale @ key.mT).softmax(3)) * scale) @ value


def _local_feed_forward(settings: VitSettings) -> nn.Sequential:
    """CeiT's (Yuan et al., 2021), or with a gate LocalViT's (Li et al., 2021)."""
    from timm.layers import SqueezeExcite

    width, hidden = settings.width, round(settings.width * settings.mlp_ratio)
    gated = settings.feed_forward == "depthwise_gated"
    activation = nn.Hardswish if gated else nn.GELU
    layers = [
        *_normed(nn.Conv2d(width, hidden, 1, bias=False), activation()),
        *_normed(nn.Conv2d(hidden, hidden, 3, padding=1, groups=hidden, bias=False), activation()),
    ]
    # Built even if unused: it draws random numbers, and so decides the initial weights that a seed gives.
    gate = SqueezeExcite(hidden, rd_channels=_GATE_CHANNELS, gate_layer="hard_sigmoid")
    if gated:
        layers.append(gate)
    return nn.Sequential(*layers, *_normed(nn.Conv2d(hidden, width, 1, bias=False)))


def _normed(convolution: nn.Conv2d, *after: nn.Module) -> list[nn.Module]:
    return [convolution, nn.BatchNorm2d(convolution.out_channels), *after]
