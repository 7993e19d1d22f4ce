"""The brush masks of CVAT and LabelMe, which cover only their boxes, as run lengths over the whole image."""

import base64
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from data_pipelines.errors import UnusableSample
from data_pipelines.fields.masks.run_lengths import check_mask_size, check_run_count, checked_runs, encode, to_coco
from data_pipelines.images.decoding import as_viewed, open_image

Size = tuple[float, float] | None


def of_cvat(attributes: Mapping[str, str], size: Size) -> dict[str, Any]:
    """Its runs go along the rows."""
    left, top, width, height = (int(float(attributes[key])) for key in ("left", "top", "width", "height"))
    check_mask_size(width, height)
    check_run_count(attributes["rle"])
    runs = checked_runs(np.array(attributes["rle"].split(","), np.int64), width, height)
    return _placed(np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(height, width), left, top, size)


def of_labelme(shape: Mapping[str, Any], size: Size) -> dict[str, Any]:
    """A PNG in Base64."""
    left, top = (int(min(map(float, axis))) for axis in zip(*shape["points"], strict=True))
    return _placed(np.asarray(as_viewed(open_image(base64.b64decode(shape["mask"]))))[..., 0] > 0, left, top, size)


def _placed(patch: NDArray[Any], left: int, top: int, size: Size) -> dict[str, Any]:
    if size is None:
        raise UnusableSample("bad mask", "the image's size is not stated")
    width, height = map(round, size)
    check_mask_size(width, height)
    if not (-patch.shape[1] < left < width and -patch.shape[0] < top < height):
        raise UnusableSample("bad mask", "it lies outside the image")
    canvas = np.zeros((height, width), bool, order="F")  # As pycocotools takes it, so that it is not copied.
    inside = patch[max(0, -top) : height - top, max(0, -left) : width - left]
    canvas[max(0, top) :, max(0, left) :][: inside.shape[0], : inside.shape[1]] = inside
    return to_coco(encode(canvas))
