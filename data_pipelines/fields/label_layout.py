"""Places the labels of boxes on a picture, so that none covers another."""

from collections.abc import Sequence

import numpy as np

Rectangle = tuple[int, int, int, int]
"""(left, top, right, bottom) in pixels. The right column and the bottom row are outside it."""

_MAX_COVERED_FRACTION = 0.4
_MAX_STEPS = 24
_HIDING_COST = 4


class LabelLayout:
    """The labels that have been placed on one picture."""

    def __init__(self, size: tuple[int, int], frames: Sequence[Rectangle]) -> None:
        """`size` is the picture's, and `frames` are all its boxes."""
        self._size = size
        self._frames = np.reshape(frames, (-1, 4))
        self._labels = np.zeros((0, 4), int)

    @property
    def is_full(self) -> bool:
        """Whether more labels would leave too little of the picture to be seen."""
        return bool(_areas(self._labels).sum() > _MAX_COVERED_FRACTION * self._size[0] * self._size[1])

    def place(self, frame: Rectangle, width: int, height: int) -> Rectangle | None:
        """Takes a free place near the frame's top left corner that hides little of any box. None if none is free."""
        candidates = self._candidates(frame, width, height)
        candidates = candidates[~_intersections(candidates, self._labels).any(1)]
        if not len(candidates):
            return None
        gaps = np.maximum(candidates[:, :2] - frame[2:], frame[:2] - candidates[:, 2:]).clip(0).sum(1)
        offsets = np.abs(candidates[:, :2] - (frame[0], frame[1] - height)).sum(1)
        hidden = (_intersections(candidates, self._frames) / _areas(self._frames)).max(1)
        best = candidates[((gaps + offsets / 4) / height + _HIDING_COST * hidden).argmin()]
        self._labels = np.vstack([self._labels, best])
        left, top, right, bottom = best.tolist()
        return left, top, right, bottom

    def _candidates(self, frame: Rectangle, width: int, height: int) -> np.ndarray:
        """(N, 4): a grid that starts at the frame's edges, moved into the picture."""
        steps = np.arange(-_MAX_STEPS, _MAX_STEPS + 1)
        lefts = np.append(frame[0] + steps * 2 * height, [frame[0] - width, frame[2] - width, frame[2]])
        tops = np.append(frame[1] + steps * height, [frame[3] - height, frame[3]])
        lefts = np.unique(lefts.clip(0, max(0, self._size[0] - width)))
        tops = np.unique(tops.clip(0, max(0, self._size[1] - height)))
        corners = np.stack(np.meshgrid(lefts, tops), -1).reshape(-1, 2)
        return np.hstack([corners, corners + np.array([width, height])])


def _intersections(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The (N, M) areas that (N, 4) and (M, 4) rectangles have in common."""
    sides = np.minimum(first[:, None, 2:], second[:, 2:]) - np.maximum(first[:, None, :2], second[:, :2])
    return sides.clip(0).prod(2)


def _areas(rectangles: np.ndarray) -> np.ndarray:
    return (rectangles[:, 2:] - rectangles[:, :2]).prod(1)
