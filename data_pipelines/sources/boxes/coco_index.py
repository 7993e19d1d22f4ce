"""The `images` and `annotations` of COCO's layout, which MDETR's and RefCOCO's files share."""

from array import array
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from data_pipelines.errors import InputError
from data_pipelines.sample import BadSample
from data_pipelines.sources.boxes.annotated import stated_size
from data_pipelines.sources.faults import MALFORMED, as_text, id_text, malformed
from data_pipelines.sources.json_files import StoredList
from data_pipelines.sources.record import Options
from data_pipelines.sources.splits import choose_images


class ListedImage(NamedTuple):
    """What readers need of an entry of a COCO file's `images`."""

    name: str
    size: tuple[float, float] | None
    split: Any
    caption: Any
    origin: str
    """The data set that MDETR took it from."""
    negative_ids: Any
    """LVIS's `neg_category_ids`. None in other files."""
    not_exhaustive_ids: Any


class CocoIndex:
    """A COCO file's images and annotations, by image id. It holds only the places of the annotations."""

    def __init__(self, path: Path, content: Any) -> None:
        self._path = path
        self.images: dict[str, ListedImage] = {}
        self.key_counts = Counter[str]()
        """How many annotations have a `bbox`, a `caption` and a `score`."""
        self._numbers: dict[str, array[int]] = {}
        place = "the top level"
        try:
            images, self._annotations = content["images"], content["annotations"]
            for number, entry in enumerate(images, start=1):
                place = f"entry {number} of `images`"
                image = _listed_image(entry)
                known = self.images.setdefault(id_text(entry["id"]), image)
                if (known.name, known.caption) != (image.name, image.caption):
                    raise ValueError(f"an earlier image also has the id {entry['id']}")
            for number, entry in enumerate(self._annotations, start=1):
                place = f"entry {number} of `annotations`"
                self._numbers.setdefault(id_text(entry["image_id"]), array("q")).append(number)
                for key in entry.keys() & {"bbox", "caption"}:
                    self.key_counts[key] += 1
                if entry.get("score") not in (None, ""):
                    self.key_counts["score"] += 1
        except MALFORMED as error:
            raise InputError(f"{path} is not in COCO's layout, at {place}: {malformed(error)}.") from error

    def annotated_ids(self) -> Iterator[str]:
        return iter(self._numbers)

    def annotations(self, image_id: str) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each with the words that locate it."""
        for number in self._numbers.get(image_id, ()):
            yield f"entry {number} of `annotations`", self._annotations[number - 1]

    def of_split(self, options: Options) -> dict[str, ListedImage]:
        wanted = choose_images(self._path, ((image.split, image.name) for image in self.images.values()), options)
        return {key: image for key, image in self.images.items() if wanted(image.split, image.name)}

    def unlisted(self, kind: str = "boxes") -> Iterator[BadSample]:
        for image_id in self._numbers:
            if image_id not in self.images:
                yield BadSample(f"{self._path}: image_id {image_id}", f"{kind} of an unlisted image")


def _listed_image(entry: dict[str, Any]) -> ListedImage:
    negative_ids = entry.get("neg_category_ids")
    # LVIS v1 has no file names, and v0.5 has COCO 2014's. Both take their images from COCO 2017.
    if negative_ids is not None and "coco_url" in entry and str(entry.get("file_name", "COCO_")).startswith("COCO_"):
        name = "/".join(as_text(entry["coco_url"]).split("/")[-2:])
    else:
        name = as_text(entry["file_name"])
    size = stated_size(entry.get("width"), entry.get("height"))
    origin = str(entry.get("data_source") or entry.get("dataset_name") or "")
    not_exhaustive_ids = entry.get("not_exhaustive_category_ids") or ()
    return ListedImage(name, size, entry.get("split"), entry.get("caption"), origin, negative_ids, not_exhaustive_ids)


def is_crowd(annotation: dict[str, Any]) -> bool:
    return bool(int(annotation.get("iscrowd") or 0))


def first_entries(content: Any, key: str) -> list[dict[str, Any]]:
    """Enough to tell the kinds of file apart."""
    entries = content.get(key) if isinstance(content, dict) else None
    if not isinstance(entries, list | StoredList):
        return []
    return [entry for entry in entries[:100] if isinstance(entry, dict)]
