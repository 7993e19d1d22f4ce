"""From a backbone's feature maps to (B, classes, H, W) logits, with class weights that are learned or come from text.

A head's `classes` layer is the only one with a row for each class. With a text encoder, it projects the (classes,
text width) embeddings of their names instead, so that the head takes any number of any names.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from vlp.encoders.attention import Layout
from vlp.encoders.transformer import Transformer
from vlp.families.per_pixel.decoders import DECODERS, PixelMapDecoder
from vlp.families.per_pixel.settings import MaskTransformerSettings, PerPixelSettings

_TEMPERATURE = 0.07


def build_head(settings: PerPixelSettings, channels: Sequence[int], text_width: int | None) -> nn.Module:
    head, classes = settings.head, len(settings.classes)
    if isinstance(head, MaskTransformerSettings):
        return MaskTransformer(head, channels[0], classes, text_width)
    decoder = DECODERS[head.kind](head, channels)
    if text_width:
        return TextPixelClassifier(decoder, head.dropout, text_width)
    return LinearPixelClassifier(decoder, head.dropout, classes)


class LinearPixelClassifier(nn.Module):
    """A decoder, and a 1 x 1 convolution with learned weights for each class."""

    def __init__(self, decoder: PixelMapDecoder, dropout: float, classes: int) -> None:
        super().__init__()
        self.decoder, self.dropout = decoder, nn.Dropout(dropout)
        self.classes = nn.Conv2d(decoder.width, classes, 1)

    def forward(self, maps: Sequence[Tensor], names: None) -> Tensor:
        return self.classes(self.dropout(self.decoder(maps)))


class TextPixelClassifier(nn.Module):
    """A decoder whose pixels are compared with the class names by cosine similarity, as in LSeg (Li et al., 2022)."""

    def __init__(self, decoder: PixelMapDecoder, dropout: float, text_width: int) -> None:
        super().__init__()
        self.decoder, self.dropout = decoder, nn.Dropout(dropout)
        self.embed_pixels = nn.Linear(decoder.width, decoder.width)
        self.classes = nn.Linear(text_width, decoder.width)

    def forward(self, maps: Sequence[Tensor], names: Tensor) -> Tensor:
        pixels = self.embed_pixels(self.dropout(self.decoder(maps)).permute(0, 2, 3, 1))
        return _cosine_logits(pixels, self.classes(names).expand(len(pixels), -1, -1))


class MaskTransformer(nn.Module):
    """Segmenter's decoder (Strudel et al., 2021): a token for each class goes through a transformer with the patches.

    A class's mask is the cosine similarity of its output with each patch's.
    """

    def __init__(self, settings: MaskTransformerSettings, channels: int, classes: int, text_width: int | None) -> None:
        super().__init__()
        self.class_count = classes
        self.embed = nn.Linear(channels, settings.width)
        self.classes = nn.Linear(text_width, settings.width) if text_width else nn.Embedding(classes, settings.width)
        self.stack = Transformer(settings)
        self.embed_pixels = nn.Linear(settings.width, settings.width, bias=False)
        self.embed_classes = nn.Linear(settings.width, settings.width, bias=False)

    def forward(self, maps: Sequence[Tensor], names: Tensor | None) -> Tensor:
        patches = self.embed(maps[0])
        images, rows, columns, _ = patches.shape
        classes = self.classes(torch.arange(self.class_count, device=patches.device) if names is None else names)
        tokens = torch.cat([patches.flatten(1, 2), classes.to(patches.dtype).expand(images, -1, -1)], 1)
        tokens = self.stack(tokens.flatten(0, 1), Layout(images)).view_as(tokens)
        patches, classes = tokens.split([rows * columns, len(classes)], 1)
        return _cosine_logits(self.embed_pixels(patches).unflatten(1, (rows, columns)), self.embed_classes(classes))


def _cosine_logits(pixels: Tensor, classes: Tensor) -> Tensor:
    """(B, H, W, width) and (B, classes, width) to (B, classes, H, W)."""
    return torch.einsum("bhwd,bkd->bkhw", normalize(pixels, dim=3), normalize(classes, dim=2)) / _TEMPERATURE
