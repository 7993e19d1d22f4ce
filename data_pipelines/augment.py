"""The random crop for training: faster than a model's exact rule, because JPEGs are decoded at reduced scale."""

import math
from random import Random
from typing import Annotated

import numpy as np
import torch
from PIL import Image
from pydantic import Field
from torch import Tensor

from data_pipelines.images import as_viewed, open_image, upright_size
from data_pipelines.preprocess import Preprocess, resized
from data_pipelines.settings import Settings

_MAX_STRETCH = 4 / 3


class Augment(Settings):
    crop_area: Annotated[float, Field(gt=0, le=1)] = 0.9
    """The least share of the largest possible crop that a random crop keeps. 1 turns cropping off."""
    flip: bool = False
    """Mirror half of the images. Off by default: it falsifies "left" and any lettering."""

    def __call__(self, data: bytes, preprocess: Preprocess, random: Random) -> Tensor:
        """An image file to (size, size, 3) uint8."""
        image = open_image(data)
        width, height = upright_size(image)
        left, top, crop_width, crop_height = self._crop(width, height, preprocess, random)
        image = as_viewed(image, scale=preprocess.size / min(crop_width, crop_height))
        shrink_x, shrink_y = image.width / width, image.height / height
        rows = _pixel_range(top * shrink_y, crop_height * shrink_y)
        columns = _pixel_range(left * shrink_x, crop_width * shrink_x)
        pixels = np.asarray(image)[rows, columns]
        pixels = np.array(pixels[:, ::-1] if self.flip and random.random() < 0.5 else pixels)
        if preprocess.resize == "patches":
            return preprocess(Image.fromarray(pixels))
        return resized(torch.from_numpy(pixels), preprocess.size, preprocess.size, preprocess.interpolation)

    def _crop(self, width: int, height: int, preprocess: Preprocess, random: Random) -> tuple[float, ...]:
        """(left, top, width, height), shaped like what the model's resize rule would keep."""
        crop_width, crop_height = float(width), float(height)
        if preprocess.resize == "crop":
            stretch = _MAX_STRETCH ** random.uniform(-1, 1) if self.crop_area < 1 else 1.0
            crop_width, crop_height = min(width, height * stretch), min(height, width / stretch)
        if self.crop_area == 1:
            return (width - crop_width) / 2, (height - crop_height) / 2, crop_width, crop_height
        side = math.sqrt(random.uniform(self.crop_area, 1))
        crop_width, crop_height = crop_width * side, crop_height * side
        return random.uniform(0, width - crop_width), random.uniform(0, height - crop_height), crop_width, crop_height


def _pixel_range(start: float, length: float) -> slice:
    first = min(round(start), max(0, round(start + length) - 1))
    return slice(first, max(first + 1, round(start + length)))
