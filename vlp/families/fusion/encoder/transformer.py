"""The transformers that fuse image and text tokens: a single stream, or two streams with co-attention."""

import torch
from torch import Tensor, nn

from vlp.encoders.attention import Layout
from vlp.encoders.tower import Tower
from vlp.encoders.transformer import Block, CrossAttention, FeedForward, StackTower, Transformer, recomputed
from vlp.families.fusion.encoder.arrangement import Arrangement, select_rows, to_device_of
from vlp.families.fusion.encoder.settings import CoAttentionSettings, SingleStreamSettings


class SingleStream(StackTower):
    """Self-attention over each sequence's image and text tokens together, as in ViLT and UNITER."""

    def __init__(self, settings: SingleStreamSettings) -> None:
        super().__init__()
        self.width, self.heads = settings.width, settings.heads
        self.stack = Transformer(settings, settings.norm_first)

    def forward(self, images: Tensor, texts: Tensor, arrangement: Arrangement) -> Tensor:
        """Two (tokens, width) to the outputs at `arrangement.output_positions`. The last block skips the others."""
        order = arrangement.joined()
        lengths = (arrangement.image_lengths + arrangement.text_lengths).tolist()
        x = select_rows(torch.cat([images, texts]), order)
        if arrangement.prefixes.tolist() == lengths:
            layout = Layout.over(lengths, x, self.heads)
        else:
            layout = Layout.with_prefixes(lengths, arrangement.prefixes.tolist(), x.device)
        return self.stack(x, layout, kept=to_device_of(order.argsort()[arrangement.output_positions], x))


class CoAttentionLayer(nn.Module):
    """Each stream cross-attends to the other, then runs a block of its own."""

    def __init__(self, settings: CoAttentionSettings) -> None:
        super().__init__()
        self.cross = nn.ModuleList(CrossAttention(settings, False) for _ in range(1 if settings.shared else 2))
        self.mlps = nn.ModuleList(nn.Identity() if settings.shared else FeedForward(settings, False) for _ in range(2))
        self.image, self.text = Block(settings, False), Block(settings, False)

    def forward(
        self, images: Tensor, texts: Tensor, image_layout: Layout, text_layout: Layout
    ) -> tuple[Tensor, Tensor]:
        attended_images = self.mlps[0](self.cross[0](images, image_layout, texts, text_layout))
        attended_texts = self.mlps[1](self.cross[-1](texts, text_layout, images, image_layout))
        return self.image(attended_images, image_layout), self.text(attended_texts, text_layout)


class CoAttention(Tower):
    """A transformer for each modality, then co-attention layers (LXMERT, Tan and Bansal, 2019; ViLBERT)."""

    def __init__(self, settings: CoAttentionSettings) -> None:
        super().__init__()
        self.width = settings.width
        self.heads = settings.heads
        self.recompute = False
        self.image = Transformer(settings, False, settings.image_layers)
        self.text = Transformer(settings, False, settings.text_layers)
        self.layers = nn.ModuleList(CoAttentionLayer(settings) for _ in range(settings.layers))

    def recompute_activations(self) -> None:
        self.recompute = self.image.recompute = self.text.recompute = True

    def repeated_blocks(self) -> list[nn.Module]:
        return [*self.image.blocks, *self.text.blocks, *self.layers]

    def forward(self, images: Tensor, texts: Tensor, arrangement: Arrangement) -> Tensor:
        """Two (tokens, width) to the outputs at `arrangement.output_positions`."""
        image_layout = Layout.over(arrangement.image_lengths.tolist(), images, self.heads)
        text_layout = Layout.over(arrangement.text_lengths.tolist(), texts, self.heads)
        outputs = self.both_streams(images, texts, image_layout, text_layout)
        return select_rows(torch.cat(outputs), arrangement.output_positions)

    def both_streams(
        self, images: Tensor, texts: Tensor, image_layout: Layout, text_layout: Layout
    ) -> tuple[Tensor, Tensor]:
        """Two (tokens, width) to the same."""
        images, texts = self.image(images, image_layout), self.text(texts, text_layout)
        for layer in self.layers:
            images, texts = recomputed(self.recompute, layer, images, texts, image_layout, text_layout)
        return images, texts
