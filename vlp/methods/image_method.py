"""What the methods that train an image tower alone have in common."""

from contextlib import AbstractContextManager
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from data_pipelines.image_batch import ImageBatch
from data_pipelines.views import Masking
from vlp.encoders.attention import working_dtype
from vlp.encoders.image_towers import image_tower
from vlp.encoders.tower import any_weight
from vlp.encoders.vit import VisionTransformer
from vlp.methods.method import TALLY, ContrastiveMethod, Method, Outputs, SummedMethod
from vlp.methods.settings import LossSettings
from vlp.objectives.self_supervised import spread


class ImageMethod(Method):
    needs = frozenset()
    settings: Any

    def __init__(self, settings: Any, fresh: bool = True) -> None:
        """`fresh` is false when saved weights will follow."""
        super().__init__()
        self.settings, self.preprocess = settings, settings.preprocess
        self.image = image_tower(settings.image, settings.preprocess, fresh)

    @property
    def vit(self) -> VisionTransformer:
        assert isinstance(self.image, VisionTransformer)
        return self.image

    def use_loss(self, loss: LossSettings) -> None:
        loss.only(by=f"{self.settings.objective.kind}, whose keys are under model.objective")

    def embed_images(self, images: Tensor) -> Tensor:
        """(B, H, H, 3) uint8 to the tower's own (B, width) vectors, as unit vectors in fp32."""
        return unit(self.image(images))

    def masking(self, in_blocks: bool) -> Masking:
        return Masking(self.vit.embed.side, self.settings.objective.masked_share, in_blocks)

    def hidden_patches(self, batch: ImageBatch) -> tuple[Tensor, Tensor]:
        """(B, hidden) numbers, and the same as a (B, patches) bool."""
        order = batch.extras["order"]
        hidden = order[:, : self.masking(in_blocks=False).hidden]
        return hidden, torch.zeros_like(order, dtype=torch.bool).scatter_(1, hidden, True)

    def like_the_student(self) -> AbstractContextManager[object]:
        """For fp32 weights that DeepSpeed does not cast, so that they compute in the run's precision too."""
        weight = any_weight(self.image)
        dtype, device = working_dtype(weight), weight.device.type
        return torch.autocast(device, None if dtype == torch.float32 else dtype, enabled=dtype != torch.float32)


class SummedImageMethod(ImageMethod, SummedMethod):
    """Each term is a mean over the samples."""

    def count(self, batch: ImageBatch) -> Tensor:
        return torch.full((), len(batch.keys), device=batch.images.device)

    def tallies(self, pooled: Tensor) -> Outputs:
        """From the tower's (B, width) vectors."""
        units = unit(pooled.detach())
        return {f"{TALLY}direction": units.sum(0), f"{TALLY}images": units.new_full((), len(units))}

    def readings(self, seen: Outputs) -> dict[str, Tensor]:
        return {"spread": spread(seen["direction"] / seen["images"])}


class ContrastiveImageMethod(ImageMethod, ContrastiveMethod):
    """Among its outputs is `direction`: the tower's own vectors, made unit vectors, with no gradient."""

    def readings(self, seen: Outputs) -> dict[str, Tensor]:
        return {"spread": spread(seen["direction"].mean(0))}


class Token(nn.Module):
    """A learned vector, in a module of its own so that ZeRO-3 gathers it."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.vector = nn.Parameter(torch.randn(width) * 0.02)

    def forward(self) -> Tensor:
        return self.vector.clone()


def perceptron(*widths: int, normed: bool = True) -> nn.Sequential:
    """With LayerNorm where the papers have BatchNorm, whose result would depend on how the batch is split."""
    layers: list[nn.Module] = []
    for given, made in pairwise(widths[:-1]):
        layers += nn.Linear(given, made), nn.LayerNorm(made) if normed else nn.Identity(), nn.GELU()
    return nn.Sequential(*layers, nn.Linear(widths[-2], widths[-1], bias=False))


def unit(vectors: Tensor) -> Tensor:
    return normalize(vectors.float(), dim=-1)


def at(tokens: Tensor, places: Tensor) -> Tensor:
    """(B, N, ...) at the (B, K) `places` in each image."""
    return tokens[torch.arange(len(places), device=places.device)[:, None], places]
