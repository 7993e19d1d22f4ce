"""MaskFormer's pixel decoder: a feature pyramid network (FPN) from the encoder's map to the finest stride."""

import math
from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn.functional import interpolate

from grounding.mask_heads.base import MaskInputs

_NORM_GROUPS = 8


def conv_block(inputs: int, outputs: int) -> nn.Sequential:
    """A 3 x 3 convolution, GroupNorm and ReLU. Unlike BatchNorm, GroupNorm keeps the samples apart."""
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), _norm(outputs), nn.ReLU())


def _norm(width: int) -> nn.GroupNorm:
    return nn.GroupNorm(math.gcd(width, _NORM_GROUPS), width)


class PixelDecoder(nn.Module):
    """Upsamples the encoder's map step by step, and adds the backbone's map at each step."""

    def __init__(self, encoder_width: int, channels: Sequence[int], width: int) -> None:
        super().__init__()
        self.stem = conv_block(encoder_width, width)
        self.laterals = nn.ModuleList(
            nn.Sequential(nn.Conv2d(count, width, 1, bias=False), _norm(width)) for count in channels
        )
        self.blocks = nn.ModuleList(conv_block(width, width) for _ in channels)

    def forward(self, inputs: MaskInputs) -> Tensor:
        """(B, width, H, W) at the finest stride."""
        x = self.stem(inputs.encoded + inputs.positions)  # Or two objects that look alike could not be told apart.
        for level, lateral, block in reversed([*zip(inputs.finer, self.laterals, self.blocks, strict=True)]):
            x = block(lateral(level) + interpolate(x, level.shape[2:]))
        return x
