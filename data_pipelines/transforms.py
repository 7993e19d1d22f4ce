"""Images to fixed-size uint8 tensors: a model's exact resize rule, and the faster random crop for training."""

import math
from random import Random
from typing import Annotated, Literal

import numpy as np
import torch
from PIL import Image
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from data_pipelines.images import as_viewed, open_image, upright_size
from data_pipelines.settings import Settings

_FILTERS = {"bicubic": Image.Resampling.BICUBIC, "bilinear": Image.Resampling.BILINEAR}
_MAX_STRETCH = 4 / 3
_MAX_ELONGATION = 64


class Preprocess(Settings):
    """How a model wants its images. It travels with the weights."""

    size: PositiveInt = 224
    resize: Literal["crop", "squash"] = "crop"
    interpolation: Literal["bicubic", "bilinear"] = "bicubic"
    mean: tuple[float, float, float] = (0.48145466, 0.4578275, 0.40821073)
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.26862954, 0.26130258, 0.27577711)

    def __call__(self, image: Image.Image) -> Tensor:
        """An RGB image to (size, size, 3) uint8."""
        square, resample = (self.size, self.size), _FILTERS[self.interpolation]
        short, long = sorted(image.size)
        if self.resize == "squash":
            image = image.resize(square, resample)
        elif long > _MAX_ELONGATION * short:  # Scaling a whole sliver up before the crop could take gigabytes.
            left, top = (image.width - short) / 2, (image.height - short) / 2
            image = image.resize(square, resample, (left, top, left + short, top + short))
        else:
            width, height = (int(self.size * side / short) for side in image.size)
            left, top = round((width - self.size) / 2), round((height - self.size) / 2)
            image = image.resize((width, height), resample).crop((left, top, left + self.size, top + self.size))
        return torch.from_numpy(np.array(image))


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
        pixels = torch.from_numpy(np.array(np.asarray(image)[rows, columns]))
        if pixels.shape[:2] != (preprocess.size, preprocess.size):
            # Channels-last uint8 takes torch's vectorised kernel, several times as fast as Pillow's.
            planes = pixels[None].permute(0, 3, 1, 2)
            planes = torch.nn.functional.interpolate(
                planes, preprocess.size, mode=preprocess.interpolation, antialias=True
            )
            pixels = planes[0].permute(1, 2, 0)
        return pixels.flip(1) if self.flip and random.random() < 0.5 else pixels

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
