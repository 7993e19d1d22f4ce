"""Where the right answer ranks among the candidates."""

from collections.abc import Iterator

import torch
from torch import Tensor

_SCORES_IN_A_PRODUCT, _SCORES_IN_A_PIECE = 1 << 25, 1 << 20


def best_ranks(queries: Tensor, query_groups: Tensor, candidates: Tensor, candidate_groups: Tensor) -> Tensor:
    """(Q,): how many wrong candidates are not beaten by the query's best right one. 0 is a top-1 hit.

    `queries` is (Q, D) and `candidates` is (C, D). A candidate is right where its group equals the query's. Ties and
    NaNs count against the model, or a collapsed one would look perfect.
    """
    found = torch.empty(len(queries), dtype=torch.long)
    for rows, scores in in_pieces(queries, candidates):
        found[rows] = ranks_among(scores, query_groups[rows, None] == candidate_groups)
    return found


def ranks_among(scores: Tensor, right: Tensor) -> Tensor:
    """The same, from two (Q, C)."""
    best = scores.where(right, -torch.inf).amax(1, keepdim=True)
    return scores.shape[1] - torch.count_nonzero((scores < best) | right, dim=1)


def in_pieces(queries: Tensor, candidates: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """A few queries' rows, and their (q, C) scores, which last only until the next piece.

    Write results into a tensor made beforehand. A list of small ones pins the gaps between the large temporaries, and
    the heap then grows by gigabytes.
    """
    in_product, in_piece = (max(1, size // len(candidates)) for size in (_SCORES_IN_A_PRODUCT, _SCORES_IN_A_PIECE))
    buffer, start = queries.new_empty(min(in_product, len(queries)), len(candidates)), 0
    for chunk in queries.split(in_product):
        for scores in torch.mm(chunk, candidates.T, out=buffer[: len(chunk)]).split(in_piece):
            yield slice(start, start + len(scores)), scores
            start += len(scores)
