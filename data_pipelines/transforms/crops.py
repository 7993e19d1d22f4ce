"""Crops that a worker leaves for the device to resize. The result equals the worker's own resize, bit for bit."""

import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from data_pipelines.errors import first_words
from data_pipelines.streaming.transfer import to_device
from data_pipelines.streaming.workers import empty_bytes
from data_pipelines.transforms.preprocess import resized
from data_pipelines.transforms.resize_filter import MAX_SHRINK, filter_table

MAX_GROWTH = MAX_SHRINK
"""A crop is left to the device only if it has at most so many times the bytes of the resized image."""
_PIXELS_AT_ONCE = 1 << 24  # Keeps the temporary fp32 tensors of a resize to about 0.4 GB.


def suits_device(width: int, height: int, size: int, interpolation: str) -> bool:
    """A larger crop would cost more to send than to resize in the worker."""
    if interpolation == "nearest" or width * height > MAX_GROWTH * size**2:
        return False
    return max(width, height) <= len(filter_table(size, interpolation).weights)


class Crops(NamedTuple):
    """B images of different shapes, laid end to end."""

    pixels: Tensor
    """(N,) uint8: each image's RGB rows, then one row of padding."""
    layout: Tensor
    """(B, 3) int64: each image's first byte, height and width."""
    max_height: int
    max_width: int
    size: int
    interpolation: str

    @staticmethod
    def pack(images: Sequence[NDArray[np.uint8]], size: int, interpolation: str) -> "Crops":
        """Each image is (H, W, 3), of a shape that `suits_device`."""
        heights, widths, _ = np.array([image.shape for image in images], np.int64).T
        lengths = 3 * heights * widths
        max_width = int(widths.max())
        padding = np.zeros(3 * max_width, np.uint8)
        pixels = empty_bytes(int(lengths.sum()) + len(padding))
        np.concatenate([*(image.reshape(-1) for image in images), padding], out=pixels.numpy())
        layout = torch.from_numpy(np.stack([lengths.cumsum() - lengths, heights, widths], axis=1))
        return Crops(pixels, layout, int(heights.max()), max_width, size, interpolation)

    def map(self, move: Callable[[Tensor], Tensor]) -> "Crops":
        return self._replace(pixels=move(self.pixels), layout=move(self.layout))

    def resize(self) -> Tensor:
        """(B, size, size, 3) uint8, on the device of the pixels. The host does not wait for it."""
        if _has_resize_kernel(self.pixels.device):
            return self._resize_in_triton()
        images = self.pixels.new_empty(len(self.layout), self.size, self.size, 3)
        at_once = max(1, _PIXELS_AT_ONCE // (max(self.max_height, self.size) * max(self.max_width, self.size)))
        for start in range(0, len(images), at_once):
            first_bytes, heights, widths = self.layout[start : start + at_once].unbind(1)
            padded = self._padded(first_bytes, heights, widths)
            # Across and then down, rounding to bytes in between, as torch's kernel does.
            images[start : start + at_once] = self._resize_rows(self._resize_rows(padded, widths), heights)
        return images

    def _resize_in_triton(self) -> Tensor:
        from data_pipelines.transforms.resize_kernel import resize_crops

        first_taps, weights = _filter_on(self.pixels.device, self.size, self.interpolation)
        return resize_crops(self.pixels, self.layout, self.max_height, first_taps, weights)

    def _padded(self, first_bytes: Tensor, heights: Tensor, widths: Tensor) -> Tensor:
        """(n, max_height, max_width, 3) uint8. Past an image's edges lie other pixels, which get no weight."""
        rows = torch.arange(self.max_height, device=heights.device).minimum(heights[:, None] - 1)
        row_from_each_byte = self.pixels.unfold(0, 3 * self.max_width, 1)
        return row_from_each_byte[first_bytes[:, None] + 3 * widths[:, None] * rows].unflatten(2, (-1, 3))

    def _resize_rows(self, images: Tensor, lengths: Tensor) -> Tensor:
        """Resizes the first `lengths` pixels of each row, and transposes: (n, H, W, 3) to (n, size, H, 3) uint8."""
        count, height, width, _ = images.shape
        device = images.device
        first_taps, weights = (table[lengths - 1] for table in _filter_on(device, self.size, self.interpolation))
        taps = (first_taps[..., None] + torch.arange(weights.shape[-1], device=device)).clamp_(max=width - 1)
        taps += torch.arange(0, count * width, width, device=device)[:, None, None]
        columns = images.transpose(1, 2).to(torch.float32, memory_format=torch.contiguous_format)
        # A weighted sum of columns. Unlike a matrix product, it stays in fp32 under TF32 and autocast.
        sums = torch.nn.functional.embedding_bag(
            taps.flatten(0, 1), columns.view(count * width, -1), per_sample_weights=weights.flatten(0, 1), mode="sum"
        )
        return sums.add_(0.5).clamp_(0, 255).to(torch.uint8).view(count, self.size, height, 3)


@cache
def _filter_on(device: torch.device, size: int, interpolation: str) -> tuple[Tensor, ...]:
    return tuple(to_device(torch.from_numpy(table), device) for table in filter_table(size, interpolation))


@cache
def _has_resize_kernel(device: torch.device) -> bool:
    """Whether Triton's kernel gives the worker's pixels. The first call waits for the device."""
    if device.type != "cuda":
        return False
    try:
        _check(Crops._resize_in_triton, device)
    except Exception as error:  # Triton needs a C compiler and a recent GPU, and fails in many ways without them.
        warnings.warn(f"{device} resizes images more slowly, without Triton: {first_words(error)}", stacklevel=1)
        return False
    return True


def check_resize_on(device: torch.device) -> None:
    """Raises RuntimeError unless the device gives the worker's pixels for a few crops of noise. It waits for them."""
    _check(Crops.resize, device)


def _check(resize: Callable[[Crops], Tensor], device: torch.device) -> None:
    size = 32
    random = np.random.default_rng(0)
    images = [random.integers(0, 256, (*shape, 3), np.uint8) for shape in ((37, 45), (49, 32), (13, 29))]
    crops = Crops.pack(images, size, "bicubic").map(lambda tensor: to_device(tensor, device))
    expected = torch.stack([resized(torch.from_numpy(image), size, size, "bicubic") for image in images])
    if not torch.equal(resize(crops).cpu(), expected):
        raise RuntimeError("its pixels differ from those of the CPU's resize")
