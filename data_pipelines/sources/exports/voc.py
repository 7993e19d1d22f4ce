"""Pascal VOC: an XML file for each image, with an `object` for each box."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from xml.etree.ElementTree import Element

from data_pipelines.errors import UnusableSample
from data_pipelines.sources.boxes.annotated import stated_size
from data_pipelines.sources.exports import per_image
from data_pipelines.sources.exports.shapes import Shape, around_points
from data_pipelines.sources.exports.xml_files import read_xml, text_in
from data_pipelines.sources.record import Options, Source


def read(path: Path, options: Options) -> Source:
    return per_image.read(path, options, ".xml", _parse)


def _parse(path: Path, options: Options) -> per_image.ImageAnnotation | None:
    root = read_xml(path, options.encoding)
    if root.tag != "annotation":
        return None
    size = stated_size(text_in(root, "size/width"), text_in(root, "size/height"))
    return per_image.ImageAnnotation(text_in(root, "filename"), size, list(_shapes(root)))


def _shapes(root: Element) -> Iterator[Shape]:
    for number, element in enumerate(root.findall("object"), start=1):
        place = f"object {number}"
        # VOC's evaluation ignores a difficult object, as COCO's does a crowd.
        difficult = text_in(element, "difficult").lower() in ("1", "true")
        yield Shape(place, "object", text_in(element, "name"), partial(_xyxy, element), difficult)
        yield from (Shape(place, "part", "") for _ in element.findall("part"))


def _xyxy(element: Element) -> list[float]:
    """VOC counts pixels from 1, and includes the last. So the near edges move by one, and the far edges stay."""
    if element.find("bndbox") is not None:
        numbers = [float(text_in(element, f"bndbox/{edge}")) for edge in ("xmin", "ymin", "xmax", "ymax")]
    elif points := [corner.text for corner in element.findall("polygon/*") if corner.tag[0] in "xy"]:
        numbers = around_points(zip(points[::2], points[1::2], strict=True))
    else:
        raise UnusableSample("unreadable box", "it has no `bndbox`")
    left, top, right, bottom = numbers
    if max(numbers) <= 1 or (left, top) == (right, bottom):  # Fractions or a stray click, which are reported as such.
        return numbers
    return [max(left - 1, 0), max(top - 1, 0), right, bottom]
