"""`vlp ground`."""

import json
import os
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from data_pipelines.errors import InputError
from data_pipelines.files import user_path
from data_pipelines.outputs import FileKind, local_path, picture_mark, picture_pattern, writing_file
from data_pipelines.progress import console, one_line
from vlp.cli.inputs import aligned, distinct_texts, image_files, readable
from vlp.cli.options import AsJson, ImageNames, ModelName

if TYPE_CHECKING:
    from vlp import Detection

_LONGEST_STEM_BYTES = 200
_LONGEST_JPEG_SIDE = 65_500
_PHRASES_NAMED = 5
_MARK = "Boxes"
_DRAWING = FileKind.opening_with("a picture of boxes", picture_pattern(_MARK))


def ground(
    model: ModelName,
    images: ImageNames,
    phrase: Annotated[list[str] | None, Option(help="A phrase to look for. Can be repeated.")] = None,
    phrases: Annotated[Path | None, Option(help="A text file with one phrase a line.")] = None,
    threshold: Annotated[
        float | None, Option(min=0, max=1, help="The minimum score of a box. [default: the model's own]")
    ] = None,
    draw: Annotated[
        Path | None, Option(metavar="DIR", help="Draw each image with its boxes to DIR/NAME.boxes.jpg.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Find the boxes that phrases name in images.

    It skips files that it cannot read, names them, and then exits with status 2.
    """
    if not (prompts := distinct_texts(phrase, phrases)):
        raise InputError("Give phrases with --phrase, or a file of them with --phrases.")
    draw = draw and local_path(draw)
    if draw and draw.exists() and not draw.is_dir():
        raise InputError(f"{draw} is a file. --draw takes a folder.")
    from vlp import load
    from vlp.inference import ground_each
    from vlp.modeling.abilities import Grounds, require

    files = list(image_files(images))
    predictor = load(model).predictor
    results = ground_each(predictor, files, prompts, threshold)
    drawing_paths = _drawing_paths(draw, files) if draw else []
    padded_names = aligned(files)
    found_phrases = set[str]()
    for number, result in readable(files, results, "Finding boxes"):
        image = files[number]
        found_phrases.update(detection.phrase for detection in result)
        if as_json:
            print(json.dumps({"image": image, "boxes": [asdict(detection) for detection in result]}))
        else:
            for row in list(map(_row, result)) or ["nothing found"]:
                print(one_line(f"{padded_names[number]}  {row}"))
        if draw:
            _draw(drawing_paths[number], image, result, prompts)
    if threshold is None:
        threshold = require(predictor, Grounds).threshold
    if threshold and (missing := [prompt for prompt in prompts if prompt not in found_phrases]):
        _report_missing(missing, threshold)


def _report_missing(phrases: list[str], threshold: float) -> None:
    listed = ", ".join(map(repr, phrases[:_PHRASES_NAMED]))
    if len(phrases) > _PHRASES_NAMED:
        listed += f" and {len(phrases) - _PHRASES_NAMED:,} more"
    console.print(f"No box scores {threshold:g} or more for {listed}. To see weaker boxes, lower --threshold.")


def _row(detection: "Detection") -> str:
    return f"{detection.score:.3f}  [{' '.join(f'{edge:4.0f}' for edge in detection.box)}]  {detection.phrase}"


def _drawing_paths(folder: Path, files: list[str]) -> list[Path]:
    """One for each file, and none that is an input or another's file. Some file systems ignore case, so we do."""
    taken = {os.path.realpath(user_path(file)).casefold() for file in files}
    paths = []
    numbers: dict[str, count[int]] = {}  # Kept, because thousands of folders can each hold an `image.jpg`.
    for file in files:
        stem = Path(file).stem.encode(errors="replace")[:_LONGEST_STEM_BYTES].decode(errors="ignore")
        for number in numbers.setdefault(stem, count(1)):
            path = folder / (f"{stem}-{number}.boxes.jpg" if number > 1 else f"{stem}.boxes.jpg")
            is_free = not os.path.lexists(path) or _DRAWING.owns(path)
            if (real := os.path.realpath(path).casefold()) not in taken and is_free:
                break
        taken.add(real)
        paths.append(path)
    return paths


def _draw(path: Path, file: str, detections: "list[Detection]", phrases: list[str]) -> None:
    from data_pipelines.fields.box_drawing import LabelledBox, draw_boxes
    from data_pipelines.images.inputs import to_rgb

    boxes = [LabelledBox(detection.phrase, detection.box, detection.score) for detection in detections]
    drawing = draw_boxes(to_rgb(file), boxes, phrases)
    drawing.thumbnail((_LONGEST_JPEG_SIDE, _LONGEST_JPEG_SIDE))
    with writing_file(path, _DRAWING) as scratch:
        drawing.save(scratch, "JPEG", quality=92, subsampling=0, comment=picture_mark(_MARK))
