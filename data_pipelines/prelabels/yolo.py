"""Pre-labels as a YOLO data set: data.yaml, images/, labels/, and the same rows with their scores in predictions/."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import yaml

from data_pipelines.fields.box_frames import Frame
from data_pipelines.outputs import FolderKind, writing_folder
from data_pipelines.prelabels.checksum import BLANK, fill_checksum, unedited_folder
from data_pipelines.prelabels.image_copies import ImageCopies
from data_pipelines.prelabels.outlines import MAX_OUTLINE_POINTS, MAX_PARTS, outline
from data_pipelines.prelabels.writer import Prelabel, PrelabelledImage, PrelabelWriter

_DEPARTURES = {
    "holes": "Holes that are filled, since a polygon has none",
    "joined": "Masks whose separate parts are joined by lines",
    "specks": f"Parts that are left out, beyond a mask's largest {MAX_PARTS}",
    "thinned": f"Outlines that are thinned to {MAX_OUTLINE_POINTS:,} points",
    "empty": "Boxes that are left out, because their mask is empty",
}


class YoloWriter(PrelabelWriter):
    """Writes a folder that ultralytics trains on. It refuses a label with a sixth column, so the scores lie apart."""

    kind: FolderKind = unedited_folder("an unedited folder of pre-labels", "data.yaml")

    def __init__(self, out: Path, inputs: Sequence[str], files: Sequence[str]) -> None:
        super().__init__(out, inputs, files)
        self._copies, self._departures = ImageCopies(), Counter[str]()

    def notes(self) -> Iterator[str]:
        shapes = "masks as polygons" if self.masks else "boxes"
        yield f"labels/ has the {shapes}, and predictions/ the same rows with their scores."
        yield from (f"{words}: {count:,}." for key, words in _DEPARTURES.items() if (count := self._departures[key]))
        if self._departures.total():
            yield "--format coco keeps every mask exactly."
        yield from self._copies.notes()

    def _write(self, images: Iterable[PrelabelledImage], classes: Sequence[str], model: str) -> None:
        with writing_folder(self.out.resolve(), self.kind) as folder:
            for name in ("images", "labels", "predictions"):
                (folder / name).mkdir(parents=True)
            for image in images:
                stem = self._copies.add(image, folder / "images")
                rows = [(row, box.score) for box in image.boxes if (row := self._row(box, image.frame))]
                (folder / "labels" / f"{stem}.txt").write_text("".join(f"{row}\n" for row, _ in rows))
                (folder / "predictions" / f"{stem}.txt").write_text("".join(f"{row} {p:.6f}\n" for row, p in rows))
            settings = {"model_labelled": model, "train": "images", "val": "images", "names": dict(enumerate(classes))}
            (folder / "data.yaml").write_text(
                f"# Model-labelled. {BLANK}\n# Before you train, give `val` images of its own.\n"
                + yaml.safe_dump(settings, sort_keys=False),
                encoding="ascii",
            )
            fill_checksum(folder / "data.yaml", folder)

    def _row(self, box: Prelabel, frame: Frame) -> str | None:
        """None for an empty mask: ultralytics refuses a file that mixes boxes and polygons."""
        if box.mask is None:
            left, top, right, bottom = box.xyxy
            centre = (left + right) / 2 / frame.width, (top + bottom) / 2 / frame.height
            fractions = [*centre, (right - left) / frame.width, (bottom - top) / frame.height]
        elif polygon := outline(box.mask):
            specks, joined = max(0, polygon.parts - MAX_PARTS), int(polygon.parts > 1)
            self._departures.update(holes=polygon.holes, joined=joined, specks=specks, thinned=int(polygon.is_thinned))
            fractions = (polygon.points / (frame.width, frame.height)).ravel().tolist()
        else:
            self._departures.update(empty=1)
            return None
        return " ".join([str(box.label), *(f"{fraction:.8f}" for fraction in fractions)])
