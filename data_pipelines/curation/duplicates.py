"""Finds the exact and near copies among hashed images, with usearch."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from data_pipelines.curation.perceptual_hash import MAX_DISTANCE, HashedImages, same_colours
from data_pipelines.progress import track

EXACT_SEARCH_PAIRS = 50_000**2
"""With more pairs than this to compare, the search is approximate (HNSW)."""

_NEIGHBOUR_COUNTS = (16, 128, 1024)  # A query whose neighbours are all close is repeated with the next.
_PAIRS_IN_A_SEARCH = 1 << 21  # usearch's exact search holds every distance.
_QUERIES_IN_A_SEARCH = 1024

Numbers = NDArray[np.int64]


def copy_groups(images: HashedImages) -> Numbers:
    """(n,) group numbers. Two samples have the same one if a chain of copies links any of their images."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    distinct, originals = _distinct(images)
    _, firsts, samples = np.unique(images["place"], return_index=True, return_inverse=True)
    edges = [(distinct[a], distinct[b]) for a, b in _near_pairs(images[distinct], images[distinct])]
    edges += [(np.arange(len(images)), distinct[originals]), (np.arange(len(images)), firsts[samples])]
    starts, ends = map(np.concatenate, zip(*edges, strict=True))
    graph = coo_array((np.ones(len(starts), bool), (starts, ends)), shape=(len(images), len(images)))
    return connected_components(graph, directed=False)[1].astype(np.int64)


def kept_copies(images: HashedImages, annotations: Numbers) -> Numbers:
    """(n,): for each image, the number of the copy that stays, which may be itself. `images` go from best to worst.

    An image gives way only to one that it matches directly, so a slowly changing series is thinned and not reduced to
    one image. Images with different `annotations` are never copies.
    """
    distinct, originals = _distinct(images, annotations)
    kept = np.arange(len(distinct))
    for worse, better in _near_pairs(images[distinct], images[distinct]):
        useful = (better < worse) & (annotations[distinct[worse]] == annotations[distinct[better]])
        for copy, original in zip(worse[useful].tolist(), better[useful].tolist(), strict=True):
            if kept[copy] == copy and kept[original] == original:
                kept[copy] = original
    return distinct[kept[originals]]


def copies_among(images: HashedImages, others: HashedImages) -> Numbers:
    """(n,): for each image, the number of a copy of it among `others`, or -1."""
    matches = np.full(len(images), -1)
    distinct, _ = _distinct(others)
    for queries, neighbours in _near_pairs(images, others[distinct]):
        matched, firsts = np.unique(queries, return_index=True)
        matches[matched] = distinct[neighbours[firsts]]
    _, firsts, files = np.unique(np.r_[others["content"], images["content"]], return_index=True, return_inverse=True)
    same_files = firsts[files[len(others) :]]
    return np.where(same_files < len(others), same_files, matches)


def _distinct(images: HashedImages, annotations: Numbers | None = None) -> tuple[Numbers, Numbers]:
    """The number of the first image of each file, in order; and for each image, which of those it is."""
    keys = images["content"] if annotations is None else images["content"] ^ annotations
    _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
    distinct = np.sort(firsts)
    return distinct, distinct.searchsorted(firsts[inverse])


def _near_pairs(queries: HashedImages, images: HashedImages) -> Iterator[tuple[Numbers, Numbers]]:
    """Batches of (query numbers, image numbers) that are near copies, sorted by query and then by image."""
    from usearch.index import BatchMatches, Index

    asked, listed = np.flatnonzero(queries["comparable"]), np.flatnonzero(images["comparable"])
    if not (len(asked) and len(listed)):
        return
    exact = len(asked) * len(listed) <= EXACT_SEARCH_PAIRS
    # An exact search never walks the graph, so the cheapest one will do.
    graph: dict[str, Any] = {"connectivity": 2, "expansion_add": 2} if exact else {"expansion_search": 128}
    index = Index(ndim=8 * images["bits"].shape[1], metric="hamming", dtype="b1", **graph)
    for start in track(range(0, len(listed), _QUERIES_IN_A_SEARCH), "Indexing hashes", shown=not exact):
        numbers = listed[start : start + _QUERIES_IN_A_SEARCH]
        index.add(numbers, images["bits"][numbers], threads=1)  # With more, the graph would differ from run to run.
    step = max(1, min(_QUERIES_IN_A_SEARCH, _PAIRS_IN_A_SEARCH // len(listed))) if exact else _QUERIES_IN_A_SEARCH
    for start in track(range(0, len(asked), step), "Finding copies", -(-len(asked) // step)):
        waiting = asked[start : start + step]
        pairs = []
        for count in _NEIGHBOUR_COUNTS:
            matches = index.search(queries["bits"][waiting], min(count, len(listed)), exact=exact)
            keys = matches.keys.reshape(len(waiting), -1).astype(np.int64)
            close = matches.distances.reshape(keys.shape) <= MAX_DISTANCE
            if isinstance(matches, BatchMatches):  # Its rows are padded.
                close &= np.arange(keys.shape[1]) < matches.counts[:, None]
            pairs.append(np.stack([waiting[close.nonzero()[0]], keys[close]], axis=1))
            waiting = waiting[close.all(1)]
            if not len(waiting) or count >= len(listed):
                break
        first, second = np.unique(np.concatenate(pairs), axis=0).T
        alike = same_colours(queries[first], images[second])
        yield first[alike], second[alike]
