"""A perceptual hash (pHash) and a colour thumbnail of an image, which survive resizing and recompression."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from data_pipelines.hashing import content_hash
from data_pipelines.images.decoding import as_viewed, open_image, upright_size

HASH_VERSION = 1
"""Part of the cache's keys. Raise it when `hash_image` changes."""
MAX_DISTANCE = 40
"""Of the hash's 256 bits. `python -m benchmarks.curation copies` shows the gap that it lies in."""
MIN_SIDE = 32

_FREQUENCIES, _THUMBNAIL_SIDE = 16, 8
_DECODED_SIDE = 128
_MIN_CONTRAST = 2  # The standard deviation of the grey levels. Below it, the bits are mostly compression noise.
_MAX_COLOUR_DIFFERENCE = 24  # Of 255, in any channel of any pixel of the thumbnail.
_COSINES = np.cos(np.pi / MIN_SIDE * np.outer(np.arange(_FREQUENCIES), np.arange(MIN_SIDE) + 0.5))

HASHED_IMAGE = np.dtype(
    [
        ("place", "i8"),  # Of its sample, in stored order.
        ("content", "i8"),  # The hash of the file.
        ("file_size", "i4"),
        ("size", "i4", 2),
        ("comparable", "?"),  # False if it is too small or too flat to match anything but the same file.
        ("bits", "u1", _FREQUENCIES**2 // 8),
        ("thumbnail", "u1", 3 * _THUMBNAIL_SIDE**2),
    ]
)
HashedImages = NDArray[np.void]
"""(n,) of `HASHED_IMAGE`."""


def hash_image(file: bytes) -> HashedImages:
    """(1,), with a `place` of 0. Raises `UnusableSample` if the file does not decode."""
    image = open_image(file)
    size = upright_size(image)
    small = as_viewed(image, _DECODED_SIDE / min(size)).resize((MIN_SIDE, MIN_SIDE), Image.Resampling.LANCZOS)
    grey = np.asarray(small.convert("L"), np.float64)
    # Rounded, so that the zeros of a symmetric image give the same bits on every CPU.
    spectrum = (_COSINES @ grey @ _COSINES.T).ravel().round(3)
    bits = np.packbits(spectrum > np.median(spectrum))
    thumbnail = np.asarray(small.reduce(MIN_SIDE // _THUMBNAIL_SIDE)).ravel()
    comparable = min(size) >= MIN_SIDE and grey.std() >= _MIN_CONTRAST
    return np.array([(0, content_hash(file), len(file), size, comparable, bits, thumbnail)], HASHED_IMAGE)


def joined(parts: list[HashedImages]) -> HashedImages:
    return np.concatenate([np.empty(0, HASHED_IMAGE), *parts])


def hamming_distances(first: HashedImages, second: HashedImages) -> NDArray[np.int64]:
    """(n,), pair by pair."""
    return np.unpackbits(first["bits"] ^ second["bits"], axis=1).sum(1, dtype=np.int64)


def same_colours(first: HashedImages, second: HashedImages) -> NDArray[np.bool_]:
    """(n,), pair by pair. The hash is blind to colour and brightness, so alone it takes a red shirt for a blue one."""
    return abs(first["thumbnail"].astype(np.int16) - second["thumbnail"]).max(1, initial=0) <= _MAX_COLOUR_DIFFERENCE
