"""LabelMe: a JSON file for each image, with its `shapes`, and perhaps the image itself."""

import math
from functools import partial
from pathlib import Path
from typing import Any

from data_pipelines.sources.boxes.annotated import stated_size
from data_pipelines.sources.exports import bitmaps, per_image
from data_pipelines.sources.exports.shapes import Shape, around_ellipse, around_points, ellipse_polygon, polygon
from data_pipelines.sources.faults import as_text
from data_pipelines.sources.record import Options, Source
from data_pipelines.sources.text_files import read_json

# `rotation` is X-AnyLabeling's turned rectangle, by its four corners.
_WITH_AREA = ("rectangle", "polygon", "circle", "mask", "oriented_rectangle", "rotation")


def read(path: Path, options: Options) -> Source:
    return per_image.read(path, options, ".json", _parse)


def _parse(path: Path, options: Options) -> per_image.ImageAnnotation | None:
    content = read_json(path, options.encoding)
    if not (isinstance(content, dict) and "shapes" in content):
        return None
    shapes = []
    for number, shape in enumerate(content["shapes"], start=1):
        kind = as_text(shape.get("shape_type") or "polygon")
        name = "" if shape.get("label") is None else as_text(shape["label"]).strip()
        if name == "__ignore__":  # LabelMe's name for a region that belongs to no class.
            shapes.append(Shape(f"shape {number}", name, ""))
        else:
            xyxy = partial(_xyxy, kind, shape) if kind in _WITH_AREA else None
            mask = partial(_mask, kind, shape) if kind in ("polygon", "circle", "mask") else None
            is_grouped = kind in ("polygon", "circle") and shape.get("group_id") is not None
            group = str(shape["group_id"]) if is_grouped else None
            shapes.append(Shape(f"shape {number}", kind, name, xyxy, mask=mask, group=group))
    shapes += [Shape("flags", "flag", "") for is_set in (content.get("flags") or {}).values() if is_set]
    size = stated_size(content.get("imageWidth"), content.get("imageHeight"))
    return per_image.ImageAnnotation(as_text(content.get("imagePath") or ""), size, shapes, content.get("imageData"))


def _xyxy(kind: str, shape: dict[str, Any]) -> list[float]:
    if kind != "circle":
        return around_points(shape["points"])
    return around_ellipse(*_circle(shape))


def _mask(kind: str, shape: dict[str, Any], size: bitmaps.Size) -> Any:
    if kind == "mask":
        return bitmaps.of_labelme(shape, size)
    return ellipse_polygon(*_circle(shape)) if kind == "circle" else polygon(shape["points"])


def _circle(shape: dict[str, Any]) -> tuple[float, float, float, float]:
    """Its centre, and its radius twice."""
    centre, on_rim = ((float(x), float(y)) for x, y in shape["points"])
    radius = math.dist(centre, on_rim)
    return *centre, radius, radius
