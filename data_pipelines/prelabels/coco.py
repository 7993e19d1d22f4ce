"""Pre-labels as a COCO instances file, with a `score` on each annotation. Masks are compressed run lengths."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import Any

from data_pipelines.fields.masks.run_lengths import area, to_coco
from data_pipelines.outputs import writing_file
from data_pipelines.prelabels.checksum import BLANK, fill_checksum, unedited_file
from data_pipelines.prelabels.writer import Prelabel, PrelabelledImage, PrelabelWriter


class CocoWriter(PrelabelWriter):
    """Writes a whole data set, as annotation tools import. Its `annotations` are also a COCO results list."""

    kind = unedited_file("an unedited file of pre-labels")
    _rotated_images = 0

    def notes(self) -> Iterator[str]:
        yield f"Its file names are relative to {self.root}."
        if self._rotated_images:
            yield (
                f"Images with an EXIF rotation: {self._rotated_images:,}. Their boxes and sizes are those of "
                "the upright image, so a program that opens them with Pillow needs ImageOps.exif_transpose."
            )

    def _write(self, images: Iterable[PrelabelledImage], classes: Sequence[str], model: str) -> None:
        header = {
            "info": {"checksum": BLANK, "description": f"Model-labelled by {model}", "model": model},
            "licenses": [],  # Some releases of CVAT refuse a file without it.
            "categories": [{"id": number, "name": name, "supercategory": ""} for number, name in enumerate(classes, 1)],
        }
        keeps_numbers = self._names_are_numbers()
        entries: list[str] = []
        annotation_ids = count(1)
        with writing_file(self.out, self.kind) as scratch:
            with scratch.open("w", encoding="ascii") as file:
                file.write(json.dumps(header).removesuffix("}") + ',\n"annotations": [')
                separator = "\n"
                for number, image in enumerate(images, start=1):
                    image_id = int(image.file.stem) if keeps_numbers else number
                    width, height, orientation = image.frame
                    entry = {"id": image_id, "file_name": image.name, "width": width, "height": height}
                    entries.append(json.dumps(entry))
                    if orientation in range(2, 9):
                        self._rotated_images += 1
                    for box in image.boxes:
                        file.write(separator + json.dumps(_annotation(next(annotation_ids), image_id, box)))
                        separator = ",\n"
                file.write('\n],\n"images": [\n' + ",\n".join(entries) + "\n]}\n")
            fill_checksum(scratch)

    def _names_are_numbers(self) -> bool:
        """COCO names each image by its id. With those ids, `loadRes` can score the boxes against COCO's own."""
        stems = [file.stem for file in set(self._files)]
        return all(re.fullmatch("0*[0-9]{1,9}", stem) for stem in stems) and len(set(map(int, stems))) == len(stems)


def _annotation(annotation_id: int, image_id: int, box: Prelabel) -> dict[str, Any]:
    left, top, right, bottom = (round(edge, 3) for edge in box.xyxy)
    width, height = round(right - left, 3), round(bottom - top, 3)
    return {
        "id": annotation_id,
        "image_id": image_id,
        "category_id": box.label + 1,
        "bbox": [left, top, width, height],
        "area": area(box.mask) if box.mask else round(width * height, 3),
        "iscrowd": 0,
        "segmentation": to_coco(box.mask) if box.mask else [],
        "score": round(box.score, 6),
    }
