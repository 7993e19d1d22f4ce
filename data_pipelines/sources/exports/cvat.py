"""CVAT's XML: shapes under each `image`, or under each `track` of a video whose frames were exported with it."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

from data_pipelines.errors import InputError
from data_pipelines.sample import BadSample
from data_pipelines.sources.boxes.annotated import stated_size
from data_pipelines.sources.exports import bitmaps
from data_pipelines.sources.exports.shapes import (
    Shape,
    ShapeReader,
    around_ellipse,
    around_points,
    around_rectangle,
    boxed_names,
    ellipse_polygon,
    polygon,
)
from data_pipelines.sources.exports.xml_files import read_xml, text_in
from data_pipelines.sources.faults import MALFORMED, malformed
from data_pipelines.sources.folders.image_names import ImageFolder
from data_pipelines.sources.folders.listing import image_folder, images_in
from data_pipelines.sources.record import Options, Record, Source
from data_pipelines.sources.splits import choose_rows

_WITH_AREA = ("box", "polygon", "ellipse", "mask")
_FOR_IMAGES = 'In CVAT, export it as "CVAT for images", with "Save images" on.'


class _Image(NamedTuple):
    name: str
    subset: str
    size: tuple[float, float] | None
    shapes: list[Shape]


def read(path: Path, options: Options) -> Source:
    root = read_xml(path, options.encoding)
    if root.tag != "annotations":
        raise InputError(f"{path} is not CVAT's XML: it starts with <{root.tag:.100}>, not <annotations>.")
    try:
        images = _frames(path, root, options) if root.find("track") is not None else _images(root)
    except MALFORMED as error:
        raise InputError(f"{path} is not in CVAT's layout: {malformed(error)}.") from error
    shapes = [shape for image in images for shape in image.shapes]
    boxed = boxed_names(shapes)
    # A label that is only for tags, points or lines would be taken as absent from every image.
    only_unboxed = {shape.name for shape in shapes} - boxed
    labels = [label for label in root.iterfind("meta/*/labels/label") if label.find("parent") is None]
    for_boxes = (label for label in labels if text_in(label, "type") in ("", "any", "rectangle", *_WITH_AREA))
    reader = ShapeReader(path, boxed | {text_in(label, "name") for label in for_boxes} - only_unboxed, options.masks)
    reader.unread["attribute"] = sum(1 for tag in ("image", "track") for _ in root.iterfind(f"{tag}/*/attribute"))

    has_subsets = len({image.subset for image in images}) > 1 or (options.split and any(i.subset for i in images))
    rows = [(image.subset if has_subsets else None, image.name) for image in images]
    wanted = choose_rows(path, rows, options)
    images = [image for image, row in zip(images, rows, strict=True) if wanted(*row)]
    folder = _image_folder(path, images, options)

    def records() -> Iterator[Record | BadSample]:
        for image in images:
            record = Record(*folder.find(image.name), labels=(), stated_size=image.size)
            yield from reader.entries(f"{path}: {image.name}", record, image.shapes)
        reader.report()

    return Source(records(), reader.classes.names)


def _image_folder(path: Path, images: list[_Image], options: Options) -> ImageFolder:
    """A project's export has a folder for each subset, and their images may have the same names."""
    if images and (subset := images[0].subset):
        for above in [options.images, options.images / "images"] if options.images else [path.parent / "images"]:
            if (folder := ImageFolder((above / subset).absolute(), path)).has(images[0].name):
                return folder
    return image_folder(path, [image.name for image in images[:100]], options, usual=["images"])


def _images(root: Element) -> list[_Image]:
    return [
        _Image(
            image.attrib["name"],
            image.get("subset", ""),
            stated_size(image.get("width"), image.get("height")),
            [_shape(f"shape {number}", shape, shape.get("label", "")) for number, shape in enumerate(image, start=1)],
        )
        for image in root.iterfind("image")
    ]


def _frames(path: Path, root: Element, options: Options) -> list[_Image]:
    """CVAT writes a track's shape for every frame, and names the frames `frame_000000`."""
    if len(root.findall("meta/project/tasks/task")) > 1 or root.find("image") is not None:
        raise InputError(f"{path} has tracks of several tasks, or both tracks and images. {_FOR_IMAGES}")
    folders = [options.images] if options.images else [path.parent, *sorted(path.parent.glob("images/**/"))]
    found = [image for folder in folders if folder.is_dir() for image in images_in(folder)]
    names = {int(match[1]): file.name for file in found if (match := re.fullmatch(r"frame_(\d{6})", file.stem))}
    first, last = (root.findtext(f"meta//{end}_frame") for end in ("start", "stop"))
    if int(first or 0) not in names:  # Frames that another tool numbered from 1 would each get the next one's boxes.
        raise InputError(f"{path} has tracks, but no image frame_{int(first or 0):06} lies with it. {_FOR_IMAGES}")
    step = int(match[1]) if (match := re.search(r"step\s*=\s*(\d+)", root.findtext("meta//frame_filter") or "")) else 1
    by_frame = defaultdict[int, list[Shape]](list)
    for track in root.iterfind("track"):
        place = f"track {track.get('id')}"
        shapes = {int(shape.attrib["frame"]): shape for shape in track if shape.tag != "attribute"}
        visible = {frame for frame, shape in shapes.items() if shape.get("outside") != "1"}
        for frame, following in pairwise(sorted(shapes)):
            if frame in visible and frame + step < following and frame + step in names:
                raise InputError(f"{path}: {place} skips frame {frame + step}, as with key frames only. {_FOR_IMAGES}")
        for frame in visible:
            by_frame[frame].append(_shape(place, shapes[frame], track.get("label", "")))
    size = stated_size(*(root.findtext(f"meta//original_size/{side}") for side in ("width", "height")))
    annotated = range(int(first or 0), int(last or max(names)) + 1, step)
    frames = sorted({frame for frame in names if frame in annotated} | by_frame.keys())
    return [_Image(names.get(frame, f"frame_{frame:06}.png"), "", size, by_frame[frame]) for frame in frames]


def _shape(place: str, element: Element, name: str) -> Shape:
    xyxy = partial(_xyxy, element.tag, element.attrib) if element.tag in _WITH_AREA else None
    mask = partial(_mask, element.tag, element.attrib) if xyxy and element.tag != "box" else None
    is_grouped = element.tag in ("polygon", "ellipse") and element.get("group_id", "0") != "0"
    return Shape(
        place, element.tag, name.strip(), xyxy, mask=mask, group=element.get("group_id") if is_grouped else None
    )


def _mask(kind: str, attributes: Mapping[str, str], size: bitmaps.Size) -> Any:
    if kind == "mask":
        return bitmaps.of_cvat(attributes, size)
    if kind == "ellipse":
        return ellipse_polygon(*(float(attributes.get(key) or 0) for key in ("cx", "cy", "rx", "ry", "rotation")))
    return polygon(point.split(",") for point in attributes["points"].split(";"))


def _xyxy(kind: str, attributes: Mapping[str, str]) -> list[float]:
    def numbers(*keys: str) -> list[float]:
        return [float(attributes[key]) for key in keys]

    degrees = float(attributes.get("rotation") or 0)
    if kind == "polygon":
        return around_points(point.split(",") for point in attributes["points"].split(";"))
    if kind == "ellipse":
        x, y, radius_x, radius_y = numbers("cx", "cy", "rx", "ry")
        return around_ellipse(x, y, radius_x, radius_y, degrees)
    if kind == "mask":
        left, top, width, height = numbers("left", "top", "width", "height")
        return [left, top, left + width, top + height]
    left, top, right, bottom = xyxy = numbers("xtl", "ytl", "xbr", "ybr")
    return around_rectangle(xyxy, degrees, ((left + right) / 2, (top + bottom) / 2))
