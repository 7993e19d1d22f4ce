"""Attention over sequences that are laid end to end as one (tokens, ...) tensor."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

from data_pipelines.batch import Tokens


class Layout(NamedTuple):
    """Where each of B sequences lies among T tokens. With neither `offsets` nor `grid`, all are equally long."""

    sequences: int
    causal: bool = False
    offsets: Tensor | None = None
    """(B + 1,) int32, for the GPU's variable-length kernel."""
    limit: int = 0
    """No sequence is longer. The model's limit, not the batch's, so that compiled blocks see one value."""
    grid: "Grid | None" = None

    @staticmethod
    def of(tokens: Tokens, limit: int, causal: bool, dtype: torch.dtype, head_width: int) -> "Layout":
        sequences = len(tokens.offsets) - 1
        if len(tokens.ids) == sequences * limit:
            return Layout(sequences, causal)
        if _has_varlen_kernel(tokens.ids.device, dtype, head_width):
            return Layout(sequences, causal, tokens.offsets, limit)
        return Layout(sequences, causal, grid=Grid.of(tokens))


class Grid(NamedTuple):
    """Where there is no variable-length kernel, attention alone runs on a (B, longest) grid."""

    tokens: Tensor
    """(B * longest,), the token in each cell. A sequence's last token fills its spare cells."""
    filled: Tensor
    """(B, longest) bool."""
    cells: Tensor
    """(T,), the cell of each token."""

    @staticmethod
    def of(tokens: Tokens) -> "Grid":
        starts, ends = tokens.offsets[:-1, None], tokens.offsets[1:, None]
        wanted = starts + torch.arange(tokens.longest, device=starts.device)
        rows = (tokens.positions == 0).cumsum(0) - 1
        return Grid(wanted.minimum(ends - 1).flatten(), wanted < ends, rows * tokens.longest + tokens.positions)


def attend(query: Tensor, key: Tensor, value: Tensor, layout: Layout, pooled: bool) -> Tensor:
    """`key` and `value` are (T, heads, D). So are `query` and the result, or (B, heads, D) if `pooled`.

    A pooled query sees its whole sequence, so in a causal stack it must be the last token's.
    """
    causal = layout.causal and not pooled
    if layout.offsets is not None:
        starts = torch.arange(layout.sequences + 1, dtype=torch.int32, device=key.device) if pooled else layout.offsets
        longest, window = 1 if pooled else layout.limit, (-1, 0) if causal else (-1, -1)
        mixed = varlen_attn(query, key, value, starts, layout.offsets, longest, layout.limit, window_size=window)
        assert isinstance(mixed, Tensor)
        return mixed
    mask, grid = None, layout.grid
    if grid is not None:
        key, value = key.index_select(0, grid.tokens), value.index_select(0, grid.tokens)
        query = query if pooled else query.index_select(0, grid.tokens)
        mask = None if causal else grid.filled[:, None, None]  # Causal attention never reaches the spare cells.
    query, key, value = (part.unflatten(0, (layout.sequences, -1)).transpose(1, 2) for part in (query, key, value))
    mixed = scaled_dot_product_attention(query, key, value, mask, is_causal=causal).transpose(1, 2).flatten(0, 1)
    return mixed if grid is None or pooled else mixed.index_select(0, grid.cells)


def _has_varlen_kernel(device: torch.device, dtype: torch.dtype, head_width: int) -> bool:
    fits = dtype in (torch.bfloat16, torch.float16) and head_width % 8 == 0 and head_width <= 256
    return fits and device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
