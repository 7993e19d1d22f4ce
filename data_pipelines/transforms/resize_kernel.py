"""`Crops.resize` in Triton. It reads and writes only bytes, where torch's operators need fp32 copies of the images."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 256


@triton.jit
def _to_byte(sums):  # type: ignore[no-untyped-def]
    return tl.clamp(sums + 0.5, 0, 255).to(tl.uint8)


@triton.jit
def _resize_across(  # type: ignore[no-untyped-def]
    pixels, layout, first_taps, weights, out, max_height, SIZE: tl.constexpr, TAPS: tl.constexpr, BLOCK: tl.constexpr
):
    """Each program writes BLOCK pixels of one image of `out` (B, max_height, SIZE, 3)."""
    image = tl.program_id(0).to(tl.int64)
    height, width = tl.load(layout + 3 * image + 1).to(tl.int32), tl.load(layout + 3 * image + 2).to(tl.int32)
    index = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[:, None]
    channel = tl.arange(0, 4)[None, :]
    row, table_row = index // SIZE, (width - 1) * SIZE + index % SIZE
    is_pixel = (row < height) & (channel < 3)
    first_tap = tl.load(first_taps + table_row)
    pixels += tl.load(layout + 3 * image)
    sums = tl.zeros([BLOCK, 4], tl.float32)
    for tap in tl.static_range(TAPS):
        source = tl.load(pixels + 3 * (row * width + tl.minimum(first_tap + tap, width - 1)) + channel, is_pixel, 0)
        sums += source.to(tl.float32) * tl.load(weights + table_row * TAPS + tap)
    tl.store(out + image * max_height * SIZE * 3 + 3 * index + channel, _to_byte(sums), is_pixel)


@triton.jit
def _resize_down(  # type: ignore[no-untyped-def]
    rows, layout, first_taps, weights, out, max_height, SIZE: tl.constexpr, TAPS: tl.constexpr, BLOCK: tl.constexpr
):
    """Each program writes one row of one image of `out` (B, SIZE, SIZE, 3). BLOCK is at least a row's bytes."""
    image, row = tl.program_id(0).to(tl.int64), tl.program_id(1)
    height = tl.load(layout + 3 * image + 1).to(tl.int32)
    table_row, byte = (height - 1) * SIZE + row, tl.arange(0, BLOCK)
    first_tap = tl.load(first_taps + table_row)
    sums = tl.zeros([BLOCK], tl.float32)
    for tap in tl.static_range(TAPS):
        source_row = image * max_height + tl.minimum(first_tap + tap, height - 1)
        source = tl.load(rows + source_row * SIZE * 3 + byte, byte < SIZE * 3, 0)
        sums += source.to(tl.float32) * tl.load(weights + table_row * TAPS + tap)
    tl.store(out + (image * SIZE + row) * SIZE * 3 + byte, _to_byte(sums), byte < SIZE * 3)


def resize_crops(pixels: Tensor, layout: Tensor, max_height: int, first_taps: Tensor, weights: Tensor) -> Tensor:
    """The fields of `Crops` and of `FilterTable` to (B, size, size, 3) uint8."""
    count, (size, taps) = len(layout), weights.shape[1:]
    max_height = -(-max_height // 16) * 16  # Triton compiles a kernel again for integers that 16 does not divide.
    rows, images = pixels.new_empty(count, max_height, size, 3), pixels.new_empty(count, size, size, 3)
    tables = layout.contiguous(), first_taps, weights
    with torch.cuda.device_of(pixels):
        blocks = -(-max_height * size // _BLOCK)
        _resize_across[count, blocks](pixels, *tables, rows, max_height, size, taps, _BLOCK)
        _resize_down[count, size](rows, *tables, images, max_height, size, taps, triton.next_power_of_2(3 * size))
    return images
