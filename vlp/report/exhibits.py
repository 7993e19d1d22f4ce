"""What towers and grounding models make of a few samples, as captioned pictures. None of it waits for another rank."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from PIL import Image, ImageOps

from data_pipelines.box_drawing import LabelledBox, draw_boxes
from data_pipelines.contact_sheet import Captioned
from data_pipelines.sample import Sample
from vlp.drawing import is_drawable, pictures
from vlp.model import Model
from vlp.predictions import Prediction, finite

SMALL_CELLS, SMALL_SIDE = 6, 180
LARGE_CELLS, LARGE_SIDE = 4, 280
_QUERIES, _PHRASES = 4, 3


class Specimen(NamedTuple):
    sample: Sample
    thumbnails: list[Image.Image]
    size: tuple[int, int]
    """Of the whole image."""
    inputs: list[Any]
    """Pixels, or a fused model's pictures. Like the thumbnails, two for a pair."""


class Exhibit(NamedTuple):
    title: str
    pictures: Sequence[Captioned] = ()
    side: int = SMALL_SIDE


def retrieved(model: Model, specimens: Sequence[Specimen]) -> Iterator[Exhibit]:
    texts = list(dict.fromkeys(one.sample.captions[0] for one in specimens))[:_QUERIES]
    cosines = finite(model.embed_texts(texts) @ model._dual.embed_pixels(_pixels(specimens)).T)
    for text, own in zip(texts, cosines, strict=True):
        order = own.argsort(descending=True).tolist()
        best, rank = order[:SMALL_CELLS], [text in specimens[n].sample.captions for n in order].index(True) + 1
        notes = (f"{own[n]:.2f}" + " ✓ has this caption" * (text in specimens[n].sample.captions) for n in best)
        title = f"The best images for “{text}”. Its own ranks {rank} of {len(specimens)}."
        yield captioned(title, [specimens[n] for n in best], notes)


def neighbours(model: Model, specimens: Sequence[Specimen]) -> Iterator[Exhibit]:
    pixels, title = _pixels(specimens), f"An image, and the nearest of {len(specimens) - 1} others"
    vectors = finite(model._viewer.embed_pixels(pixels))
    for number, own in enumerate(vectors[:_QUERIES] @ vectors.T):
        nearest = [n for n in own.argsort(descending=True).tolist() if n != number][: SMALL_CELLS - 1]
        notes = "this one", *(f"{own[n]:.2f}" for n in nearest)
        yield captioned(title, [specimens[n] for n in (number, *nearest)], notes)
    for drawn in pictures(model._method, pixels[:2]) if is_drawable(model._method) else ():
        yield Exhibit("Inside the tower", [(image, name) for name, image in drawn.items()])


def classified(model: Model, specimens: Sequence[Specimen]) -> Iterator[Exhibit]:
    assert model._classifier
    some, classes = specimens[:SMALL_CELLS], model._classifier.method.settings.classes
    ranked = model._classifier.ranked(_pixels(some), classes, top_k=3)
    truths = (" ".join(one.sample.captions[:1]) for one in some)
    yield captioned("Classes", some, (f"{listed(own)}\nIs: {truth}" for own, truth in zip(ranked, truths, strict=True)))


def boxed(model: Model, specimens: Sequence[Specimen]) -> Iterator[Exhibit]:
    some, locator = specimens[:LARGE_CELLS], model._locator
    truths = [list(_true_boxes(one.sample)) for one in some]
    asked = [
        locator.fitting([*list(dict.fromkeys(box.phrase for box in own))[:_PHRASES], *one.sample.absent[:1]])
        for one, own in zip(some, truths, strict=True)
    ]
    found = locator.ground_each(_pixels(some), [one.size for one in some], asked, threshold=None)
    predicted = [[LabelledBox(box.phrase, box.box, box.score) for box in own] for own in found]
    threshold = locator.method.settings.threshold
    given = "The data's boxes" + ", which are model-labelled" * any(one.sample.boxes_by_model for one in some)
    for title, boxes in ((given, truths), (f"The model's boxes that score at least {threshold:g}", predicted)):
        yield Exhibit(title, list(map(_with_boxes, some, boxes, asked)), LARGE_SIDE)


def captioned(title: str, specimens: Sequence[Specimen], notes: Iterable[str]) -> Exhibit:
    return Exhibit(title, [(one.thumbnails[0], note) for one, note in zip(specimens, notes, strict=True)])


def listed(predictions: Sequence[Prediction]) -> str:
    return "\n".join(f"{one.score:.2f} {one.label}" for one in predictions)


def _pixels(specimens: Sequence[Specimen]) -> torch.Tensor:
    return torch.stack([one.inputs[0] for one in specimens])


def _true_boxes(sample: Sample) -> Iterator[LabelledBox]:
    for box in (box for box in sample.boxes or () if not box.crowd):
        yield from (LabelledBox(sample.captions[caption][start:end], box.corners) for caption, start, end in box.spans)
        if box.label is not None and sample.classes:
            yield LabelledBox(sample.classes[box.label], box.corners)


def _with_boxes(specimen: Specimen, boxes: Sequence[LabelledBox], phrases: Sequence[str]) -> Captioned:
    image = ImageOps.contain(specimen.thumbnails[0], (LARGE_SIDE, LARGE_SIDE))
    zoom = image.width / specimen.size[0]
    scaled = [box._replace(corners=[zoom * edge for edge in box.corners]) for box in boxes if box.phrase in phrases]
    note = f"Asked for: {'; '.join(phrases)}" + "\nNo box." * (not scaled)
    return draw_boxes(image, scaled, phrases, least_side=1), note
