"""Label Studio's JSON and JSON-MIN exports: tasks, whose regions are in percent of the image's size."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from data_pipelines.errors import InputError
from data_pipelines.progress import console, one_line
from data_pipelines.sample import BadSample
from data_pipelines.sources.boxes.annotated import UNNAMED_MODEL, score_of, stated_size
from data_pipelines.sources.exports.shapes import (
    Shape,
    ShapeReader,
    around_ellipse,
    around_points,
    around_rectangle,
    boxed_names,
)
from data_pipelines.sources.faults import MALFORMED, as_text, id_text, malformed
from data_pipelines.sources.folders.listing import files_under, image_folder, image_path, is_image
from data_pipelines.sources.record import Options, Record, Source
from data_pipelines.sources.splits import choose_images
from data_pipelines.sources.tables.cells import plain
from data_pipelines.sources.tables.columns import caption_columns
from data_pipelines.sources.tables.json_rows import Rows, first_rows

_WITH_AREA = ("rectangle", "polygon", "ellipse")
_UPLOAD = re.compile(r"(?:^|/)upload/(?:\d+/)?((?:[\da-f]{8}-)?([^/]+))$")
_MAX_FILES_SEARCHED = 1_000_000

_Entry = Mapping[str, Any]


class _Task(NamedTuple):
    where: str
    image: str
    split: Any
    shapes: list[Shape]
    model: str | None


def is_layout(rows: Rows) -> bool:
    """JSON-MIN is also a table, and one with captions is read for those."""
    first = first_rows(rows)
    keys = {key for row in first for region in _regions_of_min(row) for key in region}
    has_regions = any(f"{kind}labels" in keys for kind in (*_WITH_AREA, "brush", "keypoint"))
    return any(map(_is_full, first)) or (has_regions and not caption_columns([plain(key) for key in first[0]]))


def read(path: Path, rows: Rows, options: Options) -> Source:
    left_out = Counter[str]()
    entries = list(_tasks(rows, options, left_out))
    tasks = [entry for entry in entries if isinstance(entry, _Task)]
    bad = [entry for entry in entries if isinstance(entry, BadSample)]
    if not tasks:
        raise InputError(f"{path} has no task with an annotation or a prediction." + "".join(f" {b}" for b in bad[:1]))
    if any(task.model is None for task in tasks):
        left_out["tasks with only predictions"] = sum(task.model is not None for task in tasks)
        predicted = sum(bool(task.model and boxed_names(task.shapes)) for task in tasks)
        tasks = [task for task in tasks if task.model is None]
        if predicted and not any(boxed_names(task.shapes) for task in tasks):
            raise InputError(
                f"{path} has no box in its annotated tasks ({len(tasks):,}). Other tasks have predicted boxes "
                f"({predicted:,}), but those are read only from a file with no annotation at all. Submit the tasks "
                "that you have checked and export again, or export only the tasks without annotations."
            )
    else:
        console.print(one_line(f"{path} has no annotations, so its predictions are read, as model-labelled."))
    reader = ShapeReader(path, boxed_names(shape for task in tasks for shape in task.shapes))
    wanted = choose_images(path, ((task.split, task.image.replace("?d=", "/")) for task in tasks), options)
    names = _uploads(path, [task.image for task in tasks], options)
    tasks = [task for task in tasks if wanted(task.split, task.image.replace("?d=", "/"))]
    first_names = [task.image for task in tasks if task.image not in names][:100]
    folder = image_folder(path, first_names, options, usual=["images"])

    def records() -> Iterator[Record | BadSample]:
        for task in tasks:
            if (name := names.get(task.image, task.image)) is None:
                yield BadSample(task.where, "two images of one name", f"{task.image:.200} fits several files or tasks")
                continue
            file = image_path(folder, name)
            record = Record(folder.relative(file), file, labels=(), in_fractions=True, boxes_by_model=task.model)
            yield from reader.entries(task.where, record, task.shapes)
        yield from bad
        reader.report()
        if counts := ", ".join(f"{kind} ({count:,})" for kind, count in (+left_out).items()):
            console.print(one_line(f"{path}: left out: {counts}."))

    return Source(records(), reader.classes.names)


def _tasks(rows: Rows, options: Options, left_out: Counter[str]) -> Iterator[_Task | BadSample]:
    """Each with one annotation: the one marked as ground truth, or else the latest. With none, its last prediction."""
    for row in _in_full_form(rows):
        if isinstance(row, BadSample):
            yield row
            continue
        where, task = row
        try:
            annotations = task.get("annotations") or task.get("completions") or []
            kept = [each for each in annotations if not (each.get("was_cancelled") or each.get("skipped"))]
            predictions = task.get("predictions") or []
            left_out["cancelled annotations"] += len(annotations) - len(kept)
            if kept:
                left_out["other annotations of a task"] += len(kept) - 1
                left_out["predictions of annotated tasks"] += len(predictions)
                chosen, model = max(reversed(kept), key=_precedence), None
            elif predictions and not annotations:
                left_out["earlier predictions of a task"] += len(predictions) - 1
                chosen = max(reversed(predictions), key=_precedence)
                model = as_text(chosen.get("model_version") or UNNAMED_MODEL)
            else:
                left_out["tasks with no annotation"] += 1
                continue
            shapes = list(_shapes(chosen.get("result") or [], is_prediction=model is not None))
            yield _Task(where, _image_name(task["data"], options), task["data"].get("split"), shapes, model)
        except MALFORMED as error:
            yield BadSample(where, "unreadable annotation", malformed(error))


def _precedence(annotation: _Entry) -> tuple[bool, str]:
    return bool(annotation.get("ground_truth")), str(annotation.get("updated_at") or annotation.get("created_at") or "")


def _is_full(row: _Entry) -> bool:
    lists = (row.get(key) for key in ("annotations", "completions", "predictions"))
    return isinstance(row.get("data"), dict) and any(isinstance(each, list) for each in lists)


def _regions_of_min(row: _Entry) -> list[_Entry]:
    lists = (cell for cell in row.values() if isinstance(cell, list))
    regions = [region for cell in lists for region in cell if isinstance(region, dict)]
    # A bare `Rectangle` is listed twice: once alone, and once with the classes that a `Labels` tag gave it.
    by_outline = dict[str, _Entry]()
    for region in regions:
        if not _is_labelled(region) and "original_width" in region and (kind := _kind_of(region)):
            outline = repr([region.get(key) for key in ("x", "y", "width", "height", "radiusX", "points")])
            if "labels" in region or outline not in by_outline:
                by_outline[outline] = {**region, f"{kind}labels": region.get("labels")}
    with_classes = any(region.get("labels") for region in by_outline.values())
    return [*filter(_is_labelled, regions), *(by_outline.values() if with_classes else ())]


def _is_labelled(region: _Entry) -> bool:
    return any(map(_is_kind_with_labels, region))


def _is_kind_with_labels(key: str) -> bool:
    """As `rectanglelabels` is."""
    return key.endswith("labels") and key != "labels"


def _kind_of(region: _Entry) -> str | None:
    keys = {"points": "polygon", "radiusX": "ellipse", "height": "rectangle"}
    return next((kind for key, kind in keys.items() if key in region), None)


def _in_full_form(rows: Rows) -> Iterator[tuple[str, _Entry] | BadSample]:
    """JSON-MIN has a row for each annotation, with the task's data and the regions' values side by side."""
    joined = dict[str, tuple[str, dict[str, Any]]]()
    for row in rows():
        if isinstance(row, BadSample) or isinstance(row[1].get("data"), dict):
            yield row
            continue
        where, cells = row
        task = joined.setdefault(id_text(cells.get("id", where)), (where, {"data": cells, "annotations": []}))[1]
        results = [
            region | {"type": next(filter(_is_kind_with_labels, region)), "value": region, "id": None}
            for region in map(dict, _regions_of_min(cells))
        ]
        if results or cells.get("annotation_id") is not None:
            task["annotations"].append({**cells, "result": results})
    yield from joined.values()


def _image_name(data: _Entry, options: Options) -> str:
    if options.image_column:
        return as_text(data[options.image_column])
    names = [value for value in data.values() if isinstance(value, str)]
    names = [name for name in names if is_image(Path(name.replace("?d=", "/").partition("?")[0].strip()))]
    if len(names) != 1 and "image" not in data:
        raise ValueError(f"its `data` names {len(names)} images; choose a key with vlp pack --image-column")
    return as_text(data.get("image") or names[0])


def _shapes(results: Sequence[_Entry], is_prediction: bool) -> Iterator[Shape]:
    """A region's results share its `id`: a bare `rectangle` takes its classes from a result of type `labels`."""
    regions = defaultdict[object, list[_Entry]](list)
    for number, result in enumerate(results):
        regions[as_text(result["id"]) if result.get("id") else number].append(result)
    for number, region in enumerate(regions.values(), start=1):
        place = f"region {number}"
        kinds = [as_text(result["type"]) for result in region]
        labels = [kind for kind in kinds if kind.endswith("labels")]
        names = [name for result in region for kind in labels for name in result.get("value", {}).get(kind) or ()]
        names = list(dict.fromkeys(as_text(name).strip() for name in names)) or [""]
        drawn = [result for result in region if result["type"].removesuffix("labels") in _WITH_AREA]
        if not drawn:
            yield from (Shape(place, kinds[0], name) for name in names)
            continue
        for result in drawn:
            score = score_of(result.get("score", result["value"].get("score"))) if is_prediction else None
            of_result = [as_text(name).strip() for name in result["value"].get(result["type"]) or ()] or names
            yield from (Shape(place, result["type"], name, partial(_xyxy, result), score=score) for name in of_result)
        others = (kind for kind in kinds if kind != "labels" and kind.removesuffix("labels") not in _WITH_AREA)
        yield from (Shape(place, kind, "") for kind in others)


def _xyxy(result: _Entry) -> list[float]:
    """In fractions. A rectangle turns about its first corner, in pixels, so that needs the image's size."""
    value, kind = result["value"], result["type"].removesuffix("labels")
    if kind == "polygon":
        return [edge / 100 for edge in around_points(value["points"])]
    size = stated_size(result.get("original_width"), result.get("original_height"))
    if (degrees := float(value.get("rotation") or 0)) and not size:
        raise ValueError("it is turned, and lacks 'original_width' or 'original_height'")
    sides = (size or (1, 1)) * 2
    keys = ("x", "y", "radiusX", "radiusY") if kind == "ellipse" else ("x", "y", "width", "height")
    x, y, across, down = (float(value[key]) / 100 * side for key, side in zip(keys, sides, strict=True))
    if kind == "ellipse":
        xyxy = around_ellipse(x, y, across, down, degrees)
    else:
        xyxy = around_rectangle((x, y, x + across, y + down), degrees, (x, y))
    return [edge / side for edge, side in zip(xyxy, sides, strict=True)]


def _uploads(path: Path, names: Iterable[str], options: Options) -> dict[str, str | None]:
    """The files of uploaded images that lie here under their first names. None where that is ambiguous.

    Label Studio puts eight hexadecimal digits before an upload's name, and makes the name safe.
    """
    uploads = {name: match for name in names if (match := _UPLOAD.search(unquote(name)))}
    root = (options.images or path.parent).resolve()
    if not (uploads and root.is_dir()):
        return {}
    files = defaultdict[str, list[Path]](list)
    for file in filter(is_image, islice(files_under(root), _MAX_FILES_SEARCHED)):
        files[re.sub(r"[^-\w.]", "", file.name.strip().replace(" ", "_"))].append(file)
    renamed = {name: match[2] for name, match in uploads.items() if match[1] not in files and match[2] in files}
    tasks_of = Counter(renamed.values())
    return {
        name: str(files[first][0]) if tasks_of[first] == len(files[first]) == 1 else None
        for name, first in renamed.items()
    }
