"""Where the right answer ranks among the candidates."""

from collections.abc import Iterator

import torch
from torch import Tensor

_SCORES_AT_ONCE = 1 << 25


def best_ranks(queries: Tensor, query_groups: Tensor, candidates: Tensor, candidate_groups: Tensor) -> Tensor:
    """(Q,): how many wrong candidates are not beaten by the query's best right one. 0 is a top-1 hit.

    `queries` is (Q, D) and `candidates` is (C, D). A candidate is right where its group equals the query's. Ties and
    NaNs count against the model, or a collapsed one would look perfect.
    """
    found = []
    for scores, groups in in_chunks(queries, query_groups, candidates):
        right = groups[:, None] == candidate_groups
        best = scores.where(right, -torch.inf).amax(1, keepdim=True)
        found.append(len(candidates) - torch.count_nonzero((scores < best) | right, dim=1))
    return torch.cat(found)


def in_chunks(queries: Tensor, query_groups: Tensor, candidates: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """The (q, C) scores and the (q,) groups of a few queries at a time."""
    rows = max(1, _SCORES_AT_ONCE // len(candidates))
    for chunk, groups in zip(queries.split(rows), query_groups.split(rows), strict=True):
        yield chunk @ candidates.T, groups
