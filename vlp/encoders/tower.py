"""What every tower offers."""

import torch
from torch import Tensor, nn

from data_pipelines.preprocess import Preprocess


class Tower(nn.Module):
    """`forward` takes (B, H, W, 3) uint8 images or `Tokens`, and gives (B, width)."""

    width: int

    def recompute_activations(self) -> None:
        """Trades time for memory: each block's activations are computed again in the backward pass."""
        raise NotImplementedError

    def compile_blocks(self) -> None:
        """Does nothing in towers from other libraries."""


class Normalise(nn.Module):
    """(..., 3) uint8 to normalised fp32, on the device: bytes are a quarter of the copying."""

    scale: Tensor
    shift: Tensor

    def __init__(self, preprocess: Preprocess) -> None:
        super().__init__()
        mean, std = torch.tensor([preprocess.mean, preprocess.std], device="cpu")
        self.register_buffer("scale", 1 / (255 * std), persistent=False)
        self.register_buffer("shift", -mean / std, persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        return torch.addcmul(self.shift, pixels.float(), self.scale)
