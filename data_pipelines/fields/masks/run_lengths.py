"""Binary masks to and from COCO's compressed run lengths (RLE)."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from data_pipelines.errors import UnusableSample
from data_pipelines.images.decoding import MAX_PIXELS
from data_pipelines.sample import Mask

MAX_MASK_PIXELS = MAX_PIXELS
MAX_RUN_CHARACTERS = 4_000_000
_MAX_DIGITS = 7  # Of five bits each, in one run length.


def encode(pixels: ArrayLike) -> Mask:
    """From an (H, W) array that is true or non-zero on the object."""
    from pycocotools import mask as coco_masks

    return _from_pycocotools(coco_masks.encode(np.asfortranarray(pixels, bool).view(np.uint8)))


def decode(mask: Mask) -> NDArray[np.bool_]:
    """(H, W). Raises `UnusableSample` if the mask is damaged, where pycocotools would read past its buffer."""
    runs = run_lengths(mask)
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(mask.width, mask.height).T


def run_lengths(mask: Mask) -> NDArray[np.int64]:
    """The lengths of the runs down each column in turn, the first being background. They are checked."""
    check_mask_size(mask.width, mask.height)
    check_run_count(mask.counts)
    codes = np.frombuffer(mask.counts.encode(errors="replace"), np.uint8).astype(np.int64) - ord("0")
    if not len(codes) or codes.min() < 0 or codes.max() > 63 or codes[-1] & 32:
        raise UnusableSample("bad mask", f"{mask.counts[:40]!r} is not COCO's compressed run lengths")
    # A number is a series of five-bit digits, lowest first. The sixth bit says that more follow.
    lasts = np.flatnonzero(codes < 32)
    digits = np.diff(lasts, prepend=-1)
    if digits.max() > _MAX_DIGITS:
        raise UnusableSample("bad mask", "a run is longer than any image")
    firsts = lasts - digits + 1
    runs = np.add.reduceat((codes & 31) << 5 * (np.arange(len(codes)) - np.repeat(firsts, digits)), firsts)
    runs -= (codes[lasts] >> 4) << 5 * digits  # The highest bit is the sign.
    for start in (1, 2):  # From the fourth on, each is written as its difference from the last but one.
        runs[start::2] = runs[start::2].cumsum()
    return checked_runs(runs, mask.width, mask.height)


def area(mask: Mask) -> int:
    return int(run_lengths(mask)[1::2].sum())


def bounding_box(mask: Mask) -> tuple[float, ...]:
    """The tight (x0, y0, x1, y1), or zeros for an empty mask."""
    runs = run_lengths(mask)
    lengths, ends = runs[1::2], runs.cumsum()[1::2]
    lengths, ends = lengths[lengths > 0], ends[lengths > 0]
    if not len(ends):
        return 0.0, 0.0, 0.0, 0.0
    lefts, tops = np.divmod(ends - lengths, mask.height)
    rights, bottoms = np.divmod(ends - 1, mask.height)
    top, bottom = (0, mask.height - 1) if (lefts < rights).any() else (tops.min(), bottoms.max())
    return float(lefts[0]), float(top), float(rights[-1] + 1), float(bottom + 1)


def resized(mask: Mask, width: int, height: int) -> Mask:
    return mask if (mask.width, mask.height) == (width, height) else encode(resampled(decode(mask), width, height))


def resampled(pixels: NDArray[Any], width: int, height: int) -> NDArray[Any]:
    """(H, W) to (height, width). A pixel takes the value under its centre, so masks that do not overlap stay so."""
    if pixels.shape == (height, width):
        return pixels
    rows = ((np.arange(height) + 0.5) * pixels.shape[0] / height).astype(int)
    columns = ((np.arange(width) + 0.5) * pixels.shape[1] / width).astype(int)
    return pixels.T[columns][:, rows].T


def to_coco(mask: Mask) -> dict[str, Any]:
    """As COCO's files and pycocotools have it."""
    return {"size": [mask.height, mask.width], "counts": mask.counts}


def from_coco(written: Any) -> Mask:
    """From `size`, and `counts` as text or as a list. `run_lengths` checks the text."""
    height, width = map(int, written["size"])
    check_mask_size(width, height)
    check_run_count(counts := written["counts"])
    if isinstance(counts, str):
        return Mask(height, width, counts)
    from pycocotools import mask as coco_masks

    runs = checked_runs(np.array(counts, np.int64), width, height)
    return _from_pycocotools(coco_masks.frPyObjects({"size": [height, width], "counts": runs}, height, width))


def check_mask_size(width: int, height: int) -> None:
    if min(width, height) < 1:
        raise UnusableSample("bad mask", f"its size is {width} x {height}")
    if width * height > MAX_MASK_PIXELS:
        raise UnusableSample("mask too large", f"{width} x {height}; the limit is {MAX_MASK_PIXELS:,} pixels")


def check_run_count(counts: Any) -> None:
    if len(counts) > MAX_RUN_CHARACTERS:
        raise UnusableSample("mask too large", f"`counts` is {len(counts):,} long; the limit is {MAX_RUN_CHARACTERS:,}")


def checked_runs(runs: NDArray[np.int64], width: int, height: int) -> NDArray[np.int64]:
    pixels = width * height
    if runs.ndim != 1 or runs.sum() != pixels or runs.min() < 0 or runs.max() > pixels:
        raise UnusableSample("bad mask", f"its run lengths do not add up to {width} x {height} pixels")
    return runs


def _from_pycocotools(encoded: Any) -> Mask:
    height, width = map(int, encoded["size"])
    return Mask(height, width, encoded["counts"].decode())
