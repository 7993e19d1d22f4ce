"""Searches a large image in overlapping tiles and as a whole, as SAHI does (Akyon et al., 2022).

A *view* is a tile or the whole image. Unlike SAHI, two boxes are merged only if they agree in the part of the image
that both their views show. That joins the pieces of an object that tile edges cut, and keeps a small object that
lies inside a larger one's box. A mask goes with its box: it is one view's, or the union of the pieces.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from numbers import Integral

import numpy as np
import torch
from torch import Tensor

from data_pipelines.errors import InputError
from data_pipelines.fields.masks.run_lengths import encode
from data_pipelines.images.inputs import ImageInput, to_rgb
from data_pipelines.sample import Mask
from vlp.modeling.predictions import Detection

MIN_TILE, MAX_TILES, MAX_BOXES = 32, 1024, 200_000
_OVERLAP = 0.2
_SAME_OBJECT_IOU = 0.5
_EDGE_MARGIN = 0.02
"""A box that ends within this fraction of a tile from its edge may be cut by it."""
_CONFIDENT_FRACTION = 0.5
"""Only boxes with this fraction of an object's best score decide its extent."""

View = tuple[int, int, int, int]
"""(x0, y0, x1, y1) in the image's pixels."""
Search = Callable[[Iterable[ImageInput]], Iterator[list[Detection] | InputError]]


def check_tile(tile: int) -> None:
    if not isinstance(tile, Integral) or tile < MIN_TILE:
        raise InputError(f"A tile's side is a whole number of pixels, at least {MIN_TILE}, not {tile!r}. Try 640.")


def search_in_tiles(images: Iterable[ImageInput], tile: int, search: Search) -> Iterator[list[Detection] | InputError]:
    """Holds one image at its full size at a time. `search` gives the detections of each view, in bounded memory."""
    for image in images:
        try:
            yield _search_image(image, tile, search)
        except InputError as error:
            yield error


def tile_views(width: int, height: int, tile: int) -> list[View]:
    """The whole image, then evenly spaced tiles that overlap by at least a fifth. A small image has no tiles."""
    lefts, tops = _starts(width, tile), _starts(height, tile)
    tiles = [(left, top, min(left + tile, width), min(top + tile, height)) for top in tops for left in lefts]
    return [(0, 0, width, height), *tiles] if len(tiles) > 1 else tiles


def merge_views(views: Sequence[View], detections: Sequence[Sequence[Detection]]) -> list[Detection]:
    """One detection for each object, best first. Takes those of each of `tile_views`.

    Their boxes are in the image's pixels, and their masks span their own views.
    """
    by_phrase = defaultdict[str, list[tuple[int, Detection]]](list)
    for view, of_view in enumerate(detections):
        for detection in of_view:
            by_phrase[detection.phrase].append((view, detection))
    overlaps = [
        (first, second, shared)
        for first, second in combinations(range(len(views)), 2)
        if (shared := _intersection(views[first], views[second]))
    ]
    merged = []
    for of_phrase in by_phrase.values():
        for group in _groups(of_phrase, overlaps):
            merged.append(_merged([of_phrase[index] for index in group], views))
    return sorted(merged, key=lambda detection: -detection.score)


def _search_image(image: ImageInput, tile: int, search: Search) -> list[Detection]:
    rgb = to_rgb(image)
    name = image if isinstance(image, str) else "The image"
    views = tile_views(*rgb.size, tile)
    if len(views) - 1 > MAX_TILES:
        raise InputError(f"{name} makes {len(views) - 1:,} tiles, and the limit is {MAX_TILES:,}. Use larger tiles.")
    detections, count = [], 0
    for (left, top, _, _), result in zip(views, search(map(rgb.crop, views)), strict=True):
        if isinstance(result, InputError):
            raise result
        if (count := count + len(result)) > MAX_BOXES:
            raise InputError(f"{name} has more than {MAX_BOXES:,} boxes in its tiles. Raise the threshold.")
        detections.append([_shifted(detection, left, top) for detection in result])
    return merge_views(views, detections)


def _starts(length: int, tile: int) -> list[int]:
    if length <= tile:
        return [0]
    steps = math.ceil((length - tile) / math.floor(tile * (1 - _OVERLAP)))
    return [step * (length - tile) // steps for step in range(steps + 1)]


def _shifted(detection: Detection, left: int, top: int) -> Detection:
    x0, y0, x1, y1 = detection.box
    return replace(detection, box=(x0 + left, y0 + top, x1 + left, y1 + top))


def _intersection(first: View, second: View) -> View | None:
    left, top = max(first[0], second[0]), max(first[1], second[1])
    right, bottom = min(first[2], second[2]), min(first[3], second[3])
    return (left, top, right, bottom) if left < right and top < bottom else None


def _groups(boxes: Sequence[tuple[int, Detection]], overlaps: Sequence[tuple[int, int, View]]) -> list[list[int]]:
    """The indices of the (view, detection) pairs that show each object. A view gives an object at most one."""
    from torchvision.ops import box_iou  # Slow to import.

    xyxy = torch.tensor([detection.box for _, detection in boxes])
    in_view = defaultdict[int, list[int]](list)
    for index, (view, _) in enumerate(boxes):
        in_view[view].append(index)
    links = []
    for first, second, shared in overlaps:
        if first in in_view and second in in_view:
            (rows, row_boxes), (columns, column_boxes) = (_within(xyxy, in_view[v], shared) for v in (first, second))
            ious = box_iou(row_boxes, column_boxes)
            for row, column in (ious >= _SAME_OBJECT_IOU).nonzero().tolist():
                one, other = rows[row], columns[column]
                score = min(boxes[one][1].score, boxes[other][1].score)
                links.append((score * float(ious[row, column]) ** 2, one, other))
    group_of = [{view: index} for index, (view, _) in enumerate(boxes)]
    for _, one, other in sorted(links, reverse=True):  # Weak boxes and loose fits must not part the others.
        larger, smaller = sorted((group_of[one], group_of[other]), key=len, reverse=True)
        if larger.keys().isdisjoint(smaller):
            larger.update(smaller)
            for index in smaller.values():
                group_of[index] = larger
    return [list(group.values()) for group in {id(group): group for group in group_of}.values()]


def _within(xyxy: Tensor, indices: list[int], region: View) -> tuple[list[int], Tensor]:
    """Those of the indices whose boxes reach into the region, and (N, 4) their parts that lie in it."""
    parts = xyxy[indices].clamp(torch.tensor(region[:2] * 2), torch.tensor(region[2:] * 2))
    inside = (parts[:, 2:] > parts[:, :2]).all(1)
    return torch.tensor(indices)[inside].tolist(), parts[inside]


def _merged(group: Sequence[tuple[int, Detection]], views: Sequence[View]) -> Detection:
    """The best score, with the best box that no tile edge cuts. If all are cut, with the box around the pieces."""
    ranked = sorted(group, key=lambda pair: -pair[1].score)
    best = ranked[0][1]
    confident = [(view, one) for view, one in ranked if one.score >= _CONFIDENT_FRACTION * best.score]
    for view, one in sorted(confident, key=lambda pair: pair[0] == 0):  # A tile's boxes are the more exact.
        if not _is_cut(one.box, views[view], views[0]):
            return replace(best, box=one.box, rle=_joined_mask([(view, one)], views))
    lefts, tops, rights, bottoms = zip(*(one.box for _, one in confident), strict=True)
    return replace(best, box=(min(lefts), min(tops), max(rights), max(bottoms)), rle=_joined_mask(confident, views))


def _joined_mask(pieces: Sequence[tuple[int, Detection]], views: Sequence[View]) -> Mask | None:
    """The union of the (view, detection) pairs' masks, over the whole image."""
    if pieces[0][1].rle is None:
        return None
    _, _, width, height = views[0]
    joined = np.zeros((height, width), bool, order="F")
    for view, detection in pieces:
        left, top, right, bottom = views[view]
        joined[top:bottom, left:right] |= detection.mask  # type: ignore[arg-type]
    return encode(joined)


def _is_cut(box: Sequence[float], view: View, image: View) -> bool:
    margin = _EDGE_MARGIN * max(view[2] - view[0], view[3] - view[1])
    edges = zip(box, view, image, strict=True)
    return any(of_view != of_image and abs(of_box - of_view) <= margin for of_box, of_view, of_image in edges)
