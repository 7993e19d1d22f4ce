"""Moves boxes and masks from the frame in which they were written to the pixels of the upright image."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from data_pipelines.errors import UnusableSample
from data_pipelines.fields.boxes import clipped, scaled
from data_pipelines.fields.masks.polygons import Polygons, rasterised
from data_pipelines.fields.masks.run_lengths import decode, encode, resampled
from data_pipelines.images.decoding import open_image, orientation, upright_size
from data_pipelines.sample import Box, Mask


class Frame(NamedTuple):
    """The size and EXIF orientation of an upright image, into whose pixels it converts boxes."""

    width: int
    height: int
    orientation: int

    @staticmethod
    def of(file: bytes) -> "Frame":
        image = open_image(file)
        return Frame(*upright_size(image), orientation(image))

    def fit(self, boxes: Sequence[Box], stated_size: Sequence[float] | None, in_fractions: bool) -> list[Box]:
        if in_fractions:
            boxes = scaled(boxes, self.width, self.height)
        elif stated_size is None:
            self._require_inside(boxes)
        elif boxes:
            width, height = stated_size
            if self._is_stored_frame(width, height):
                boxes = [box._replace(xyxy=self._turned(box.xyxy, width, height)) for box in boxes]
                width, height = height, width
            boxes = scaled(boxes, self.width / width, self.height / height)
        # Rounded, so that a box which two rows share is seen to be one.
        xyxy = (clipped(box.xyxy, self.width, self.height) for box in boxes)
        return [
            box._replace(xyxy=tuple(round(float(edge), 6) for edge in edges))
            for box, edges in zip(boxes, xyxy, strict=True)
        ]

    def fit_mask(self, written: Mask | Polygons, stated_size: Sequence[float] | None, in_fractions: bool) -> Mask:
        """Polygons are moved as boxes are, and only then rasterised. Run lengths state their own size."""
        if isinstance(written, Mask):
            is_upright = (written.width, written.height) == (self.width, self.height)
            return written if is_upright else encode(self.fit_pixels(decode(written)))
        parts = [np.reshape(part, (-1, 2)) for part in written]
        width, height = (1, 1) if in_fractions else stated_size or (self.width, self.height)
        if not in_fractions and self._is_stored_frame(width, height):
            for part in parts:
                # A point is a box of no size.
                part[:] = [self._turned((x, y, x, y), width, height)[:2] for x, y in part.tolist()]
            width, height = height, width
        return rasterised([part * (self.width / width, self.height / height) for part in parts], *self[:2])

    def fit_pixels(self, pixels: NDArray[Any]) -> NDArray[Any]:
        """An (H, W) mask or label map, turned and resized to the upright image."""
        try:
            is_stored_frame = self._is_stored_frame(*pixels.shape[::-1])
        except UnusableSample as error:
            raise UnusableSample("mask of another image size", error.detail) from error
        if is_stored_frame:
            pixels = pixels[:: -1 if self.orientation in (6, 7) else 1, :: -1 if self.orientation in (7, 8) else 1].T
        return resampled(pixels, self.width, self.height)

    def _require_inside(self, boxes: Sequence[Box]) -> None:
        """With no size to go by, such a box says that all were drawn on a larger copy, so none can be trusted."""
        for box in boxes:
            if _area(clipped(box.xyxy, self.width, self.height)) < _area(box.xyxy) / 2:
                detail = f"{list(box.xyxy)} lies mostly outside {self.width} x {self.height} pixels"
                raise UnusableSample("boxes of another image size", f"{detail}; state their `width` and `height`")

    def _is_stored_frame(self, width: float, height: float) -> bool:
        """Whether the stated size is that of the pixels before their EXIF rotation."""
        sizes: list[tuple[float, float]] = [(self.width, self.height)]
        if self.orientation in (5, 6, 7, 8):
            sizes.append((self.height, self.width))
        if (width, height) in sizes:
            return sizes.index((width, height)) == 1
        for position, (across, down) in enumerate(sizes):
            if abs(width * down - height * across) <= max(width, height, across, down):  # A pixel lost to rounding.
                return position == 1
        detail = f"the annotation says {width:g} x {height:g}, and the image is {self.width} x {self.height}"
        raise UnusableSample("boxes of another image size", detail)

    def _turned(self, xyxy: Sequence[float], width: float, height: float) -> tuple[float, ...]:
        left, top, right, bottom = xyxy
        if self.orientation in (6, 7):
            top, bottom = height - bottom, height - top
        if self.orientation in (7, 8):
            left, right = width - right, width - left
        return top, left, bottom, right


def _area(xyxy: Sequence[float]) -> float:
    return (xyxy[2] - xyxy[0]) * (xyxy[3] - xyxy[1])
