"""Finds likely captions, a token at a time. With one beam, it is greedy."""

from collections.abc import Callable

import torch
from torch import Tensor

from vlp.encoders.tokenizer import Specials
from vlp.predictions import finite

MAX_BEAMS = 16

NextTokens = Callable[[Tensor, int, Tensor | None], Tensor]
"""From each sequence's last token, that token's position, and the sequence that each goes on from, to logits."""


def beam_search(
    next_tokens: NextTokens, count: int, beams: int, specials: Specials, longest: int, device: torch.device
) -> list[list[int]]:
    """For each of `count` pictures, the tokens after the start: of all that ended, those best in their mean."""
    written = torch.full((count * beams, 1), specials.start, device=device)
    scores = torch.tensor([0.0] + [-torch.inf] * (beams - 1), device=device).repeat(count, 1)
    firsts, origins = torch.arange(count, device=device)[:, None] * beams, None
    best: list[tuple[float, list[int]]] = [(-torch.inf, [])] * count
    for position in range(longest - 1):
        logits = finite(next_tokens(written[:, -1], position, origins if beams > 1 else None))
        logits[:, specials.others + [specials.end] * (position == 0)] = -torch.inf
        totals = (scores.view(-1, 1) + logits.log_softmax(1)).view(count, -1)
        scores, chosen = totals.topk(beams)
        origins, tokens = (firsts + chosen // logits.shape[1]).flatten(), chosen % logits.shape[1]
        written = torch.cat([written[origins], tokens.view(-1, 1)], 1)
        ended = ((tokens == specials.end) | (position == longest - 2)) & (scores > -torch.inf)
        for picture, beam in ended.nonzero().tolist():
            found = float(scores[picture, beam]) / (position + 1), written[picture * beams + beam, 1:].tolist()
            best[picture] = max(best[picture], found)
        scores = scores.masked_fill(ended, -torch.inf)
        # Tokens only lower a score, so at best it is spread over the longest caption.
        bounds = zip(scores.amax(1).tolist(), best, strict=True)
        if not any(score / (longest - 1) > found for score, (found, _) in bounds):
            break
    return [tokens for _, tokens in best]
