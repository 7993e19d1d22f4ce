"""The attention of SAM's image encoder, computed in blocks."""

from typing import Any

import torch
from torch import Tensor, nn

_SCORES_AT_ONCE = {"cpu": 1 << 19, "cuda": 1 << 26}


class BlockwiseAttention(nn.Module):
    """Takes the place of transformers' `SamVisionAttention`, with its weights.

    That one builds the relative position bias of all pairs of patches at once: 0.8 GB in each global layer of ViT-B.
    """

    def __init__(self, attention: Any) -> None:
        super().__init__()
        self.attention = attention

    def forward(self, hidden_states: Tensor, **_options: Any) -> tuple[Tensor, None]:
        """(windows, H, W, D) to the same shape."""
        attention = self.attention
        windows, height, width, _ = hidden_states.shape
        heads, patches = attention.num_attention_heads, height * width
        qkv = attention.qkv(hidden_states).view(windows, patches, 3, heads, -1).permute(2, 0, 3, 1, 4)
        query, key, value = qkv.reshape(3, windows * heads, patches, -1)
        grid = query.unflatten(1, (height, width))
        by_row = torch.einsum("bhwc,hkc->bhwk", grid, attention.get_rel_pos(height, height, attention.rel_pos_h))
        by_column = torch.einsum("bhwc,wkc->bhwk", grid, attention.get_rel_pos(width, width, attention.rel_pos_w))
        by_row, by_column = by_row.reshape(-1, patches, height, 1), by_column.reshape(-1, patches, 1, width)
        query, key = query * attention.scale, key.mT.contiguous()

        queries_at_once = max(1, _SCORES_AT_ONCE.get(query.device.type, 1 << 22) // patches)
        heads_at_once = max(1, queries_at_once // patches)
        attended = torch.empty_like(value)
        for head in range(0, len(query), heads_at_once):
            group = slice(head, head + heads_at_once)
            for first in range(0, patches, queries_at_once):
                block = group, slice(first, first + queries_at_once)
                scores = query[block] @ key[group]
                scores.unflatten(2, (height, width)).add_(by_row[block]).add_(by_column[block])
                attended[block] = scores.softmax(2) @ value[group]
        merged = attended.unflatten(0, (windows, heads)).transpose(1, 2).reshape(windows, height, width, -1)
        return attention.proj(merged), None
