"""Pre-labels as Label Studio's tasks with `predictions`, and the labelling config that they need."""

import json
import os
import shlex
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any
from urllib.parse import quote
from xml.etree import ElementTree

from data_pipelines.outputs import writing_file
from data_pipelines.prelabels.checksum import BLANK, fill_checksum, unedited_file
from data_pipelines.prelabels.writer import PrelabelledImage, PrelabelWriter, check_unedited

_CONFIG = unedited_file("an unedited labelling config")
_BROWSER_SUFFIXES = {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".png", ".webp"}


class LabelStudioWriter(PrelabelWriter):
    """Writes tasks whose images Label Studio serves from its local file storage."""

    kind = unedited_file("an unedited file of pre-labels")
    _unviewable_images = 0

    def __init__(self, out: Path, inputs: Sequence[str], files: Sequence[str]) -> None:
        super().__init__(out, inputs, files)
        self._config = self.out.with_suffix(".label_config.xml")
        check_unedited(self._config, _CONFIG)

    def notes(self) -> Iterator[str]:
        root = shlex.quote(str(self.root.parent))
        yield "To review them, start Label Studio with:"
        yield f"  LOCAL_FILES_SERVING_ENABLED=true LOCAL_FILES_DOCUMENT_ROOT={root} label-studio"
        yield f"Paste {self._config} into a new project's labelling setup."
        yield f"Add {self.root} as a Local files source storage, without syncing it. Then import {self.out}."
        if self.masks:
            yield f"This format has only the boxes. Masks left out: {self.masks:,}. --format coco keeps them."
        if self._unviewable_images:
            yield f"Most browsers cannot show {self._unviewable_images:,} of the images. Convert them to JPEG or PNG."

    def _write(self, images: Iterable[PrelabelledImage], classes: Sequence[str], model: str) -> None:
        with writing_file(self.out, self.kind) as tasks, writing_file(self._config, _CONFIG) as config:
            with tasks.open("w", encoding="ascii") as file:
                for number, image in enumerate(images):
                    if image.file.suffix.lower() not in _BROWSER_SUFFIXES:
                        self._unviewable_images += 1
                    task = self._task(image, number, classes, model)
                    if number:
                        file.write(",\n" + json.dumps(task))
                    else:
                        file.write("[\n" + json.dumps({"meta": {"checksum": BLANK}, **task}))
                file.write("\n]\n")
            config.write_text(_labelling_config(classes), encoding="utf-8")
            fill_checksum(tasks)
            fill_checksum(config)

    def _task(self, image: PrelabelledImage, number: int, classes: Sequence[str], model: str) -> dict[str, Any]:
        width, height, _ = image.frame
        regions = []
        for index, box in enumerate(image.boxes):
            left, top, right, bottom = box.xyxy
            fractions = {"x": left / width, "y": top / height}
            fractions |= {"width": (right - left) / width, "height": (bottom - top) / height}
            percentages = {key: round(100 * fraction, 6) for key, fraction in fractions.items()}
            regions.append(
                {
                    "id": f"box-{number}-{index}",
                    "type": "rectanglelabels",
                    "from_name": "label",
                    "to_name": "image",
                    "original_width": width,
                    "original_height": height,
                    "image_rotation": 0,
                    "score": round(box.score, 6),
                    "value": {**percentages, "rotation": 0, "rectanglelabels": [classes[box.label]]},
                }
            )
        score = round(fmean(box.score for box in image.boxes), 6) if image.boxes else 0.0
        # A storage must lie below Label Studio's document root, so the path starts with the images' own folder.
        path = quote(os.fsencode(image.file.relative_to(self.root.parent).as_posix()))
        return {
            "data": {"image": f"/data/local-files/?d={path}"},
            "predictions": [{"model_version": model, "score": score, "result": regions}],
        }


def _labelling_config(classes: Sequence[str]) -> str:
    view = ElementTree.Element("View")
    view.append(ElementTree.Comment(f" {BLANK} "))
    ElementTree.SubElement(view, "Image", name="image", value="$image", zoom="true", zoomControl="true")
    labels = ElementTree.SubElement(view, "RectangleLabels", name="label", toName="image")
    for name in classes:
        label = ElementTree.SubElement(labels, "Label", value=name.replace("$", "\N{FULLWIDTH DOLLAR SIGN}"))
        if "$" in name:  # In a `value`, it would name a field of the task. Results hold the alias.
            label.set("alias", name)
    ElementTree.indent(view)
    return ElementTree.tostring(view, encoding="unicode") + "\n"
