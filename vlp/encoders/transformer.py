"""The packed transformer that the image and text towers share: pre-norm blocks over (tokens, width)."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, linear
from torch.utils.checkpoint import checkpoint

from vlp.encoders.attention import Layout, attend
from vlp.encoders.settings import StackSettings

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": gelu,
    "gelu_tanh": partial(gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}


def working_dtype(weight: Tensor) -> torch.dtype:
    """The type that activations take: autocast's where it is on, else the weights' own (DeepSpeed casts those)."""
    device = weight.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype


class QueryKeyValue(nn.Linear):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__(width, 3 * width)
        self.heads = heads

    def forward(self, tokens: Tensor, askers: Tensor | None = None) -> tuple[Tensor, ...]:  # type: ignore[override]
        """(T, width) to three of (T, heads, D). Given `askers` (B, width), the queries are theirs instead."""
        if askers is None:
            return super().forward(tokens).unflatten(1, (3, self.heads, -1)).unbind(1)
        sizes = [self.in_features, 2 * self.in_features]
        (query_weight, pair_weight), (query_bias, pair_bias) = self.weight.split(sizes), self.bias.split(sizes)
        query = linear(askers, query_weight, query_bias).unflatten(1, (self.heads, -1))
        return query, *linear(tokens, pair_weight, pair_bias).unflatten(1, (2, self.heads, -1)).unbind(1)


class FeedForward(nn.Module):
    def __init__(self, settings: StackSettings) -> None:
        super().__init__()
        hidden = round(settings.width * settings.mlp_ratio)
        self.norm = nn.LayerNorm(settings.width, settings.norm_eps)
        self.up = nn.Linear(settings.width, hidden)
        self.activation = _ACTIVATIONS[settings.activation]
        self.down = nn.Linear(hidden, settings.width)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.activation(self.up(self.norm(x))))


class Block(nn.Module):
    def __init__(self, settings: StackSettings) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(settings.width, settings.norm_eps)
        self.qkv = QueryKeyValue(settings.width, settings.heads)
        self.out = nn.Linear(settings.width, settings.width)
        self.mlp = FeedForward(settings)
        self.dropout = nn.Dropout(settings.dropout)
        # GPT-2's rule: what writes to the residual stream shrinks with depth.
        reading, writing = settings.width**-0.5, (2 * settings.layers * settings.width) ** -0.5
        for layer, std in (
            (self.qkv, reading),
            (self.out, writing),
            (self.mlp.up, reading / 2**0.5),
            (self.mlp.down, writing),
        ):
            nn.init.normal_(layer.weight, std=std)
            nn.init.zeros_(layer.bias)

    def forward(self, x: Tensor, layout: Layout, pooled: Tensor | None = None) -> Tensor:
        """(T, width) to the same. Given `pooled` (B,), only those tokens are computed, giving (B, width)."""
        if pooled is None:
            query, key, value = self.qkv(self.norm(x))
        else:
            normed, x = self.norm(x), x.index_select(0, pooled)
            query, key, value = self.qkv(normed, normed.index_select(0, pooled))
        x = x + self.dropout(self.out(attend(query, key, value, layout, pooled is not None).flatten(1)))
        return x + self.dropout(self.mlp(x))


class Transformer(nn.Module):
    def __init__(self, settings: StackSettings) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Block(settings) for _ in range(settings.layers))
        self.norm = nn.LayerNorm(settings.width, settings.norm_eps)
        self.recompute = False
        self._compiled = False

    def compile_blocks(self) -> None:
        """The blocks share one compiled graph, so this takes seconds where compiling the whole model takes minutes."""
        self._compiled = True
        for block in self.blocks:
            block.compile(dynamic=False)

    def forward(self, x: Tensor, layout: Layout, pooled: Tensor | None = None) -> Tensor:
        """(T, width) to the same, or to (B, width) for the tokens at `pooled` (B,)."""
        recompute = self.recompute and torch.is_grad_enabled()
        for depth, block in enumerate(self.blocks, start=1):
            # A grid has a new shape in every batch, so it stays out of the compiled graph.
            run = block.forward if self._compiled and layout.grid is not None else block
            if self._compiled and layout.offsets is not None:
                torch._dynamo.maybe_mark_dynamic(x, 0)
            arguments = x, layout, pooled if depth == len(self.blocks) else None
            x = checkpoint(run, *arguments, use_reentrant=False) if recompute else run(*arguments)
        return self.norm(x)
