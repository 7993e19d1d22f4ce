"""What every tower offers."""

import torch
from torch import Tensor, nn

from data_pipelines.preprocess import Preprocess


class Tower(nn.Module):
    """`forward` takes (B, H, W, 3) uint8 images or `Tokens`, and gives (B, width) unless its class says otherwise."""

    width: int

    def recompute_activations(self) -> None:
        """Trades time for memory: each block's activations are computed again in the backward pass."""
        raise NotImplementedError

    def compile_blocks(self) -> None:
        """Does nothing in towers from other libraries."""

    @torch.no_grad()
    def takes(self, size: int) -> bool:
        """Whether an image tower can take images of that side. Only trying tells, for those of other libraries."""
        training = self.training
        try:
            self.eval()(torch.zeros(1, size, size, 3, dtype=torch.uint8, device=next(self.parameters()).device))
        except (AssertionError, RuntimeError, ValueError):
            return False
        finally:
            self.train(training)
        return True


def at_stride(plane: Tensor, image_size: int, stride: int) -> Tensor:
    """A (B, H, W, channels) map, resampled if its cells are not `stride` pixels."""
    side = -(-image_size // stride)
    if plane.shape[1] in (side, image_size // stride):
        return plane
    mode = "area" if side < plane.shape[1] else "bilinear"
    return nn.functional.interpolate(plane.permute(0, 3, 1, 2), side, mode=mode).permute(0, 2, 3, 1)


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
